// The softmax over each row's slots, and its derivative, both in place. `kernels/softmax/kernel.py`
// defines the results.
#include "softmax/softmax.h"

#include "products/row_tasks.h"
#include "shared/scratch.h"

namespace jsparse {
namespace {

template <typename Real>
void ZeroPadding(Scratch& scratch, const RowSoftmax<Real>& softmax) {
  const Compressed& matrix = softmax.matrix;
  if (matrix.entries() == matrix.num_slots) return;
  bool* const is_entry = scratch.Take<bool>(matrix.num_slots);
  std::fill_n(is_entry, matrix.num_slots, false);
  for (int64_t k = 0; k < matrix.entries(); ++k) is_entry[matrix.Slot(k)] = true;
  for (int64_t slot = 0; slot < matrix.num_slots; ++slot) {
    if (!is_entry[slot]) std::fill_n(softmax.data + slot * softmax.heads, softmax.heads, 0);
  }
}

ffi::Error Softmax(ffi::ThreadPool pool, Buffer offsets, Buffer sources, Buffer slots, Buffer,
                   Buffer weights, Output data, int64_t num_cols) {
  const auto matrix = Compressed::Checked(pool, offsets, sources, slots, num_cols, Rows(*data));
  if (!matrix) return CorruptRows();
  return WithScratch([&](Scratch& scratch) {
    return DispatchReal(*data, [&](auto real) {
      using Real = decltype(real);
      const RowSoftmax<Real> softmax{*matrix, Width(*data), Data<Real>(*data), Data<Real>(weights)};
      constexpr int64_t kOperationsPerScore = 8;
      const RowTasks tasks(matrix->Offsets(), kOperationsPerScore * softmax.heads, 1);
      DispatchIsa([&](auto loops) {
        ParallelFor(pool, tasks.count(),
                    [&](int64_t task, int64_t) { NormalizeRows(loops, softmax, tasks[task]); });
      });
      ZeroPadding(scratch, softmax);
    });
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_softmax, Softmax,
                BindCompressed(BindThreadPool())
                    .Arg<Buffer>()  // the scores or their tangents, which the result aliases
                    .Arg<Buffer>()  // for tangents, the weights
                    .Ret<Buffer>()
                    .Attr<int64_t>("num_cols"));

}  // namespace jsparse
