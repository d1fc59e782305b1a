// Substitution on compressed rows, in place. `kernels/triangular` defines the result.
#include "shared/compressed.h"

namespace jsparse {
namespace {

constexpr int64_t kSystemsPerTask = 32;

template <typename T>
struct Substitution {
  Compressed matrix;
  const T *values, *diagonal;
  bool lower;

  // `x` has a row of `step` numbers for each unknown. `kSystems` is 1 if there is one, else 0.
  template <int kSystems>
  void Run(T* x, int64_t step, int64_t systems) const {
    if (kSystems) systems = step = kSystems;
    T sums[kSystems ? kSystems : kSystemsPerTask];
    for (int64_t solved = 0; solved < matrix.rows; ++solved) {
      const int64_t row = lower ? solved : matrix.rows - 1 - solved;
      std::copy_n(x + row * step, systems, sums);
      for (int64_t k = matrix.offsets[row]; k < matrix.offsets[row + 1]; ++k) {
        const int64_t column = matrix.sources[k];
        if (lower ? column >= row : column <= row) continue;
        const T value = values[matrix.Slot(k)];
        for (int64_t s = 0; s < systems; ++s) sums[s] -= Times(value, x[column * step + s]);
      }
      for (int64_t s = 0; s < systems; ++s) x[row * step + s] = sums[s] / diagonal[row];
    }
  }
};

// `x` is the buffer of the right-hand sides.
ffi::Error Substitute(ffi::ThreadPool pool, Buffer offsets, Buffer sources, Buffer slots,
                      Buffer values, Buffer diagonal, Buffer, Output x, bool lower) {
  const auto matrix = Compressed::Checked(pool, offsets, sources, slots, Rows(*x), Count(values));
  if (!matrix || matrix->rows != Rows(*x)) return CorruptRows();
  const int64_t systems = Width(*x);
  return DispatchScalar(*x, [&](auto value) {
    using T = decltype(value);
    const Substitution<T> job{*matrix, Data<T>(values), Data<T>(diagonal), lower};
    if (systems == 1) return job.template Run<1>(Data<T>(*x), 1, 1);
    Chunks{systems, CeilDiv(systems, kSystemsPerTask)}.ForEach(pool, [&](int64_t, Range some) {
      job.template Run<0>(Data<T>(*x) + some.begin, systems, some.size());
    });
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_substitute, Substitute,
                BindCompressed(BindThreadPool())
                    .Arg<Buffer>()  // values
                    .Arg<Buffer>()  // diagonal
                    .Arg<Buffer>()  // b
                    .Ret<Buffer>()
                    .Attr<bool>("lower"));

}  // namespace jsparse
