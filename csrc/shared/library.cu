// The CUDA kernels' entry points. It is one translation unit, because parsing XLA's headers for
// each architecture is much of the time that the build takes.
#include "compress/compress.cuh"
#include "group/group.cuh"
#include "products/sddmm.cuh"
#include "products/spmm.cuh"
#include "row_update/row_update.cuh"

namespace jsparse::cuda {

inline auto BindStream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

// Each only queues work on XLA's stream, in XLA's buffers, so each can be part of a CUDA graph.
#define JSPARSE_CUDA_HANDLER(name, function, bind) \
  JSPARSE_HANDLER(name, function, bind(BindStream()), {ffi::Traits::kCmdBufferCompatible})

JSPARSE_CUDA_HANDLER(jsparse_compress, Compress, BindCompress);
JSPARSE_CUDA_HANDLER(jsparse_group, Group, BindGroup);
JSPARSE_CUDA_HANDLER(jsparse_row_update, RowUpdate, BindRowUpdate);
JSPARSE_CUDA_HANDLER(jsparse_sddmm, Sddmm, BindSddmm);
JSPARSE_CUDA_HANDLER(jsparse_spmm, Spmm, BindSpmm);

JSPARSE_EXPORT const char* jsparse_description() {
  static const std::string description = "CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
                                         std::to_string(CUDART_VERSION % 1000 / 10);
  return description.c_str();
}

}  // namespace jsparse::cuda
