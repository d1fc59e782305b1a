// The inner loop of spmm: a row's sum stays in registers while its entries are gathered.
#pragma once

#include "shared/loops.h"
#include "shared/vectors.h"

namespace jsparse {
namespace {

// The nearest bfloat16 of each lane, as a float.
template <int kLanes>
JSPARSE_INLINE Vector<float, kLanes> Rounded(Vector<float, kLanes> x) {
  return BitCast<Vector<float, kLanes>>(NearestBFloat16<kLanes>(x) & 0xffff0000u);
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

  JSPARSE_INLINE void StoreTo(Destination out, int64_t at) const {
    if constexpr (std::is_same_v<Real, float>) {
      if (out.is_bfloat16) return StoreTo(static_cast<BFloat16*>(out.data) + at);
    }
    Real* const row = static_cast<Real*>(out.data) + at;
    if constexpr (sizeof(vectors) % kCacheLine == 0) {
      const bool has_whole_lines =
          last == (kVectors - 1) * kLanes && reinterpret_cast<uintptr_t>(row) % kCacheLine == 0;
      if (out.is_streamed && has_whole_lines) {
#pragma GCC unroll 16
        for (int i = 0; i < kVectors; ++i) Stream(vectors[i], row + i * kLanes);
        return;
      }
    }
    StoreTo(row);
  }

  template <typename Sums>
  JSPARSE_INLINE void AddPieces(const Sums& sums, Range entries, int64_t first_column) {
    sums.row_offsets.ForEachPiece(entries, [&](int64_t piece) JSPARSE_INLINED {
      Add(1, sums.partials + piece * sums.width + first_column);
    });
  }
};

// Some columns of the rows that are gathered, which take up to kBytes.
template <int64_t kBytes, typename T>
class GatheredColumns {
 public:
  template <typename Index>
  JSPARSE_INLINE GatheredColumns(const RowSums<T, Index>& sums, Range columns)
      : x_(sums.x + columns.begin),
        row_bytes_((kBytes > sizeof(T) ? sums.width : 1) * sizeof(T)),
        last_byte_(columns.size() * sizeof(T) - 1),
        may_straddle_(MayStraddle(row_bytes_)) {}

  JSPARSE_INLINE const T* operator[](int64_t row) const {
    return reinterpret_cast<const T*>(RowAddress(x_, row, row_bytes_));
  }

  // For single numbers the loop is so short that the processor runs far enough ahead itself.
  // Padding asks for row 0, since an address without memory is looked up anew each time.
  JSPARSE_INLINE void PrefetchRow(int64_t row) const {
    if constexpr (kBytes > sizeof(T)) {
      const uintptr_t address = RowAddress(x_, Max<int64_t>(row, 0), row_bytes_);
      Prefetch(address, kBytes);
      if (may_straddle_) Prefetch(address + last_byte_, 1);
    }
  }

 private:
  const T* x_;
  int64_t row_bytes_, last_byte_;
  bool may_straddle_;
};

// Not inlined into its dispatch, where the inner loop would be short of registers.
template <int kLanes, int kVectors, bool kIsRounded, typename T, typename Index>
__attribute__((noinline)) void SumColumns(const RowSums<T, Index> sums, Range rows, Range columns,
                                          Destination out) {
  using Real = Accumulator<T>;
  constexpr int64_t kBytes = kLanes * kVectors * sizeof(T);
  const GatheredColumns<kBytes, T> x(sums, columns);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    ColumnSum<kLanes, kVectors, Real> sum;
    sum.last = columns.size() - kLanes;
    const Range entries = sums.row_offsets.Entries(row);
    const Index* const upcoming =
        sums.sources + Min(RowsAhead(kBytes, kVectorBytes), sums.row_offsets.entries - entries.end);
    const auto add = [&](int64_t k, Real weight) JSPARSE_INLINED {
      x.PrefetchRow(upcoming[k]);
      if (__builtin_expect(InRange(sums.sources[k], sums.x_rows), true)) {
        sum.template Add<kIsRounded>(weight, x[sums.sources[k]]);
      }
    };
    if (sums.row_offsets.IsLong(entries)) {
      sum.AddPieces(sums, entries, columns.begin);
    } else if (sums.weights) {
      for (int64_t k = entries.begin; k < entries.end; ++k) add(k, sums.weights[k]);
    } else {
      for (int64_t k = entries.begin; k < entries.end; ++k) add(k, 1);
    }
    sum.StoreTo(out, (row - rows.begin) * out.stride + columns.begin);
  }
  if (out.is_streamed) FinishStreaming();
}

// A matrix times a vector, whose rows are often so short that any work a row shows.
template <typename Real, typename Index>
__attribute__((noinline)) void SumNumbers(const RowSums<Real, Index> sums, Range rows, Real* out) {
  const auto term = [&](int64_t k) JSPARSE_INLINED {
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

template <typename T, typename Index>
void SumAllColumns(const RowSums<T, Index>& sums, Range rows, Destination out) {
  if constexpr (std::is_floating_point_v<T>) {
    if (out.stride == 1 && sums.weights && !out.is_bfloat16 && !sums.is_rounded) {
      return SumNumbers(sums, rows, static_cast<T*>(out.data));
    }
  }
  ForEachTileOfColumns<T, kMaxVectors>(sums.width, [&](auto lanes, auto vectors, Range columns) {
    constexpr int kLanes = decltype(lanes)::value, kVectors = decltype(vectors)::value;
    if constexpr (std::is_same_v<T, float>) {
      if (sums.is_rounded) return SumColumns<kLanes, kVectors, true>(sums, rows, columns, out);
    }
    SumColumns<kLanes, kVectors, false>(sums, rows, columns, out);
  });
}

}  // namespace
}  // namespace jsparse
