// As much of CUDA as the kernels use, for an ordinary C++ compiler. `threads.h` runs the threads.
#pragma once

#include <cstring>

#include "threads.h"

#define __global__
#define __device__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define CUDART_VERSION 0

using cudaStream_t = struct Stream*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };

inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }

enum { cudaDevAttrMultiProcessorCount, cudaLaunchAttributeCooperative };

inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, int, int) { return *value = 9, cudaSuccess; }
inline cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t) {
  return std::memset(data, value, bytes), cudaSuccess;
}

struct cudaLaunchAttribute {
  int id;
  struct {
    int cooperative;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

template <typename Operands>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Operands),
                               const Operands& operands) {
  static_assert(sizeof(Operands) <= 4096, "a kernel's parameters must fit in 4 KB");
  const dim3 grid = config->gridDim, block = config->blockDim;
  const bool is_valid = grid.x > 0 && grid.y > 0 && grid.y < 65536 && grid.z == 1 && block.x > 0 &&
                        block.x <= Operands::kThreads && block.x % emulator::kWarp == 0 &&
                        config->dynamicSmemBytes <= emulator::kSharedBytes;
  if (!is_valid) return cudaErrorInvalidValue;
  emulator::is_cooperative = config->numAttrs > 0 && config->attrs->val.cooperative;
  emulator::RunGrid(grid, block, config->dynamicSmemBytes, [&] { kernel(operands); });
  return cudaSuccess;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline void atomicAdd(unsigned* sum, unsigned term) { *sum += term; }

// Each of these takes its caller's line, by which lanes that went different ways are caught.

inline void __syncthreads(int line = __builtin_LINE()) { emulator::WaitForBlock(line); }
inline void __syncwarp(int line = __builtin_LINE()) { emulator::Exchange(~0u, 0, line); }

template <typename T>
T __shfl_sync(unsigned mask, T value, int lane, int width, int line = __builtin_LINE()) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  const int first = threadIdx.x % emulator::kWarp / width * width;
  memcpy(&value, &emulator::Exchange(mask, bits, line)[first + lane % width], sizeof(T));
  return value;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance, emulator::kWarp, line);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance, int line = __builtin_LINE()) {
  const unsigned lane = threadIdx.x % emulator::kWarp;
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance, emulator::kWarp, line);
}

inline unsigned __ballot_sync(unsigned mask, bool value, int line = __builtin_LINE()) {
  const uint64_t* const values = emulator::Exchange(mask, value, line);
  unsigned lanes = 0;
  for (int lane = 0; lane < emulator::kWarp; ++lane) lanes |= values[lane] << lane;
  return lanes;
}

inline bool __any_sync(unsigned mask, bool value, int line = __builtin_LINE()) {
  const uint64_t* const values = emulator::Exchange(mask, value, line);
  return *std::max_element(values, values + emulator::kWarp);
}

inline int __reduce_max_sync(unsigned mask, int value, int line = __builtin_LINE()) {
  const auto* values = reinterpret_cast<const int64_t*>(emulator::Exchange(mask, value, line));
  return *std::max_element(values, values + emulator::kWarp);
}
