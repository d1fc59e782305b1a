// The inner loop of a sum whose slots are in no order.
#pragma once

#include "shared/loops.h"
#include "shared/vectors.h"

namespace jsparse {
namespace {

template <int kLanes, typename T, typename Index>
__attribute__((noinline)) void AddPlaced(const RowSums<T, Index> sums, const Placed* placed,
                                         int64_t size, Accumulator<T>* out) {
  using Real = Accumulator<T>;
  const int64_t width = sums.width, last = width - kLanes;
  const int64_t ahead = RowsAhead(4 * width * sizeof(Real), kVectorBytes);
  for (int64_t i = 0; i < size; ++i) {
    const Placed upcoming = placed[Min(i + ahead, size - 1)];
    PrefetchRow(sums.x, sums.sources[upcoming.slot], width * sizeof(T));
    PrefetchRow<Use::kWrite>(out, upcoming.row, width * sizeof(Real));
    const int64_t source = sums.sources[placed[i].slot];
    if (!InRange(source, sums.x_rows)) continue;
    const Real weight = sums.weights ? sums.weights[placed[i].slot] : 1;
    const T* const from = sums.x + source * width;
    Real* const to = out + placed[i].row * width;
    // The last vector overlaps the one before it, so it is read first.
    const auto end = Load<kLanes>(to + last) + weight * Load<kLanes>(from + last);
    for (int64_t j = 0; j < last; j += kLanes) {
      Store<kLanes>(Load<kLanes>(to + j) + weight * Load<kLanes>(from + j), to + j);
    }
    Store<kLanes>(end, to + last);
  }
}

}  // namespace
}  // namespace jsparse
