// Huge pages for large results.
#pragma once

#include <initializer_list>

#include "../common/operands.h"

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

}  // namespace jsparse
