// Weighted sums of gathered rows, and how that work is cut up. Shared by the CPU and CUDA kernels.
//
// The entries are divided into blocks of `piece_length`. A row with more entries than that is
// "long": its share of each block is summed apart, and those partial sums are added in order. The
// cuts depend on the data alone, so the result does not depend on who sums what.
#pragma once

#include "shared/numbers.h"

namespace jsparse {

struct Range {
  int64_t begin;
  int64_t end;

  JSPARSE_INLINE int64_t size() const { return end - begin; }
};

// Row r owns the entries from offsets[r] up to offsets[r + 1]. Offsets are never trusted.
struct RowOffsets {
  const int32_t* offsets;
  int64_t rows;
  int64_t entries;
  int64_t piece_length;

  JSPARSE_INLINE Range Entries(int64_t row) const {
    const int64_t end = Min<int64_t>(static_cast<uint32_t>(offsets[row + 1]), entries);
    return {Min<int64_t>(static_cast<uint32_t>(offsets[row]), end), end};
  }

  JSPARSE_INLINE bool IsLong(Range row) const { return row.size() > piece_length; }

  // The first row r for which offsets[r] + r * cost_per_row reaches `cost`.
  JSPARSE_INLINE int64_t FirstRowAt(int64_t cost, int64_t cost_per_row) const {
    int64_t low = 0, high = rows;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (offsets[middle] + middle * cost_per_row < cost) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  // A block meets at most two long rows: one that holds its first entry, and one that starts
  // later. Their shares are the pieces 2 * block and 2 * block + 1.
  JSPARSE_INLINE int64_t NumPieces() const { return 2 * CeilDiv(entries, piece_length); }

  // The entries of a piece. Empty when there is no such long row.
  JSPARSE_INLINE Range Piece(int64_t piece) const {
    const int64_t first = piece / 2 * piece_length;
    const int64_t end = Min(first + piece_length, entries);
    const bool starts_later = piece % 2;
    const int64_t row = FirstRowAt(starts_later ? end : first + 1, 0) - 1;
    if (row < 0) return {0, 0};
    const Range whole = Entries(row);
    if (!IsLong(whole) || starts_later != (whole.begin > first)) return {0, 0};
    const int64_t begin = Max(whole.begin, first);
    return {begin, Max(begin, Min(whole.end, end))};
  }

  // Calls `visit(piece)` for each piece of a long row, in order.
  template <typename Visit>
  JSPARSE_INLINE void ForEachPiece(Range row, Visit&& visit) const {
    int64_t block = row.begin / piece_length;
    visit(2 * block + (row.begin > block * piece_length));
    while (++block * piece_length < row.end) visit(2 * block);
  }
};

// Row r of the result is the sum over its entries k of weights[slots[k]] * x[sources[k]].
template <typename T, typename Index>
struct RowSums {
  RowOffsets row_offsets;
  const Index* sources;
  const int32_t* slots;           // Null: entry k has slot k.
  const Accumulator<T>* weights;  // Null: all ones.
  const T* x;
  int64_t x_rows;
  int64_t width;
  Accumulator<T>* partials;  // [row_offsets.NumPieces(), width]
  bool is_rounded = false;   // Whether a float32 `x` is read as bfloat16. Only the CPU can.

  JSPARSE_INLINE Accumulator<T> Weight(int64_t entry) const {
    if (!weights) return 1;
    if (!slots) return weights[entry];
    return InRange(slots[entry], row_offsets.entries) ? weights[slots[entry]] : 0;
  }
};

// out[k] = dot(a[rows[k]], b[cols[k]]), or zero when an index is out of range.
template <typename A, typename B, typename Index>
struct RowDots {
  const A* a;
  const B* b;
  const Index* rows;  // Null: entry k reads row k. Likewise for `cols`.
  const Index* cols;
  int64_t a_rows;
  int64_t b_rows;
  int64_t width;
  int64_t entries;
  Accumulator<B>* out;

  JSPARSE_INLINE int64_t Row(int64_t entry) const { return rows ? rows[entry] : entry; }
  JSPARSE_INLINE int64_t Col(int64_t entry) const { return cols ? cols[entry] : entry; }
};

}  // namespace jsparse
