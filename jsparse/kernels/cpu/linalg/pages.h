// The first touch of a large result, whose page faults can cost more than its arithmetic.
#pragma once

#include <sys/mman.h>

#include "../parallel.h"

namespace jsparse {

// Asks for huge pages, as NumPy does for its arrays. It is only advice, so a refusal is harmless.
inline void PreferHugePages([[maybe_unused]] Buffer buffer) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(buffer.untyped_data());
  const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (address + buffer.size_bytes()) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

inline void FillWithZeros(ffi::ThreadPool& pool, Buffer buffer) {
  constexpr int64_t kBytesPerTask = 1 << 20;
  PreferHugePages(buffer);
  const int64_t bytes = buffer.size_bytes();
  Chunks{bytes, NumWorkers(pool, bytes / kBytesPerTask)}.ForEach(pool, [&](int64_t, Range range) {
    std::fill_n(Data<char>(buffer) + range.begin, range.size(), 0);
  });
}

}  // namespace jsparse
