// Draws entries of some rows without replacement. `kernels/neighbors/draw.py` defines the result,
// and explains both methods.
#include <algorithm>
#include <cmath>

#include "shared/compressed.h"
#include "shared/prefetch.h"
#include "shared/scratch.h"

namespace jsparse {
namespace {

// So many rows are drawn from before any of their entries is read, which leaves time to fetch them.
constexpr int64_t kRowsPerBatch = 16;
constexpr int64_t kWorkPerDraw = 8;

// The random numbers of one row of the result.
struct Stream {
  uint32_t start;

  uint32_t Bits(uint32_t counter) const { return Scramble(start + counter * 0x9E3779B9u); }
  float Fraction(uint32_t counter) const { return ((Bits(counter) >> 9) + 0.5f) * 0x1p-23f; }
};

// Each way to draw has its own working memory, for up to `most` draws. It writes their positions,
// and returns their number.

struct Uniformly {
  int64_t most;
  // A mark stands for all ranks with the same low bits, so in a longer row it is only a hint.
  uint32_t mask;
  bool* marks;

  Uniformly(Scratch& scratch, int64_t most)
      : most(most),
        mask(~uint64_t{0} >> __builtin_clzll(std::clamp<int64_t>(64 * most, 4095, INT32_MAX))),
        marks(scratch.Take<bool>(int64_t{mask} + 1)) {
    std::fill_n(marks, int64_t{mask} + 1, false);
  }

  int64_t operator()(Stream stream, Range row, int32_t* positions) const {
    if (row.size() <= most) {
      for (int64_t i = 0; i < row.size(); ++i) positions[i] = row.begin + i;
      return row.size();
    }
    for (int64_t i = 0; i < most; ++i) {
      const uint32_t last = row.size() - most + i, drawn = stream.Bits(i) % (last + 1);
      bool is_repeat = marks[drawn & mask];
      if (last > mask && is_repeat) {
        is_repeat = std::count(positions, positions + i, row.begin + drawn);
      }
      const uint32_t rank = drawn + is_repeat * (last - drawn);
      marks[rank & mask] = true;
      positions[i] = row.begin + rank;
    }
    for (int64_t i = 0; i < most; ++i) marks[(positions[i] - row.begin) & mask] = false;
    return most;
  }
};

struct ByWeight {
  struct Arrival {
    float time;
    uint32_t node;

    bool operator<(Arrival other) const { return time > other.time; }  // The earliest is on top.
  };

  int64_t most;
  const float* trees;
  Arrival* heap;

  // A draw adds a subtree for each level, and no two subtrees share an entry.
  ByWeight(Scratch& scratch, int64_t most, Buffer trees)
      : most(most),
        trees(Data<float>(trees)),
        heap(scratch.Take<Arrival>(Min(32 * most, Count(trees) / 2))) {}

  int64_t operator()(Stream stream, Range row, int32_t* positions) const {
    const float* const sums = trees + 2 * row.begin;
    int64_t count = 0, waiting = 0;
    if (sums[1] > 0) heap[waiting++] = {0, 1};
    while (count < most && waiting) {
      std::pop_heap(heap, heap + waiting);
      auto [time, node] = heap[--waiting];
      while (node < row.size()) {
        const uint32_t left = 2 * node, right = left + 1;
        const bool goes_right = stream.Fraction(left) * (sums[left] + sums[right]) >= sums[left];
        node = left + (goes_right & (sums[right] > 0));
        if (const uint32_t other = node ^ 1; sums[other] > 0) {
          heap[waiting++] = {time - std::log(stream.Fraction(right)) / sums[other], other};
          std::push_heap(heap, heap + waiting);
        }
      }
      positions[count++] = row.begin + node - row.size();
    }
    return count;
  }
};

template <typename Index>
struct Draws {
  RowOffsets offsets;
  const Index* sources;
  const int32_t* slots;  // Null: position k has slot k.
  const float* values;   // Null: none are wanted.
  const int32_t* rows;
  const uint32_t* seed;
  int64_t fanout;
  Index* neighbors;
  int32_t* drawn_slots;
  float* drawn_values;

  template <typename Way>
  void DrawBatch(const Way& draw, Range batch) const {
    int64_t counts[kRowsPerBatch] = {};
    for (int64_t i = batch.begin; i < batch.end; ++i) {
      if (!InRange(rows[i], offsets.rows)) continue;
      const Range entries = offsets.Entries(rows[i]);
      if (entries.size() == 0) continue;
      int32_t* const positions = drawn_slots + i * fanout;
      const Stream stream{Scramble(Scramble(seed[0] + i) ^ seed[1])};
      const int64_t count = counts[i - batch.begin] = draw(stream, entries, positions);
      for (int64_t j = 0; j < count; ++j) {
        PrefetchRow(sources, positions[j], sizeof(Index));
        if (slots) PrefetchRow(slots, positions[j], sizeof(int32_t));
        if (values && !slots) PrefetchRow(values, positions[j], sizeof(float));
      }
    }
    for (int64_t i = batch.begin; i < batch.end; ++i) {
      for (int64_t k = i * fanout; k < i * fanout + counts[i - batch.begin]; ++k) {
        const int32_t position = drawn_slots[k], slot = slots ? slots[position] : position;
        neighbors[k] = sources[position];
        drawn_slots[k] = slot;
        if (values && InRange(slot, offsets.entries)) drawn_values[k] = values[slot];
      }
    }
  }

  template <typename Way>
  void DrawRows(const Way& draw, Range range) const {
    const int64_t first = range.begin * fanout, size = range.size() * fanout;
    std::fill_n(neighbors + first, size, -1);
    std::fill_n(drawn_slots + first, size, -1);
    if (values) std::fill_n(drawn_values + first, size, 0);
    for (int64_t i = range.begin; i < range.end; ++i) {
      PrefetchRow(offsets.offsets, rows[i], sizeof(int32_t));
    }
    for (int64_t i = range.begin; i < range.end; i += kRowsPerBatch) {
      DrawBatch(draw, {i, Min(i + kRowsPerBatch, range.end)});
    }
  }

  template <typename Way, typename... Operands>
  void Run(ffi::ThreadPool& pool, Scratch& scratch, int64_t count, Operands... operands) const {
    const Chunks chunks{count, Min(count, CeilDiv(count * fanout * kWorkPerDraw, kWorkPerTask))};
    std::vector<Way> ways;
    for (int64_t worker = 0; worker < NumWorkers(pool, chunks.count); ++worker) {
      ways.emplace_back(scratch, Min(fanout, offsets.entries), operands...);
    }
    ParallelFor(pool, chunks.count,
                [&](int64_t chunk, int64_t worker) { DrawRows(ways[worker], chunks[chunk]); });
  }
};

ffi::Error Draw(ffi::ThreadPool pool, Buffer offsets, Buffer sources, Buffer slots, Buffer trees,
                Buffer values, Buffer rows, Buffer seed, Output neighbors, Output drawn_slots,
                Output drawn_values) {
  const int64_t entries = Rows(sources);
  const auto holds = [](Buffer x, ffi::DataType type, int64_t count) {
    return Count(x) == 0 || (x.element_type() == type && Count(x) == count);
  };
  if (!AreInt32({offsets}) || !holds(slots, ffi::S32, entries) ||
      !holds(trees, ffi::F32, 2 * entries) || !holds(values, ffi::F32, entries)) {
    return CorruptRows();
  }
  return WithScratch([&](Scratch& scratch) {
    return DispatchIndex(sources, [&](auto index) {
      using Index = decltype(index);
      const Draws<Index> draws{
          {Data<int32_t>(offsets), Max<int64_t>(Count(offsets) - 1, 0), entries, 0},
          Data<Index>(sources),
          Data<int32_t>(slots),
          Data<float>(values),
          Data<int32_t>(rows),
          Data<uint32_t>(seed),
          Width(*neighbors),
          Data<Index>(*neighbors),
          Data<int32_t>(*drawn_slots),
          Data<float>(*drawn_values)};
      if (Count(trees)) {
        draws.template Run<ByWeight>(pool, scratch, Rows(rows), trees);
      } else {
        draws.template Run<Uniformly>(pool, scratch, Rows(rows));
      }
      return ffi::Error::Success();
    });
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_draw_neighbors, Draw,
                BindCompressed(BindThreadPool())
                    .Arg<Buffer>()    // trees of weights
                    .Arg<Buffer>()    // values
                    .Arg<Buffer>()    // rows
                    .Arg<Buffer>()    // seed
                    .Ret<Buffer>()    // neighbours
                    .Ret<Buffer>()    // slots
                    .Ret<Buffer>());  // values

}  // namespace jsparse
