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
    sources = scratch.Take<Index>(terms.slots);
    weights = terms.weights ? scratch.Take<Real>(terms.slots) : nullptr;

    // Without weights a slot is only its source, so that goes through the sort in its place.
    const Index* const carried = terms.weights ? nullptr : terms.sources;
    const uint64_t largest_tag = carried ? terms.num_values : terms.slots;
    const auto tag_of = [carried, largest_tag](int64_t slot) {
      return carried ? Min<uint64_t>(carried[slot], largest_tag) : slot;
    };
    std::vector<SortedShare> sorted(shares.count());
    std::vector<int64_t> runs_before(shares.count() + 1);
    entries = SortInShares(pool, scratch, shares, terms.slots, id_of, tag_of, largest_tag,
                           [&](const SortedShare& share) {
                             PlaceTerms(share, terms);
                             sorted[share.number] = share;
                             runs_before[share.number + 1] = CountRuns(share);
                           });
    std::partial_sum(runs_before.begin(), runs_before.end(), runs_before.begin());
    count = runs_before.back();
    ids = scratch.Take<int64_t>(Min(terms.slots, height));
    offsets = scratch.Take<int32_t>(Min(terms.slots, height) + 1);
    ParallelFor(pool, shares.count(),
                [&](int64_t share, int64_t) { PlaceRuns(sorted[share], runs_before[share]); });
    offsets[count] = entries;
  }

  int64_t count, entries;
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

  static int64_t CountRuns(const SortedShare share) {
    int64_t runs = share.positions.size() > 0;
    for (int64_t i = 1; i < share.positions.size(); ++i) runs += share.Key(i) != share.Key(i - 1);
    return runs;
  }

  // Without a branch: the next run is overwritten until it begins. So it stops at the last run.
  void PlaceRuns(const SortedShare share, int64_t run) const {
    int64_t end = share.positions.size(), previous = -1;
    while (end > 1 && share.Key(end - 1) == share.Key(end - 2)) --end;
    int32_t position = share.positions.begin;
    InBatches(
        {0, end}, [&](int64_t i) { return share.Key(i); },
        [&, ids = ids, offsets = offsets](int64_t id) {
          ids[run] = id;
          offsets[run] = position++;
          run += std::exchange(previous, id) != id;
        });
  }
};

}  // namespace jsparse
