// Subtracts products of dense blocks, real or complex, from chosen rows and columns of a block.
#pragma once

#include "cholesky/dense_loops.h"
#include "shared/scalars.h"

namespace jsparse {

// A matrix that is stored by columns, `step` apart.
template <typename T>
struct Block {
  T* data;
  int64_t step;

  T& operator()(int64_t row, int64_t column) const { return data[column * step + row]; }
  Block From(int64_t row, int64_t column) const { return {data + column * step + row, step}; }
  operator Block<const T>() const { return {data, step}; }
};

// The right operand of a product: a block, perhaps transposed or conjugated.
template <typename T>
struct Right {
  const T* data;
  int64_t column_step, depth_step;
  bool conjugated;

  static Right Plain(Block<const T> b) { return {b.data, b.step, 1, false}; }
  static Right Conjugate(Block<const T> b) { return {b.data, b.step, 1, true}; }
  static Right Transpose(Block<const T> b) { return {b.data, 1, b.step, false}; }
  static Right Adjoint(Block<const T> b) { return {b.data, 1, b.step, true}; }
};

// The product of a [rows, depth] and a [depth, columns] matrix.
template <typename T>
struct Product {
  int64_t rows, columns, depth;
  Block<const T> left;
  Right<T> right;

  // Row i goes to `target_rows[i]`, and likewise the columns. Null stands for 0, 1, 2, ...
  void SubtractFrom(Block<T> target, const int32_t* target_rows = nullptr,
                    const int32_t* target_columns = nullptr) const;

 private:
  using Real = RealOf<T>;
  static constexpr int kParts = kIsComplex<T> ? 2 : 1;
  static constexpr int64_t kTileRows = 48 / kParts, kTileColumns = 64 / kParts;

  static constexpr int64_t kFewProducts = 16 * kParts;

  void RunPlainly(Block<T> target, const int32_t* target_rows,
                  const int32_t* target_columns) const {
    for (int64_t j = 0; j < columns; ++j) {
      for (int64_t k = 0; k < depth; ++k) {
        const T plain = right.data[j * right.column_step + k * right.depth_step];
        const T weight = right.conjugated ? Conj(plain) : plain;
        for (int64_t i = 0; i < rows; ++i) {
          target(At(target_rows, i), At(target_columns, j)) -= Times(left(i, k), weight);
        }
      }
    }
  }

  // Complex operands are read as real ones with twice the rows, and twice the columns.
  void RunOnParts(Range some_rows, Range some_columns, Block<Real> out, bool from_zero) const {
    const RealProduct<Real> product{
        kParts * some_rows.size(),
        kParts * some_columns.size(),
        depth,
        reinterpret_cast<const Real*>(left.data + some_rows.begin),
        kParts * left.step,
        reinterpret_cast<const Real*>(right.data + some_columns.begin * right.column_step),
        kParts * right.column_step,
        kParts * right.depth_step,
        kParts - 1,
        out.data,
        out.step,
        from_zero};
    DispatchIsa([&](auto loops) { SubtractRealProduct(loops, product); });
  }

  T FromParts(Block<Real> parts, int64_t i, int64_t j) const {
    if constexpr (kIsComplex<T>) {
      const Block<Real> four = parts.From(2 * i, 2 * j);
      const Real sign = right.conjugated ? -1 : 1;
      return {four(0, 0) - sign * four(1, 1), four(1, 0) + sign * four(0, 1)};
    } else {
      return parts(i, j);
    }
  }

  static int64_t At(const int32_t* map, int64_t i) { return map ? map[i] : i; }

  static bool IsRun(const int32_t* map, Range range) {
    return At(map, range.end - 1) - At(map, range.begin) == range.size() - 1;
  }
};

template <typename T>
void Product<T>::SubtractFrom(Block<T> target, const int32_t* target_rows,
                              const int32_t* target_columns) const {
  if (rows * columns * depth <= kFewProducts) {
    return RunPlainly(target, target_rows, target_columns);
  }
  if constexpr (!kIsComplex<T>) {
    if (!target_rows && !target_columns) return RunOnParts({0, rows}, {0, columns}, target, false);
  }
  alignas(kCacheLine) Real buffer[kParts * kTileRows * kParts * kTileColumns];
  const Block<Real> tile{buffer, kParts * kTileRows};
  for (int64_t column = 0; column < columns; column += kTileColumns) {
    const Range across{column, Min(column + kTileColumns, columns)};
    for (int64_t row = 0; row < rows; row += kTileRows) {
      const Range down{row, Min(row + kTileRows, rows)};
      const bool rows_are_run = IsRun(target_rows, down);
      if constexpr (!kIsComplex<T>) {
        if (rows_are_run && IsRun(target_columns, across)) {
          const Block<T> corner = target.From(At(target_rows, row), At(target_columns, column));
          RunOnParts(down, across, corner, false);
          continue;
        }
      }
      RunOnParts(down, across, tile, true);
      for (int64_t j = 0; j < across.size(); ++j) {
        T* const __restrict out = &target(0, At(target_columns, column + j));
        if (rows_are_run) {
          const int64_t first = At(target_rows, row);
          for (int64_t i = 0; i < down.size(); ++i) out[first + i] += FromParts(tile, i, j);
        } else {
          for (int64_t i = 0; i < down.size(); ++i) {
            out[target_rows[row + i]] += FromParts(tile, i, j);
          }
        }
      }
    }
  }
}

}  // namespace jsparse
