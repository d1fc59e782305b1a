// Turns (row, column) pairs into compressed rows. `kernels/compress` defines the result.
#pragma once

#include "group/sorter.cuh"

namespace jsparse::cuda {

// Drops the padding, and sorts what is left only if its rows are out of order. Bags seldom are.
template <typename Index>
struct OrderEntries {
  static constexpr int kThreads = kChunkThreads;

  struct Pair {
    Index row, col;
  };

  Sorter sorter;
  const Index* rows;
  const Index* cols;
  int64_t num_slots, num_rows, num_cols;
  int row_bits;
  int32_t* offsets;
  Index* sources;
  int32_t* slots;

  JSPARSE_DEVICE void Run() const {
    const int64_t entries = DropPadding();
    SyncGrid();
    const SortItem* items = sorter.items();
    if (IsOutOfOrder(entries)) {
      items = sorter.Sort(entries, row_bits).items();
      WriteSorted(items, entries);
    }
    // A search for each row costs the same however many of them are empty.
    ForEachIndex(num_rows + 1, [&](int64_t row) { offsets[row] = FirstAt(row, items, entries); });
  }

 private:
  JSPARSE_DEVICE int64_t DropPadding() const {
    const auto load = [&](int64_t slot) { return Pair{rows[slot], cols[slot]}; };
    const auto holds_entry = [&](Pair pair) {
      return InRange(pair.row, num_rows) && InRange(pair.col, num_cols);
    };
    int64_t own = 0;
    ForEachInChunk(num_slots, load, [&](int64_t, Pair pair, bool exists) {
      own += Vote::On(exists && holds_entry(pair)).Count();
    });
    const Tally tally = AddUpWarps(own, sorter.block_sums());
    int64_t before = tally.before;
    ForEachInChunk(num_slots, load, [&](int64_t slot, Pair pair, bool exists) {
      const bool is_entry = exists && holds_entry(pair);
      const Vote entries = Vote::On(is_entry);
      const int64_t at = before + entries.CountBefore();
      before += entries.Count();
      if (exists && slot >= tally.total) sources[slot] = slots[slot] = -1;
      if (!is_entry) return;
      sorter.items()[at] = {static_cast<uint32_t>(pair.row), static_cast<int32_t>(slot)};
      sources[at] = pair.col;
      slots[at] = slot;
    });
    return tally.total;
  }

  JSPARSE_DEVICE bool IsOutOfOrder(int64_t entries) const {
    const SortItem* const items = sorter.items();
    bool descends = false;
    ForEachInChunk(
        entries, [&](int64_t i) { return items[Max<int64_t>(i - 1, 0)].key > items[i].key; },
        [&](int64_t, bool is_descent, bool) { descends |= is_descent; });
    return AddUpWarps(Vote::On(descends).Count(), sorter.block_sums()).total > 0;
  }

  JSPARSE_DEVICE void WriteSorted(const SortItem* items, int64_t entries) const {
    struct Entry {
      int32_t slot;
      Index col;
    };
    ForEachInChunk(
        entries, [&](int64_t i) { return Entry{items[i].slot, cols[items[i].slot]}; },
        [&](int64_t i, Entry entry, bool exists) {
          if (!exists) return;
          sources[i] = entry.col;
          slots[i] = entry.slot;
        });
  }

  // The position of the first item whose row is at least `row`.
  JSPARSE_DEVICE static uint32_t FirstAt(uint32_t row, const SortItem* items, uint32_t entries) {
    uint32_t low = 0, high = entries;
    while (low < high) {
      const uint32_t middle = (low + high) / 2;
      if (items[middle].key < row) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

inline ffi::Error Compress(cudaStream_t stream, Buffer rows, Buffer cols, Output offsets,
                           Output sources, Output slots, int64_t num_cols, Output scratch) {
  const int64_t num_slots = Rows(rows), num_rows = Rows(*offsets) - 1;
  if (num_rows > UINT32_MAX) {
    return ffi::Error::InvalidArgument(
        "jsparse: the CUDA kernels take fewer than 2**32 rows. Use implementation='xla'.");
  }
  return DispatchIndex(rows, [&](auto index) {
    using Index = decltype(index);
    const Sorter sorter(num_slots, *scratch);
    const OrderEntries<Index> kernel{sorter,
                                     Data<Index>(rows),
                                     Data<Index>(cols),
                                     num_slots,
                                     num_rows,
                                     num_cols,
                                     BitsNeeded(Max<int64_t>(num_rows - 1, 0)),
                                     Data<int32_t>(*offsets),
                                     Data<Index>(*sources),
                                     Data<int32_t>(*slots)};
    return sorter.Launch(stream, kernel);
  });
}

}  // namespace jsparse::cuda
