#include "shared/compressed.h"

namespace jsparse {
namespace {

// Whether `flaw(k)` is negative for any k below `count`. Unlike comparisons, that vectorises well.
template <typename Flaw>
bool AnyNegative(ffi::ThreadPool& pool, int64_t count, const Flaw& flaw) {
  std::atomic<bool> found{false};
  Chunks{count, NumWorkers(pool, count / (8 * kWorkPerTask))}.ForEach(
      pool, [&](int64_t, Range range) {
        uint32_t bits = 0;
        for (int64_t k = range.begin; k < range.end; ++k) bits |= flaw(k);
        if (bits >> 31) found = true;
      });
  return found;
}

bool AreBelow(ffi::ThreadPool& pool, const uint32_t* ids, int64_t count, uint32_t bound) {
  return !AnyNegative(pool, count, [=](int64_t k) { return ids[k] | (bound - 1 - ids[k]); });
}

}  // namespace

std::optional<Compressed> Compressed::Checked(ffi::ThreadPool& pool, Buffer offsets, Buffer sources,
                                              Buffer slots, int64_t columns, int64_t num_slots) {
  if (!AreInt32({offsets, sources, slots}) || Count(offsets) == 0 || Count(sources) != num_slots ||
      (Count(slots) != 0 && Count(slots) != num_slots) || !InRange(columns, INT32_MAX)) {
    return {};
  }
  Compressed matrix{Data<int32_t>(offsets),
                    Data<int32_t>(sources),
                    Data<int32_t>(slots),
                    Count(offsets) - 1,
                    columns,
                    num_slots};
  const uint32_t* const starts = Data<uint32_t>(offsets);
  const auto descends = [=](int64_t row) {
    return starts[row + 1] | (starts[row + 1] - starts[row]);
  };
  if (starts[0] != 0 || AnyNegative(pool, matrix.rows, descends)) return {};
  const int64_t entries = matrix.entries();
  if (entries > num_slots || !AreBelow(pool, Data<uint32_t>(sources), entries, columns)) return {};
  if (const uint32_t* const ids = Data<uint32_t>(slots)) {
    const auto moved = [=](int64_t k) { return (ids[k] - uint32_t(k)) | (uint32_t(k) - ids[k]); };
    if (!AnyNegative(pool, entries, moved)) matrix.slots = nullptr;
    if (matrix.slots && !AreBelow(pool, ids, entries, num_slots)) return {};
  }
  return matrix;
}

}  // namespace jsparse
