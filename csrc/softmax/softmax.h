// What the softmax over each row's slots shares with its inner loops, `softmax_loops.cc`.
#pragma once

#include "shared/compressed.h"
#include "shared/loops.h"

namespace jsparse {

template <typename Real>
struct RowSoftmax {
  Compressed matrix;
  int64_t heads;
  // [slots, heads]. Scores become weights, or the scores' tangents become those of the weights.
  Real* data;
  const Real* weights;  // For tangents; otherwise null.
};

template <Isa kIsa, typename Real>
void NormalizeRows(Loops<kIsa>, const RowSoftmax<Real>& softmax, Range rows);

}  // namespace jsparse
