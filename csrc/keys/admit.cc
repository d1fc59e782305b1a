// Which of the keys that have no row are due one. `kernels/keys/admit.py` says how they are
// counted.
#include <algorithm>

#include "keys/chains.h"
#include "shared/scratch.h"

namespace jsparse::keys {
namespace {

constexpr int kSetLength = 8;

// The distinct keys in the order in which they first occur, and each slot's number among them.
struct Distinct {
  Key* keys;
  int32_t* occurrences;
  int32_t* numbers;
  int64_t count = 0;

  void Gather(const Key* given, const int32_t* slots, int64_t num_slots, Scratch& scratch) {
    int64_t size = 1;
    while (size < 3 * num_slots) size *= 2;
    int32_t* const table = scratch.Take<int32_t>(size);
    std::fill_n(table, size, kNoRow);
    for (int64_t i = 0; i < num_slots; ++i) {
      const Key key = given[slots[i]];
      int64_t at = Hashed(key, Salt::kBucket) & (size - 1);
      while (table[at] >= 0 && !(keys[table[at]] == key)) at = (at + 1) & (size - 1);
      if (table[at] < 0) {
        keys[count] = key;
        occurrences[count] = 0;
        table[at] = count++;
      }
      ++occurrences[numbers[slots[i]] = table[at]];
    }
  }

  // Keeps the keys that are marked. `marks` then holds their new numbers.
  void Filter(int32_t* marks, const int32_t* slots, int64_t num_slots) {
    int64_t kept = 0;
    for (int64_t i = 0; i < count; ++i) {
      const bool is_kept = marks[i];
      keys[kept] = keys[i];
      occurrences[kept] = occurrences[i];
      marks[i] = is_kept ? kept : kNoRow;
      kept += is_kept;
    }
    count = kept;
    for (int64_t i = 0; i < num_slots; ++i) numbers[slots[i]] = marks[numbers[slots[i]]];
  }
};

struct Sighting {
  uint32_t* set;
  uint32_t word;  // The key's tag and its new count.
  int place;      // Where the set holds that tag, or kSetLength.
};

// All counts are read before any is written, so no key of a batch loses its count to another.
void CountSightings(Buffer sightings, const Distinct& distinct, uint32_t admit_after,
                    int32_t* is_due, Scratch& scratch) {
  Sighting* const all = scratch.Take<Sighting>(distinct.count);
  const uint32_t num_sets = Rows(sightings), count_bits = admit_after <= 0xFF ? 0xFF : 0xFFFF;
  for (int64_t i = 0; i < distinct.count; ++i) {
    const int64_t set = Hashed(distinct.keys[i], Salt::kSet) % num_sets;
    all[i].set = Data<uint32_t>(sightings) + set * kSetLength;
  }
  for (int64_t i = 0; i < distinct.count; ++i) {
    PrefetchValue<Use::kWrite>(*all[Min(i + kAhead, distinct.count - 1)].set);
    const uint32_t tag = Hashed(distinct.keys[i], Salt::kTag) & ~count_bits;
    const uint32_t* const set = all[i].set;
    const auto has_tag = [&](uint32_t word) { return (word & ~count_bits) == tag; };
    const int place = std::find_if(set, set + kSetLength, has_tag) - set;
    const uint32_t earlier = place < kSetLength ? set[place] & count_bits : 0;
    const uint32_t count = Min<uint32_t>(earlier + distinct.occurrences[i], admit_after);
    all[i].word = tag | count;
    all[i].place = place;
    is_due[i] = count == admit_after;
  }
  for (int64_t i = 0; i < distinct.count; ++i) {
    const auto [set, word, place] = all[i];
    if (place < kSetLength) set[place] = Max(set[place], word);
  }
  for (int64_t i = 0; i < distinct.count; ++i) {
    const auto [set, word, place] = all[i];
    if (place < kSetLength || is_due[i]) continue;
    std::copy_backward(set, set + kSetLength - 1, set + kSetLength);
    set[0] = word;
  }
}

// The first operand is the first result.
ffi::Error Admit(Buffer, Buffer keys, Buffer rows, Output sightings, Output due_keys,
                 Output occurrences, Output numbers, Output count, int64_t admit_after) {
  return WithScratch([&](Scratch& scratch) {
    const int64_t size = Rows(keys);
    const Key* const given = Data<Key>(keys);
    const int32_t* const found = Data<int32_t>(rows);
    int32_t* const slots = scratch.Take<int32_t>(size);
    int64_t num_slots = 0;
    for (int64_t i = 0; i < size; ++i) {
      slots[num_slots] = i;
      num_slots += found[i] < 0;
    }
    const auto is_padding = [&](int32_t slot) { return given[slot].IsPadding(); };
    num_slots = std::remove_if(slots, slots + num_slots, is_padding) - slots;

    Distinct distinct{Data<Key>(*due_keys), Data<int32_t>(*occurrences), Data<int32_t>(*numbers)};
    std::fill_n(distinct.numbers, size, kNoRow);
    distinct.Gather(given, slots, num_slots, scratch);
    if (Rows(*sightings) > 0) {
      int32_t* const is_due = scratch.Take<int32_t>(distinct.count);
      CountSightings(*sightings, distinct, admit_after, is_due, scratch);
      distinct.Filter(is_due, slots, num_slots);
    }
    *Data<int32_t>(*count) = distinct.count;
    return ffi::Error::Success();
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_admit_keys, Admit,
                ffi::Ffi::Bind()
                    .Arg<Buffer>()  // sightings
                    .Arg<Buffer>()  // keys
                    .Arg<Buffer>()  // rows
                    .Ret<Buffer>()  // sightings
                    .Ret<Buffer>()  // the keys that are due
                    .Ret<Buffer>()  // their occurrences
                    .Ret<Buffer>()  // each slot's number among them
                    .Ret<Buffer>()  // how many they are
                    .Attr<int64_t>("admit_after"));

}  // namespace jsparse::keys
