// out[row[k]] += w[k] * x[col[k]] on compressed rows. `kernels/products/spmm.py` defines the
// result.
#pragma once

#include "products/sums.cuh"

namespace jsparse::cuda {

template <typename T, typename Index, int kLength>
struct StoreRows {
  static constexpr int kThreads = 128;
  using Real = Accumulator<T>;

  Summer<T, Index, kLength> summer;
  void* out;
  bool is_bfloat16;

  JSPARSE_DEVICE void Run() const {
    const RowOffsets& row_offsets = summer.sums.row_offsets;
    for (int64_t tile = blockIdx.y; tile < summer.NumTiles(); tile += gridDim.y) {
      const int64_t column = summer.FirstColumn(tile);
      summer.subwarp.ForEachRow(row_offsets.rows, [&](int64_t row) {
        const bool exists = row < row_offsets.rows;
        const auto sum = summer.SumRow(exists ? row_offsets.Entries(row) : Range{0, 0}, column);
        if (!exists || !summer.Owns(column)) return;
        const int64_t at = row * summer.sums.width + column;
        if (is_bfloat16) {
          Store(MakeVector<kLength>([&](int i) { return Narrow<BFloat16>(sum.at[i]); }),
                static_cast<BFloat16*>(out) + at);
        } else {
          Store(sum, static_cast<Real*>(out) + at);
        }
      });
    }
  }
};

template <typename T, typename Index, int kLength>
ffi::Error LaunchStoreRows(cudaStream_t stream, const Summer<T, Index, kLength>& summer,
                           Buffer out) {
  const StoreRows<T, Index, kLength> kernel{summer, out.untyped_data(),
                                            out.element_type() == ffi::BF16};
  return Launch(stream, kernel, {Rows(out) * summer.subwarp.size(), summer.NumTiles()});
}

inline ffi::Error Spmm(cudaStream_t stream, Buffer offsets, Buffer sources, Buffer slots,
                       Buffer weights, Buffer x, Output partials, int64_t piece_length,
                       Output out) {
  const RowSumOperands operands{offsets, sources, slots, weights, x, *partials, piece_length};
  return operands.Dispatch([&](const auto& sums) {
    return AfterPieces<8>(stream, sums, AddressBits(out->untyped_data()), [&](const auto& summer) {
      return LaunchStoreRows(stream, summer, *out);
    });
  });
}

}  // namespace jsparse::cuda
