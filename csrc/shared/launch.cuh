// Starts kernels. A kernel is a struct of operands with a `Run` method, which every thread calls.
//
// Kernels stride over their work, so no result depends on the size of the grid.
#pragma once

#include <cooperative_groups.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <string>

#include "shared/operands.h"

#define JSPARSE_DEVICE __device__ __forceinline__

#define JSPARSE_TRY(expression) \
  if (ffi::Error failure = (expression); failure.failure()) return failure

namespace jsparse::cuda {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffff;
// Several waves on the largest card. More would cost time when most blocks find nothing to do.
constexpr int64_t kMostBlocks = 8192;
// How many threads must fit on a multiprocessor. Left to aim for more, nvcc saves registers by
// waiting for one load before it starts the next.
template <typename Kernel>
constexpr int kResidentThreads = 1024;
// Independent loads that a lane starts before it uses the first.
constexpr int kLoadsInFlight = 4;
// What every card gives a block without being asked.
constexpr size_t kMostSharedBytes = 48 * 1024;

extern __shared__ __align__(16) char shared_memory[];

inline ffi::Error Checked(cudaError_t status) {
  if (status == cudaSuccess) return ffi::Error::Success();
  return ffi::Error::Internal(std::string("jsparse: CUDA failed: ") + cudaGetErrorString(status) +
                              ". implementation='xla' does without the CUDA kernels.");
}

template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, kResidentThreads<Kernel> / Kernel::kThreads)
    Run(const __grid_constant__ Kernel kernel) {
  kernel.Run();
}

struct Grid {
  int64_t threads;  // How many could be kept busy.
  int64_t column_tiles = 1;
  size_t shared_bytes = 0;
};

inline cudaLaunchConfig_t Configure(cudaStream_t stream, Grid grid, int block_threads) {
  cudaLaunchConfig_t config{};
  config.gridDim.x = Min(CeilDiv(grid.threads, block_threads), kMostBlocks);
  config.gridDim.y = Min(grid.column_tiles, kMostBlocks);
  config.gridDim.z = 1;
  config.blockDim = dim3(block_threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  return config;
}

template <typename Kernel>
ffi::Error Launch(cudaStream_t stream, const Kernel& kernel, Grid grid,
                  int block_threads = Kernel::kThreads) {
  const cudaLaunchConfig_t config = Configure(stream, grid, block_threads);
  return Checked(cudaLaunchKernelEx(&config, Run<Kernel>, kernel));
}

// For a kernel that calls `SyncGrid`. All its blocks run at once, each on its own multiprocessor.
template <typename Kernel>
ffi::Error LaunchTogether(cudaStream_t stream, const Kernel& kernel, Grid grid) {
  int device, multiprocessors;
  JSPARSE_TRY(Checked(cudaGetDevice(&device)));
  JSPARSE_TRY(
      Checked(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device)));
  cudaLaunchConfig_t config = Configure(stream, grid, Kernel::kThreads);
  config.gridDim.x = Min<unsigned>(config.gridDim.x, multiprocessors);
  cudaLaunchAttribute together{};
  together.id = cudaLaunchAttributeCooperative;
  together.val.cooperative = 1;
  config.attrs = &together;
  config.numAttrs = 1;
  return Checked(cudaLaunchKernelEx(&config, Run<Kernel>, kernel));
}

// Waits for every thread of the grid, and makes what they wrote visible.
JSPARSE_DEVICE void SyncGrid() { cooperative_groups::this_grid().sync(); }

JSPARSE_DEVICE int LaneInWarp() { return threadIdx.x % kWarp; }
JSPARSE_DEVICE int WarpInBlock() { return threadIdx.x / kWarp; }
JSPARSE_DEVICE int64_t ThreadInGrid() { return blockIdx.x * blockDim.x + threadIdx.x; }
JSPARSE_DEVICE int64_t ThreadsInGrid() { return gridDim.x * blockDim.x; }

// Calls `visit(i)` on one thread for each i below `count`.
template <typename Visit>
JSPARSE_DEVICE void ForEachIndex(int64_t count, Visit&& visit) {
  for (int64_t i = ThreadInGrid(); i < count; i += ThreadsInGrid()) visit(i);
}

}  // namespace jsparse::cuda
