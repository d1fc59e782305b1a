// The inner loop of sddmm.
#pragma once

#include "shared/loops.h"
#include "shared/vectors.h"

namespace jsparse {
namespace {

// Entries that go through the loop together, which shares its overhead and hides its latency.
constexpr int kDotsAtOnce = 4;

// `dots` has at least one row on each side.
template <int kLanes, typename A, typename B, typename Index>
__attribute__((noinline)) void DotEntries(const RowDots<A, B, Index> dots, Range entries) {
  using Real = Accumulator<B>;
  const int64_t width = dots.width, last = width - kLanes, last_entry = entries.end - 1;
  const int64_t row_bytes = width * sizeof(B), ahead = RowsAhead(row_bytes, kVectorBytes);

  // The last vector overlaps the one before it; only its new lanes count.
  Real columns[kLanes];
  const int64_t overlap = CeilDiv(width, kLanes) * kLanes - width;
  for (int lane = 0; lane < kLanes; ++lane) columns[lane] = lane - overlap;
  const auto is_new = Load<kLanes>(columns) >= 0;
  const Vector<Real, kLanes> zero = {};

  int64_t prefetched_row = -1;
  for (int64_t first = entries.begin; first < entries.end; first += kDotsAtOnce) {
    const A* a[kDotsAtOnce];
    const B* b[kDotsAtOnce];
    uintptr_t upcoming[kDotsAtOnce];
    bool is_entry[kDotsAtOnce];
    Vector<Real, kLanes> sums[kDotsAtOnce] = {};
#pragma GCC unroll 4
    for (int i = 0; i < kDotsAtOnce; ++i) {
      const int64_t k = Min(first + i, last_entry), later = Min(k + ahead, last_entry);
      is_entry[i] = InRange(dots.Row(k), dots.a_rows) & InRange(dots.Col(k), dots.b_rows);
      a[i] = dots.a + (is_entry[i] ? dots.Row(k) : 0) * width;
      b[i] = dots.b + (is_entry[i] ? dots.Col(k) : 0) * width;
      upcoming[i] = RowAddress(dots.b, dots.Col(later), row_bytes);
      if (__builtin_expect(dots.Row(later) != prefetched_row, false)) {
        prefetched_row = dots.Row(later);
        PrefetchRow(dots.a, prefetched_row, width * sizeof(A));
      }
    }
    for (int64_t column = 0; column < last; column += kLanes) {
#pragma GCC unroll 4
      for (int i = 0; i < kDotsAtOnce; ++i) {
        Prefetch(upcoming[i] + column * sizeof(B), 1);
        sums[i] += Load<kLanes>(a[i] + column) * Load<kLanes>(b[i] + column);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kDotsAtOnce; ++i) {
      Prefetch(upcoming[i] + row_bytes - 1, 1);
      if (width % kLanes) Prefetch(upcoming[i] + last * sizeof(B), 1);
      sums[i] += is_new ? Load<kLanes>(a[i] + last) * Load<kLanes>(b[i] + last) : zero;
      dots.out[Min(first + i, last_entry)] = is_entry[i] ? SumLanes<kLanes, Real>(sums[i]) : 0;
    }
  }
}

}  // namespace
}  // namespace jsparse
