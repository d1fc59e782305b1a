// The inner loop of sums of neighbouring numbers.
#pragma once

#include "shared/loops.h"
#include "shared/vectors.h"

namespace jsparse {
namespace {

// It reads a fixed number of values at a time, and masks those beyond a run's end. So most runs
// take one turn of the loop, whose end the processor then foresees.
template <typename T>
void SumEachRun(const RowOffsets runs, const T* values, Range rows, Accumulator<T>* out) {
  using Real = Accumulator<T>;
  constexpr int kLanes = kMaxLanes<T>, kAtOnce = 32, kVectors = kAtOnce / kLanes;
  Real numbers[kAtOnce];
  for (int i = 0; i < kAtOnce; ++i) numbers[i] = i;
  const Vector<Real, kLanes> zero = {};
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    Range left = runs.Entries(row);
    Vector<Real, kLanes> sums = {};
    for (; left.size() > 0 && left.begin + kAtOnce <= runs.entries; left.begin += kAtOnce) {
      const Real count = Min<int64_t>(left.size(), kAtOnce);
      Vector<Real, kLanes> part = {};
#pragma GCC unroll 16
      for (int i = 0; i < kVectors; ++i) {
        const auto terms = Load<kLanes>(values + left.begin + i * kLanes);
        part += Load<kLanes>(numbers + i * kLanes) < count ? terms : zero;
      }
      sums += part;
    }
    Real sum = SumLanes<kLanes, Real>(sums);
    for (int64_t k = left.begin; k < left.end; ++k) sum += Widen(values[k]);
    out[row] = sum;
  }
}

}  // namespace
}  // namespace jsparse
