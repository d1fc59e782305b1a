// out[row[k]] += w[k] * x[col[k]] on compressed rows. `kernels/products/spmm.py` defines the
// result.
#include "products/row_tasks.h"
#include "shared/pages.h"

namespace jsparse {
namespace {

template <bool kIsRounded>
ffi::Error Spmm(ffi::ThreadPool pool, Buffer offsets, Buffer sources, Buffer slots, Buffer weights,
                Buffer x, Output partials, int64_t piece_length, Output out) {
  const bool is_bfloat16 = out->element_type() == ffi::BF16;
  const int64_t row_bytes = Width(*out) * ffi::ByteWidth(out->element_type());
  char* const out_bytes = Data<char>(*out);
  AskForHugePages({*out});
  const RowSumOperands operands{offsets, sources, slots, weights, x, *partials, piece_length};
  return operands.Dispatch([&](auto sums) {
    sums.is_rounded = kIsRounded;
    DispatchIsa([&](auto loops) {
      SumPieces(pool, loops, sums);
      const RowTasks tasks(sums.row_offsets, sums.width, /*cost_per_row=*/1);
      ParallelFor(pool, tasks.count(), [&](int64_t task, int64_t) {
        const Range rows = tasks[task];
        loops.SumRows(sums, rows, {out_bytes + rows.begin * row_bytes, is_bfloat16});
      });
    });
    return ffi::Error::Success();
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_spmm, Spmm<false>, BindSpmm(BindThreadPool()));
JSPARSE_HANDLER(jsparse_spmm_rounded, Spmm<true>, BindSpmm(BindThreadPool()));

}  // namespace jsparse
