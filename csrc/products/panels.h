// Sums all compressed rows, a panel of columns at a time.
//
// When the rows of `x` are each read many times, but do not all fit in the cache, it pays to copy a
// few columns of each side by side, which do fit. No sum changes by that.
#pragma once

#include "products/row_tasks.h"
#include "shared/scratch.h"

namespace jsparse {

// The columns of a panel, or all of them if copying does not pay.
inline int64_t PanelWidth(int64_t entries, int64_t x_rows, int64_t width, int64_t element_bytes) {
  // A core of a recent server can count on 32 MB, which the entries and the result also go through.
  const int64_t kMostBytes = int64_t{K[3]} << 20;
  constexpr int64_t kFewestReads = 8;
  const int64_t lines = kMostBytes / (x_rows * kCacheLine);
  const bool fits = x_rows * width * element_bytes <= kMostBytes * K[4] / 10;
  if (fits || lines == 0 || entries < kFewestReads * x_rows) return width;
  return Min(width, lines * kCacheLine / element_bytes);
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

// The same sums, with the weights in the order of the entries. Fetching them in the inner loop,
// among the rows of `x`, takes several times as long.
template <typename T, typename Index>
RowSums<T, Index> WithWeightsInOrder(ffi::ThreadPool& pool, Scratch& scratch,
                                     RowSums<T, Index> sums) {
  if (sums.weights && sums.slots) {
    const int64_t entries = sums.row_offsets.entries;
    Accumulator<T>* const weights = scratch.Take<Accumulator<T>>(entries);
    Chunks{entries, NumTasks(entries, 1)}.ForEach(pool, [=](int64_t, Range range) {
      const RowSums<T, Index> own = sums;
      for (int64_t k = range.begin; k < range.end; ++k) weights[k] = own.Weight(k);
    });
    sums.weights = weights;
  }
  sums.slots = nullptr;
  return sums;
}

// Calls `run(sums, columns)` for each panel, with sums whose `x` is just those columns.
template <typename T, typename Index, typename Run>
void ForEachPanel(ffi::ThreadPool& pool, Scratch& scratch, const RowSums<T, Index>& sums,
                  const Run& run) {
  const int64_t width = PanelWidth(sums.row_offsets.entries, sums.x_rows, sums.width, sizeof(T));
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
void SumAllRows(ffi::ThreadPool& pool, Scratch& scratch, const RowSums<T, Index>& given,
                Destination out, const Finish& finish) {
  const std::vector<Piece> pieces = FindPieces(given.row_offsets);
  const RowSums<T, Index> whole = WithWeightsInOrder(pool, scratch, given);
  out.is_streamed = K[5] && whole.row_offsets.rows * whole.width * sizeof(T) >= kFewestStreamedBytes;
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
