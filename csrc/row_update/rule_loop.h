// The inner loop of the row update. Each instruction runs over a whole tile of rows, so that
// decoding it costs little and narrow rows fill the vectors too. What is the same all along a row,
// such as a row-wise accumulator, is kept and computed as one number a row.
#pragma once

#include "row_update/power.h"
#include "row_update/tile_rows.h"

namespace jsparse {
namespace {

template <Op kOp, typename Real>
void EvaluateAll(Real* __restrict result, const Real* a, const Real* b, const Real* c,
                 int64_t size) {
  if constexpr (kOp == Op::kPower && std::is_same_v<Real, float>) return Powers(result, a, b, size);
  // Registers are padded to whole vectors, which pays unless each element is a library call.
  if (kOp != Op::kPower && kOp != Op::kExp && kOp != Op::kExpm1 && kOp != Op::kLog) {
    size = CeilDiv(size, kMaxLanes<Real>) * kMaxLanes<Real>;
  }
#pragma GCC unroll 4
  for (int64_t i = 0; i < size; ++i) result[i] = Evaluate<kOp>(a[i], b[i], c[i]);
}

template <int kLanes, typename Real>
void SumEachRow(Real* result, const Real* values, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; ++row, values += width) {
    Vector<Real, kLanes> lanes = {};
    int64_t i = 0;
    for (; i + kLanes <= width; i += kLanes) lanes += Load<kLanes>(values + i);
    Real sum = SumLanes<kLanes, Real>(lanes);
    for (; i < width; ++i) sum += values[i];
    result[row] = sum;
  }
}

// Turns one number a row into whole rows. The last row goes first, so that it works in place.
template <int kLanes, typename Real>
void SpreadOverRows(Real* values, int64_t rows, int64_t width) {
  const int64_t last = width - kLanes;
  for (int64_t row = rows - 1; row >= 0; --row) {
    const Vector<Real, kLanes> lanes = values[row] - Vector<Real, kLanes>{};
    for (int64_t i = 0; i < last; i += kLanes) Store<kLanes>(lanes, values + row * width + i);
    Store<kLanes>(lanes, values + row * width + last);
  }
}

// What a register holds now. A scalar fills its register, so it serves as either of the others.
enum class Extent : uint8_t { kScalar, kOneARow, kWholeRows };

template <int kLanes, typename Real>
void UpdateTile(const RowRule<Real>& rule, const Tile<Real> tile) {
  Extent extents[kMaxRegisters] = {Extent::kWholeRows};
  const auto reg = [&](int number) { return tile.registers + number * tile.register_size; };
  const auto whole_rows = [&](int number) {
    if (extents[number] == Extent::kOneARow) {
      SpreadOverRows<kLanes>(reg(number), tile.rows, rule.width);
      extents[number] = Extent::kWholeRows;
    }
    return reg(number);
  };

  for (int i = 0; i < rule.num_inputs; ++i) {
    if (!rule.arrays[i].IsRead()) continue;
    ReadRows(rule, rule.arrays[i], tile, reg(1 + i));
    extents[1 + i] = HasWholeRows(rule.arrays[i]) ? Extent::kWholeRows : Extent::kOneARow;
  }
  for (int i = 0; i < rule.num_instructions; ++i) {
    const auto [op, result, a, b, c] = rule.program[i];
    extents[result] = Extent::kOneARow;
    if (op == Op::kRowSum) {
      SumEachRow<kLanes>(reg(result), whole_rows(a), tile.rows, rule.width);
      continue;
    }
    int64_t size = tile.rows;
    if (Max(extents[a], Max(extents[b], extents[c])) == Extent::kWholeRows) {
      for (const int operand : {a, b, c}) whole_rows(operand);
      extents[result] = Extent::kWholeRows;
      size *= rule.width;
    }
    Real *const to = reg(result), *const x = reg(a), *const y = reg(b), *const z = reg(c);
    DispatchOp(op, [&](auto known) { EvaluateAll<decltype(known)::value>(to, x, y, z, size); });
  }
  for (int i = 0; i < rule.num_arrays; ++i) {
    const UpdatedArray& array = rule.arrays[i];
    if (!array.IsWritten()) continue;
    if (HasWholeRows(array)) {
      WriteWholeRows(rule, array, tile, whole_rows(array.result));
      continue;
    }
    const int64_t stride = extents[array.result] == Extent::kWholeRows ? rule.width : 1;
    for (int64_t row = 0; row < tile.rows; ++row) {
      rule.Write(array, tile.RowOf(array.access == Access::kReport, row), 0,
                 reg(array.result)[row * stride]);
    }
  }
}

}  // namespace
}  // namespace jsparse
