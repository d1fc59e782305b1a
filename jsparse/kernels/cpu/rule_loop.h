// The inner loop of the row update. Each instruction runs over a whole tile of rows, so that
// decoding it costs little and narrow rows fill the vectors too.
#pragma once

#include "loops.h"
#include "vectors.h"

namespace jsparse {
namespace {

template <int kLanes, typename From, typename To>
JSPARSE_INLINE void CopyRow(const From* from, To* to, int64_t width) {
  const int64_t last = width - kLanes;
  for (int64_t i = 0; i < last; i += kLanes) Store<kLanes>(Load<kLanes>(from + i), to + i);
  Store<kLanes>(Load<kLanes>(from + last), to + last);
}

// Calls `run` with the array's data, if its rows can be copied as they are.
template <typename Real, typename Run>
JSPARSE_INLINE bool IfWholeRows(const UpdatedArray& array, Run&& run) {
  if (array.per_row || array.storage == Storage::kLastStep) return false;
  if constexpr (std::is_same_v<Real, float>) {
    if (array.storage == Storage::kBFloat16) return run(static_cast<BFloat16*>(array.data)), true;
  }
  return run(static_cast<Real*>(array.data)), true;
}

template <int kLanes, typename Real>
void ReadRows(const RowRule<Real>& rule, const UpdatedArray& array, const Tile<Real> tile,
              Real* to) {
  const int64_t width = rule.width;
  const bool copied = IfWholeRows<Real>(array, [&](const auto* data) {
    for (int64_t i = 0; i < tile.rows; ++i) {
      CopyRow<kLanes>(data + tile.ids[i] * width, to + i * width, width);
    }
  });
  if (copied) return;
  for (int64_t i = 0; i < tile.rows; ++i) {
    std::fill_n(to + i * width, width, rule.Read(array, tile.ids[i], 0));
  }
}

template <int kLanes, typename Real>
void WriteRows(const RowRule<Real>& rule, const UpdatedArray& array, const Tile<Real> tile,
               const Real* from) {
  const int64_t width = rule.width;
  if (array.storage == Storage::kBFloat16 && rule.stochastic_rounding) {
    const uint32_t seed = *rule.seed;
    for (int64_t i = 0; i < tile.rows; ++i) {
      const int64_t id = tile.ids[i];
      BFloat16* const row = static_cast<BFloat16*>(array.data) + id * width;
      for (int64_t j = 0; j < width; ++j) {
        row[j] = NarrowStochastically(from[i * width + j], seed, id, j);
      }
    }
    return;
  }
  const bool copied = IfWholeRows<Real>(array, [&](auto* data) {
    for (int64_t i = 0; i < tile.rows; ++i) {
      CopyRow<kLanes>(from + i * width, data + tile.ids[i] * width, width);
    }
  });
  if (copied) return;
  for (int64_t i = 0; i < tile.rows; ++i) rule.Write(array, tile.ids[i], 0, from[i * width]);
}

template <Op kOp, typename Real>
void EvaluateAll(Real* __restrict result, const Real* a, const Real* b, const Real* c,
                 int64_t size) {
  // Registers are padded to whole vectors.
  size = CeilDiv(size, kMaxLanes<Real>) * kMaxLanes<Real>;
  for (int64_t i = 0; i < size; ++i) result[i] = Evaluate<kOp>(a[i], b[i], c[i]);
}

template <int kLanes, typename Real>
void SumEachRow(Real* result, const Real* values, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; ++row, values += width, result += width) {
    Vector<Real, kLanes> lanes = {};
    int64_t i = 0;
    for (; i + kLanes <= width; i += kLanes) lanes += Load<kLanes>(values + i);
    Real sum = SumLanes<kLanes, Real>(lanes);
    for (; i < width; ++i) sum += values[i];
    std::fill_n(result, width, sum);
  }
}

template <int kLanes, typename Real>
void UpdateTile(const RowRule<Real>& rule, const Tile<Real> tile) {
  const auto reg = [&](int number) { return tile.registers + number * tile.register_size; };
  for (int i = 0; i < rule.num_arrays; ++i)
    ReadRows<kLanes>(rule, rule.arrays[i], tile, reg(1 + i));
  for (int i = 0; i < rule.num_instructions; ++i) {
    const Instruction next = rule.program[i];
    if (next.op == Op::kRowSum) {
      SumEachRow<kLanes>(reg(next.result), reg(next.a), tile.rows, rule.width);
      continue;
    }
    DispatchOp(next.op, [&](auto op) {
      EvaluateAll<decltype(op)::value>(reg(next.result), reg(next.a), reg(next.b), reg(next.c),
                                       tile.rows * rule.width);
    });
  }
  for (int i = 0; i < rule.num_arrays; ++i) {
    WriteRows<kLanes>(rule, rule.arrays[i], tile, reg(rule.arrays[i].result));
  }
}

}  // namespace
}  // namespace jsparse
