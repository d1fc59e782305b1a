// The inner loops of the products with heads, for the instruction set JSPARSE_ISA. No vector spans
// two heads.
#include "products/heads.h"
#include "products/sum_loop.h"
#include "shared/lanes.h"

namespace jsparse {
namespace {

// The vectors, or the heads, that a loop works on at once.
constexpr int kMostAtOnce = 8;

// Sums kVectors vectors of each row, from the vector `first` on.
template <int kLanes, int kVectors, typename Real>
__attribute__((noinline)) void SumVectors(const RowSums<Real, int32_t> sums, int64_t heads,
                                          int64_t first, Range rows, Real* out) {
  constexpr int64_t kBytes = kLanes * kVectors * sizeof(Real);
  const int64_t depth = sums.width / heads, per_head = CeilDiv(depth, kLanes);
  int64_t head[kVectors], start[kVectors];
  for (int i = 0; i < kVectors; ++i) {  // Those beyond the row repeat its last vector.
    const int64_t vector = Min(first + i, heads * per_head - 1);
    head[i] = vector / per_head;
    start[i] = head[i] * depth + Min(vector % per_head * kLanes, depth - kLanes);
  }
  const GatheredColumns<kBytes, Real> x(sums, {start[0], start[kVectors - 1] + kLanes});
  const int64_t capacity = sums.row_offsets.entries;

  for (int64_t row = rows.begin; row < rows.end; ++row, out += sums.width) {
    Vector<Real, kLanes> sum[kVectors] = {};
    Range entries = sums.row_offsets.Entries(row);
    if (sums.row_offsets.IsLong(entries)) {
      sums.row_offsets.ForEachPiece(entries, [&](int64_t piece) JSPARSE_INLINED {
        const Real* const partial = sums.partials + piece * sums.width;
#pragma GCC unroll 8
        for (int i = 0; i < kVectors; ++i) sum[i] += Load<kLanes>(partial + start[i]);
      });
      entries = {};
    }
    const int64_t ahead = Min(RowsAhead(kBytes, kVectorBytes), capacity - entries.end);
    for (int64_t k = entries.begin; k < entries.end; ++k) {
      x.PrefetchRow(sums.sources[k + ahead]);
      int64_t slot = k;
      if (sums.slots) {
        Prefetch(RowAddress(sums.weights + head[0], sums.slots[k + ahead], heads * sizeof(Real)));
        slot = sums.slots[k];
      }
      if (!InRange(slot, capacity) || !InRange(sums.sources[k], sums.x_rows)) continue;
      const Real* const weights = sums.weights + slot * heads;
      const Real* const gathered = sums.x + sums.sources[k] * sums.width;
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        sum[i] += weights[head[i]] * Load<kLanes>(gathered + start[i]);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) Store<kLanes>(sum[i], out + start[i]);
  }
}

// Takes the products of kHeads heads at once. The last heads overlap those before them, and so
// does a head's last vector, of which only the new lanes count.
template <int kLanes, int kHeads, typename Real>
__attribute__((noinline)) void DotHeads(const RowDots<Real, Real, int32_t> dots, int64_t heads,
                                        Range entries) {
  const int64_t depth = dots.width / heads, last = depth - kLanes;
  const int64_t row_bytes = dots.width * sizeof(Real), ahead = RowsAhead(row_bytes, kVectorBytes);
  Real columns[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) columns[lane] = lane - (-depth & (kLanes - 1));
  const auto is_new = Load<kLanes>(columns) >= 0;
  const Vector<Real, kLanes> zero = {};

  int64_t prefetched_row = -1;
  for (int64_t k = entries.begin; k < entries.end; ++k) {
    const int64_t later = Min(k + ahead, entries.end - 1);
    PrefetchRow(dots.b, Max(dots.cols[later], 0), row_bytes);
    if (std::exchange(prefetched_row, dots.rows[later]) != dots.rows[later]) {
      PrefetchRow(dots.a, Max(dots.rows[later], 0), row_bytes);
    }
    Real* const out = dots.out + k * heads;
    if (!InRange(dots.rows[k], dots.a_rows) || !InRange(dots.cols[k], dots.b_rows)) {
      std::fill_n(out, heads, 0);
      continue;
    }
    for (int64_t next = 0; next < heads; next += kHeads) {
      const int64_t head = Min(next, heads - kHeads);
      const Real* const a = dots.a + dots.rows[k] * dots.width + head * depth;
      const Real* const b = dots.b + dots.cols[k] * dots.width + head * depth;
      const auto product = [&](int i, int64_t column) JSPARSE_INLINED {
        return Load<kLanes>(a + i * depth + column) * Load<kLanes>(b + i * depth + column);
      };
      Vector<Real, kLanes> sums[kHeads];
#pragma GCC unroll 8
      for (int i = 0; i < kHeads; ++i) sums[i] = is_new ? product(i, last) : zero;
      for (int64_t column = 0; column < last; column += kLanes) {
#pragma GCC unroll 8
        for (int i = 0; i < kHeads; ++i) sums[i] += product(i, column);
      }
      const auto totals = SumLanesOfEach<kHeads, kLanes, Real>(sums);
      memcpy(out + head, &totals, kHeads * sizeof(Real));
    }
  }
}

}  // namespace

template <Isa kIsa, typename Real>
void SumRowsByHead(Loops<kIsa>, const RowSums<Real, int32_t>& sums, int64_t heads, Range rows,
                   Real* out) {
  DispatchLanes<kMaxLanes<Real>>(sums.width / heads, [&](auto lanes) {
    constexpr int kLanes = decltype(lanes)::value, kFew = kMostAtOnce / 2;
    const int64_t vectors = heads * CeilDiv(sums.width / heads, kLanes);
    for (int64_t first = 0; first < vectors; first += kMostAtOnce) {
      const auto sum = vectors - first > kFew ? SumVectors<kLanes, kMostAtOnce, Real>
                                              : SumVectors<kLanes, kFew, Real>;
      sum(sums, heads, first, rows, out);
    }
  });
}

template <Isa kIsa, typename Real>
void DotRowsByHead(Loops<kIsa>, const RowDots<Real, Real, int32_t>& dots, int64_t heads,
                   Range entries) {
  DispatchLanes<kMaxLanes<Real>>(dots.width / heads, [&](auto lanes) {
    constexpr int kLanes = decltype(lanes)::value;
    DispatchLanes<std::min(kLanes, kMostAtOnce)>(heads, [&](auto at_once) {
      DotHeads<kLanes, decltype(at_once)::value>(dots, heads, entries);
    });
  });
}

using These = Loops<Isa::JSPARSE_ISA>;

template void SumRowsByHead(These, const RowSums<float, int32_t>&, int64_t, Range, float*);
template void SumRowsByHead(These, const RowSums<double, int32_t>&, int64_t, Range, double*);
template void DotRowsByHead(These, const RowDots<float, float, int32_t>&, int64_t, Range);
template void DotRowsByHead(These, const RowDots<double, double, int32_t>&, int64_t, Range);

}  // namespace jsparse
