// Overwrites the rows that have a new key, each quarter with that of a row from a pool.
#include "keys/chains.h"
#include "shared/parallel.h"

namespace jsparse::keys {
namespace {

constexpr int kParts = 4;
constexpr int64_t kPoolRows = 256, kSlotsPerTask = 1024;

struct Renewed {
  char* array;
  const char* pool;
  int64_t rows;
  int64_t starts[kParts + 1];  // Of the parts of a row, in bytes.

  Renewed(Buffer written, Buffer source)
      : array(Data<char>(written)), pool(Data<char>(source)), rows(Rows(written)) {
    const int64_t item_bytes = ffi::ByteWidth(written.element_type());
    for (int i = 0; i <= kParts; ++i) starts[i] = CeilDiv(i * Width(written), kParts) * item_bytes;
  }

  void Write(const int32_t* ids, const Key* keys, Range range) const {
    const int64_t row_bytes = starts[kParts];
    for (int64_t i = range.begin; i < range.end; ++i) {
      if (!InRange(ids[i], rows)) continue;
      PrefetchRow<Use::kWrite>(array, Max(ids[Min(i + kAhead / 2, range.end - 1)], 0), row_bytes);
      uint32_t hash = Hashed(keys[i], Salt::kPool);
      for (int part = 0; part < kParts; ++part, hash /= kPoolRows) {
        memcpy(array + ids[i] * row_bytes + starts[part],
               pool + hash % kPoolRows * row_bytes + starts[part], starts[part + 1] - starts[part]);
      }
    }
  }
};

// The further operands are the pools and then the arrays, which are the results.
ffi::Error Renew(ffi::ThreadPool pool, Buffer rows, Buffer keys, ffi::RemainingArgs operands,
                 ffi::RemainingRets results) {
  std::vector<Renewed> arrays;
  for (size_t i = 0; i < results.size(); ++i) {
    const Buffer written = **results.get<Buffer>(i), source = *operands.get<Buffer>(i);
    if (Rows(source) != kPoolRows || Width(source) != Width(written) ||
        source.element_type() != written.element_type()) {
      return ffi::Error::InvalidArgument("jsparse: a pool does not match its array");
    }
    if (written.element_count()) arrays.emplace_back(written, source);
  }
  const int32_t* const ids = Data<int32_t>(rows);
  int64_t end = Rows(rows);
  while (end > 0 && ids[end - 1] < 0) --end;  // New keys are few, and come first.
  Chunks{end, CeilDiv(end, kSlotsPerTask)}.ForEach(pool, [&](int64_t, Range range) {
    for (const Renewed& x : arrays) x.Write(ids, Data<Key>(keys), range);
  });
  return ffi::Error::Success();
}

}  // namespace

JSPARSE_HANDLER(jsparse_renew_rows, Renew,
                BindThreadPool()
                    .Arg<Buffer>()  // rows
                    .Arg<Buffer>()  // keys
                    .RemainingArgs()
                    .RemainingRets());

}  // namespace jsparse::keys
