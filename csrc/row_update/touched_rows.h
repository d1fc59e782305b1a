// A gradient's terms, grouped by the row of the table that they belong to.
#pragma once

#include "group/share_sort.h"

namespace jsparse {

// Slot k adds weights[k] * values[sources[k]] to row ids[k].
template <typename Index, typename Real>
struct Terms {
  const Index* ids;
  const Index* sources;  // Null: slot k reads row k.
  const Real* weights;   // Null: all ones.
  int64_t slots, num_values;
};

// The distinct ids in order, with the terms of each as compressed rows.
template <typename Index, typename Real>
class TouchedRows {
 public:
  TouchedRows(ffi::ThreadPool& pool, Scratch& scratch, const Terms<Index, Real>& terms,
              int64_t height) {
    using Key = std::make_unsigned_t<Index>;
    const auto id_of = [ids = terms.ids](int64_t slot) { return static_cast<Key>(ids[slot]); };
    const Shares shares(pool, terms.slots, height, id_of);
    const int64_t room = terms.slots + shares.count();
    ids = scratch.Take<int64_t>(room);
    offsets = scratch.Take<int32_t>(room);
    sources = scratch.Take<Index>(terms.slots);
    weights = terms.weights ? scratch.Take<Real>(terms.slots) : nullptr;

    // Without weights a slot is only its source, so that goes through the sort in its place.
    const Index* const carried = terms.weights ? nullptr : terms.sources;
    const uint64_t largest_tag = carried ? terms.num_values : terms.slots;
    const auto tag_of = [carried, largest_tag](int64_t slot) {
      return carried ? Min<uint64_t>(carried[slot], largest_tag) : slot;
    };
    std::vector<Range> runs(shares.count());
    entries = SortInShares(pool, scratch, shares, terms.slots, id_of, tag_of, largest_tag,
                           [&](const SortedShare& share) {
                             PlaceTerms(share, terms);
                             runs[share.number] = FindRuns(share);
                           });
    for (const Range own : runs) {
      std::memmove(ids + count, ids + own.begin, own.size() * sizeof(*ids));
      std::memmove(offsets + count, offsets + own.begin, own.size() * sizeof(*offsets));
      count += own.size();
    }
    offsets[count] = entries;
  }

  int64_t count = 0, entries;
  int64_t* ids;
  int32_t* offsets;
  Index* sources;
  Real* weights;

 private:
  void PlaceTerms(const SortedShare share, const Terms<Index, Real> terms) const {
    const int64_t first = share.positions.begin, size = share.positions.size();
    Index* __restrict const to = sources + first;
    for (int64_t i = 0; i < size; ++i) to[i] = share.Tag(i);
    if (!terms.weights) return;
    for (int64_t i = 0; i < size; ++i) weights[first + i] = terms.weights[to[i]];
    for (int64_t i = 0; i < size && terms.sources; ++i) to[i] = terms.sources[to[i]];
  }

  // Writes the share's ids and offsets beyond any that the earlier shares can have.
  Range FindRuns(const SortedShare share) const {
    const int64_t first = share.positions.begin + share.number;
    int64_t run = first, previous = -1;
    // Without a branch: the next run is overwritten until it begins.
    int32_t position = share.positions.begin;
    InBatches(
        {0, share.positions.size()}, [&](int64_t i) { return share.Key(i); },
        [&, ids = ids, offsets = offsets](int64_t id) {
          ids[run] = id;
          offsets[run] = position++;
          run += std::exchange(previous, id) != id;
        });
    return {first, run};
  }
};

}  // namespace jsparse
