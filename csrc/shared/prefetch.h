// Asking for memory ahead of its use. Addresses are integers, since they may come from an index
// that is out of range.
#pragma once

#include "shared/numbers.h"

namespace jsparse {

constexpr int64_t kCacheLine = 64;

// A line that is to be written is also taken from the other cores' caches, which a store would
// otherwise wait for.
enum class Use { kRead, kWrite };

template <Use kUse = Use::kRead>
JSPARSE_INLINE void Prefetch(uintptr_t address, int64_t bytes = 1) {
  for (int64_t offset = 0; offset < bytes; offset += kCacheLine) {
#ifdef __x86_64__
    if constexpr (kUse == Use::kWrite) {  // The builtin makes this a read, unless a flag allows it.
      asm volatile("prefetchw (%0)" : : "r"(address + offset));
      continue;
    }
#endif
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset), kUse == Use::kWrite);
  }
  asm volatile("");  // GCC drops the calls of a function that only prefetches.
}

JSPARSE_INLINE uintptr_t RowAddress(const void* data, int64_t row, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(data) + static_cast<uintptr_t>(row) * bytes;
}

// Whether a row of this size may end in one more cache line than it fills.
JSPARSE_INLINE bool MayStraddle(int64_t bytes) {
  return bytes % kCacheLine != 0 && (bytes > kCacheLine || (bytes & (bytes - 1)) != 0);
}

// Prefetches row `row` of an array whose rows take `bytes` each.
template <Use kUse = Use::kRead>
JSPARSE_INLINE void PrefetchRow(const void* data, int64_t row, int64_t bytes) {
  const uintptr_t address = RowAddress(data, row, bytes);
  Prefetch<kUse>(address, bytes);
  if (MayStraddle(bytes)) Prefetch<kUse>(address + bytes - 1);
}

}  // namespace jsparse
