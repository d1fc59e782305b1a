// Spreads the sums of compressed rows over threads, by entries rather than by rows.
#pragma once

#include "shared/loops.h"
#include "shared/parallel.h"

namespace jsparse {

// A row with more entries than this is summed in pieces. `kernels/products/spmm.py` has it too.
constexpr int64_t kLongRow = 1024;

// Tasks for `items` that each touch one row of `width`.
inline int64_t NumTasks(int64_t items, int64_t width) {
  constexpr int64_t kWidthPerOperation = 8;
  return Max<int64_t>(1, Min(items, items * CeilDiv(width, kWidthPerOperation) / kWorkPerTask));
}

inline Destination DestinationIn(Buffer out) {
  return {out.untyped_data(), Width(out), out.element_type() == ffi::BF16};
}

// A long row's share of one block of entries; see `row_sums.h`.
struct Piece {
  int64_t number, row;
  Range entries;
};

inline std::vector<Piece> FindPieces(const RowOffsets& row_offsets) {
  constexpr int64_t kRowsAtOnce = 64;
  const uint32_t* const offsets = reinterpret_cast<const uint32_t*>(row_offsets.offsets);
  const int64_t length = row_offsets.piece_length;
  const uint32_t longest = Min<int64_t>(length, INT32_MAX);
  std::vector<Piece> pieces;
  int64_t covered = 0;  // False offsets may give the same entries to many rows.
  for (int64_t first = 0; first < row_offsets.rows; first += kRowsAtOnce) {
    const int64_t end = Min(first + kRowsAtOnce, row_offsets.rows);
    if (offsets[end] - offsets[first] <= longest) continue;
    int has_long_rows = 0;
    for (int64_t row = first; row < end; ++row) {
      has_long_rows |= offsets[row + 1] - offsets[row] > longest;
    }
    for (int64_t row = first; has_long_rows && row < end; ++row) {
      const Range entries = row_offsets.Entries(row);
      if (!row_offsets.IsLong(entries) || entries.begin < covered) continue;
      covered = entries.end;
      row_offsets.ForEachPiece(entries, [&](int64_t number) {
        const int64_t block = number / 2 * length;
        pieces.push_back({number, row, {Max(block, entries.begin), Min(block + length, covered)}});
      });
    }
  }
  return pieces;
}

// Calls `run(piece, sums, out)` with each piece as the only row of `sums`, and its partial sum.
template <typename T, typename Index, typename Run>
void ForEachPiece(ffi::ThreadPool& pool, const RowSums<T, Index>& sums,
                  const std::vector<Piece>& pieces, const Run& run) {
  const int64_t count = pieces.size();
  const int64_t tasks = NumTasks(count * sums.row_offsets.piece_length, sums.width);
  Chunks{count, Min(count, tasks)}.ForEach(pool, [&](int64_t, Range range) {
    for (int64_t i = range.begin; i < range.end; ++i) {
      const int32_t offsets[] = {static_cast<int32_t>(pieces[i].entries.begin),
                                 static_cast<int32_t>(pieces[i].entries.end)};
      RowSums<T, Index> one_row = sums;
      one_row.row_offsets.offsets = offsets;
      run(pieces[i], one_row,
          Destination{sums.partials + pieces[i].number * sums.width, sums.width});
    }
  });
}

// Fills `sums.partials` for the long rows.
template <typename Loops, typename T, typename Index>
void SumPieces(ffi::ThreadPool& pool, Loops, const RowSums<T, Index>& sums,
               const std::vector<Piece>& pieces) {
  ForEachPiece(pool, sums, pieces, [](const Piece&, const auto& one_row, Destination out) {
    Loops::SumRows(one_row, {0, 1}, out);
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
