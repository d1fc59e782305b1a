// Sets the marks of some rows, in place. `kernels/mark` defines the result.
#include "shared/operands.h"
#include "shared/prefetch.h"

namespace jsparse {
namespace {

// One thread does it all: frequent rows would make several fight over their cache lines.
ffi::Error Mark(Buffer, Buffer rows, Output marks) {
  return DispatchIndex(rows, [&](auto index) {
    constexpr int64_t kAhead = 64;
    const auto* const ids = Data<decltype(index)>(rows);
    bool* const marked = Data<bool>(*marks);
    const int64_t count = Rows(rows), height = Rows(*marks);
    for (int64_t k = 0; k < count; ++k) {
      Prefetch<Use::kWrite>(
          RowAddress(marked, Max<int64_t>(ids[Min(k + kAhead, count - 1)], 0), 1));
      if (InRange(ids[k], height)) marked[ids[k]] = true;
    }
    return ffi::Error::Success();
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_mark, Mark,
                ffi::Ffi::Bind()
                    .Arg<Buffer>()  // marks, which the result aliases
                    .Arg<Buffer>()  // rows
                    .Ret<Buffer>());

}  // namespace jsparse
