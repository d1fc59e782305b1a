// Returns false, and reads none of its operands. `kernels/gate` says why.
#include "shared/operands.h"

namespace jsparse {
namespace {

ffi::Error Gate(ffi::RemainingArgs, Output gate) {
  *Data<bool>(*gate) = false;
  return ffi::Error::Success();
}

}  // namespace

JSPARSE_HANDLER(jsparse_gate, Gate, ffi::Ffi::Bind().RemainingArgs().Ret<Buffer>());

}  // namespace jsparse
