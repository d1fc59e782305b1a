// out[row[k]] += w[k] * x[col[k]] on compressed rows. `kernels/products/spmm.py` defines the
// result.
#include "products/panels.h"
#include "shared/disk.h"
#include "shared/pages.h"

namespace jsparse {
namespace {

ffi::Error Spmm(ffi::ThreadPool pool, Buffer offsets, Buffer sources, Buffer slots, Buffer weights,
                Buffer x, Output partials, int64_t piece_length, Output out, bool is_rounded) {
  AskForHugePages({*out});
  const RowSumOperands operands{offsets, sources, slots, weights, x, *partials, piece_length};
  return operands.Dispatch([&](auto sums) {
    sums.is_rounded = is_rounded;
    return WithScratch([&](Scratch& scratch) {
      ReadAheadFromDisk(pool, x, sums.sources, Rows(sources));
      SumAllRows(pool, scratch, sums, DestinationIn(*out), [](Range) {});
      return ffi::Error::Success();
    });
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_spmm, Spmm, BindSpmm(BindThreadPool()).Attr<bool>("is_rounded"));

}  // namespace jsparse
