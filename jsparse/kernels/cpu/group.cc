// Sorts coordinates and finds the runs of equal ones. `group.py` defines the result.
#include <numeric>

#include "radix_sort.h"

namespace jsparse {
namespace {

// Keys whose number of columns the compiler knows, which unrolls every loop over them.
template <int kColumns, typename Index>
JSPARSE_INLINE Keys<Index> Known(Keys<Index> keys) {
  if (kColumns) keys.columns = kColumns;
  return keys;
}

struct Groups {
  int32_t* order;
  int32_t* numbers;
  int32_t* starts;
  int32_t* count;
};

template <int kColumns, typename Index>
void Sort(ffi::ThreadPool& pool, SlotSorter& sorter, const Keys<Index>& keys, int32_t* order,
          Index* sorted) {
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
  int64_t entries = 0;
  for (int64_t high = sorted.slots; entries < high;) {
    const int64_t middle = (entries + high) / 2;
    if (sorted[middle][0] >= 0) {
      entries = middle + 1;
    } else {
      high = middle;
    }
  }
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
  SlotSorter sorter(pool, keys.slots, Data<uint64_t>(scratch));
  Sort<kColumns>(pool, sorter, keys, groups.order, Data<Index>(sorted));
  keys.data = Data<Index>(sorted);
  FindRuns<kColumns>(pool, keys, groups);
}

ffi::Error Group(ffi::ThreadPool pool, Buffer keys, Output order, Output sorted, Output numbers,
                 Output starts, Output count, Output scratch, ffi::Span<const int64_t> bounds) {
  const Groups groups{Data<int32_t>(*order), Data<int32_t>(*numbers), Data<int32_t>(*starts),
                      Data<int32_t>(*count)};
  return DispatchKeys(keys, bounds, [&](auto typed) {
    if (typed.columns == 1) {
      SortAndGroup<1>(pool, typed, *sorted, *scratch, groups);
    } else if (typed.columns == 2) {
      SortAndGroup<2>(pool, typed, *sorted, *scratch, groups);
    } else {
      SortAndGroup<0>(pool, typed, *sorted, *scratch, groups);
    }
    return ffi::Error::Success();
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_group, Group, BindGroup(BindThreadPool()));

}  // namespace jsparse
