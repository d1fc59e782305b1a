// The inner loop of the row update. Each instruction runs over a whole tile of rows, so that
// decoding it costs little and narrow rows fill the vectors too. What is the same all along a row,
// such as a row-wise accumulator, is kept and computed as one number a row.
#pragma once

#include "row_update/power.h"
#include "shared/loops.h"
#include "shared/vectors.h"

namespace jsparse {
namespace {

template <int kLanes, typename From, typename To>
JSPARSE_INLINE void CopyRow(const From* from, To* to, int64_t width) {
  const int64_t last = width - kLanes;
  for (int64_t i = 0; i < last; i += kLanes) Store<kLanes>(Load<kLanes>(from + i), to + i);
  Store<kLanes>(Load<kLanes>(from + last), to + last);
}

JSPARSE_INLINE bool HasWholeRows(const UpdatedArray& array) {
  return !array.per_row && array.storage != Storage::kLastStep;
}

// Calls `run` with the array's data, if its rows can be copied as they are.
template <typename Real, typename Run>
JSPARSE_INLINE bool IfWholeRows(const UpdatedArray& array, Run&& run) {
  if (!HasWholeRows(array)) return false;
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
  for (int64_t i = 0; i < tile.rows; ++i) to[i] = rule.Read(array, tile.ids[i], 0);
}

template <int kLanes, typename Real>
void WriteWholeRows(const RowRule<Real>& rule, const UpdatedArray& array, const Tile<Real> tile,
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
  IfWholeRows<Real>(array, [&](auto* data) {
    for (int64_t i = 0; i < tile.rows; ++i) {
      CopyRow<kLanes>(from + i * width, data + tile.RowOf(array, i) * width, width);
    }
  });
}

template <Op kOp, typename Real>
void EvaluateAll(Real* __restrict result, const Real* a, const Real* b, const Real* c,
                 int64_t size) {
  if constexpr (kOp == Op::kPower && std::is_same_v<Real, float>) return Powers(result, a, b, size);
  // Registers are padded to whole vectors, which pays unless each element is a library call.
  if (kOp != Op::kPower && kOp != Op::kExp && kOp != Op::kExpm1 && kOp != Op::kLog) {
    size = CeilDiv(size, kMaxLanes<Real>) * kMaxLanes<Real>;
  }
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

// Asks for the next tile's rows, a few at each stage of this tile's work. Asked for all at once,
// they would fill the processor's queue of loads, and it would then wait instead of computing.
template <typename Real>
class RowPrefetcher {
 public:
  RowPrefetcher(const RowRule<Real>& rule, const Tile<Real>& tile, int stages)
      : next_(tile.ids + tile.rows), rows_(tile.upcoming) {
    for (int i = 0; i < rule.num_inputs; ++i) {
      const UpdatedArray& array = rule.arrays[i];
      if (!array.IsRead()) continue;
      const int64_t bytes = array.storage == Storage::kAccumulator ? sizeof(Real)
                            : array.storage == Storage::kBFloat16  ? sizeof(BFloat16)
                                                                   : sizeof(int32_t);
      arrays_[count_++] = {array.data, array.per_row ? bytes : bytes * rule.width};
    }
    stages_ = stages;
    if (K[0] == 0) { for (int r = 0; r < rows_; ++r) for (int a = 0; a < count_; ++a) PrefetchRow(arrays_[a].data, next_[r], arrays_[a].row_bytes); rows_ = 0; }
    if (K[0] >= 2) {
      for (int a = 0; a < count_; ++a) for (int r = 0; r < rows_; ++r) Prefetch(RowAddress(arrays_[a].data, next_[r], arrays_[a].row_bytes), 1);
      if (K[0] == 3) { for (int r = 0; r < rows_; ++r) for (int a = 0; a < count_; ++a) PrefetchRow(arrays_[a].data, next_[r], arrays_[a].row_bytes); rows_ = 0; }
      if (K[0] == 4) rows_ = 0;
    }
  }

  JSPARSE_INLINE void Advance() {
    for (credit_ += rows_ * count_; credit_ >= stages_; credit_ -= stages_) {
      PrefetchRow(arrays_[array_].data, *next_, arrays_[array_].row_bytes);
      if (++array_ == count_) array_ = 0, ++next_;
    }
  }

 private:
  struct Array {
    const void* data;
    int64_t row_bytes;
  };

  Array arrays_[kMaxArrays];
  const int64_t* next_;
  int rows_, stages_, count_ = 0, array_ = 0, credit_ = 0;
};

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

  RowPrefetcher<Real> prefetcher(rule, tile, rule.num_instructions + rule.num_arrays + rule.num_inputs);

  for (int i = 0; i < rule.num_inputs; ++i) {
    prefetcher.Advance();
    if (!rule.arrays[i].IsRead()) continue;
    ReadRows<kLanes>(rule, rule.arrays[i], tile, reg(1 + i));
    extents[1 + i] = HasWholeRows(rule.arrays[i]) ? Extent::kWholeRows : Extent::kOneARow;
  }
  for (int i = 0; i < rule.num_instructions; ++i) {
    prefetcher.Advance();
    const auto [op, result, a, b, c] = rule.program[i];
    extents[result] = Extent::kOneARow;
    if (K[2]&4) { extents[result] = Extent::kWholeRows; continue; }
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
    prefetcher.Advance();
    const UpdatedArray& array = rule.arrays[i];
    if (!array.IsWritten() || K[2]&8) continue;
    if (HasWholeRows(array)) {
      WriteWholeRows<kLanes>(rule, array, tile, whole_rows(array.result));
      continue;
    }
    const int64_t stride = extents[array.result] == Extent::kWholeRows ? rule.width : 1;
    for (int64_t row = 0; row < tile.rows; ++row) {
      rule.Write(array, tile.RowOf(array, row), 0, reg(array.result)[row * stride]);
    }
  }
}

}  // namespace
}  // namespace jsparse
