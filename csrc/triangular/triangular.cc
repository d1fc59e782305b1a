// Substitution on a matrix's own slots, in place. `kernels/triangular` defines the result.
#include "compress/sort_rows.h"
#include "shared/scalars.h"

namespace jsparse {
namespace {

constexpr int64_t kSystemsPerTask = 32;

// The slots of a square matrix, or of its transpose.
template <typename T>
struct Slots {
  const int32_t *rows, *cols;  // Every second number is this axis's.
  const T* values;
  int64_t count, order;

  int64_t Row(int64_t k) const { return rows[2 * k]; }
  int64_t Col(int64_t k) const { return cols[2 * k]; }
  bool IsEntry(int64_t k) const { return InRange(Row(k), order) & InRange(Col(k), order); }
  Slots Transposed() const { return {cols, rows, values, count, order}; }

  bool AreInRowOrder() const {
    for (int64_t k = 0, previous = 0; k < count; ++k) {
      if (IsEntry(k) && std::exchange(previous, Row(k)) > Row(k)) return false;
    }
    return true;
  }

  Slots InRowOrder(ffi::ThreadPool& pool, Scratch& scratch) const {
    int32_t* const indices = scratch.Take<int32_t>(2 * count);
    T* const sorted = scratch.Take<T>(count);
    const auto row_of = [*this](int64_t k) -> uint32_t { return IsEntry(k) ? Row(k) : -1; };
    const auto place = [*this, indices, sorted](int64_t position, int64_t k) {
      indices[2 * position] = Row(k);
      indices[2 * position + 1] = Col(k);
      sorted[position] = values[k];
    };
    const Shares shares(pool, count, order, row_of);
    const int64_t entries = SortByRow(pool, scratch, shares, count, order, row_of,
                                      scratch.Take<int32_t>(order + 1), place);
    return {indices, indices + 1, sorted, entries, order};
  }
};

// Solves by a triangle of a matrix whose slots are in row order, or by that triangle's transpose.
template <typename T>
struct Substitution {
  Slots<T> matrix;
  bool lower, transposed, unit_diagonal;

  // `x` has a row of `step` numbers for each unknown. `kSystems` is 1 if there is one, else 0.
  template <int kSystems>
  void Run(T* x, int64_t step, int64_t systems, T* diagonal) const {
    if (kSystems) systems = step = kSystems;
    const bool ascends = lower != transposed;
    const int64_t direction = ascends ? 1 : -1;
    T sums[kSystems ? kSystems : kSystemsPerTask];
    for (int64_t solved = 0, end = ascends ? 0 : matrix.count - 1; solved < matrix.order;
         ++solved) {
      const int64_t row = ascends ? solved : matrix.order - 1 - solved, begin = end;
      T pivot{};
      for (; InRange(end, matrix.count); end += direction) {
        if (matrix.Row(end) != row) {
          if (matrix.IsEntry(end)) break;
        } else if (matrix.Col(end) == row) {
          pivot += matrix.values[end];
        }
      }
      if (unit_diagonal) pivot = 1;
      if (diagonal) diagonal[row] = pivot;

      const Range side = lower ? Range{0, row} : Range{row + 1, matrix.order};
      const auto for_each_entry = [&](auto visit) {
        for (int64_t k = begin; k != end; k += direction) {
          if (matrix.Row(k) == row && InRange(matrix.Col(k) - side.begin, side.size())) {
            visit(matrix.values[k], x + matrix.Col(k) * step);
          }
        }
      };
      T* const own = x + row * step;
      std::copy_n(own, systems, sums);
      if (transposed) {
        for (int64_t s = 0; s < systems; ++s) own[s] = sums[s] /= pivot;
        for_each_entry([&](T value, T* other) {
          for (int64_t s = 0; s < systems; ++s) other[s] -= Times(value, sums[s]);
        });
      } else {
        for_each_entry([&](T value, T* other) {
          for (int64_t s = 0; s < systems; ++s) sums[s] -= Times(value, other[s]);
        });
        for (int64_t s = 0; s < systems; ++s) own[s] = sums[s] / pivot;
      }
    }
  }
};

// `x` is the buffer of the right-hand sides.
ffi::Error Substitute(ffi::ThreadPool pool, Buffer indices, Buffer values, Buffer, Output x,
                      Output diagonal, bool lower, bool transposed, bool unit_diagonal) {
  if (!AreInt32({indices}) || Count(indices) != 2 * Count(values)) {
    return ffi::Error::InvalidArgument("jsparse: each value needs two int32 coordinates");
  }
  const int64_t systems = Width(*x);
  return WithScratch([&](Scratch& scratch) {
    return DispatchScalar(*x, [&](auto value) {
      using T = decltype(value);
      const int32_t* const rows = Data<int32_t>(indices);
      const Slots<T> slots{rows, rows ? rows + 1 : rows, Data<T>(values), Count(values), Rows(*x)};
      Substitution<T> job{slots, lower, transposed, unit_diagonal};
      if (!slots.AreInRowOrder()) {
        if (slots.Transposed().AreInRowOrder()) {
          job = {slots.Transposed(), !lower, !transposed, unit_diagonal};
        } else {
          job.matrix = slots.InRowOrder(pool, scratch);
        }
      }
      T* const pivots = Data<T>(*diagonal);
      if (systems == 1) return job.template Run<1>(Data<T>(*x), 1, 1, pivots);
      Chunks{systems, CeilDiv(systems, kSystemsPerTask)}.ForEach(pool, [&](int64_t i, Range some) {
        job.template Run<0>(Data<T>(*x) + some.begin, systems, some.size(), i ? nullptr : pivots);
      });
    });
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_substitute, Substitute,
                BindThreadPool()
                    .Arg<Buffer>()  // indices
                    .Arg<Buffer>()  // values
                    .Arg<Buffer>()  // b
                    .Ret<Buffer>()  // x
                    .Ret<Buffer>()  // diagonal
                    .Attr<bool>("lower")
                    .Attr<bool>("transposed")
                    .Attr<bool>("unit_diagonal"));

}  // namespace jsparse
