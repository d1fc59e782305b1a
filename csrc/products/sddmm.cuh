// out[k] = dot(a[row[k]], b[col[k]]). `kernels/products/sddmm.py` defines the result.
#pragma once

#include "shared/subwarp.cuh"

namespace jsparse::cuda {

// Each lane reads the ids and writes the result of one entry, so both are coalesced. Its subwarp
// multiplies its lanes' entries together, a few at a time.
template <typename A, typename B, typename Index, int kLength>
struct DotRows {
  static constexpr int kThreads = 128;
  using Real = Accumulator<B>;

  RowDots<A, B, Index> dots;
  Subwarp subwarp;  // Of one way.

  JSPARSE_DEVICE void Run() const {
    const int lane = LaneInWarp();
    for (int64_t k = ThreadInGrid(); k - lane < dots.entries; k += ThreadsInGrid()) {
      const bool exists = k < dots.entries;
      const Index row = exists ? dots.Row(k) : -1, col = exists ? dots.Col(k) : -1;
      const bool is_entry = InRange(row, dots.a_rows) && InRange(col, dots.b_rows);
      // Padding multiplies the first rows, for nobody, so that no load has a condition.
      const Real dot = DotOfOwnRows(is_entry ? row : 0, is_entry ? col : 0);
      if (exists) dots.out[k] = is_entry ? dot : 0;
    }
  }

 private:
  JSPARSE_DEVICE Real DotOfOwnRows(Index own_row, Index own_col) const {
    Real own_dot = 0;
    for (int first = 0; first < subwarp.size(); first += kLoadsInFlight) {
      const A* a[kLoadsInFlight];
      const B* b[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        a[i] = dots.a + subwarp.From(first + i, own_row) * dots.width;
        b[i] = dots.b + subwarp.From(first + i, own_col) * dots.width;
      }
      Real sums[kLoadsInFlight] = {};
#pragma unroll 1
      for (int64_t at = subwarp.Lane() * kLength; at < dots.width; at += subwarp.size() * kLength) {
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i) {
          const auto left = Load<kLength>(a[i] + at), right = Load<kLength>(b[i] + at);
#pragma unroll
          for (int j = 0; j < kLength; ++j) sums[i] += left.at[j] * right.at[j];
        }
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const Real dot = subwarp.SumOverColumns(sums[i]);
        if (subwarp.Lane() == first + i) own_dot = dot;
      }
    }
    return own_dot;
  }
};

// It holds two rows for each load, which would spill with fewer registers.
template <typename A, typename B, typename Index, int kLength>
constexpr int kResidentThreads<DotRows<A, B, Index, kLength>> = 768;

template <typename A, typename B, typename Index>
ffi::Error LaunchDotRows(cudaStream_t stream, const RowDots<A, B, Index>& dots) {
  return DispatchLength<B>(dots.width, AddressBits(dots.a, dots.b), [&](auto length) {
    constexpr int kLength = decltype(length)::value;
    // A subwarp that spans a cache line loads as well as a larger one, and shuffles less.
    constexpr int64_t kLineBytes = 128;
    const int bits = LaneBits(Min<int64_t>(dots.width, kLineBytes / sizeof(B)) / kLength);
    return Launch(stream, DotRows<A, B, Index, kLength>{dots, {bits, bits}}, {dots.entries});
  });
}

inline ffi::Error Sddmm(cudaStream_t stream, Buffer a, Buffer b, Buffer rows, Buffer cols,
                        Output out) {
  return DispatchRowDots(a, b, rows, cols, *out,
                         [&](const auto& dots) { return LaunchDotRows(stream, dots); });
}

}  // namespace jsparse::cuda
