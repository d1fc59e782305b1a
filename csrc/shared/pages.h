// The first touch of a large result, whose page faults can cost more than its arithmetic.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "shared/parallel.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace jsparse {

// Large buffers come fresh from the system on every call, and faulting them in one small page at
// a time can take longer than the work. This is only advice, and changes no contents.
inline void AskForHugePages([[maybe_unused]] std::initializer_list<Buffer> buffers) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 1 << 21;
  for (const Buffer& buffer : buffers) {
    const auto address = reinterpret_cast<uintptr_t>(buffer.untyped_data());
    const uintptr_t begin = (address + kHugePage - 1) & -kHugePage;
    const uintptr_t end = (address + buffer.size_bytes()) & -kHugePage;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
#endif
}

inline void FillWithZeros(ffi::ThreadPool& pool, Buffer buffer) {
  constexpr int64_t kBytesPerTask = 1 << 20;
  AskForHugePages({buffer});
  const int64_t bytes = buffer.size_bytes();
  Chunks{bytes, NumWorkers(pool, bytes / kBytesPerTask)}.ForEach(pool, [&](int64_t, Range range) {
    std::fill_n(Data<char>(buffer) + range.begin, range.size(), 0);
  });
}

}  // namespace jsparse
