// The inner loop of both gradients: spmm's, which also takes each gathered row's dot product.
#pragma once

#include "products/sum_loop.h"

namespace jsparse {
namespace {

// The columns before `first_new` have been counted in the dots already.
template <int kLanes, int kVectors, typename Real>
__attribute__((noinline)) void SumAndDotColumns(const RowSums<Real, int32_t> sums, Range rows,
                                                Range columns, int64_t first_new, Destination out,
                                                const Dots<Real> dots) {
  constexpr int64_t kBytes = kLanes * kVectors * sizeof(Real), kOwnRowsAhead = 4;
  const GatheredColumns<kBytes, Real> x(sums, columns);
  const int64_t last = columns.size() - kLanes;

  // The last vector overlaps the one before it; only its new lanes count.
  Real numbers[kLanes];
  const int64_t counted = Max<int64_t>(first_new - columns.begin, (kVectors - 1) * kLanes);
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = last + lane - counted;
  const auto is_new = Load<kLanes>(numbers) >= 0;
  const Vector<Real, kLanes> zero = {};

  for (int64_t row = rows.begin; row < rows.end; ++row) {
    ColumnSum<kLanes, kVectors, Real> sum;
    sum.last = last;
    const Real* const own_row = dots.own_rows + (row - rows.begin) * dots.stride + columns.begin;
    Prefetch(RowAddress(own_row, kOwnRowsAhead, dots.stride * sizeof(Real)), kBytes + 1);
    Vector<Real, kLanes> own[kVectors];
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) own[i] = Load<kLanes>(own_row + sum.Start(i));

    Range entries = sums.row_offsets.Entries(row);
    const int32_t* const upcoming =
        sums.sources + Min(RowsAhead(kBytes, kVectorBytes), sums.row_offsets.entries - entries.end);
    if (sums.row_offsets.IsLong(entries)) {
      sum.AddPieces(sums, entries, columns.begin);
      entries = {};
    }
    for (int64_t k = entries.begin; k < entries.end; ++k) {
      x.PrefetchRow(upcoming[k]);
      Vector<Real, kLanes> products = {};
      if (__builtin_expect(InRange(sums.sources[k], sums.x_rows), true)) {
        const Real* const gathered = x[sums.sources[k]];
        sum.Add(sums.weights[k], gathered);
        products = is_new ? own[kVectors - 1] * Load<kLanes>(gathered + last) : zero;
#pragma GCC unroll 16
        for (int i = 0; i + 1 < kVectors; ++i) {
          products += own[i] * Load<kLanes>(gathered + i * kLanes);
        }
      }
      const Real dot = SumLanes<kLanes, Real>(products);
      dots.out[k] = dots.is_added ? dots.out[k] + dot : dot;
    }
    sum.StoreTo(out, (row - rows.begin) * out.stride + columns.begin);
  }
  if (out.is_streamed) FinishStreaming();
}

template <typename Real>
void SumAndDotAllColumns(const RowSums<Real, int32_t>& sums, Range rows, Destination out,
                         Dots<Real> dots) {
  int64_t first_new = 0;
  // The sum's own row takes as many registers as the sum.
  ForEachTileOfColumns<Real, kMaxVectors / 2>(
      sums.width, [&](auto lanes, auto vectors, Range columns) {
        SumAndDotColumns<decltype(lanes)::value, decltype(vectors)::value>(sums, rows, columns,
                                                                           first_new, out, dots);
        first_new = columns.end, dots.is_added = true;
      });
}

}  // namespace
}  // namespace jsparse
