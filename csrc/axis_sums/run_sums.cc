// The row sums of a prepared matrix, which need only its offsets. `kernels/axis_sums` defines the
// result.
#include "products/row_tasks.h"
#include "shared/compressed.h"

namespace jsparse {
namespace {

ffi::Error RunSums(ffi::ThreadPool pool, Buffer offsets, Buffer values, Output sums) {
  if (!AreInt32({offsets}) || Rows(offsets) != Rows(*sums) + 1) return CorruptRows();
  const RowOffsets runs{Data<int32_t>(offsets), Rows(*sums), Rows(values), kLongRow};
  const RowTasks tasks(runs, /*width=*/1, /*cost_per_row=*/8);
  return DispatchFloat(values, [&](auto value) {
    using T = decltype(value);
    DispatchIsa([&](auto loops) {
      ParallelFor(pool, tasks.count(), [&](int64_t task, int64_t) {
        loops.SumRuns(runs, Data<T>(values), tasks[task], Data<Accumulator<T>>(*sums));
      });
    });
    return ffi::Error::Success();
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_run_sums, RunSums,
                BindThreadPool()
                    .Arg<Buffer>()  // offsets
                    .Arg<Buffer>()  // values
                    .Ret<Buffer>());

}  // namespace jsparse
