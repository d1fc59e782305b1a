// Sorts coordinates and finds the runs of equal ones. `kernels/group` defines the result.
#include <numeric>

#include "group/bucket_sort.h"
#include "group/share_sort.h"
#include "shared/pages.h"

namespace jsparse {
namespace {

struct Groups {
  int32_t* order;
  int32_t* numbers;
  int32_t* starts;
  int32_t* count;
};

// Padding gets the key `bound`, so that it sorts last.
template <typename Index>
void SortIds(ffi::ThreadPool& pool, Scratch& scratch, const Keys<Index>& ids, int32_t* order,
             Index* sorted) {
  using Key = std::make_unsigned_t<Index>;
  const Key bound = ids.bounds[0];
  const auto key_of = [data = ids.data, bound](int64_t slot) {
    return Min<Key>(data[slot], bound);
  };
  const Shares shares(pool, ids.slots, bound + 1, key_of);
  const auto own = [](int64_t slot) { return slot; };
  SortInShares(pool, scratch, shares, ids.slots, key_of, own, ids.slots, [=](SortedShare share) {
    for (int64_t i = 0, at = share.positions.begin; at < share.positions.end; ++i, ++at) {
      order[at] = share.Tag(i);
      sorted[at] = InRange(share.Key(i), bound) ? share.Key(i) : -1;
    }
  });
}

// Whether they are a batch of ids, which each thread's cache can hold a share of.
template <typename Index>
bool AreFewIds(const Keys<Index>& keys) {
  constexpr int64_t kMostSlots = 1 << 19;
  return keys.columns == 1 && keys.slots <= kMostSlots && keys.bounds[0] < INT32_MAX;
}

template <int kColumns, typename Index>
void Sort(ffi::ThreadPool& pool, Scratch& scratch, const Keys<Index>& keys, int32_t* order,
          Index* sorted) {
  if (AreFewIds(keys)) return SortIds(pool, scratch, keys, order, sorted);
  uint64_t* const items = scratch.Take<uint64_t>(2 * keys.slots);
  if (BucketSorter<kColumns, Index>(pool, keys, items).Sort(order, sorted)) return;
  SlotSorter sorter(pool, keys.slots, items);
  for (const KeyWord& word : SplitIntoWords(keys, sorter.key_bits())) {
    sorter.SortBy(word.bits,
                  [keys, word](int64_t slot) { return word.Read(Known<kColumns>(keys), slot); });
  }
  sorter.chunks().ForEach(pool, [&](int64_t, Range range) {
    constexpr int64_t kLookAhead = 32;
    const Keys<Index> known = Known<kColumns>(keys);
    const SlotSorter own = sorter;
    for (int64_t i = range.begin; i < range.end; ++i) {
      __builtin_prefetch(known[own.Slot(Min(i + kLookAhead, range.end - 1))]);
      order[i] = own.Slot(i);
      known.CopyTo(own.Slot(i), sorted + i * known.columns);
    }
  });
}

template <int kColumns, typename Index>
void FindRuns(ffi::ThreadPool& pool, const Keys<Index>& sorted, Groups groups) {
  const int64_t entries = CountEntries(sorted);
  const Chunks chunks = ChunkPerWorker(pool, entries);
  std::vector<int32_t> runs_before(chunks.count + 1);
  chunks.ForEach(pool, [&](int64_t chunk, Range range) {
    const Keys<Index> known = Known<kColumns>(sorted);
    int32_t runs = 0;
    for (int64_t i = range.begin; i < range.end; ++i) runs += known.StartsRun(i);
    runs_before[chunk + 1] = runs;
  });
  std::partial_sum(runs_before.begin(), runs_before.end(), runs_before.begin());
  chunks.ForEach(pool, [&](int64_t chunk, Range range) {
    const Keys<Index> known = Known<kColumns>(sorted);
    int32_t runs = runs_before[chunk];
    const int32_t last = runs_before[chunk + 1];
    int64_t i = range.begin;
    // Without a branch: the next run's start is overwritten until that run begins.
    for (; runs < last; ++i) {
      groups.starts[runs] = i;
      runs += known.StartsRun(i);
      groups.numbers[i] = runs - 1;
    }
    std::fill(groups.numbers + i, groups.numbers + range.end, last - 1);
  });
  *groups.count = runs_before.back();
  std::fill(groups.starts + runs_before.back(), groups.starts + sorted.slots + 1, entries);
  std::fill(groups.numbers + entries, groups.numbers + sorted.slots, -1);
}

template <int kColumns, typename Index>
void SortAndGroup(ffi::ThreadPool& pool, Scratch& scratch, Keys<Index> keys, Buffer sorted,
                  Groups groups) {
  Sort<kColumns>(pool, scratch, keys, groups.order, Data<Index>(sorted));
  keys.data = Data<Index>(sorted);
  FindRuns<kColumns>(pool, keys, groups);
}

ffi::Error Group(ffi::ThreadPool pool, Buffer keys, Output order, Output sorted, Output numbers,
                 Output starts, Output count, ffi::Span<const int64_t> bounds) {
  const Groups groups{Data<int32_t>(*order), Data<int32_t>(*numbers), Data<int32_t>(*starts),
                      Data<int32_t>(*count)};
  AskForHugePages({*order, *sorted, *numbers, *starts});
  return DispatchKeys(keys, bounds, [&](auto typed) {
    return WithScratch([&](Scratch& scratch) {
      DispatchColumns(typed.columns, [&](auto known) {
        SortAndGroup<known>(pool, scratch, typed, *sorted, groups);
      });
      return ffi::Error::Success();
    });
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_group, Group, BindGroup(BindThreadPool()));

}  // namespace jsparse
