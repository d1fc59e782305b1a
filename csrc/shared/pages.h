// The first touch of a large result, whose page faults can cost more than its arithmetic.
#pragma once

#include <algorithm>
#include <cstring>
#include <initializer_list>

#include "shared/parallel.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace jsparse {

constexpr size_t kHugePage = 1 << 21;

// Gives the system advice on the huge pages that lie wholly in this memory.
inline void Advise([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes,
                   [[maybe_unused]] int advice) {
#ifdef __linux__
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (address + bytes) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, advice);
#endif
}

#ifdef __linux__
constexpr int kUseHugePages = MADV_HUGEPAGE, kMayTakeBack = MADV_FREE;
constexpr int kMoveToHugePages = 25;  // MADV_COLLAPSE, which older headers and kernels lack.
#else
constexpr int kUseHugePages = 0, kMayTakeBack = 0, kMoveToHugePages = 0;
#endif

// Large buffers come fresh from the system on every call, and faulting them in one small page at
// a time can take longer than the work. This changes no contents.
inline void AskForHugePages(std::initializer_list<Buffer> buffers) {
  for (const Buffer& x : buffers) Advise(x.untyped_data(), x.size_bytes(), kUseHugePages);
}

inline void FillWithZeros(ffi::ThreadPool& pool, Buffer buffer) {
  constexpr int64_t kBytesPerTask = 1 << 20;
  AskForHugePages({buffer});
  const int64_t bytes = buffer.size_bytes();
  Chunks{bytes, NumWorkers(pool, bytes / kBytesPerTask)}.ForEach(pool, [&](int64_t, Range range) {
    std::fill_n(Data<char>(buffer) + range.begin, range.size(), 0);
  });
}

// Zeroes the rows from `first_row` on. A fresh page holds zeros already, and takes no memory until
// it is written, so only the blocks that hold something else are.
inline void ClearPadding(ffi::ThreadPool& pool, Buffer buffer, int64_t first_row) {
  constexpr int64_t kBytesPerTask = 1 << 20;
  constexpr int64_t kBlock = 4096;
  static constexpr char kZeros[kBlock] = {};
  const int64_t rows = buffer.dimensions()[0];
  if (first_row >= rows) return;
  const int64_t row_bytes = buffer.size_bytes() / rows;
  const int64_t bytes = (rows - first_row) * row_bytes;
  char* const padding = Data<char>(buffer) + first_row * row_bytes;
  Chunks{bytes, NumWorkers(pool, bytes / kBytesPerTask)}.ForEach(pool, [&](int64_t, Range range) {
    for (int64_t begin = range.begin; begin < range.end; begin += kBlock) {
      const int64_t size = std::min(kBlock, range.end - begin);
      if (std::memcmp(padding + begin, kZeros, size) != 0) std::fill_n(padding + begin, size, 0);
    }
  });
}

}  // namespace jsparse
