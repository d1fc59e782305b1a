// Regroups the bytes of tf.train.Example records by feature, so that protobuf can decode all the
// values of a feature in one call. It takes only the layout that TensorFlow writes.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "shared/numbers.h"

namespace jsparse {
namespace {

using Bytes = std::string_view;

// The numbers of the fields of a Feature.
enum Kind : int32_t { kBytes = 1, kFloat = 2, kInt64 = 3 };

bool EndsVarint(char byte) { return (byte & 0x80) == 0; }

// Removes the first field of `message` and returns its body, if it is whole, has a length, and
// has this number.
std::optional<Bytes> TakeField(Bytes& message, int number) {
  constexpr int kHasLength = 2;
  constexpr size_t kMaxLengthBytes = 4;
  if (message.empty() || message[0] != (number << 3 | kHasLength)) return std::nullopt;
  size_t length = 0;
  for (size_t i = 1; i <= kMaxLengthBytes && i < message.size(); ++i) {
    length |= static_cast<size_t>(message[i] & 0x7f) << (7 * (i - 1));
    if (!EndsVarint(message[i])) continue;
    if (length > message.size() - (i + 1)) break;
    const Bytes body = message.substr(i + 1, length);
    message.remove_prefix(i + 1 + length);
    return body;
  }
  return std::nullopt;
}

// Calls `visit(key, feature)` for each entry of an Example. False if the layout is another.
template <typename Visit>
bool VisitFeatures(Bytes example, Visit visit) {
  while (!example.empty()) {
    auto entries = TakeField(example, 1);
    if (!entries) return false;
    while (!entries->empty()) {
      auto entry = TakeField(*entries, 1);
      if (!entry) return false;
      const auto key = TakeField(*entry, 1), feature = TakeField(*entry, 2);
      if (!key || !feature || !entry->empty()) return false;
      visit(*key, *feature);
    }
  }
  return true;
}

// The number of values in a list of strings or of packed numbers.
std::optional<int64_t> CountValues(Bytes list, Kind kind) {
  int64_t count = 0;
  while (!list.empty()) {
    const auto body = TakeField(list, 1);
    if (!body) return std::nullopt;
    if (kind == kBytes) {
      ++count;
    } else if (kind == kFloat) {
      count += body->size() / sizeof(float);
    } else {
      count += std::count_if(body->begin(), body->end(), EndsVarint);
    }
  }
  return count;
}

Bytes Item(const char* bytes, const int64_t* offsets, size_t i) {
  return Bytes(bytes + offsets[i], offsets[i + 1] - offsets[i]);
}

}  // namespace

// Records and names are joined strings with offsets. For each name in turn, appends its lists in
// all the records to `lists`, which is as large as `records`, and writes where they end and the
// number of values in each record. Returns false for any other layout or kind of list.
JSPARSE_EXPORT bool jsparse_gather_example_lists(const char* records, const int64_t* record_offsets,
                                                 int64_t num_records, const char* names,
                                                 const int64_t* name_offsets, int64_t num_names,
                                                 const Kind* kinds, char* lists, int64_t* list_ends,
                                                 int64_t* lengths) {
  std::unordered_map<Bytes, size_t> row_of(4 * num_names);
  for (int64_t row = 0; row < num_names; ++row) row_of.emplace(Item(names, name_offsets, row), row);

  std::vector<Bytes> features(num_names * num_records);
  for (int64_t record = 0; record < num_records; ++record) {
    const auto keep = [&](Bytes key, Bytes feature) {  // Of a key that repeats, the last counts.
      if (const auto found = row_of.find(key); found != row_of.end()) {
        features[found->second * num_records + record] = feature;
      }
    };
    if (!VisitFeatures(Item(records, record_offsets, record), keep)) return false;
  }

  char* end = lists;
  for (int64_t row = 0; row < num_names; ++row) {
    for (int64_t cell = row * num_records; cell < (row + 1) * num_records; ++cell) {
      Bytes feature = features[cell];
      const auto list = feature.empty() ? feature : TakeField(feature, kinds[row]);
      const auto count = list && feature.empty() ? CountValues(*list, kinds[row]) : std::nullopt;
      if (!count) return false;
      lengths[cell] = *count;
      end = std::copy(list->begin(), list->end(), end);
    }
    list_ends[row] = end - lists;
  }
  return true;
}

}  // namespace jsparse
