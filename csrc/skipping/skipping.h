// What the product that skips zeros shares with its inner loop, `skipping_loop.cc`.
#pragma once

#include "shared/loops.h"

namespace jsparse {

struct Nonzero {
  uint32_t column;  // Counted from the start of its block.
  float value;
};

// The non-zeros of the left factor. Its columns are cut into blocks and its rows into bands, and
// each band of a block packs its rows' non-zeros at the start of a space that could hold all.
struct Nonzeros {
  static constexpr int64_t kBand = 64;
  static constexpr int64_t kLeastDepth = 64;  // The same number stands in `kernels/skipping`.
  static constexpr int64_t kMostDepth = 512;

  Nonzero* items;
  uint32_t* ends;  // [blocks, rows]: where each row's non-zeros end in their band.
  int64_t rows, columns;
  int64_t depth;  // The number of columns in a block.

  int64_t NumBlocks() const { return CeilDiv(columns, depth); }
  Range Block(int64_t block) const { return {block * depth, Min((block + 1) * depth, columns)}; }
  Nonzero* Band(int64_t block, int64_t first_row) const {
    return items + Block(block).begin * rows + first_row * Block(block).size();
  }
};

// The result is computed in panels of as many columns as eight vectors hold.
constexpr int kPanelVectors = 8;

template <Isa kIsa>
constexpr int64_t PanelWidth(Loops<kIsa>) {
  return kPanelVectors * (kIsa == Isa::kAvx512 ? 16 : kIsa == Isa::kAvx2 ? 8 : 4);
}

// Adds some rows of a block, times the matching rows of a panel of the right factor, to `sums`.
// The first block sets `sums` instead. `rows` starts at a band.
template <Isa kIsa>
void AddBlockProduct(Loops<kIsa>, const Nonzeros& left, int64_t block, Range rows,
                     const float* panel, float* sums);

}  // namespace jsparse
