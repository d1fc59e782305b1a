// Sorts slots by one integer in a single parallel pass.
//
// Each thread sorts its own share of the keys in its own cache, so no thread waits for another. The
// order does not depend on the shares.
#pragma once

#include "group/radix_sort.h"
#include "group/shares.h"
#include "shared/scratch.h"

namespace jsparse {

// The slots of one share in order, each as its key and its tag.
struct SortedShare {
  int64_t number;
  Range keys;
  Range positions;  // Among the slots of all shares.
  const uint64_t* items;
  int tag_bits;

  JSPARSE_INLINE int64_t Key(int64_t i) const { return keys.begin + (items[i] >> tag_bits); }
  JSPARSE_INLINE int64_t Tag(int64_t i) const { return items[i] & LowBits(tag_bits); }
};

// Whether keys below `bound` and tags up to `largest_tag` fit in one item.
inline bool FitInOneItem(int64_t bound, int64_t largest_tag) {
  return BitsNeeded(bound) + BitsNeeded(largest_tag) <= 64;
}

inline ffi::Error TooManyToSort() {
  return ffi::Error::InvalidArgument(
      "jsparse: the number of rows times that of slots exceeds 2**62. Use implementation='xla'.");
}

template <typename KeyOf>
Range CountPositions(int64_t slots, const KeyOf key_of, Range keys) {
  using Key = decltype(key_of(0));
  const Key begin = keys.begin, end = keys.end;
  Key before = 0, up_to_end = 0;
  for (int64_t slot = 0; slot < slots; ++slot) {
    before += key_of(slot) < begin;
    up_to_end += key_of(slot) < end;
  }
  return {static_cast<int64_t>(before), static_cast<int64_t>(up_to_end)};
}

// It has no branch, and so writes one item more than it keeps.
template <typename KeyOf, typename TagOf>
void PickItems(int64_t slots, const KeyOf key_of, const TagOf tag_of, Range keys, int tag_bits,
               uint64_t* __restrict items) {
  const uint64_t unit = uint64_t{1} << tag_bits;
  InBatches(
      {0, slots},
      [&](int64_t slot) {
        const uint64_t key = static_cast<uint64_t>(key_of(slot)) - keys.begin;
        return std::pair(key * unit + tag_of(slot), InRange(key, keys.size()));
      },
      [&](auto picked) {
        *items = picked.first;
        items += picked.second;
      });
}

// Stably sorts the slots whose key lies in a share, and calls `finish` with each SortedShare on its
// thread. Returns the number of those slots.
template <typename KeyOf, typename TagOf, typename Finish>
int64_t SortInShares(ffi::ThreadPool& pool, Scratch& scratch, const Shares& shares, int64_t slots,
                     const KeyOf& key_of, const TagOf& tag_of, int64_t largest_tag,
                     const Finish& finish) {
  constexpr int64_t kGap = 16;  // Items between two shares, which must not share a cache line.
  const int tag_bits = BitsNeeded(largest_tag);
  uint64_t* const room = scratch.Take<uint64_t>(2 * (slots + kGap * shares.count()));
  int64_t total = 0;
  ParallelFor(pool, shares.count(), [&](int64_t share, int64_t) {
    const Range keys = shares[share], positions = CountPositions(slots, key_of, keys);
    const int64_t size = positions.size();
    uint64_t* const items = room + 2 * (positions.begin + kGap * share);
    PickItems(slots, key_of, tag_of, keys, tag_bits, items);
    const int key_bits = BitsNeeded(Max<int64_t>(keys.size() - 1, 0));
    const uint64_t* const sorted =
        SortInCache(items, items + size + kGap, size, tag_bits, key_bits);
    finish(SortedShare{share, keys, positions, sorted, tag_bits});
    if (share + 1 == shares.count()) total = positions.end;
  });
  return total;
}

}  // namespace jsparse
