// How a grid whose blocks all run at once divides a list, and adds up what its warps have found.
//
// Each warp has a chunk of consecutive positions, and the chunks follow the order of the warps.
#pragma once

#include "shared/launch.cuh"

namespace jsparse::cuda {

constexpr int kChunkThreads = 1024;
constexpr int kChunkWarps = kChunkThreads / kWarp;

// The chunks of `warps` neighbouring warps, of a list of `count`.
JSPARSE_DEVICE Range Chunks(int64_t count, int first_warp, int warps) {
  const uint32_t rounds = (static_cast<uint32_t>(count) - 1) / (gridDim.x * kChunkThreads) + 1;
  const int64_t length = int64_t{rounds} * kWarp;
  return {Min(first_warp * length, count), Min((first_warp + warps) * length, count)};
}

JSPARSE_DEVICE Range ChunkOfBlock(int64_t count) {
  return Chunks(count, blockIdx.x * kChunkWarps, kChunkWarps);
}

// Calls `use(i, load(i), true)` for each i of the warp's chunk, 32 neighbours at a time and in
// order. Lanes past the end join in with `false`, so `use` may vote.
template <typename Load, typename Use>
JSPARSE_DEVICE void ForEachInChunk(int64_t count, Load&& load, Use&& use) {
  const Range chunk = Chunks(count, blockIdx.x * kChunkWarps + WarpInBlock(), 1);
  for (int64_t first = chunk.begin; first < chunk.end; first += kLoadsInFlight * kWarp) {
    decltype(load(first)) loaded[kLoadsInFlight];
#pragma unroll
    for (int nth = 0; nth < kLoadsInFlight; ++nth) {
      loaded[nth] = load(Min(first + nth * kWarp + LaneInWarp(), chunk.end - 1));
    }
#pragma unroll
    for (int nth = 0; nth < kLoadsInFlight; ++nth) {
      const int64_t i = first + nth * kWarp + LaneInWarp();
      if (first + nth * kWarp < chunk.end) use(i, loaded[nth], i < chunk.end);
    }
  }
}

// The lanes of a warp for which something holds.
struct Vote {
  unsigned lanes;

  JSPARSE_DEVICE static Vote On(bool holds) { return {__ballot_sync(kWholeWarp, holds)}; }
  JSPARSE_DEVICE int Count() const { return __popc(lanes); }
  JSPARSE_DEVICE int CountBefore() const { return __popc(lanes & ((1u << LaneInWarp()) - 1)); }
};

template <typename T>
JSPARSE_DEVICE T WarpSum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  }
  return value;
}

struct Tally {
  int64_t before;  // Of the earlier warps.
  int64_t total;
};

// Adds up a number that each warp has. `block_sums` has room for one from each block, and the grid
// must have met at a barrier since it was last used.
JSPARSE_DEVICE Tally AddUpWarps(int64_t own, int64_t* block_sums) {
  int64_t* const warp_sums = reinterpret_cast<int64_t*>(shared_memory);
  const int lane = LaneInWarp();
  if (lane == 0) warp_sums[WarpInBlock()] = own;
  __syncthreads();
  const int64_t of_warp = warp_sums[lane], of_block = WarpSum(of_warp);
  if (threadIdx.x == 0) block_sums[blockIdx.x] = of_block;
  SyncGrid();
  Tally part{lane < WarpInBlock() ? of_warp : 0, 0};
  for (unsigned block = lane; block < gridDim.x; block += kWarp) {
    const int64_t sum = block_sums[block];
    part.before += block < blockIdx.x ? sum : 0;
    part.total += sum;
  }
  return {WarpSum(part.before), WarpSum(part.total)};
}

}  // namespace jsparse::cuda
