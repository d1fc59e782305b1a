// out[k] = dot(a[row[k]], b[col[k]]). `kernels/products/sddmm.py` defines the result.
#include "products/row_tasks.h"

namespace jsparse {
namespace {

ffi::Error Sddmm(ffi::ThreadPool pool, Buffer a, Buffer b, Buffer rows, Buffer cols, Output out) {
  return DispatchRowDots(a, b, rows, cols, *out, [&](const auto& dots) {
    if (dots.a_rows == 0 || dots.b_rows == 0 || dots.width == 0) {
      return ffi::Error::InvalidArgument("jsparse: an operand of sddmm is empty");
    }
    const Chunks chunks{dots.entries, NumTasks(dots.entries, dots.width)};
    DispatchIsa([&](auto loops) {
      chunks.ForEach(pool, [&](int64_t, Range entries) { loops.DotRows(dots, entries); });
    });
    return ffi::Error::Success();
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_sddmm, Sddmm, BindSddmm(BindThreadPool()));

}  // namespace jsparse
