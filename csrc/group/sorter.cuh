// A stable radix sort that runs inside a kernel, in scratch memory that XLA planned.
//
// CUB's sort is a series of launches from the host, which the device cannot skip when it finds its
// input in order. Here the kernel decides, and sorts and uses the result in one launch.
#pragma once

#include "shared/chunks.cuh"

namespace jsparse::cuda {

struct alignas(8) SortItem {
  uint32_t key;
  int32_t slot;
};

class Sorter {
 public:
  // `sort_scratch` in `kernels/group` sizes the scratch, and so sets the number of blocks.
  Sorter(int64_t slots, Buffer scratch)
      : items_(Data<SortItem>(scratch)),
        spare_(items_ + slots),
        most_blocks_((static_cast<int64_t>(scratch.size_bytes()) - 2 * slots * kItemBytes) /
                     kBytesPerBlock),
        block_sums_(reinterpret_cast<int64_t*>(spare_ + slots)),
        digit_counts_(reinterpret_cast<int32_t*>(block_sums_ + most_blocks_)) {}

  // Starts a kernel that uses this sorter.
  template <typename Kernel>
  ffi::Error Launch(cudaStream_t stream, const Kernel& kernel) const {
    if (most_blocks_ < 1) {
      return ffi::Error::InvalidArgument("jsparse: too little scratch memory for the sort");
    }
    return LaunchTogether(stream, kernel, {most_blocks_ * kChunkThreads, 1, sizeof(Shared)});
  }

  JSPARSE_INLINE SortItem* items() const { return items_; }
  JSPARSE_INLINE int64_t* block_sums() const { return block_sums_; }

  // The sorter whose items are the result of `Sort`.
  JSPARSE_INLINE Sorter AfterSorting(int bits) const {
    return CeilDiv(bits, kDigitBits) % 2 ? Swapped() : *this;
  }

  // Sorts the first `count` items, whose keys have at most `bits`. The whole grid calls it. A block
  // needs only its own chunk to be written by then, and sees all the items afterwards.
  JSPARSE_DEVICE Sorter Sort(int64_t count, int bits) const {
    Sorter sorter = *this;
#pragma unroll 1
    for (int shift = 0; shift < bits; shift += kDigitBits) {
      sorter.CountDigits(count, shift);
      SyncGrid();
      sorter.FindPlaces();
      sorter.MoveChunk(ChunkOfBlock(count), shift);
      SyncGrid();
      sorter = sorter.Swapped();
    }
    if (bits == 0) SyncGrid();
    return sorter;
  }

 private:
  static constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
  static constexpr int kItemsPerThread = 4, kTileItems = kItemsPerThread * kChunkThreads;
  static constexpr int64_t kItemBytes = sizeof(SortItem);
  static constexpr int64_t kBytesPerBlock = sizeof(int64_t) + kDigits * sizeof(int32_t);

  struct Shared {
    union {
      uint16_t in_warp[kChunkWarps][kDigits];
      SortItem tile[kTileItems];
    };
    uint32_t starts[kDigits + 1];  // Counts of digits, and then the sums of those before.
    uint32_t places[kDigits];      // Where the block's next item with each digit goes.
  };

  // A thread's items of a tile. A warp holds neighbours, so ranking them in turn is stable.
  struct Held {
    SortItem at[kItemsPerThread];
  };

  JSPARSE_DEVICE static Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }
  JSPARSE_DEVICE static int Digit(SortItem item, int shift) {
    return (item.key >> shift) % kDigits;
  }
  JSPARSE_DEVICE static int HeldPosition(int nth) {
    return (WarpInBlock() * kItemsPerThread + nth) * kWarp + LaneInWarp();
  }

  JSPARSE_INLINE Sorter Swapped() const {
    Sorter swapped = *this;
    swapped.items_ = spare_;
    swapped.spare_ = items_;
    return swapped;
  }

  JSPARSE_DEVICE void CountDigits(int64_t count, int shift) const {
    uint32_t* const counts = shared().starts;
    if (threadIdx.x < kDigits) counts[threadIdx.x] = 0;
    __syncthreads();
    ForEachInChunk(
        count, [&](int64_t i) { return items_[i]; },
        [&](int64_t, SortItem item, bool exists) {
          if (exists) atomicAdd(counts + Digit(item, shift), 1u);
        });
    __syncthreads();
    if (threadIdx.x < kDigits) {
      digit_counts_[blockIdx.x * kDigits + threadIdx.x] = counts[threadIdx.x];
      counts[threadIdx.x] = shared().places[threadIdx.x] = 0;
    }
  }

  // An item goes after all with a smaller digit, and after earlier blocks' with the same.
  JSPARSE_DEVICE void FindPlaces() const {
    const int digit = threadIdx.x % kDigits;
    uint32_t earlier = 0, all = 0;
#pragma unroll 16
    for (unsigned block = threadIdx.x / kDigits; block < gridDim.x;
         block += kChunkThreads / kDigits) {
      const uint32_t count = digit_counts_[block * kDigits + digit];
      earlier += block < blockIdx.x ? count : 0;
      all += count;
    }
    atomicAdd(shared().places + digit, earlier);
    atomicAdd(shared().starts + digit, all);
    TurnCountsIntoStarts();
    if (threadIdx.x < kDigits) shared().places[digit] += shared().starts[digit];
  }

  JSPARSE_DEVICE static void TurnCountsIntoStarts() {
    __syncthreads();
    if (WarpInBlock() == 0) {
      constexpr int kPerLane = kDigits / kWarp;
      uint32_t* const own = shared().starts + LaneInWarp() * kPerLane;
      uint32_t counts[kPerLane], end = 0;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) end += counts[i] = own[i];
#pragma unroll
      for (int distance = 1; distance < kWarp; distance *= 2) {
        const uint32_t earlier = __shfl_up_sync(kWholeWarp, end, distance);
        if (LaneInWarp() >= distance) end += earlier;
      }
      if (LaneInWarp() == kWarp - 1) own[kPerLane] = end;
#pragma unroll
      for (int i = kPerLane - 1; i >= 0; --i) own[i] = end -= counts[i];
    }
    __syncthreads();
  }

  JSPARSE_DEVICE void MoveChunk(Range chunk, int shift) const {
    if (chunk.size() == 0) return;
    const auto load = [&](int64_t first) {
      Held held;
#pragma unroll
      for (int nth = 0; nth < kItemsPerThread; ++nth) {
        held.at[nth] = items_[Min(first + HeldPosition(nth), chunk.end - 1)];
      }
      return held;
    };
    Held next = load(chunk.begin);
    for (int64_t first = chunk.begin; first < chunk.end; first += kTileItems) {
      const Held held = next;
      next = load(first + kTileItems);
      const int size = Min<int64_t>(chunk.end - first, kTileItems);
      SortTile(held, size, shift);
      WriteTile(size, shift);
    }
  }

  // Sorting in shared memory first lets neighbouring lanes write neighbouring items.
  JSPARSE_DEVICE static void SortTile(const Held& held, int size, int shift) {
    uint16_t* const counts = shared().in_warp[WarpInBlock()];
    for (int digit = LaneInWarp(); digit < kDigits; digit += kWarp) counts[digit] = 0;
    int ranks[kItemsPerThread] = {};
#pragma unroll
    for (int nth = 0; nth < kItemsPerThread; ++nth) {
      if (HeldPosition(nth) - LaneInWarp() >= size) continue;
      ranks[nth] = RankInWarp(Digit(held.at[nth], shift), HeldPosition(nth) < size, counts);
    }
    __syncthreads();
    if (threadIdx.x < kDigits) {
      uint32_t earlier = 0;
#pragma unroll
      for (auto& of_warp : shared().in_warp) {
        const uint32_t count = of_warp[threadIdx.x];
        of_warp[threadIdx.x] = earlier;
        earlier += count;
      }
      shared().starts[threadIdx.x] = earlier;
    }
    TurnCountsIntoStarts();
#pragma unroll
    for (int nth = 0; nth < kItemsPerThread; ++nth) {
      const int digit = Digit(held.at[nth], shift);
      ranks[nth] += shared().starts[digit] + counts[digit];
    }
    __syncthreads();  // The tile takes the counts' memory.
#pragma unroll
    for (int nth = 0; nth < kItemsPerThread; ++nth) {
      if (HeldPosition(nth) < size) shared().tile[ranks[nth]] = held.at[nth];
    }
    __syncthreads();
  }

  // How many of the warp's items so far have this digit. Counts the lanes' own too.
  JSPARSE_DEVICE static int RankInWarp(int digit, bool exists, uint16_t* counts) {
    Vote same = Vote::On(exists);
#pragma unroll
    for (int bit = 0; bit < kDigitBits; ++bit) {
      const bool is_set = (digit >> bit) & 1;
      same.lanes &= Vote::On(is_set).lanes ^ (is_set ? 0 : kWholeWarp);
    }
    __syncwarp();
    const int before = counts[digit];
    __syncwarp();
    if (exists && same.CountBefore() == 0) counts[digit] = before + same.Count();
    return before + same.CountBefore();
  }

  JSPARSE_DEVICE void WriteTile(int size, int shift) const {
    Shared& memory = shared();
#pragma unroll
    for (int nth = 0; nth < kItemsPerThread; ++nth) {
      const int i = nth * kChunkThreads + threadIdx.x;
      if (i >= size) continue;
      const SortItem item = memory.tile[i];
      const int digit = Digit(item, shift);
      spare_[memory.places[digit] + (i - memory.starts[digit])] = item;
    }
    __syncthreads();
    if (const int digit = threadIdx.x; digit < kDigits) {
      memory.places[digit] += memory.starts[digit + 1] - memory.starts[digit];
    }
  }

  SortItem* items_;
  SortItem* spare_;
  int64_t most_blocks_;
  int64_t* block_sums_;
  int32_t* digit_counts_;  // [blocks, kDigits]
};

}  // namespace jsparse::cuda
