// Sorts more coordinates than the cache holds, in one pass over memory.
//
// The slots are dealt into buckets by the leading bits of their coordinates. Each bucket is then
// sorted by the other bits and written out while it is in the cache.
#pragma once

#include <numeric>

#include "group/radix_sort.h"
#include "shared/known_columns.h"

namespace jsparse {

// A slot's coordinates side by side in one number.
template <int kColumns, typename Index>
class PackedKeys {
 public:
  explicit PackedKeys(const Keys<Index>& keys) : keys_(keys) {
    for (int column = 0; column < keys.columns; ++column) {
      widths_[column] = BitsNeeded(Max<int64_t>(keys.bounds[column] - 1, 0));
    }
  }

  int bits() const { return std::accumulate(widths_, widths_ + columns(), 0); }
  JSPARSE_INLINE int columns() const { return kColumns ? kColumns : keys_.columns; }

  // Padding reads as `padding`.
  JSPARSE_INLINE uint64_t Read(int64_t slot, uint64_t padding) const {
    uint64_t key = 0;
    bool is_entry = true;
    for (int column = 0; column < columns(); ++column) {
      const Index coordinate = keys_.data[slot * columns() + column];
      key = key << widths_[column] | coordinate;
      is_entry &= InRange(coordinate, keys_.bounds[column]);
    }
    return is_entry ? key : padding;
  }

  JSPARSE_INLINE void Unpack(uint64_t key, Index* out) const {
    for (int column = columns() - 1; column >= 0; --column) {
      out[column] = key & LowBits(widths_[column]);
      key >>= widths_[column];
    }
  }

 private:
  Keys<Index> keys_;
  int widths_[kMaxKeyColumns];
};

template <int kColumns, typename Index>
class BucketSorter {
 public:
  // `scratch` has room for two items a slot.
  BucketSorter(ffi::ThreadPool& pool, const Keys<Index>& keys, uint64_t* scratch)
      : pool_(pool),
        chunks_(ChunkPerWorker(pool, keys.slots)),
        keys_(keys),
        items_(scratch),
        slot_bits_(BitsNeeded(keys.slots)),
        bucket_bits_(Min(Min(kMaxDigitBits, keys_.bits()),
                         Max(slot_bits_ - kBitsOfBucketSize, slot_bits_ + keys_.bits() - 64))),
        other_bits_(keys_.bits() - bucket_bits_) {}

  // Returns false, having written no result, for input that suits another sort better.
  bool Sort(int32_t* order, Index* sorted) const {
    if (chunks_.size < kFewestSlots || slot_bits_ + other_bits_ > 64) return false;
    std::vector<uint32_t> cursors(chunks_.count * num_buckets());
    if (const bool is_sorted = Count(cursors.data()); is_sorted) {
      CopyInOrder(order, sorted);
      return true;
    }
    CountsToCursors(cursors.data(), chunks_.count, num_buckets());
    std::vector<uint32_t> starts(cursors.begin(), cursors.begin() + num_buckets());
    int64_t largest = 0;
    for (int64_t i = 1; i < num_buckets(); ++i) {
      largest = Max<int64_t>(largest, starts[i] - starts[i - 1]);
    }
    // One thread sorts a bucket, in its own part of the spare room.
    if (largest * NumWorkers(pool_, num_buckets()) > chunks_.size) return false;
    starts.push_back(chunks_.size);
    Deal(cursors.data());
    ParallelFor(pool_, num_buckets(), [&](int64_t bucket, int64_t worker) {
      uint64_t* const spare = items_ + chunks_.size + worker * largest;
      Finish(bucket, {starts[bucket], starts[bucket + 1]}, spare, order, sorted);
    });
    return true;
  }

 private:
  static constexpr int64_t kFewestSlots = 1 << 16;
  static constexpr int kBitsOfBucketSize = 12;

  // The last holds the padding.
  int64_t num_buckets() const { return (int64_t{1} << bucket_bits_) + 1; }
  JSPARSE_INLINE uint64_t padding() const { return uint64_t{1} << (bucket_bits_ + other_bits_); }
  JSPARSE_INLINE uint64_t Key(int64_t slot) const { return keys_.Read(slot, padding()); }

  // The methods below work on a copy of the sorter, which their stores cannot alias.

  // Counts each chunk's slots by bucket. Returns whether they are already in order.
  bool Count(uint32_t* counts) const {
    std::atomic<bool> all_sorted{true};
    chunks_.ForEach(pool_, [&](int64_t chunk, Range range) {
      const BucketSorter self = *this;
      uint32_t* const own = counts + chunk * num_buckets();
      uint64_t previous = self.Key(Max<int64_t>(range.begin - 1, 0));
      bool is_sorted = true;
      InBatches(
          range, [&](int64_t slot) { return self.Key(slot); },
          [&](uint64_t key) {
            ++own[key >> self.other_bits_];
            is_sorted &= std::exchange(previous, key) <= key;
          });
      if (!is_sorted) all_sorted = false;
    });
    return all_sorted;
  }

  void CopyInOrder(int32_t* order, Index* sorted) const {
    chunks_.ForEach(pool_, [&](int64_t, Range range) {
      const BucketSorter self = *this;
      std::iota(order + range.begin, order + range.end, range.begin);
      for (int64_t slot = range.begin; slot < range.end; ++slot) {
        self.Write(self.Key(slot), sorted + slot * self.keys_.columns());
      }
    });
  }

  // An item holds the bits that its bucket does not give, above the number of its slot.
  void Deal(uint32_t* cursors) const {
    chunks_.ForEach(pool_, [&](int64_t chunk, Range range) {
      const BucketSorter self = *this;
      uint32_t* const next = cursors + chunk * num_buckets();
      int64_t slot = range.begin;
      InBatches(
          range, [&](int64_t i) { return self.Key(i); },
          [&](uint64_t key) { return std::pair(next[key >> self.other_bits_]++, key); },
          [&](auto dealt) {
            const uint64_t others = dealt.second & LowBits(self.other_bits_);
            Digit::Put(others << self.slot_bits_ | slot++, self.items_ + dealt.first);
          });
    });
  }

  void Finish(uint64_t bucket, Range range, uint64_t* spare, int32_t* order, Index* sorted) const {
    const BucketSorter self = *this;
    const uint64_t leading = bucket << other_bits_;
    const uint64_t* const items = SortInCache(items_ + range.begin, spare, range.size(), slot_bits_,
                                              leading == padding() ? 0 : other_bits_);
    for (int64_t i = range.begin; i < range.end; ++i) {
      const uint64_t item = items[i - range.begin];
      order[i] = item & LowBits(self.slot_bits_);
      self.Write(leading | item >> self.slot_bits_, sorted + i * self.keys_.columns());
    }
  }

  JSPARSE_INLINE void Write(uint64_t key, Index* out) const {
    if (key != padding()) return keys_.Unpack(key, out);
    std::fill_n(out, keys_.columns(), -1);
  }

  ffi::ThreadPool& pool_;
  Chunks chunks_;
  PackedKeys<kColumns, Index> keys_;
  uint64_t* items_;
  int slot_bits_, bucket_bits_, other_bits_;
};

}  // namespace jsparse
