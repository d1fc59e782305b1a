// Both gradients of a product from one pass over its compressed columns, which gathers each row of
// the cotangent once. `kernels/products/gradients.py` defines the result.
#include "products/panels.h"
#include "shared/compressed.h"
#include "shared/pages.h"

namespace jsparse {
namespace {

// Row r of `sums` goes to `of_x`. Each of its entries gets the product of its row of the cotangent
// with row r of `x`, in `dots`.
template <typename Real>
void SumAndDot(ffi::ThreadPool& pool, Scratch& scratch, const RowSums<Real, int32_t>& whole,
               const Real* x, Destination of_x, Real* dots) {
  const std::vector<Piece> pieces = FindPieces(whole.row_offsets);
  of_x.is_streamed = whole.row_offsets.rows * whole.width * sizeof(Real) >= kFewestStreamedBytes;
  ForEachPanel(pool, scratch, whole, [&](const RowSums<Real, int32_t>& sums, Range columns) {
    const auto dots_from = [&](int64_t row) {
      return Dots<Real>{x + row * whole.width + columns.begin, whole.width, dots,
                        columns.begin > 0};
    };
    DispatchIsa([&](auto loops) {
      ForEachPiece(pool, sums, pieces, [&](const Piece& piece, const auto& one_row, auto out) {
        loops.SumAndDotRows(one_row, {0, 1}, out, dots_from(piece.row));
      });
      const RowTasks tasks(sums.row_offsets, sums.width, /*cost_per_row=*/2);
      ParallelFor(pool, tasks.count(), [&](int64_t task, int64_t) {
        const Range rows = tasks[task];
        loops.SumAndDotRows(sums, rows, of_x.At<Real>(rows.begin, columns.begin),
                            dots_from(rows.begin));
      });
    });
  });
}

template <typename Real>
void MoveToSlots(ffi::ThreadPool& pool, const Real* dots, const int32_t* slots, int64_t entries,
                 int64_t capacity, Real* out) {
  constexpr int64_t kAhead = 32;
  ChunkPerWorker(pool, entries).ForEach(pool, [=](int64_t, Range range) {
    for (int64_t k = range.begin; k < range.end; ++k) {
      PrefetchRow<Use::kWrite>(out, slots[Min(k + kAhead, entries - 1)], sizeof(Real));
      if (InRange(slots[k], capacity)) out[slots[k]] = dots[k];
    }
  });
}

template <typename Real>
void BothGradients(ffi::ThreadPool& pool, Scratch& scratch, const RowSumOperands& operands,
                   Buffer x, Buffer of_weights, Buffer of_x) {
  const RowSums<Real, int32_t> sums = operands.Typed<Real, int32_t>();
  const int64_t capacity = sums.row_offsets.entries;
  const int64_t entries = sums.row_offsets.Entries(sums.row_offsets.rows - 1).end;
  if (entries < capacity) FillWithZeros(pool, of_weights);
  Real* const dots = sums.slots ? scratch.Take<Real>(capacity) : Data<Real>(of_weights);
  SumAndDot(pool, scratch, sums, Data<Real>(x), DestinationIn(of_x), dots);
  if (sums.slots) MoveToSlots(pool, dots, sums.slots, entries, capacity, Data<Real>(of_weights));
}

ffi::Error Gradients(ffi::ThreadPool pool, Buffer offsets, Buffer sources, Buffer slots,
                     Buffer weights, Buffer cotangent, Output partials, int64_t piece_length,
                     Buffer x, Output of_weights, Output of_x) {
  const RowSumOperands operands{offsets,   sources,   slots,       weights,
                                cotangent, *partials, piece_length};
  if (!operands.HasRoomForPieces() || Rows(x) == 0 || Rows(offsets) != Rows(x) + 1 ||
      !AreInt32({sources})) {
    return CorruptRows();
  }
  AskForHugePages({*of_weights, *of_x});
  return WithScratch([&](Scratch& scratch) {
    const auto run = x.element_type() == ffi::F64 ? BothGradients<double> : BothGradients<float>;
    run(pool, scratch, operands, x, *of_weights, *of_x);
    return ffi::Error::Success();
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_spmm_gradients, Gradients,
                BindRowSums(BindThreadPool())
                    .Arg<Buffer>()  // x
                    .Ret<Buffer>()  // the gradient of the weights
                    .Ret<Buffer>()  // the gradient of x
);

}  // namespace jsparse
