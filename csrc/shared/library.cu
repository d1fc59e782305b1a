// The CUDA kernels' entry points. It is one translation unit, because parsing XLA's headers for
// each architecture is much of the time that the build takes.
#include "compress/compress.cuh"
#include "group/group.cuh"
#include "products/sddmm.cuh"
#include "products/spmm.cuh"
#include "row_update/row_update.cuh"

namespace jsparse::cuda {

inline auto BindStream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

// The sorts take their working memory from XLA, as a last result.
inline auto BindCompressOnStream() { return BindCompress(BindStream()).Ret<Buffer>(); }
inline auto BindGroupOnStream() { return BindGroup(BindStream()).Ret<Buffer>(); }

// Its terms come sorted: then the sorted ids, and the count of distinct ones.
inline auto BindRowUpdate() {
  return BindRule(BindRowSums(BindStream()).Arg<Buffer>().Arg<Buffer>());
}

// Each only queues work on XLA's stream, in XLA's buffers, so each can be part of a CUDA graph.
#define JSPARSE_CUDA_HANDLER(name, function, binding) \
  JSPARSE_HANDLER(name, function, binding, {ffi::Traits::kCmdBufferCompatible})

JSPARSE_CUDA_HANDLER(jsparse_compress, Compress, BindCompressOnStream());
JSPARSE_CUDA_HANDLER(jsparse_group, Group, BindGroupOnStream());
JSPARSE_CUDA_HANDLER(jsparse_row_update, RowUpdate, BindRowUpdate());
JSPARSE_CUDA_HANDLER(jsparse_sddmm, Sddmm, BindSddmm(BindStream()));
JSPARSE_CUDA_HANDLER(jsparse_spmm, Spmm, BindSpmm(BindStream()));

JSPARSE_EXPORT const char* jsparse_description() {
  static const std::string description = "CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
                                         std::to_string(CUDART_VERSION % 1000 / 10);
  return description.c_str();
}

}  // namespace jsparse::cuda
