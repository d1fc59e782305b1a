// The inner loop of spmm: a row's sum stays in registers while its entries are gathered.
#pragma once

#include "shared/loops.h"
#include "shared/vectors.h"

namespace jsparse {
namespace {

// Sums of more vectors than this would spill out of the registers.
constexpr int kMaxVectors = kVectorBytes == 64 ? 16 : 8;

// The nearest bfloat16 of each lane, as `Narrow` gives it.
template <int kLanes>
JSPARSE_INLINE Vector<float, kLanes> Rounded(Vector<float, kLanes> x) {
  const auto bits = BitCast<Vector<uint32_t, kLanes>>(x);
  const Vector<uint32_t, kLanes> nearest = (bits + 0x7fffu + ((bits >> 16) & 1u)) & 0xffff0000u;
  return x == x ? BitCast<Vector<float, kLanes>>(nearest) : x;
}

// The sum of one row over kVectors vectors of columns.
template <int kLanes, int kVectors, typename Real>
struct ColumnSum {
  Vector<Real, kLanes> vectors[kVectors] = {};
  int64_t last;  // Where the last vector starts.

  JSPARSE_INLINE int64_t Start(int vector) const {
    return vector + 1 < kVectors ? vector * kLanes : last;
  }

  template <bool kIsRounded = false, typename T>
  JSPARSE_INLINE void Add(Real weight, const T* row) {
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) {
      auto term = Load<kLanes>(row + Start(i));
      if constexpr (kIsRounded) term = Rounded<kLanes>(term);
      vectors[i] += weight * term;
    }
  }

  template <typename T>
  JSPARSE_INLINE void StoreTo(T* row) const {
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) Store<kLanes>(vectors[i], row + Start(i));
  }
};

// Not inlined into its dispatch, where the inner loop would be short of registers.
template <int kLanes, int kVectors, bool kIsRounded, typename T, typename Index>
__attribute__((noinline)) void SumColumns(const RowSums<T, Index> sums, Range rows, Range columns,
                                          Destination out) {
  using Real = Accumulator<T>;
  constexpr int64_t kBytes = kLanes * kVectors * sizeof(T);
  const uintptr_t x = reinterpret_cast<uintptr_t>(sums.x + columns.begin);
  const uintptr_t row_bytes = (kLanes > 1 ? sums.width : 1) * sizeof(T);
  const bool may_straddle = row_bytes % kCacheLine && kCacheLine % row_bytes;
  const int64_t last_byte = columns.size() * sizeof(T) - 1;
  // Without weights, every entry reads the same one.
  const Real one = 1, *const weights = sums.weights ? sums.weights : &one;
  const int64_t weight_mask = sums.weights ? -1 : 0;
  const int32_t* const slots = sums.weights ? sums.slots : nullptr;

  for (int64_t row = rows.begin; row < rows.end; ++row) {
    ColumnSum<kLanes, kVectors, Real> sum;
    sum.last = columns.size() - kLanes;
    const Range entries = sums.row_offsets.Entries(row);
    const int64_t ahead =
        Min(RowsAhead(kBytes, kVectorBytes), sums.row_offsets.entries - entries.end);
    const auto add = [&](int64_t k, Real weight) __attribute__((always_inline)) {
      // For single numbers the loop is so short that the processor runs far enough ahead itself.
      if constexpr (kLanes > 1) {
        const uintptr_t upcoming = x + sums.sources[k + ahead] * row_bytes;
        Prefetch(upcoming, kBytes);
        if (may_straddle) Prefetch(upcoming + last_byte, 1);
      }
      const int64_t source = sums.sources[k];
      if (__builtin_expect(InRange(source, sums.x_rows), true)) {
        sum.template Add<kIsRounded>(weight, reinterpret_cast<const T*>(x + source * row_bytes));
      }
    };
    if (sums.row_offsets.IsLong(entries)) {
      sums.row_offsets.ForEachPiece(entries, [&](int64_t piece) __attribute__((always_inline)) {
        sum.Add(1, sums.partials + piece * sums.width + columns.begin);
      });
    } else if (slots) {
      for (int64_t k = entries.begin; k < entries.end; ++k) {
        PrefetchRow(weights, slots[k + ahead], sizeof(Real));
        add(k, InRange(slots[k], sums.row_offsets.entries) ? weights[slots[k]] : 0);
      }
    } else {
      for (int64_t k = entries.begin; k < entries.end; ++k) add(k, weights[k & weight_mask]);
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

// A matrix times a vector, whose rows are often so short that any work a row shows.
template <typename Real, typename Index>
__attribute__((noinline)) void SumNumbers(const RowSums<Real, Index> sums, Range rows, Real* out) {
  const auto term = [&](int64_t k) __attribute__((always_inline)) {
    const int64_t source = sums.sources[k];
    return __builtin_expect(InRange(source, sums.x_rows), true) ? sums.weights[k] * sums.x[source]
                                                                : Real{0};
  };
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Range entries = sums.row_offsets.Entries(row);
    Real even = 0, odd = 0;
    if (__builtin_expect(sums.row_offsets.IsLong(entries), false)) {
      sums.row_offsets.ForEachPiece(entries, [&](int64_t piece) { even += sums.partials[piece]; });
    } else {
      int64_t k = entries.begin;
      for (; k + 1 < entries.end; k += 2) even += term(k), odd += term(k + 1);
      if (k < entries.end) even += term(k);
    }
    *out++ = even + odd;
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
  if constexpr (std::is_floating_point_v<T>) {
    if (sums.width == 1 && sums.weights && !sums.slots && !out.is_bfloat16 && !sums.is_rounded) {
      return SumNumbers(sums, rows, static_cast<T*>(out.data));
    }
  }
  DispatchLanes<kMaxLanes<T>>(sums.width, [&](auto lanes) {
    constexpr int kLanes = decltype(lanes)::value;
    constexpr int kMost = kLanes == kMaxLanes<T> ? kMaxVectors : kLanes > 1 ? 2 : 1;
    for (int64_t first = 0; first < sums.width; first += kMost * kLanes) {
      const Range columns{Min(first, sums.width - kLanes), Min(first + kMost * kLanes, sums.width)};
      DispatchCount<kMost>(CeilDiv(columns.size(), kLanes), [&](auto vectors) {
        constexpr int kVectors = decltype(vectors)::value;
        if constexpr (std::is_same_v<T, float>) {
          if (sums.is_rounded) return SumColumns<kLanes, kVectors, true>(sums, rows, columns, out);
        }
        SumColumns<kLanes, kVectors, false>(sums, rows, columns, out);
      });
    }
  });
}

}  // namespace
}  // namespace jsparse
