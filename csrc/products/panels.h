// Sums all compressed rows, a panel of columns at a time.
//
// When the rows of `x` are each read many times, but do not all fit in the cache, it pays to copy a
// few columns of each side by side, which do fit. No sum changes by that.
#pragma once

#include "products/row_tasks.h"
#include "shared/scratch.h"

namespace jsparse {

// Whether a few rows of `x` take many of the reads, so that the cache serves those by itself.
template <typename T, typename Index>
bool HasHotSources(const RowSums<T, Index>& sums) {
  constexpr uint32_t kSamples = 1024;
  std::vector<Index> sample(kSamples);
  for (uint32_t i = 0; i < kSamples; ++i) {
    sample[i] = sums.sources[uint64_t{Scramble(i)} * sums.row_offsets.entries >> 32];
  }
  std::sort(sample.begin(), sample.end());
  return sample.end() - std::unique(sample.begin(), sample.end()) > kSamples / 8;
}

// The columns of a panel, or all of them if copying does not pay.
template <typename T, typename Index>
int64_t PanelWidth(const RowSums<T, Index>& sums) {
  if (kIsQuantized<T>) return sums.width;  // Their columns cannot be cut apart.
  // A core of a recent server can count on 32 MB, which the entries and the result also go through.
  constexpr int64_t kPanelBytes = 14 << 20, kCachedBytes = 21 << 20, kFewestReads = 8;
  const int64_t bytes = sums.x_rows * sums.width * sizeof(T);
  if (bytes <= kCachedBytes || sums.row_offsets.entries < kFewestReads * sums.x_rows) {
    return sums.width;
  }
  const int64_t lines = kPanelBytes / (sums.x_rows * kCacheLine);
  if (lines == 0 || (bytes <= 3 * kCachedBytes && HasHotSources(sums))) return sums.width;
  return Min<int64_t>(sums.width, lines * kCacheLine / sizeof(T));
}

template <typename T>
void CopyColumns(ffi::ThreadPool& pool, const T* x, int64_t rows, int64_t width, Range columns,
                 T* panel) {
  constexpr int64_t kRowsAhead = 16, kLine = kCacheLine / sizeof(T);
  Chunks{rows, NumTasks(rows, columns.size())}.ForEach(pool, [=](int64_t, Range range) {
    const int64_t size = columns.size();
    for (int64_t row = range.begin; row < range.end; ++row) {
      Prefetch(RowAddress(x + columns.begin, row + kRowsAhead, width * sizeof(T)),
               size * sizeof(T) + 1);
      const T* const from = x + row * width + columns.begin;
      int64_t i = 0;
      for (; i + kLine <= size; i += kLine) memcpy(panel + row * size + i, from + i, kCacheLine);
      for (; i < size; ++i) panel[row * size + i] = from[i];
    }
  });
}

// Calls `run(sums, columns)` for each panel, with sums whose `x` is just those columns.
template <typename T, typename Index, typename Run>
void ForEachPanel(ffi::ThreadPool& pool, Scratch& scratch, const RowSums<T, Index>& sums,
                  const Run& run) {
  const int64_t width = PanelWidth(sums);
  if (width == sums.width) return run(sums, Range{0, width});
  T* const panel = scratch.Take<T>(sums.x_rows * width);
  for (int64_t first = 0; first < sums.width; first += width) {
    const Range columns{first, Min(first + width, sums.width)};
    CopyColumns(pool, sums.x, sums.x_rows, sums.width, columns, panel);
    RowSums<T, Index> part = sums;
    part.x = panel, part.width = columns.size();
    run(part, columns);
  }
}

// Writes every row's sum to `out`, and calls `finish(rows)` on the thread that completes some rows.
template <typename T, typename Index, typename Finish>
void SumAllRows(ffi::ThreadPool& pool, Scratch& scratch, const RowSums<T, Index>& whole,
                Destination out, const Finish& finish) {
  const std::vector<Piece> pieces = FindPieces(whole.row_offsets);
  out.is_streamed = whole.row_offsets.rows * whole.width * sizeof(T) >= kFewestStreamedBytes;
  ForEachPanel(pool, scratch, whole, [&](const RowSums<T, Index>& sums, Range columns) {
    DispatchIsa([&](auto loops) {
      SumPieces(pool, loops, sums, pieces);
      const RowTasks tasks(sums.row_offsets, sums.width, /*cost_per_row=*/1);
      ParallelFor(pool, tasks.count(), [&](int64_t task, int64_t) {
        const Range rows = tasks[task];
        loops.SumRows(sums, rows, out.At<Accumulator<T>>(rows.begin, columns.begin));
        if (columns.end == whole.width) finish(rows);
      });
    });
  });
}

}  // namespace jsparse
