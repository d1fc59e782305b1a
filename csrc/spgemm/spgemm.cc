// Products of two sparse matrices, a row at a time in a dense accumulator (Gustavson's method).
// `kernels/spgemm/xla.py` defines the results.
#include "shared/compressed.h"
#include "shared/pages.h"
#include "spgemm/column_sorter.h"

namespace jsparse {
namespace {

// Calls `run(rows, state)` on chunks of the product's rows. Each worker has its own state,
// which is made from the number of columns.
template <typename State, typename Run>
void ForEachChunk(ffi::ThreadPool& pool, const Compressed& a, const Compressed& b, const Run& run) {
  constexpr int64_t kMostTasks = 256;
  const int64_t products = a.entries() * CeilDiv(b.entries(), Max<int64_t>(b.rows, 1));
  const Chunks entries{a.entries(), std::clamp<int64_t>(products / kWorkPerTask, 1, kMostTasks)};
  const auto first_row = [&](int64_t task) -> int64_t {
    if (task == entries.count) return a.rows;
    return std::lower_bound(a.offsets, a.offsets + a.rows, entries[task].begin) - a.offsets;
  };
  std::vector<std::unique_ptr<State>> states(NumWorkers(pool, entries.count));
  ParallelFor(pool, entries.count, [&](int64_t task, int64_t worker) {
    if (!states[worker]) states[worker] = std::make_unique<State>(b.columns);
    run(Range{first_row(task), first_row(task + 1)}, *states[worker]);
  });
}

// Calls `visit(position)` for each entry of a row. Rows are short, so branches are worth saving.
template <typename Visit>
JSPARSE_INLINE void ForEachEntry(const Compressed& matrix, int64_t row, const Visit& visit) {
  auto [k, end] = matrix.Entries(row);
  for (; k + 4 <= end; k += 4) visit(k), visit(k + 1), visit(k + 2), visit(k + 3);
  if (k + 2 <= end) visit(k), visit(k + 1), k += 2;
  if (k < end) visit(k);
}

// Two factors, with their values by position.
template <typename T>
struct Factors {
  Compressed a, b;
  const T *a_values, *b_values;

  // Calls `visit(column, product)` for each scalar product in a row.
  template <typename Visit>
  JSPARSE_INLINE void ForEachProduct(int64_t row, const Visit& visit) const {
    for (auto [i, end] = a.Entries(row); i < end; ++i) {
      const T weight = a_values[i];
      ForEachEntry(b, a.sources[i],
                   [&](int64_t k) { visit(b.sources[k], Times(weight, b_values[k])); });
    }
  }
};

// For each column, one more than the last row in which it was seen.
using Marks = std::vector<int32_t>;

void CountRows(const Compressed a, const Compressed b, Range rows, int32_t* marks,
               int32_t* counts) {
  for (int32_t row = rows.begin; row < rows.end; ++row) {
    int32_t count = 0;
    for (auto [i, end] = a.Entries(row); i < end; ++i) {
      ForEachEntry(b, a.sources[i], [&](int64_t k) {
        count += std::exchange(marks[b.sources[k]], row + 1) != row + 1;
      });
    }
    counts[row] = count;
  }
}

template <typename T>
struct RowBuilder {
  explicit RowBuilder(int64_t columns)
      : marks(columns), sums(columns), found(columns + ColumnSorter::kFew), sorter(columns) {}

  Marks marks;
  std::vector<T> sums;
  std::vector<int32_t> found;
  ColumnSorter sorter;
};

template <typename T>
void BuildRows(const Factors<T> factors, const RowOffsets result, Range rows,
               RowBuilder<T>& builder, int32_t* indices, T* values) {
  int32_t *const marks = builder.marks.data(), *const found = builder.found.data();
  T* const sums = builder.sums.data();
  for (int32_t row = rows.begin; row < rows.end; ++row) {
    int64_t count = 0;
    factors.ForEachProduct(row, [&](int32_t column, T product) {
      sums[column] += product;
      found[count] = column;
      count += std::exchange(marks[column], row + 1) != row + 1;
    });
    builder.sorter.Sort(found, count);
    const Range room = result.Entries(row);
    const int64_t fitting = Min(count, room.size());
    for (int64_t i = 0; i < fitting; ++i) {
      const int32_t pair[] = {row, found[i]};
      memcpy(indices + 2 * (room.begin + i), pair, sizeof(pair));
      values[room.begin + i] = std::exchange(sums[pair[1]], T{});
    }
    for (int64_t i = fitting; i < count; ++i) sums[found[i]] = T{};
  }
}

// Products that `c` lacks stay behind in `sums`, so a row first clears those that it has.
template <typename T>
void MultiplyRows(const Factors<T> factors, const Compressed c, Range rows, T* sums, T* out) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    ForEachEntry(c, row, [&](int64_t k) { sums[c.sources[k]] = T{}; });
    factors.ForEachProduct(row, [&](int32_t column, T product) { sums[column] += product; });
    ForEachEntry(c, row, [&](int64_t k) { out[c.Slot(k)] = sums[c.sources[k]]; });
  }
}

template <typename T>
void SampleRows(const Compressed a, const Compressed b, const Compressed c, const T* b_values,
                const T* c_values, Range rows, T* spread, T* out) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    ForEachEntry(c, row, [&](int64_t k) { spread[c.sources[k]] = c_values[c.Slot(k)]; });
    for (auto [i, end] = a.Entries(row); i < end; ++i) {
      T sum{};
      ForEachEntry(b, a.sources[i],
                   [&](int64_t k) { sum += Times(spread[b.sources[k]], b_values[k]); });
      out[a.Slot(i)] = sum;
    }
    ForEachEntry(c, row, [&](int64_t k) { spread[c.sources[k]] = T{}; });
  }
}

ffi::Error SpgemmOffsets(ffi::ThreadPool pool, Buffer a_offsets, Buffer a_sources, Buffer a_slots,
                         Buffer b_offsets, Buffer b_sources, Buffer b_slots, Output out,
                         int64_t columns) {
  const int64_t inner = Count(b_offsets) - 1;
  const auto a = Compressed::Checked(pool, a_offsets, a_sources, a_slots, inner, Count(a_sources));
  const auto b =
      Compressed::Checked(pool, b_offsets, b_sources, b_slots, columns, Count(b_sources));
  if (!a || !b || Count(a_offsets) != Count(*out)) return CorruptRows();
  int32_t* const offsets = Data<int32_t>(*out);
  ForEachChunk<Marks>(pool, *a, *b, [&](Range rows, Marks& marks) {
    CountRows(*a, *b, rows, marks.data(), offsets + 1);
  });
  int64_t total = offsets[0] = 0;
  for (int64_t row = 1; row <= a->rows; ++row) {
    offsets[row] = Min<int64_t>(total += offsets[row], INT32_MAX);
  }
  return ffi::Error::Success();
}

ffi::Error SpgemmEntries(ffi::ThreadPool pool, Buffer a_offsets, Buffer a_sources, Buffer a_slots,
                         Buffer b_offsets, Buffer b_sources, Buffer b_slots, Buffer a_values,
                         Buffer b_values, Buffer offsets, Output indices, Output values,
                         int64_t columns) {
  const int64_t inner = Count(b_offsets) - 1, capacity = Count(*values);
  const auto a = Compressed::Checked(pool, a_offsets, a_sources, a_slots, inner, Count(a_values));
  const auto b = Compressed::Checked(pool, b_offsets, b_sources, b_slots, columns, Count(b_values));
  if (!a || !b || a->rows == 0 || Count(a_offsets) != Count(offsets)) return CorruptRows();
  const RowOffsets result{Data<int32_t>(offsets), a->rows, capacity, 1};
  int32_t* const coordinates = Data<int32_t>(*indices);
  AskForHugePages({*indices, *values});
  return DispatchScalar(*values, [&](auto value) {
    using T = decltype(value);
    std::vector<T> a_room, b_room;
    const Factors<T> factors{*a, *b, a->InOrder(Data<T>(a_values), a_room),
                             b->InOrder(Data<T>(b_values), b_room)};
    T* const sums = Data<T>(*values);
    ForEachChunk<RowBuilder<T>>(pool, *a, *b, [&](Range rows, RowBuilder<T>& builder) {
      BuildRows(factors, result, rows, builder, coordinates, sums);
    });
    const int64_t used = result.Entries(a->rows - 1).end;
    std::fill(coordinates + 2 * used, coordinates + 2 * capacity, -1);
    std::fill(sums + used, sums + capacity, T{});
  });
}

// With the values of a and b, gives those of c. If `sampled`, with those of c and b, those of a.
ffi::Error SpgemmPlanned(ffi::ThreadPool pool, Buffer a_offsets, Buffer a_sources, Buffer a_slots,
                         Buffer b_offsets, Buffer b_sources, Buffer b_slots, Buffer c_offsets,
                         Buffer c_sources, Buffer c_slots, Buffer given, Buffer b_values,
                         Output out, int64_t columns, bool sampled) {
  const auto a = Compressed::Checked(pool, a_offsets, a_sources, a_slots, Count(b_offsets) - 1,
                                     Count(sampled ? *out : given));
  const auto b = Compressed::Checked(pool, b_offsets, b_sources, b_slots, columns, Count(b_values));
  const auto c = Compressed::Checked(pool, c_offsets, c_sources, c_slots, columns,
                                     Count(sampled ? given : *out));
  if (!a || !b || !c || a->rows != c->rows) return CorruptRows();
  const bool has_padding = (sampled ? a : c)->entries() < Count(*out);
  has_padding ? FillWithZeros(pool, *out) : AskForHugePages({*out});
  return DispatchScalar(*out, [&](auto value) {
    using T = decltype(value);
    std::vector<T> a_room, b_room;
    const Factors<T> factors{*a, *b, sampled ? nullptr : a->InOrder(Data<T>(given), a_room),
                             b->InOrder(Data<T>(b_values), b_room)};
    ForEachChunk<std::vector<T>>(pool, *a, *b, [&](Range rows, std::vector<T>& row) {
      if (!sampled) return MultiplyRows(factors, *c, rows, row.data(), Data<T>(*out));
      SampleRows(*a, *b, *c, factors.b_values, Data<T>(given), rows, row.data(), Data<T>(*out));
    });
  });
}

auto BindFactors() { return BindCompressed(BindCompressed(BindThreadPool())); }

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
                BindCompressed(BindFactors())
                    .Arg<Buffer>()  // a's or c's values
                    .Arg<Buffer>()  // b's values
                    .Ret<Buffer>()
                    .Attr<int64_t>("columns")
                    .Attr<bool>("sampled"));

}  // namespace jsparse
