// Products of two sparse matrices, a row at a time in a dense accumulator (Gustavson's method).
// `spgemm_xla.py` defines the results.
#include "../row_tasks.h"
#include "compressed.h"
#include "pages.h"

namespace jsparse {
namespace {

// Calls `run(rows, state)` on stretches of the product's rows. Each worker has its own state,
// which is made from the number of columns.
template <typename State, typename Run>
void ForEachStretch(ffi::ThreadPool& pool, const Compressed& a, const Compressed& b,
                    const Run& run) {
  constexpr int64_t kWidthPerProduct = 4;
  const int64_t mean_length = CeilDiv(b.offsets().entries, Max<int64_t>(b.rows(), 1));
  const RowTasks tasks(a.offsets(), kWidthPerProduct * mean_length, /*cost_per_row=*/1);
  std::vector<std::unique_ptr<State>> states(NumWorkers(pool, tasks.count()));
  ParallelFor(pool, tasks.count(), [&](int64_t task, int64_t worker) {
    if (!states[worker]) states[worker] = std::make_unique<State>(b.columns());
    run(tasks[task], *states[worker]);
  });
}

// Sorts distinct columns, through two levels of bits unless they lie far apart.
class ColumnSorter {
 public:
  explicit ColumnSorter(int64_t columns) : fine_(columns / 64 + 1), coarse_(columns / 4096 + 1) {}

  void Sort(int32_t* columns, int64_t count) {
    if (count <= kMostToSortByInsertion) return SortByInsertion(columns, count);
    const auto [least, most] = std::minmax_element(columns, columns + count);
    const int64_t first = *least / 4096, last = *most / 4096;
    if (last - first > 16 * count) return std::sort(columns, columns + count);
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t column = columns[i];
      fine_[column / 64] |= uint64_t{1} << column % 64;
      coarse_[column / 4096] |= uint64_t{1} << column / 64 % 64;
    }
    for (int64_t top = first; top <= last; ++top) {
      for (uint64_t words = std::exchange(coarse_[top], 0); words; words &= words - 1) {
        const int64_t word = 64 * top + __builtin_ctzll(words);
        for (uint64_t bits = std::exchange(fine_[word], 0); bits; bits &= bits - 1) {
          *columns++ = 64 * word + __builtin_ctzll(bits);
        }
      }
    }
  }

 private:
  static constexpr int64_t kMostToSortByInsertion = 16;

  static void SortByInsertion(int32_t* columns, int64_t count) {
    for (int64_t i = 1; i < count; ++i) {
      const int32_t column = columns[i];
      int64_t j = i;
      for (; j > 0 && columns[j - 1] > column; --j) columns[j] = columns[j - 1];
      columns[j] = column;
    }
  }

  std::vector<uint64_t> fine_, coarse_;
};

// For each column, one more than the last row in which it was seen.
using Marks = std::vector<int32_t>;

void CountRows(const Compressed a, const Compressed b, Range rows, int32_t* marks,
               int32_t* counts) {
  for (int32_t row = rows.begin; row < rows.end; ++row) {
    int32_t count = 0;
    a.ForEachColumn(row, [&](int64_t inner) {
      b.ForEachColumn(inner, [&](int64_t column) {
        count += std::exchange(marks[column], row + 1) != row + 1;
      });
    });
    counts[row] = count;
  }
}

template <typename T>
struct RowBuilder {
  explicit RowBuilder(int64_t columns)
      : marks(columns), sums(columns), found(new int32_t[columns + 1]), sorter(columns) {}

  Marks marks;
  std::vector<T> sums;
  std::unique_ptr<int32_t[]> found;
  ColumnSorter sorter;
};

template <typename T>
struct Factors {
  Compressed a, b;
  const T *a_values, *b_values;

  // Calls `visit(column, product)` for each scalar product in a row.
  template <typename Visit>
  JSPARSE_INLINE void ForEachProduct(int64_t row, const Visit& visit) const {
    a.ForEach(row, [&](int64_t inner, int64_t a_slot) {
      const T weight = a_values[a_slot];
      b.ForEach(inner, [&](int64_t column, int64_t slot) {
        visit(column, Times(weight, b_values[slot]));
      });
    });
  }
};

template <typename T>
void BuildRows(const Factors<T> factors, const RowOffsets result, Range rows,
               RowBuilder<T>& builder, int32_t* indices, T* values) {
  int32_t *const marks = builder.marks.data(), *const found = builder.found.get();
  T* const sums = builder.sums.data();
  for (int32_t row = rows.begin; row < rows.end; ++row) {
    int64_t count = 0;
    factors.ForEachProduct(row, [&](int64_t column, T product) {
      sums[column] += product;
      if (marks[column] == row + 1) return;
      marks[column] = row + 1;
      found[count++] = column;
    });
    builder.sorter.Sort(found, count);
    const Range room = result.Entries(row);
    for (int64_t i = 0; i < count; ++i) {
      const T sum = std::exchange(sums[found[i]], T{});
      if (i >= room.size()) continue;
      indices[2 * (room.begin + i)] = row;
      indices[2 * (room.begin + i) + 1] = found[i];
      values[room.begin + i] = sum;
    }
  }
}

template <typename T>
void MultiplyRows(const Factors<T> factors, const Compressed c, Range rows, T* sums, T* out) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    c.ForEachColumn(row, [&](int64_t column) { sums[column] = T{}; });
    factors.ForEachProduct(row, [&](int64_t column, T product) { sums[column] += product; });
    c.ForEach(row, [&](int64_t column, int64_t slot) { out[slot] = sums[column]; });
  }
}

template <typename T>
void SampleRows(const Compressed a, const Compressed b, const Compressed c, const T* b_values,
                const T* c_values, Range rows, T* spread, T* out) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    c.ForEach(row, [&](int64_t column, int64_t slot) { spread[column] = c_values[slot]; });
    a.ForEach(row, [&](int64_t inner, int64_t a_slot) {
      T sum{};
      b.ForEach(inner, [&](int64_t column, int64_t slot) {
        sum += Times(spread[column], b_values[slot]);
      });
      out[a_slot] = sum;
    });
    c.ForEachColumn(row, [&](int64_t column) { spread[column] = T{}; });
  }
}

ffi::Error SpgemmOffsets(ffi::ThreadPool pool, Buffer a_offsets, Buffer a_sources, Buffer a_slots,
                         Buffer b_offsets, Buffer b_sources, Buffer b_slots, Output out,
                         int64_t columns) {
  const LayoutOperands left{a_offsets, a_sources, a_slots}, right{b_offsets, b_sources, b_slots};
  if (!left.IsSound() || !right.IsSound() || Count(a_offsets) != Count(*out))
    return CorruptLayout();
  const Compressed b(right, columns, b_sources), a(left, b.rows(), a_sources);
  int32_t* const offsets = Data<int32_t>(*out);
  ForEachStretch<Marks>(pool, a, b, [&](Range rows, Marks& marks) {
    CountRows(a, b, rows, marks.data(), offsets + 1);
  });
  int64_t total = offsets[0] = 0;
  for (int64_t row = 1; row <= a.rows(); ++row) {
    offsets[row] = Min<int64_t>(total += offsets[row], INT32_MAX);
  }
  return ffi::Error::Success();
}

ffi::Error SpgemmEntries(ffi::ThreadPool pool, Buffer a_offsets, Buffer a_sources, Buffer a_slots,
                         Buffer b_offsets, Buffer b_sources, Buffer b_slots, Buffer a_values,
                         Buffer b_values, Buffer offsets, Output indices, Output values,
                         int64_t columns) {
  const LayoutOperands left{a_offsets, a_sources, a_slots}, right{b_offsets, b_sources, b_slots};
  if (!left.IsSound() || !right.IsSound() || Count(a_offsets) != Count(offsets)) {
    return CorruptLayout();
  }
  const Compressed b(right, columns, b_values), a(left, b.rows(), a_values);
  const int64_t capacity = Count(*values);
  const RowOffsets result{Data<int32_t>(offsets), a.rows(), capacity, 1};
  int32_t* const coordinates = Data<int32_t>(*indices);
  PreferHugePages(*indices);
  PreferHugePages(*values);
  return DispatchScalar(*values, [&](auto value) {
    using T = decltype(value);
    const Factors<T> factors{a, b, Data<T>(a_values), Data<T>(b_values)};
    T* const sums = Data<T>(*values);
    ForEachStretch<RowBuilder<T>>(pool, a, b, [&](Range rows, RowBuilder<T>& builder) {
      BuildRows(factors, result, rows, builder, coordinates, sums);
    });
    const int64_t used = result.Entries(a.rows() - 1).end;
    std::fill(coordinates + 2 * used, coordinates + 2 * capacity, -1);
    std::fill(sums + used, sums + capacity, T{});
  });
}

// With the values of a and b, gives those of c. If `sampled`, with those of c and b, those of a.
ffi::Error SpgemmPlanned(ffi::ThreadPool pool, Buffer a_offsets, Buffer a_sources, Buffer a_slots,
                         Buffer b_offsets, Buffer b_sources, Buffer b_slots, Buffer c_offsets,
                         Buffer c_sources, Buffer c_slots, Buffer given, Buffer b_values,
                         Output out, int64_t columns, bool sampled) {
  const LayoutOperands left{a_offsets, a_sources, a_slots}, right{b_offsets, b_sources, b_slots},
      result{c_offsets, c_sources, c_slots};
  if (!left.IsSound() || !right.IsSound() || !result.IsSound() ||
      Count(a_offsets) != Count(c_offsets)) {
    return CorruptLayout();
  }
  const Compressed b(right, columns, b_values), a(left, b.rows(), sampled ? *out : given),
      c(result, columns, sampled ? given : *out);
  // Padding gets zeros.
  if ((sampled ? a : c).offsets().Entries(a.rows() - 1).end < Count(*out)) {
    FillWithZeros(pool, *out);
  } else {
    PreferHugePages(*out);
  }
  return DispatchScalar(*out, [&](auto value) {
    using T = decltype(value);
    const Factors<T> factors{a, b, Data<T>(given), Data<T>(b_values)};
    ForEachStretch<std::vector<T>>(pool, a, b, [&](Range rows, std::vector<T>& row) {
      if (!sampled) return MultiplyRows(factors, c, rows, row.data(), Data<T>(*out));
      SampleRows(a, b, c, Data<T>(b_values), Data<T>(given), rows, row.data(), Data<T>(*out));
    });
  });
}

auto BindFactors() { return BindLayout(BindLayout(BindThreadPool())); }

}  // namespace

JSPARSE_HANDLER(jsparse_spgemm_offsets, SpgemmOffsets,
                BindFactors().Ret<Buffer>().Attr<int64_t>("columns"));

JSPARSE_HANDLER(jsparse_spgemm_entries, SpgemmEntries,
                BindFactors()
                    .Arg<Buffer>()  // a's values
                    .Arg<Buffer>()  // b's values
                    .Arg<Buffer>()  // the result's offsets
                    .Ret<Buffer>()  // indices
                    .Ret<Buffer>()  // values
                    .Attr<int64_t>("columns"));

JSPARSE_HANDLER(jsparse_spgemm_planned, SpgemmPlanned,
                BindLayout(BindFactors())
                    .Arg<Buffer>()  // a's or c's values
                    .Arg<Buffer>()  // b's values
                    .Ret<Buffer>()
                    .Attr<int64_t>("columns")
                    .Attr<bool>("sampled"));

}  // namespace jsparse
