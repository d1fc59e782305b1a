// The inner loop of sddmm.
#pragma once

#include "loops.h"
#include "vectors.h"

namespace jsparse {
namespace {

template <int kLanes, typename A, typename B, typename Index>
void DotEntries(const RowDots<A, B, Index> dots, Range entries) {
  using Real = Accumulator<B>;
  constexpr int64_t kMostAhead = 32, kBytesAhead = 4096;
  const int64_t width = dots.width, whole = width / kLanes * kLanes;
  const int64_t ahead = Min<int64_t>(kMostAhead, CeilDiv(kBytesAhead, width * sizeof(B)));
  // The last vector overlaps the one before it; only its new lanes count.
  Real columns[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) columns[lane] = width - whole - kLanes + lane;
  const auto is_new = Load<kLanes>(columns) >= 0;
  const Vector<Real, kLanes> zero = {};

  int64_t prefetched_row = -1;
  for (int64_t k = entries.begin; k < entries.end; ++k) {
    const int64_t upcoming = Min(k + ahead, entries.end - 1);
    PrefetchRow(dots.b, dots.Col(upcoming), width * sizeof(B));
    if (dots.Row(upcoming) != prefetched_row) {
      prefetched_row = dots.Row(upcoming);
      PrefetchRow(dots.a, prefetched_row, width * sizeof(A));
    }
    Vector<Real, kLanes> sum = zero;
    if (InRange(dots.Row(k), dots.a_rows) && InRange(dots.Col(k), dots.b_rows)) {
      const A* const a = dots.a + dots.Row(k) * width;
      const B* const b = dots.b + dots.Col(k) * width;
      for (int64_t i = 0; i < whole; i += kLanes) sum += Load<kLanes>(a + i) * Load<kLanes>(b + i);
      if (whole < width) {
        sum += is_new ? Load<kLanes>(a + width - kLanes) * Load<kLanes>(b + width - kLanes) : zero;
      }
    }
    dots.out[k] = SumLanes<kLanes, Real>(sum);
  }
}

}  // namespace
}  // namespace jsparse
