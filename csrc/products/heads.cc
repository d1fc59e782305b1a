// spmm and sddmm with a weight for each slot and head. `kernels/products/heads.py` defines the
// results.
#include "products/heads.h"

#include "products/row_tasks.h"
#include "shared/compressed.h"
#include "shared/pages.h"

namespace jsparse {
namespace {

template <typename Real>
void SumAllRowsByHead(ffi::ThreadPool& pool, const RowSums<Real, int32_t>& sums, int64_t heads,
                      Real* out) {
  DispatchIsa([&](auto loops) {
    ForEachPiece(pool, sums, FindPieces(sums.row_offsets),
                 [&](const Piece&, const auto& one_row, Destination partial) {
                   SumRowsByHead(loops, one_row, heads, {0, 1}, static_cast<Real*>(partial.data));
                 });
    const RowTasks tasks(sums.row_offsets, sums.width, /*cost_per_row=*/1);
    ParallelFor(pool, tasks.count(), [&](int64_t task, int64_t) {
      const Range rows = tasks[task];
      SumRowsByHead(loops, sums, heads, rows, out + rows.begin * sums.width);
    });
  });
}

ffi::Error SpmmByHead(ffi::ThreadPool pool, Buffer offsets, Buffer sources, Buffer slots,
                      Buffer weights, Buffer x, Output partials, int64_t piece_length, Output out) {
  const RowSumOperands operands{offsets, sources, slots, weights, x, *partials, piece_length};
  if (!operands.HasRoomForPieces() || !AreInt32({offsets, sources, slots}) ||
      Rows(offsets) != Rows(*out) + 1 || Rows(weights) != Rows(sources)) {
    return CorruptRows();
  }
  AskForHugePages({*out});
  return DispatchReal(x, [&](auto real) {
    using Real = decltype(real);
    SumAllRowsByHead(pool, operands.Typed<Real, int32_t>(), Width(weights), Data<Real>(*out));
  });
}

ffi::Error SddmmByHead(ffi::ThreadPool pool, Buffer a, Buffer b, Buffer rows, Buffer cols,
                       Output out) {
  if (!AreInt32({rows, cols})) return CorruptRows();
  AskForHugePages({*out});
  return DispatchReal(b, [&](auto real) {
    using Real = decltype(real);
    const RowDots<Real, Real, int32_t> dots{
        Data<Real>(a), Data<Real>(b), Data<int32_t>(rows), Data<int32_t>(cols), Rows(a),
        Rows(b),       Width(b),      Rows(*out),          Data<Real>(*out)};
    DispatchIsa([&](auto loops) {
      Chunks{dots.entries, NumTasks(dots.entries, dots.width)}.ForEach(
          pool, [&](int64_t, Range entries) { DotRowsByHead(loops, dots, Width(*out), entries); });
    });
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_spmm_by_head, SpmmByHead, BindSpmm(BindThreadPool()));
JSPARSE_HANDLER(jsparse_sddmm_by_head, SddmmByHead, BindSddmm(BindThreadPool()));

}  // namespace jsparse
