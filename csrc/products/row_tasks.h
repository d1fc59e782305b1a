// Spreads the sums of compressed rows over threads, by entries rather than by rows.
#pragma once

#include "shared/loops.h"
#include "shared/parallel.h"

namespace jsparse {

// Tasks for `items` that each touch one row of `width`.
inline int64_t NumTasks(int64_t items, int64_t width) {
  constexpr int64_t kWidthPerOperation = 8;
  return Max<int64_t>(1, Min(items, items * CeilDiv(width, kWidthPerOperation) / kWorkPerTask));
}

// One vectorised pass, which is quicker than searching for every piece.
inline bool MayHaveLongRows(const RowOffsets& row_offsets) {
  const uint32_t* const offsets = reinterpret_cast<const uint32_t*>(row_offsets.offsets);
  const uint32_t longest = Min<int64_t>(row_offsets.piece_length, INT32_MAX);
  int found = 0;
  for (int64_t row = 0; row < row_offsets.rows; ++row)
    found |= offsets[row + 1] - offsets[row] > longest;
  return found;
}

// Fills `sums.partials` for the long rows.
template <typename Loops, typename T, typename Index>
void SumPieces(ffi::ThreadPool& pool, Loops, const RowSums<T, Index>& sums) {
  if (!MayHaveLongRows(sums.row_offsets)) return;
  std::vector<std::pair<int64_t, Range>> pieces;
  for (int64_t piece = 0; piece < sums.row_offsets.NumPieces(); ++piece) {
    if (const Range entries = sums.row_offsets.Piece(piece); entries.size()) {
      pieces.emplace_back(piece, entries);
    }
  }
  const int64_t count = pieces.size();
  const int64_t tasks = NumTasks(count * sums.row_offsets.piece_length, sums.width);
  Chunks{count, Min(count, tasks)}.ForEach(pool, [&](int64_t, Range range) {
    for (int64_t i = range.begin; i < range.end; ++i) {
      const auto [piece, entries] = pieces[i];
      const int32_t offsets[] = {static_cast<int32_t>(entries.begin),
                                 static_cast<int32_t>(entries.end)};
      RowSums<T, Index> one_row = sums;
      one_row.row_offsets.offsets = offsets;
      Loops::SumRows(one_row, {0, 1}, {sums.partials + piece * sums.width, false});
    }
  });
}

// Runs of rows that take about equally long, when a row costs as much as `cost_per_row` entries.
class RowTasks {
 public:
  RowTasks(const RowOffsets& row_offsets, int64_t width, int64_t cost_per_row)
      : row_offsets_(row_offsets), cost_per_row_(cost_per_row) {
    const int64_t cost = row_offsets.entries + row_offsets.rows * cost_per_row;
    cost_per_task_ = CeilDiv(cost, NumTasks(cost, width));
    count_ = CeilDiv(cost, cost_per_task_);
  }

  int64_t count() const { return count_; }
  Range operator[](int64_t task) const { return {FirstRow(task), FirstRow(task + 1)}; }

 private:
  int64_t FirstRow(int64_t task) const {
    if (task == 0) return 0;
    if (task == count_) return row_offsets_.rows;
    return row_offsets_.FirstRowAt(task * cost_per_task_, cost_per_row_);
  }

  RowOffsets row_offsets_;
  int64_t cost_per_row_;
  int64_t cost_per_task_;
  int64_t count_;
};

}  // namespace jsparse
