// Work on slots in no order, where each thread owns a range of keys and picks their slots out of
// the whole input. So no two threads write to one place, and each key's slots keep their order.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "shared/batches.h"
#include "shared/loops.h"
#include "shared/parallel.h"

namespace jsparse {

// Every thread reads all keys, so more shares than this would not be quicker.
constexpr int64_t kMostShares = 16;

// Ranges of the keys below `bound` that hold about equally many slots. `key_of(slot)` is unsigned.
class Shares {
 public:
  template <typename KeyOf>
  Shares(ffi::ThreadPool& pool, int64_t slots, int64_t bound, const KeyOf& key_of) {
    constexpr int64_t kFewestSlots = 1 << 12;
    constexpr uint32_t kSamples = 256;
    // Negative ids are the upper half of the unsigned keys.
    using Key = decltype(key_of(0));
    bound = Min<uint64_t>(bound, std::numeric_limits<Key>::max() / 2 + 1);
    std::vector<int64_t> sample;
    for (uint32_t i = 0; i < kSamples && slots >= 2 * kFewestSlots; ++i) {
      const Key key = key_of(uint64_t{Scramble(i)} * slots >> 32);
      if (InRange(key, bound)) sample.push_back(key);
    }
    std::sort(sample.begin(), sample.end());
    const int64_t count = NumWorkers(pool, Min(kMostShares, slots / kFewestSlots));
    for (int64_t share = 1; share < count && !sample.empty(); ++share) {
      limits_.push_back(sample[sample.size() * share / count]);
    }
    limits_.push_back(bound);
    for (size_t i = kSamples / kMostShares; i < sample.size(); ++i) {
      has_hot_key_ |= sample[i] == sample[i - kSamples / kMostShares];
    }
  }

  int64_t count() const { return limits_.size() - 1; }
  Range operator[](int64_t share) const { return {limits_[share], limits_[share + 1]}; }

  // Whether one key may fill a share. The answer does not depend on the number of threads.
  bool has_hot_key() const { return has_hot_key_; }

 private:
  std::vector<int64_t> limits_{0};
  bool has_hot_key_ = false;
};

// Calls `run(placed, size)` with the slots whose keys are among `own`, some at a time.
template <typename KeyOf, typename Run>
void ForEachBlockOfShare(int64_t slots, const KeyOf key_of, Range own, const Run& run) {
  constexpr int64_t kBlock = 2048;
  Placed placed[kBlock];
  for (int64_t first = 0; first < slots; first += kBlock) {
    int64_t size = 0, slot = first;
    InBatches({first, Min(first + kBlock, slots)}, key_of, [&](uint64_t key) {
      placed[size] = {static_cast<int64_t>(key), slot++};
      size += InRange(key - own.begin, own.size());
    });
    run(placed, size);
  }
}

}  // namespace jsparse
