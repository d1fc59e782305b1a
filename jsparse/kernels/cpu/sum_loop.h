// The inner loop of spmm: a row's sum stays in registers while its entries are gathered.
#pragma once

#include "loops.h"
#include "vectors.h"

namespace jsparse {
namespace {

// Sums of more vectors than this would spill out of the registers.
constexpr int kMaxVectors = kVectorBytes == 64 ? 16 : 8;

// How many cache lines are asked for ahead of their use.
constexpr int kLinesAhead = 256;
constexpr int kMostEntriesAhead = 96;

// The sum of one row over kVectors vectors of columns.
template <int kLanes, int kVectors, typename Real>
struct ColumnSum {
  Vector<Real, kLanes> vectors[kVectors] = {};
  int64_t last;  // Where the last vector starts.

  JSPARSE_INLINE int64_t Start(int vector) const {
    return vector + 1 < kVectors ? vector * kLanes : last;
  }

  template <typename T>
  JSPARSE_INLINE void Add(Real weight, const T* row) {
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) vectors[i] += weight * Load<kLanes>(row + Start(i));
  }

  template <typename T>
  JSPARSE_INLINE void StoreTo(T* row) const {
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) Store<kLanes>(vectors[i], row + Start(i));
  }
};

template <int kLanes, int kVectors, typename T, typename Index>
void SumColumns(const RowSums<T, Index> sums, Range rows, Range columns, Destination out) {
  using Real = Accumulator<T>;
  constexpr int64_t kBytes = kLanes * kVectors * sizeof(T);
  constexpr int64_t kAhead =
      std::min<int64_t>(kMostEntriesAhead, kLinesAhead * kCacheLine / kBytes);
  const T* const x = sums.x + columns.begin;
  const int64_t row_bytes = sums.width * sizeof(T);
  const bool may_straddle = row_bytes % kCacheLine && kCacheLine % row_bytes;
  const int64_t last_byte = columns.size() * sizeof(T) - 1;
  const int64_t last_entry = sums.layout.entries - 1;

  for (int64_t row = rows.begin; row < rows.end; ++row) {
    ColumnSum<kLanes, kVectors, Real> sum;
    sum.last = columns.size() - kLanes;
    const Range entries = sums.layout.Entries(row);
    if (sums.layout.IsLong(entries)) {
      sums.layout.ForEachPiece(entries, [&](int64_t piece) __attribute__((always_inline)) {
        sum.Add(1, sums.partials + piece * sums.width + columns.begin);
      });
    } else {
      for (int64_t k = entries.begin; k < entries.end; ++k) {
        const uintptr_t upcoming = sums.sources[Min(k + kAhead, last_entry)];
        const uintptr_t address = reinterpret_cast<uintptr_t>(x) + upcoming * row_bytes;
        Prefetch(address, kBytes);
        if (may_straddle) Prefetch(address + last_byte, 1);
        // A transposed product reads its weights out of order too.
        if (sums.weights && sums.slots) {
          const uintptr_t slot = sums.slots[Min(k + kMostEntriesAhead, last_entry)];
          Prefetch(reinterpret_cast<uintptr_t>(sums.weights) + slot * sizeof(Real), 1);
        }
        const int64_t source = sums.sources[k];
        if (InRange(source, sums.x_rows)) sum.Add(sums.Weight(k), x + source * sums.width);
      }
    }
    const int64_t at = (row - rows.begin) * sums.width + columns.begin;
    if constexpr (std::is_same_v<Real, float>) {
      if (out.is_bfloat16) {
        sum.StoreTo(static_cast<BFloat16*>(out.data) + at);
        continue;
      }
    }
    sum.StoreTo(static_cast<Real*>(out.data) + at);
  }
}

// Calls `run` with `count`, from 1 to kMost, as a compile-time constant.
template <int kMost, typename Run>
JSPARSE_INLINE void DispatchCount(int64_t count, Run&& run) {
  if constexpr (kMost > 1) {
    if (count < kMost) return DispatchCount<kMost - 1>(count, run);
  }
  run(std::integral_constant<int, kMost>{});
}

template <typename T, typename Index>
void SumAllColumns(const RowSums<T, Index>& sums, Range rows, Destination out) {
  DispatchLanes<kMaxLanes<T>>(sums.width, [&](auto lanes) {
    constexpr int kLanes = decltype(lanes)::value;
    constexpr int kMost = kLanes == kMaxLanes<T> ? kMaxVectors : kLanes > 1 ? 2 : 1;
    for (int64_t first = 0; first < sums.width; first += kMost * kLanes) {
      const Range columns{Min(first, sums.width - kLanes), Min(first + kMost * kLanes, sums.width)};
      DispatchCount<kMost>(CeilDiv(columns.size(), kLanes), [&](auto vectors) {
        SumColumns<kLanes, decltype(vectors)::value>(sums, rows, columns, out);
      });
    }
  });
}

}  // namespace
}  // namespace jsparse
