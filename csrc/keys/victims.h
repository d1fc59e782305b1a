// Chooses the rows to evict. `kernels/keys/insert.py` describes the window.
#pragma once

#include <algorithm>
#include <vector>

#include "keys/chains.h"
#include "shared/parallel.h"
#include "shared/scratch.h"

namespace jsparse::keys {

struct Candidate {
  uint32_t staleness;
  int32_t row;
};

struct Candidates {
  Candidate* items;
  int64_t size;

  int64_t CountFrom(uint32_t least) const {
    int32_t count = 0;
    for (int64_t i = 0; i < size; ++i) count += items[i].staleness >= least;
    return count;
  }

  // The `rank`-th largest staleness, but at least 1.
  uint32_t Threshold(int64_t rank) const {
    uint32_t used_bits = 0, threshold = 0;
    for (int64_t i = 0; i < size; ++i) used_bits |= items[i].staleness;
    for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
      if ((used_bits & bit) && CountFrom(threshold | bit) >= rank) threshold |= bit;
    }
    return Max(threshold, 1u);
  }

  // Writes the rows of at most `wanted`, and returns how many. Of equal ones the last are taken.
  int64_t TakeStalest(int64_t wanted, int32_t* rows) const {
    const uint32_t threshold = Threshold(wanted);
    int64_t surplus = CountFrom(threshold) - wanted, count = 0;
    for (int64_t i = 0; i < size && count < wanted; ++i) {
      const bool is_tie = items[i].staleness == threshold;
      surplus -= is_tie;
      rows[count] = items[i].row;
      count += (items[i].staleness > threshold) | (is_tie & (surplus < 0));
    }
    return count;
  }
};

class Window {
 public:
  // Only the rows below `size` have keys.
  Window(const Chains& chains, int64_t size, uint32_t clock, int64_t wanted, int64_t hits,
         int64_t hand)
      : chains_(chains), size_(size), clock_(clock), wanted_(wanted) {
    const int64_t all_turns = CeilDiv(chains.rows, kTurn);
    const int64_t candidates = Max(wanted * kCandidates, wanted + hits);
    const int64_t turns = wanted > 0 ? Min(CeilDiv(candidates, kTurn) + 1, all_turns) : 0;
    hand = (hand % all_turns + all_turns) % all_turns;
    runs_.reserve(kStripes * turns);
    for (int64_t stripe = 0; stripe < kStripes; ++stripe) {
      for (int64_t turn = hand; turn < hand + turns; ++turn) {
        runs_.push_back((stripe * all_turns + (turn < all_turns ? turn : turn - all_turns)) * kRun);
      }
    }
  }

  int64_t turns() const { return runs_.size() / kStripes; }

  // Writes at most `wanted` rows, and returns how many.
  int64_t Choose(ffi::ThreadPool& pool, Scratch& scratch, int32_t* victims) const {
    // A low guess at the threshold leaves few rows to choose from. It never changes the choice.
    constexpr int64_t kStride = 37;
    Candidate* const room = scratch.Take<Candidate>(runs_.size() * kRun);
    const Candidates sample{room, Scan({0, static_cast<int64_t>(runs_.size())}, kStride, 1, room)};
    Candidates all = Gather(pool, sample.Threshold(3 * wanted_ / (2 * kStride) + kRun), room);
    if (all.size < wanted_) all = Gather(pool, 1, room);
    return all.TakeStalest(wanted_, victims);
  }

 private:
  static constexpr int64_t kStripes = 256, kRun = 16, kCandidates = 8;
  static constexpr int64_t kTurn = kStripes * kRun;

  uint32_t Staleness(int64_t row) const {
    const uint32_t age = clock_ - chains_.entries[row].last_seen;
    if (!chains_.counts || age == 0) return age;
    return (kMostCount - Min(chains_.counts[row], kMostCount)) << 16 | Min(age, kMostCount);
  }

  // Writes the rows of these runs that are at least this stale, and returns how many.
  int64_t Scan(Range range, int64_t stride, uint32_t least, Candidate* out) const {
    int64_t count = 0;
    for (int64_t run = range.begin; run < range.end; run += stride) {
      const int64_t later = runs_[Min(run + stride * kAhead / 2, range.end - 1)];
      Prefetch(RowAddress(chains_.entries, later, sizeof(Entry)), kRun * sizeof(Entry));
      const int32_t end = Min(runs_[run] + kRun, size_);
      for (int32_t row = runs_[run]; row < end; ++row) {
        const uint32_t staleness = Staleness(row);
        out[count] = {staleness, row};
        count += staleness >= least;
      }
    }
    return count;
  }

  Candidates Gather(ffi::ThreadPool& pool, uint32_t least, Candidate* room) const {
    const int64_t runs = runs_.size();
    const Chunks chunks{runs, NumWorkers(pool, runs * kRun / kWorkPerTask)};
    std::vector<int64_t> counts(chunks.count);
    chunks.ForEach(pool, [&](int64_t chunk, Range range) {
      counts[chunk] = Scan(range, 1, least, room + range.begin * kRun);
    });
    Candidates all{room, counts[0]};
    for (int64_t chunk = 1; chunk < chunks.count; all.size += counts[chunk++]) {
      memmove(room + all.size, room + chunks[chunk].begin * kRun,
              counts[chunk] * sizeof(Candidate));
    }
    return all;
  }

  Chains chains_;
  int64_t size_;
  uint32_t clock_;
  int64_t wanted_;
  std::vector<int32_t> runs_;  // The first row of each.
};

}  // namespace jsparse::keys
