// Sorts slots by 32-bit keys with CUB, in scratch memory that XLA planned.
//
// A handler that allocated memory at run time could not be part of a CUDA graph.
#pragma once

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "launch.cuh"

namespace jsparse::cuda {

constexpr int kSlotThreads = 256;

template <typename KeyOf>
struct WriteKeys {
  static constexpr int kThreads = kSlotThreads;

  KeyOf key_of;
  int64_t count;
  bool is_first_sort;
  int32_t* slots;
  uint32_t* keys;

  JSPARSE_DEVICE void Run() const {
    ForEachIndex(count, [&](int64_t i) {
      if (is_first_sort) slots[i] = i;
      keys[i] = key_of(is_first_sort ? i : slots[i]);
    });
  }
};

// `sort_scratch` in `group.py` sizes the scratch: four arrays of an item a slot, and room for CUB.
class SlotSorter {
 public:
  SlotSorter(cudaStream_t stream, int count, Buffer scratch)
      : stream_(stream),
        count_(count),
        stride_(CeilDiv(count, kItemsPerAlignment) * kItemsPerAlignment),
        scratch_(Data<uint32_t>(scratch)),
        spare_bytes_(scratch.size_bytes() - 4 * stride_ * sizeof(uint32_t)),
        keys_(scratch_, scratch_ + stride_),
        slots_(Data<int32_t>(scratch) + 2 * stride_, Data<int32_t>(scratch) + 3 * stride_) {}

  // Sorts stably by the low `bits` of `key_of(slot)`, starting from the last sort's order.
  template <typename KeyOf>
  ffi::Error SortBy(int bits, const KeyOf& key_of) {
    if (spare_bytes_ <= 0) return TooLittleScratch();
    const WriteKeys<KeyOf> kernel{key_of, count_, !has_sorted_, slots_.Current(), keys_.Current()};
    JSPARSE_TRY(Launch(stream_, kernel, {count_}));
    has_sorted_ = true;
    if (bits == 0) return ffi::Error::Success();
    return RunCub([&](void* memory, size_t& bytes) {
      return cub::DeviceRadixSort::SortPairs(memory, bytes, keys_, slots_, count_, 0, bits,
                                             stream_);
    });
  }

  const uint32_t* keys() { return keys_.Current(); }
  const int32_t* slots() { return slots_.Current(); }

  // An array of an item a slot, which is free until the next sort.
  int32_t* spare() { return slots_.Alternate(); }

  ffi::Error ReplaceWithRunningSums(int32_t* items) {
    return RunCub([&](void* memory, size_t& bytes) {
      return cub::DeviceScan::InclusiveSum(memory, bytes, items, items, count_, stream_);
    });
  }

 private:
  static constexpr int64_t kItemsPerAlignment = 64;

  static ffi::Error TooLittleScratch() {
    return ffi::Error::InvalidArgument("jsparse: too little scratch memory for the sort");
  }

  // Given no memory, CUB only says how much it needs.
  template <typename Call>
  ffi::Error RunCub(Call&& call) {
    size_t bytes = 0;
    JSPARSE_TRY(Checked(call(nullptr, bytes)));
    if (static_cast<int64_t>(bytes) > spare_bytes_) return TooLittleScratch();
    return Checked(call(scratch_ + 4 * stride_, bytes));
  }

  cudaStream_t stream_;
  int count_;
  int64_t stride_;
  uint32_t* scratch_;
  int64_t spare_bytes_;
  cub::DoubleBuffer<uint32_t> keys_;
  cub::DoubleBuffer<int32_t> slots_;
  bool has_sorted_ = false;
};

}  // namespace jsparse::cuda
