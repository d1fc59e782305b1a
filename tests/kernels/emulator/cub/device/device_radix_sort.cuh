// What CUB promises of its radix sort, and no more: it overwrites both buffers and its memory.
#pragma once

#include <cuda_runtime.h>

#include <numeric>
#include <vector>

namespace cub {

template <typename T>
struct DoubleBuffer {
  DoubleBuffer(T* current, T* alternate) : buffers{current, alternate} {}
  T* Current() { return buffers[selector]; }
  T* Alternate() { return buffers[selector ^ 1]; }

  T* buffers[2];
  int selector = 0;
};

struct DeviceRadixSort {
  template <typename Key, typename Value>
  static cudaError_t SortPairs(void* memory, size_t& bytes, DoubleBuffer<Key>& keys,
                               DoubleBuffer<Value>& values, int count, int begin_bit, int end_bit,
                               cudaStream_t) {
    if (begin_bit != 0 || end_bit <= 0 || end_bit > int{8 * sizeof(Key)}) {
      return cudaErrorInvalidValue;
    }
    if (!memory) return bytes = count + 16 * 1024, cudaSuccess;
    memset(memory, emulator::kRubbish, bytes);
    const auto digits = [&](int i) { return keys.Current()[i] % (uint64_t{1} << end_bit); };
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](int a, int b) { return digits(a) < digits(b); });
    Permute(order, keys);
    Permute(order, values);
    return cudaSuccess;
  }

  template <typename T>
  static void Permute(const std::vector<int>& order, DoubleBuffer<T>& items) {
    for (size_t i = 0; i < order.size(); ++i) items.Alternate()[i] = items.Current()[order[i]];
    memset(items.Current(), emulator::kRubbish, order.size() * sizeof(T));
    items.selector ^= 1;
  }
};

}  // namespace cub
