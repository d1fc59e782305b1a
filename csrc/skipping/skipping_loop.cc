// The inner loop of the product that skips zeros, for the instruction set JSPARSE_ISA.
#include "shared/vectors.h"
#include "skipping/skipping.h"

namespace jsparse {

template <Isa kIsa>
void AddBlockProduct(Loops<kIsa>, const Nonzeros& left, int64_t block, Range rows,
                     const float* panel, float* sums) {
  constexpr int kLanes = kMaxLanes<float>;
  constexpr int64_t kWidth = kPanelVectors * kLanes;
  static_assert(kWidth == PanelWidth(Loops<kIsa>{}));
  const uint32_t* const ends = left.ends + block * left.rows;
  for (int64_t first = rows.begin; first < rows.end; first += Nonzeros::kBand) {
    const Nonzero* const band = left.Band(block, first);
    const Nonzero* item = band;
    const int64_t last = Min(first + Nonzeros::kBand, rows.end);
    for (int64_t row = first; row < last; ++row, sums += kWidth) {
      Vector<float, kLanes> sum[kPanelVectors] = {};
      if (block > 0) {
#pragma GCC unroll 16
        for (int i = 0; i < kPanelVectors; ++i) sum[i] = Load<kLanes>(sums + i * kLanes);
      }
      for (const Nonzero* const end = band + ends[row]; item < end; ++item) {
        const float* const right = panel + item->column * kWidth;
#pragma GCC unroll 16
        for (int i = 0; i < kPanelVectors; ++i) {
          sum[i] += item->value * Load<kLanes>(right + i * kLanes);
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kPanelVectors; ++i) Store<kLanes>(sum[i], sums + i * kLanes);
    }
  }
}

template void AddBlockProduct(Loops<Isa::JSPARSE_ISA>, const Nonzeros&, int64_t, Range,
                              const float*, float*);

}  // namespace jsparse
