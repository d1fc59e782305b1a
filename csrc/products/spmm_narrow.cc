// spmm for rows of a few numbers, where sorting the entries would cost more than the product.
//
// Each chunk of entries is added into its own copies of the result, which are then summed in
// order. Consecutive entries go to different copies, so that a hot row is no chain of dependent
// additions. The shape of `copies`, [chunks, copies_per_chunk, stride], sets both counts.
#include <algorithm>

#include "shared/loops.h"
#include "shared/pages.h"

namespace jsparse {
namespace {

template <typename T, typename Index>
struct Scatter {
  const Accumulator<T>* weights;  // Null: all ones.
  const T* x;
  const Index* rows;
  const Index* cols;  // Null: entry k reads row k.
  int64_t out_rows, x_rows;

  // `copies_per_chunk` is a power of two.
  template <int kWidth>
  void AddTo(Accumulator<T>* __restrict copies, int64_t copies_per_chunk, int64_t stride,
             Range entries) const {
    const Scatter self = *this;  // A copy, which the stores below cannot alias.
    std::fill_n(copies, copies_per_chunk * stride, 0);
    for (int64_t k = entries.begin; k < entries.end; ++k) {
      if (self.cols) {
        PrefetchRow(self.x, self.cols[Min(k + kMostRowsAhead, entries.end - 1)],
                    kWidth * sizeof(T));
      }
      const int64_t row = self.rows[k], col = self.cols ? self.cols[k] : k;
      if (!InRange(row, self.out_rows) || !InRange(col, self.x_rows)) continue;
      const Accumulator<T> weight = self.weights ? self.weights[k] : 1;
      Accumulator<T>* const to = copies + (k & (copies_per_chunk - 1)) * stride + row * kWidth;
      for (int i = 0; i < kWidth; ++i) to[i] += weight * Widen(self.x[col * kWidth + i]);
    }
  }
};

template <typename Real>
void SumCopies(ffi::ThreadPool& pool, const Real* copies, int64_t count, int64_t stride,
               int64_t size, Real* out) {
  Chunks{size, NumWorkers(pool, count * size / (8 * kWorkPerTask))}.ForEach(
      pool, [&](int64_t, Range range) {
        std::copy(copies + range.begin, copies + range.end, out + range.begin);
        for (int64_t copy = 1; copy < count; ++copy) {
          for (int64_t i = range.begin; i < range.end; ++i) out[i] += copies[copy * stride + i];
        }
      });
}

ffi::Error SpmmNarrow(ffi::ThreadPool pool, Buffer weights, Buffer x, Buffer rows, Buffer cols,
                      Output out, Output copies) {
  const int64_t width = Width(x), size = out->element_count();
  if (width > 4) return ffi::Error::InvalidArgument("jsparse: these rows are not narrow");
  AskForHugePages({*out, *copies});
  const int64_t chunks = copies->dimensions()[0], copies_per_chunk = copies->dimensions()[1];
  const int64_t stride = Max(size, copies->dimensions()[2]);
  return DispatchFloat(x, [&](auto value) {
    return DispatchIndex(rows, [&](auto index) {
      using T = decltype(value);
      using Index = decltype(index);
      using Real = Accumulator<T>;
      const Scatter<T, Index> scatter{Data<Real>(weights), Data<T>(x), Data<Index>(rows),
                                      Data<Index>(cols),   Rows(*out), Rows(x)};
      Real* const sums = Data<Real>(chunks * copies_per_chunk > 1 ? *copies : *out);
      Chunks{Rows(rows), chunks}.ForEach(pool, [&](int64_t chunk, Range entries) {
        Real* const own = sums + chunk * copies_per_chunk * stride;
        if (width == 1) scatter.template AddTo<1>(own, copies_per_chunk, stride, entries);
        if (width == 2) scatter.template AddTo<2>(own, copies_per_chunk, stride, entries);
        if (width == 3) scatter.template AddTo<3>(own, copies_per_chunk, stride, entries);
        if (width == 4) scatter.template AddTo<4>(own, copies_per_chunk, stride, entries);
      });
      if (chunks * copies_per_chunk > 1) {
        SumCopies(pool, sums, chunks * copies_per_chunk, stride, size, Data<Real>(*out));
      }
      return ffi::Error::Success();
    });
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_spmm_narrow, SpmmNarrow,
                BindThreadPool()
                    .Arg<Buffer>()  // weights
                    .Arg<Buffer>()  // x
                    .Arg<Buffer>()  // rows
                    .Arg<Buffer>()  // cols
                    .Ret<Buffer>()  // out
                    .Ret<Buffer>()  // copies
);

}  // namespace jsparse
