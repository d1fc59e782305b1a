// Bags of ids as they are given, and where each starts if they come in order.
#pragma once

#include "shared/parallel.h"
#include "shared/scratch.h"

namespace jsparse {

// Slot k holds `ids[k]`, at kColumns coordinates of which the first is its bag.
template <int kColumns, typename Index>
struct Bags {
  using Key = std::make_unsigned_t<Index>;
  static constexpr Key kPadding = -1;

  const Index* coordinates;
  const Index* ids;
  int64_t slots;
  Key count, length;  // The bounds of the coordinates.

  // kPadding if a coordinate is out of range or the id is negative.
  JSPARSE_INLINE Key operator()(int64_t slot) const {
    const Key bag = coordinates[slot * kColumns];
    bool is_entry = (bag < count) & (ids[slot] >= 0);
    if constexpr (kColumns == 2) is_entry &= static_cast<Key>(coordinates[slot * 2 + 1]) < length;
    return bag | -static_cast<Key>(!is_entry);
  }
};

// What a run of slots holds.
struct Survey {
  int64_t first_bag = -1, last_bag = -1;
  Range entries{0, 0};              // From the first entry to the last.
  int64_t first_stray = INT64_MAX;  // The first slot that is padding, though its id is not.
  bool is_sorted = true;
};

// Starts the bags after `last` up to `bag` at `slot`. Two threads meet here only if the slots turn
// out to be in no order.
JSPARSE_INLINE void StartBags(int32_t* offsets, int64_t last, int64_t bag, int64_t slot) {
  while (last < bag) __atomic_store_n(offsets + ++last, slot, __ATOMIC_RELAXED);
}

// Also writes the offset of each bag after the first, unless it stops at one that is out of order.
template <int kColumns, typename Index>
Survey SurveyBags(const Bags<kColumns, Index> bags, Range range, int32_t* offsets) {
  using Key = typename Bags<kColumns, Index>::Key;
  constexpr int64_t kBlock = 256, kWord = sizeof(uint64_t);
  Survey survey;
  while (range.size() && bags(range.begin) == bags.kPadding) {
    if (bags.ids[range.begin] >= 0) survey.first_stray = Min(survey.first_stray, range.begin);
    ++range.begin;
  }
  if (range.size() == 0) return survey;
  Key own[1 + kBlock] = {bags(range.begin)};
  survey.first_bag = survey.last_bag = own[0];
  survey.entries = range;
  for (int64_t first = range.begin; first < range.end; first += kBlock) {
    // These two loops vectorise, and leave only the slots at which the bag changes.
    const int64_t size = Min(kBlock, range.end - first);
    Index strays = 0;
    for (int64_t i = 0; i < size; ++i) {
      own[1 + i] = bags(first + i);
      strays |= static_cast<Index>(own[1 + i]) & ~bags.ids[first + i];
    }
    uint8_t changes[kBlock] = {};
    for (int64_t i = 0; i < size; ++i) changes[i] = own[1 + i] != own[i];
    for (int64_t i = 0; strays < 0 && first + i < survey.first_stray; ++i) {
      if (own[1 + i] == bags.kPadding && bags.ids[first + i] >= 0) survey.first_stray = first + i;
    }
    for (int64_t part = 0; part < size; part += 64) {
      uint64_t bits = 0;
      for (int64_t i = 0; i < 64; i += kWord) {
        uint64_t word;
        memcpy(&word, changes + part + i, kWord);
        bits |= word * 0x0102040810204080 >> 56 << i;  // The lowest bit of each byte.
      }
      for (; bits; bits &= bits - 1) {
        const int64_t i = part + __builtin_ctzll(bits), bag = static_cast<Index>(own[1 + i]);
        survey.entries.end = bag < 0 ? first + i : range.end;
        if (bag < 0) continue;
        if (bag < survey.last_bag) return survey.is_sorted = false, survey;
        StartBags(offsets, std::exchange(survey.last_bag, bag), bag, first + i);
      }
    }
    own[0] = own[size];
  }
  return survey;
}

// If the bags come in order, fills their offsets and returns ids that are negative for any padding
// between those; otherwise null. The slots stay where they are, so nothing is copied as a rule.
template <int kColumns, typename Index>
const Index* FindBagsInOrder(ffi::ThreadPool& pool, Scratch& scratch,
                             const Bags<kColumns, Index>& bags, int64_t count, int32_t* offsets) {
  const Chunks chunks{bags.slots, Max<int64_t>(1, bags.slots / (kWorkPerTask / 2))};
  std::vector<Survey> surveys(chunks.count);
  chunks.ForEach(pool, [&](int64_t i, Range own) { surveys[i] = SurveyBags(bags, own, offsets); });
  Survey all;
  for (const Survey& next : surveys) {
    all.first_stray = Min(all.first_stray, next.first_stray);
    if (next.first_bag < 0) continue;
    if (!next.is_sorted || next.first_bag < all.last_bag) return nullptr;
    StartBags(offsets, all.last_bag, next.first_bag, next.entries.begin);
    all.last_bag = next.last_bag, all.entries.end = next.entries.end;
  }
  StartBags(offsets, all.last_bag, count, all.entries.end);
  if (all.first_stray >= all.entries.end) return bags.ids;
  Index* const ids = scratch.Take<Index>(all.entries.end);
  ChunkPerWorker(pool, all.entries.end).ForEach(pool, [=](int64_t, Range range) {
    const Bags<kColumns, Index> own = bags;
    for (int64_t k = range.begin; k < range.end; ++k) {
      ids[k] = own(k) == own.kPadding ? -1 : own.ids[k];
    }
  });
  return ids;
}

}  // namespace jsparse
