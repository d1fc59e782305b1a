// The scores of additive attention. `kernels/scores/kernel.py` defines the results.
#include "products/row_tasks.h"
#include "shared/pages.h"
#include "shared/scalars.h"

namespace jsparse {
namespace {

template <typename Real>
void AddTerms(Buffer row_terms, Buffer column_terms, const int32_t* rows, const int32_t* cols,
              Range slots, Real* sums) {
  constexpr int64_t kAhead = 32;
  const int64_t heads = Width(row_terms), num_rows = Rows(row_terms), num_cols = Rows(column_terms);
  const Real *const of_rows = Data<Real>(row_terms), *const of_cols = Data<Real>(column_terms);
  for (int64_t k = slots.begin; k < slots.end; ++k) {
    Prefetch(RowAddress(of_cols, cols[Min(k + kAhead, slots.end - 1)], heads * sizeof(Real)));
    Real* __restrict const out = sums + k * heads;
    if (InRange(rows[k], num_rows) && InRange(cols[k], num_cols)) {
      const Real *const a = of_rows + rows[k] * heads, *const b = of_cols + cols[k] * heads;
      for (int64_t head = 0; head < heads; ++head) out[head] = a[head] + b[head];
    } else {
      std::fill_n(out, heads, 0);
    }
  }
}

template <typename Real>
void Rectify(Real* __restrict sums, uint8_t* __restrict is_negative, Range range, Real slope) {
  for (int64_t i = range.begin; i < range.end; ++i) {
    is_negative[i] = sums[i] < 0;
    sums[i] *= sums[i] < 0 ? slope : 1;
  }
}

ffi::Error Scores(ffi::ThreadPool pool, Buffer row_terms, Buffer column_terms, Buffer rows,
                  Buffer cols, Output scores, Output is_negative, double slope) {
  AskForHugePages({*scores, *is_negative});
  const int64_t heads = Width(*scores);
  return DispatchReal(*scores, [&](auto real) {
    using Real = decltype(real);
    // A task's sums are still in the cache when they are rectified.
    Chunks{Rows(rows), NumTasks(Rows(rows), 8 * heads)}.ForEach(pool, [&](int64_t, Range slots) {
      AddTerms(row_terms, column_terms, Data<int32_t>(rows), Data<int32_t>(cols), slots,
               Data<Real>(*scores));
      Rectify<Real>(Data<Real>(*scores), Data<uint8_t>(*is_negative),
                    {slots.begin * heads, slots.end * heads}, slope);
    });
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_scores, Scores,
                BindThreadPool()
                    .Arg<Buffer>()  // the rows' terms
                    .Arg<Buffer>()  // the columns' terms
                    .Arg<Buffer>()  // rows
                    .Arg<Buffer>()  // cols
                    .Ret<Buffer>()  // scores
                    .Ret<Buffer>()  // which sums are negative
                    .Attr<double>("slope"));

}  // namespace jsparse
