// The largest or smallest message of each row, and the derivatives of that. `kernels/extremes`
// defines the results.
#include "extremes/extremes.h"

#include "products/row_tasks.h"
#include "shared/pages.h"

namespace jsparse {
namespace {

// How the work is cut up changes no result: a number is always summed in the order of the entries.
template <typename Real>
void PassAll(ffi::ThreadPool& pool, Wanted wanted, const Messages<Real>& messages) {
  const RowTasks row_tasks(messages.matrix.Offsets(), messages.width, /*cost_per_row=*/2);
  int64_t row_parts = row_tasks.count(), part_width = kMarksPerWord;
  if (wanted == Wanted::kDots) part_width = messages.width;  // All columns add to one number.
  if (wanted == Wanted::kSpread) {  // Any two rows may add to the same row of `x`.
    if (NumWorkers(pool, row_parts) > messages.words()) part_width = kCacheLine / sizeof(Real);
    row_parts = 1;
  }
  const int64_t column_parts = CeilDiv(messages.width, part_width);
  const Chunks tasks{row_parts * column_parts, Min(row_parts * column_parts, row_tasks.count())};
  DispatchIsa([&](auto loops) {
    tasks.ForEach(pool, [&](int64_t, Range parts) {
      for (int64_t part = parts.begin; part < parts.end; ++part) {
        const int64_t first = part % column_parts * part_width;
        const Range rows =
            row_parts == 1 ? Range{0, messages.matrix.rows} : row_tasks[part / column_parts];
        PassMessages(loops, wanted, messages, rows,
                     {first, Min(first + part_width, messages.width)});
      }
    });
  });
}

ffi::Error Pass(ffi::ThreadPool& pool, Wanted wanted, Buffer offsets, Buffer sources, Buffer slots,
                Buffer weights, Buffer x, Buffer reduced, Buffer marks) {
  const auto matrix = Compressed::Checked(pool, offsets, sources, slots, Rows(x), Rows(weights));
  if (!matrix || matrix->rows != Rows(reduced)) return CorruptRows();
  const bool sets_marks = wanted == Wanted::kMaxima || wanted == Wanted::kMinima;
  if (sets_marks && matrix->entries() < matrix->num_slots) FillWithZeros(pool, marks);
  return DispatchReal(x, [&](auto real) {
    using Real = decltype(real);
    PassAll<Real>(pool, wanted,
                  {*matrix, Width(x), Data<Real>(weights), Data<Real>(x), Data<Real>(reduced),
                   Data<uint32_t>(marks)});
  });
}

ffi::Error Extremes(ffi::ThreadPool pool, Buffer offsets, Buffer sources, Buffer slots,
                    Buffer weights, Buffer x, Output out, Output marks, bool is_largest) {
  AskForHugePages({*out, *marks});
  const Wanted wanted = is_largest ? Wanted::kMaxima : Wanted::kMinima;
  return Pass(pool, wanted, offsets, sources, slots, weights, x, *out, *marks);
}

// The result takes the place of the factor `missing`, of the weights, `x` and the reduced rows.
ffi::Error Ties(ffi::ThreadPool pool, Buffer offsets, Buffer sources, Buffer slots, Buffer weights,
                Buffer x, Buffer reduced, Buffer marks, Output out, int64_t missing) {
  const Wanted wanted = missing == 0   ? Wanted::kDots
                        : missing == 1 ? Wanted::kSpread
                                       : Wanted::kMeans;
  (wanted == Wanted::kDots ? weights : wanted == Wanted::kSpread ? x : reduced) = *out;
  AskForHugePages({*out});
  if (wanted != Wanted::kMeans) FillWithZeros(pool, *out);
  return Pass(pool, wanted, offsets, sources, slots, weights, x, reduced, marks);
}

}  // namespace

JSPARSE_HANDLER(jsparse_extremes, Extremes,
                BindCompressed(BindThreadPool())
                    .Arg<Buffer>()  // weights
                    .Arg<Buffer>()  // x
                    .Ret<Buffer>()  // the extremes
                    .Ret<Buffer>()  // marks, or nothing
                    .Attr<bool>("is_largest"));

JSPARSE_HANDLER(jsparse_ties, Ties,
                BindCompressed(BindThreadPool())
                    .Arg<Buffer>()  // weights
                    .Arg<Buffer>()  // x
                    .Arg<Buffer>()  // the reduced rows
                    .Arg<Buffer>()  // marks
                    .Ret<Buffer>()
                    .Attr<int64_t>("missing"));

}  // namespace jsparse
