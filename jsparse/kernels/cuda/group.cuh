// Sorts coordinates and finds the runs of equal ones. `group.py` defines the result.
#pragma once

#include "sorter.cuh"

namespace jsparse::cuda {

template <typename Index>
struct WordOfSlot {
  Keys<Index> keys;
  KeyWord word;

  JSPARSE_DEVICE uint32_t operator()(int64_t slot) const { return word.Read(keys, slot); }
};

template <typename Index>
struct WriteSorted {
  static constexpr int kThreads = kSlotThreads;

  Keys<Index> keys;
  const int32_t* slots;
  int32_t* order;
  Index* sorted;

  JSPARSE_DEVICE void Run() const {
    ForEachIndex(keys.slots, [&](int64_t i) {
      const int32_t slot = slots[i];
      order[i] = slot;
      keys.CopyTo(slot, sorted + i * keys.columns);
    });
  }
};

template <typename Index>
struct MarkRuns {
  static constexpr int kThreads = kSlotThreads;

  Keys<Index> sorted;
  int32_t* starts_run;
  int32_t* entries;

  JSPARSE_DEVICE void Run() const {
    // Exactly one position, perhaps the one past the end, is the first that holds no entry.
    ForEachIndex(sorted.slots + 1, [&](int64_t i) {
      const bool is_entry = i < sorted.slots && sorted[i][0] >= 0;
      if (i < sorted.slots) starts_run[i] = is_entry && sorted.StartsRun(i);
      if (!is_entry && (i == 0 || sorted[i - 1][0] >= 0)) *entries = i;
    });
  }
};

struct NumberRuns {
  static constexpr int kThreads = kSlotThreads;

  const int32_t* runs_so_far;
  int64_t slots;
  int32_t* numbers;
  int32_t* starts;  // The last one is already the number of entries.
  int32_t* count;

  JSPARSE_DEVICE void Run() const {
    const int32_t entries = starts[slots], runs = runs_so_far[slots - 1];
    ForEachIndex(slots, [&](int64_t i) {
      const int32_t number = runs_so_far[i] - 1, runs_before = i ? runs_so_far[i - 1] : 0;
      numbers[i] = i < entries ? number : -1;
      if (number == runs_before) starts[number] = i;
      if (i >= runs) starts[i] = entries;
      if (i == 0) *count = runs;
    });
  }
};

inline ffi::Error Group(cudaStream_t stream, Buffer keys, Output order, Output sorted,
                        Output numbers, Output starts, Output count, Output scratch,
                        ffi::Span<const int64_t> bounds) {
  const int64_t slots = Rows(keys);
  SlotSorter sorter(stream, slots, *scratch);
  JSPARSE_TRY(DispatchKeys(keys, bounds, [&](auto typed) {
    using Index = std::decay_t<decltype(*typed.data)>;
    for (const KeyWord& word : SplitIntoWords(typed, 32)) {
      JSPARSE_TRY(sorter.SortBy(word.bits, WordOfSlot<Index>{typed, word}));
    }
    const WriteSorted<Index> write{typed, sorter.slots(), Data<int32_t>(*order),
                                   Data<Index>(*sorted)};
    JSPARSE_TRY(Launch(stream, write, {slots}));
    typed.data = write.sorted;
    const MarkRuns<Index> mark{typed, sorter.spare(), Data<int32_t>(*starts) + slots};
    return Launch(stream, mark, {slots + 1});
  }));
  JSPARSE_TRY(sorter.ReplaceWithRunningSums(sorter.spare()));
  const NumberRuns number{sorter.spare(), slots, Data<int32_t>(*numbers), Data<int32_t>(*starts),
                          Data<int32_t>(*count)};
  return Launch(stream, number, {slots});
}

}  // namespace jsparse::cuda
