// Tables that lie in a mapped file, and partly on the disk.
#pragma once

#include <algorithm>
#include <vector>

#include "shared/parallel.h"

#ifdef __linux__
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>
#endif

namespace jsparse {

#ifdef __linux__

// Whether reading a few of these rows has to wait for the disk more than once.
template <typename Index>
bool AreOnDisk(Buffer table, const Index* ids, int64_t count) {
  constexpr uint32_t kSamples = 16;
  const auto waits = [] {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_majflt;
  };
  const int64_t before = waits(), row_bytes = table.size_bytes() / Rows(table);
  for (uint32_t i = 0; i < kSamples; ++i) {
    const int64_t row = ids[uint64_t{Scramble(i)} * count >> 32];
    if (InRange(row, Rows(table))) static_cast<void>(+Data<volatile char>(table)[row * row_bytes]);
  }
  return waits() > before + 1;
}

// A thread that meets a missing page waits for it alone, while a disk serves many at once. So if
// these rows are not in memory, this asks for all of their pages first. It changes no contents.
template <typename Index>
void ReadAheadFromDisk(ffi::ThreadPool& pool, Buffer table, const Index* ids, int64_t count) {
  constexpr int64_t kFewestBytes = 64 << 20, kFewestRows = 256;
  const int64_t bytes = table.size_bytes();
  if (bytes < kFewestBytes || count < kFewestRows || !AreOnDisk(table, ids, count)) return;
  const uintptr_t page = getpagesize(), row_bytes = bytes / Rows(table);
  const auto start = reinterpret_cast<uintptr_t>(table.untyped_data());
  std::vector<uintptr_t> pages;
  for (int64_t k = 0; k < count; ++k) {
    if (!InRange(ids[k], Rows(table))) continue;
    const uintptr_t row = start + ids[k] * row_bytes;
    for (uintptr_t at = row & -page; at < row + row_bytes; at += page) pages.push_back(at);
  }
  std::sort(pages.begin(), pages.end());
  const int64_t size = std::unique(pages.begin(), pages.end()) - pages.begin();
  Chunks{size, NumWorkers(pool, size / kFewestRows)}.ForEach(pool, [&](int64_t, Range range) {
    for (int64_t i = range.begin; i < range.end; ++i) {
      madvise(reinterpret_cast<void*>(pages[i]), page, MADV_WILLNEED);
    }
  });
}

#else

template <typename Index>
void ReadAheadFromDisk(ffi::ThreadPool&, Buffer, const Index*, int64_t) {}

#endif

}  // namespace jsparse
