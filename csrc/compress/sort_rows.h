// Compresses slots that are in no order.
#pragma once

#include "group/share_sort.h"

namespace jsparse {

// Fills the rows' offsets, and calls `place(position, slot)` for each entry. `row_of(slot)` is
// unsigned, and out of range for padding. Returns the number of entries.
template <typename RowOf, typename Place>
int64_t SortByRow(ffi::ThreadPool& pool, Scratch& scratch, const Shares& shares, int64_t slots,
                  int64_t num_rows, const RowOf& row_of, int32_t* offsets, const Place& shared) {
  const auto finish = [&](const SortedShare share) {
    const Place place = shared;  // A copy, which its own stores cannot alias.
    // Each row's length is counted where its offset will be, which takes no branch.
    std::fill(offsets + share.keys.begin, offsets + share.keys.end, 0);
    const int64_t size = share.positions.size();
    InBatches(
        {0, size}, [&](int64_t i) { return share.Key(i); }, [=](int64_t row) { ++offsets[row]; });
    for (int64_t i = 0; i < size; ++i) place(share.positions.begin + i, share.Tag(i));
    std::exclusive_scan(offsets + share.keys.begin, offsets + share.keys.end,
                        offsets + share.keys.begin, static_cast<int32_t>(share.positions.begin));
  };
  const auto own = [](int64_t slot) { return slot; };
  const int64_t entries = SortInShares(pool, scratch, shares, slots, row_of, own, slots, finish);
  std::fill(offsets + shares[shares.count() - 1].end, offsets + num_rows + 1, entries);
  return entries;
}

}  // namespace jsparse
