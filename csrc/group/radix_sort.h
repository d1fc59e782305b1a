// A stable, parallel, least-significant-digit radix sort of 64-bit items.
#pragma once

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "shared/batches.h"
#include "shared/parallel.h"
#include "shared/prefetch.h"

namespace jsparse {

constexpr int kMaxDigitBits = 11;
constexpr int kMostToSortByInsertion = 32;

JSPARSE_INLINE uint64_t LowBits(int bits) { return (uint64_t{1} << bits) - 1; }

// Stably sorts by the bits from `shift` up.
inline uint64_t* SortByInsertion(uint64_t* items, int64_t size, int shift) {
  for (int64_t i = 1; i < size; ++i) {
    for (int64_t j = i; j > 0 && items[j - 1] >> shift > items[j] >> shift; --j) {
      std::swap(items[j - 1], items[j]);
    }
  }
  return items;
}

// Some bits of an item, and the two passes that sort by them.
struct Digit {
  int shift;
  uint64_t mask;

  JSPARSE_INLINE uint64_t operator()(uint64_t item) const { return item >> shift & mask; }

  void Count(const uint64_t* items, Range range, uint32_t* counts) const {
    InBatches(
        range, [items, digit = *this](int64_t i) { return digit(items[i]); },
        [counts](uint64_t value) { ++counts[value]; });
  }

  // `next` has the place in `to` for the next item with each value.
  void Deal(const uint64_t* items, Range range, uint32_t* next, uint64_t* to) const {
    InBatches(
        range, [items](int64_t i) { return items[i]; },
        [next, digit = *this](uint64_t item) { return std::pair(next[digit(item)]++, item); },
        [to](auto dealt) { Put(dealt.second, to + dealt.first); });
  }

  // The processor cannot follow so many streams by itself.
  JSPARSE_INLINE static void Put(uint64_t item, uint64_t* place) {
    *place = item;
    Prefetch<Use::kWrite>(RowAddress(place, 1, kCacheLine));
  }
};

// Stably sorts `size` items by their bits from `shift` up to `shift + bits`, on one thread. Returns
// whichever of the two arrays then holds them.
inline const uint64_t* SortInCache(uint64_t* items, uint64_t* spare, int64_t size, int shift,
                                   int bits) {
  if (size <= kMostToSortByInsertion || bits == 0) return SortByInsertion(items, size, shift);
  const int passes = CeilDiv(bits, Min(kMaxDigitBits + 1, BitsNeeded(size / 8 + 32)));
  const int digit_bits = CeilDiv(bits, passes);
  for (const int end = shift + bits; shift < end; shift += digit_bits) {
    const Digit digit{shift, LowBits(digit_bits)};
    uint32_t next[2 << kMaxDigitBits];
    std::fill_n(next, digit.mask + 1, 0);
    digit.Count(items, {0, size}, next);
    if (next[digit(items[0])] == size) continue;
    std::exclusive_scan(next, next + digit.mask + 1, next, 0u);
    digit.Deal(items, {0, size}, next, spare);
    std::swap(items, spare);
  }
  return items;
}

// Turns [chunks, digits] counts into the position of each chunk's first item with each digit.
inline void CountsToCursors(uint32_t* counts, int64_t chunks, int64_t digits) {
  uint32_t total = 0;
  for (int64_t digit = 0; digit < digits; ++digit) {
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      total += std::exchange(counts[chunk * digits + digit], total);
    }
  }
}

// Each item holds a key above the number of the slot that it came from.
class SlotSorter {
 public:
  // `scratch` has room for two items a slot.
  SlotSorter(ffi::ThreadPool& pool, int64_t slots, uint64_t* scratch)
      : pool_(pool),
        chunks_(ChunkPerWorker(pool, slots)),
        slot_bits_(BitsNeeded(slots)),
        items_(scratch),
        spare_(scratch + slots) {}

  int key_bits() const { return 64 - slot_bits_; }
  const Chunks& chunks() const { return chunks_; }
  uint64_t Key(int64_t position) const { return items_[position] >> slot_bits_; }
  int32_t Slot(int64_t position) const { return items_[position] & LowBits(slot_bits_); }

  // Sorts by `key_of(slot)`, which is below 2^bits. Ties keep the order of the previous call.
  template <typename KeyOf>
  void SortBy(int bits, const KeyOf& key_of) {
    std::atomic<bool> sorted{true};
    chunks_.ForEach(pool_, [&](int64_t, Range range) {
      if (!Fill(range, key_of)) sorted = false;
    });
    is_first_sort_ = false;
    for (int64_t chunk = 1; chunk < chunks_.count; ++chunk) {
      if (Key(chunks_[chunk].begin - 1) > Key(chunks_[chunk].begin)) sorted = false;
    }
    if (sorted) return;
    if (chunks_.size <= kMostToSortByInsertion) {
      SortByInsertion(items_, chunks_.size, slot_bits_);
      return;
    }
    const int passes = CeilDiv(bits, Min(kMaxDigitBits, slot_bits_));
    const int digit_bits = CeilDiv(bits, passes);
    for (int pass = 0; pass < passes; ++pass) {
      SortByDigit(slot_bits_ + pass * digit_bits, digit_bits);
    }
  }

 private:
  // Returns whether the keys are already in order.
  template <typename KeyOf>
  bool Fill(Range range, const KeyOf key_of) const {
    const SlotSorter self = *this;  // A copy, which the stores below cannot alias.
    bool sorted = true;
    uint64_t previous = 0;
    for (int64_t i = range.begin; i < range.end; ++i) {
      const int64_t slot = self.is_first_sort_ ? i : self.Slot(i);
      const uint64_t key = key_of(slot);
      self.items_[i] = key << self.slot_bits_ | slot;
      sorted &= previous <= key;
      previous = key;
    }
    return sorted;
  }

  void SortByDigit(int shift, int bits) {
    if (shift >= 64) return;
    const int64_t digits = int64_t{1} << bits;
    const Digit digit{shift, LowBits(bits)};
    std::vector<uint32_t> cursors(chunks_.count * digits);
    chunks_.ForEach(pool_, [&](int64_t chunk, Range range) {
      digit.Count(items_, range, &cursors[chunk * digits]);
    });
    CountsToCursors(cursors.data(), chunks_.count, digits);
    chunks_.ForEach(pool_, [&](int64_t chunk, Range range) {
      digit.Deal(items_, range, &cursors[chunk * digits], spare_);
    });
    std::swap(items_, spare_);
  }

  ffi::ThreadPool& pool_;
  Chunks chunks_;
  int slot_bits_;
  uint64_t* items_;
  uint64_t* spare_;
  bool is_first_sort_ = true;
};

}  // namespace jsparse
