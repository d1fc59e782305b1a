// Sorts coordinates and finds the runs of equal ones. `kernels/group` defines the result.
#include <numeric>

#include "group/bucket_sort.h"
#include "shared/pages.h"

namespace jsparse {
namespace {

struct Groups {
  int32_t* order;
  int32_t* numbers;
  int32_t* starts;
  int32_t* count;
};

template <int kColumns, typename Index>
void Sort(ffi::ThreadPool& pool, const Keys<Index>& keys, uint64_t* scratch, int32_t* order,
          Index* sorted) {
  if (BucketSorter<kColumns, Index>(pool, keys, scratch).Sort(order, sorted)) return;
  SlotSorter sorter(pool, keys.slots, scratch);
  for (const KeyWord& word : SplitIntoWords(keys, sorter.key_bits())) {
    sorter.SortBy(word.bits,
                  [keys, word](int64_t slot) { return word.Read(Known<kColumns>(keys), slot); });
  }
  sorter.chunks().ForEach(pool, [&](int64_t, Range range) {
    constexpr int64_t kLookAhead = 32;
    const Keys<Index> known = Known<kColumns>(keys);
    const SlotSorter items = sorter;
    for (int64_t i = range.begin; i < range.end; ++i) {
      __builtin_prefetch(known[items.Slot(Min(i + kLookAhead, range.end - 1))]);
      order[i] = items.Slot(i);
      known.CopyTo(items.Slot(i), sorted + i * known.columns);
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
void SortAndGroup(ffi::ThreadPool& pool, Keys<Index> keys, Buffer sorted, Buffer scratch,
                  Groups groups) {
  Sort<kColumns>(pool, keys, Data<uint64_t>(scratch), groups.order, Data<Index>(sorted));
  keys.data = Data<Index>(sorted);
  FindRuns<kColumns>(pool, keys, groups);
}

ffi::Error Group(ffi::ThreadPool pool, Buffer keys, Output order, Output sorted, Output numbers,
                 Output starts, Output count, Output scratch, ffi::Span<const int64_t> bounds) {
  const Groups groups{Data<int32_t>(*order), Data<int32_t>(*numbers), Data<int32_t>(*starts),
                      Data<int32_t>(*count)};
  AskForHugePages({*order, *sorted, *numbers, *starts, *scratch});
  return DispatchKeys(keys, bounds, [&](auto typed) {
    DispatchColumns(typed.columns, [&](auto known) {
      SortAndGroup<known>(pool, typed, *sorted, *scratch, groups);
    });
    return ffi::Error::Success();
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_group, Group, BindGroup(BindThreadPool()));

}  // namespace jsparse
