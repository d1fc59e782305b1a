// Sorts coordinates and finds the runs of equal ones. `kernels/group` defines the result.
#pragma once

#include "group/sorter.cuh"

namespace jsparse::cuda {

// What stands at a sorted position.
enum class Position { kPadding, kFirstOfRun, kRestOfRun };

struct Runs {
  int64_t slots;
  int32_t* numbers;
  int32_t* starts;
  int32_t* count;

  template <typename PositionAt>
  JSPARSE_DEVICE void Write(PositionAt&& position_at, int64_t* block_sums) const {
    // One sum holds both counts: the runs in its upper half, and the entries in its lower.
    int64_t own = 0;
    ForEachInChunk(slots, position_at, [&](int64_t, Position position, bool exists) {
      own += int64_t{Vote::On(exists && position == Position::kFirstOfRun).Count()} << 32;
      own += Vote::On(exists && position != Position::kPadding).Count();
    });
    const Tally tally = AddUpWarps(own, block_sums);
    const int32_t runs = tally.total >> 32, entries = static_cast<uint32_t>(tally.total);
    int32_t runs_before = tally.before >> 32;
    ForEachInChunk(slots, position_at, [&](int64_t i, Position position, bool exists) {
      const bool is_first = exists && position == Position::kFirstOfRun;
      const Vote firsts = Vote::On(is_first);
      const int32_t number = runs_before + firsts.CountBefore() + is_first - 1;
      runs_before += firsts.Count();
      if (is_first) starts[number] = i;
      if (exists && i >= runs) starts[i] = entries;
      if (exists) numbers[i] = i < entries ? number : -1;
    });
    if (ThreadInGrid() == 0) {
      starts[slots] = entries;
      *count = runs;
    }
  }
};

// The whole of grouping for one column whose bound fits in a key, as a table's ids are.
template <typename Index>
struct GroupIds {
  static constexpr int kThreads = kChunkThreads;

  Sorter sorter;
  const Index* ids;
  uint32_t bound;  // It is also the key of padding.
  int bits;
  int32_t* order;
  Index* sorted;
  Runs runs;

  JSPARSE_DEVICE void Run() const {
    ForEachInChunk(
        runs.slots, [&](int64_t i) { return ids[i]; },
        [&](int32_t slot, Index id, bool exists) {
          if (exists) sorter.items()[slot] = {InRange(id, bound) ? uint32_t(id) : bound, slot};
        });
    const SortItem* const items = sorter.Sort(runs.slots, bits).items();
    ForEachInChunk(
        runs.slots, [&](int64_t i) { return items[i]; },
        [&](int64_t i, SortItem item, bool exists) {
          if (!exists) return;
          order[i] = item.slot;
          sorted[i] = item.key == bound ? Index{-1} : static_cast<Index>(item.key);
        });
    const auto position_at = [&](int64_t i) {
      const uint32_t key = items[i].key, previous = items[Max<int64_t>(i - 1, 0)].key;
      if (key == bound) return Position::kPadding;
      return i == 0 || key != previous ? Position::kFirstOfRun : Position::kRestOfRun;
    };
    runs.Write(position_at, sorter.block_sums());
  }
};

// Sorts by one word of the coordinates, starting from the order that the last word left.
template <typename Index>
struct SortByWord {
  static constexpr int kThreads = kChunkThreads;

  Sorter sorter;
  Keys<Index> keys;
  KeyWord word;
  bool is_first_word;

  JSPARSE_DEVICE void Run() const {
    SortItem* const items = sorter.items();
    ForEachInChunk(
        keys.slots, [&](int32_t i) { return is_first_word ? i : items[i].slot; },
        [&](int64_t i, int32_t slot, bool exists) {
          __syncwarp();  // Lanes past the end have read the last item too.
          if (exists) items[i] = {static_cast<uint32_t>(word.Read(keys, slot)), slot};
        });
    sorter.Sort(keys.slots, word.bits);
  }
};

template <typename Index>
struct GroupSorted {
  static constexpr int kThreads = kChunkThreads;

  Sorter sorter;
  Keys<Index> keys, sorted_keys;
  int32_t* order;
  Index* sorted;
  Runs runs;

  JSPARSE_DEVICE void Run() const {
    ForEachIndex(keys.slots, [&](int64_t i) {
      const int32_t slot = sorter.items()[i].slot;
      order[i] = slot;
      keys.CopyTo(slot, sorted + i * keys.columns);
    });
    SyncGrid();
    const auto position_at = [&](int64_t i) {
      if (sorted_keys[i][0] < 0) return Position::kPadding;
      return sorted_keys.StartsRun(i) ? Position::kFirstOfRun : Position::kRestOfRun;
    };
    runs.Write(position_at, sorter.block_sums());
  }
};

inline ffi::Error Group(cudaStream_t stream, Buffer keys, Output order, Output sorted,
                        Output numbers, Output starts, Output count,
                        ffi::Span<const int64_t> bounds, Output scratch) {
  const Runs runs{Rows(keys), Data<int32_t>(*numbers), Data<int32_t>(*starts),
                  Data<int32_t>(*count)};
  Sorter sorter(runs.slots, *scratch);
  return DispatchKeys(keys, bounds, [&](auto typed) {
    using Index = std::decay_t<decltype(*typed.data)>;
    int32_t* const slots = Data<int32_t>(*order);
    Index* const out = Data<Index>(*sorted);
    if (typed.columns == 1 && bounds[0] <= UINT32_MAX) {
      const uint32_t bound = bounds[0];
      return sorter.Launch(
          stream, GroupIds<Index>{sorter, typed.data, bound, BitsNeeded(bound), slots, out, runs});
    }
    bool is_first_word = true;
    for (const KeyWord& word : SplitIntoWords(typed, 32)) {
      JSPARSE_TRY(sorter.Launch(stream, SortByWord<Index>{sorter, typed, word, is_first_word}));
      sorter = sorter.AfterSorting(word.bits);
      is_first_word = false;
    }
    Keys<Index> sorted_keys = typed;
    sorted_keys.data = out;
    return sorter.Launch(stream, GroupSorted<Index>{sorter, typed, sorted_keys, slots, out, runs});
  });
}

}  // namespace jsparse::cuda
