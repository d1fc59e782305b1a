#pragma once

#include <cuda_runtime.h>

#include <numeric>

namespace cub {

struct DeviceScan {
  template <typename T>
  static cudaError_t InclusiveSum(void* memory, size_t& bytes, const T* items, T* sums, int count,
                                  cudaStream_t) {
    if (!memory) return bytes = count / 16 + 1024, cudaSuccess;
    memset(memory, emulator::kRubbish, bytes);
    std::partial_sum(items, items + count, sums);
    return cudaSuccess;
  }
};

}  // namespace cub
