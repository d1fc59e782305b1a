// Solves L L^H x = b in place. `kernels/cholesky/with_numpy.py` defines the result.
#include "cholesky/panels.h"

namespace jsparse {
namespace {

constexpr int64_t kSystemsPerTask = 48;

// x[:, i] holds unknown i of each of `systems` systems. `kSystems` is 1 if there is one, else 0.
template <int kSystems, typename T>
void Substitute(const Panels& panels, const T* factor, Block<T> x, int64_t systems) {
  if (kSystems) systems = x.step = kSystems;
  const auto scale = [&](int64_t i, T divisor) {
    const RealOf<T> inverse = 1 / std::real(divisor);
    for (int64_t s = 0; s < systems; ++s) x(s, i) *= inverse;
  };
  const auto subtract = [&](int64_t to, T weight, int64_t from) {
    for (int64_t s = 0; s < systems; ++s) x(s, to) -= Times(weight, x(s, from));
  };

  for (int64_t p = 0; p < panels.count(); ++p) {
    const Panel panel = panels[p];
    const Block<const T> block = panel.In(factor), lower = block.From(panel.width, 0);
    for (int64_t j = 0; j < panel.width; ++j) {
      scale(panel.first + j, block(j, j));
      for (int64_t i = j + 1; i < panel.width; ++i) {
        subtract(panel.first + i, block(i, j), panel.first + j);
      }
    }
    const Block<const T> solved = x.From(0, panel.first);
    if (kSystems) {  // Transposed, so that vectors run down the panel.
      Product<T>{panel.below, 1, panel.width, lower, Right<T>::Transpose(solved)}.SubtractFrom(
          x, panel.rows);
    } else {
      Product<T>{systems, panel.below, panel.width, solved, Right<T>::Transpose(lower)}
          .SubtractFrom(x, nullptr, panel.rows);
    }
  }

  std::vector<T> gathered;
  for (int64_t p = panels.count() - 1; p >= 0; --p) {
    const Panel panel = panels[p];
    const Block<const T> block = panel.In(factor);
    gathered.resize(Max<size_t>(gathered.size(), panel.below * systems));
    for (int64_t i = 0; i < panel.below; ++i) {
      for (int64_t s = 0; s < systems; ++s) gathered[i * systems + s] = x(s, panel.rows[i]);
    }
    Product<T>{systems,
               panel.width,
               panel.below,
               {gathered.data(), systems},
               Right<T>::Conjugate(block.From(panel.width, 0))}
        .SubtractFrom(x.From(0, panel.first));
    for (int64_t i = panel.width - 1; i >= 0; --i) {
      scale(panel.first + i, block(i, i));
      for (int64_t j = 0; j < i; ++j) subtract(panel.first + j, Conj(block(i, j)), panel.first + i);
    }
  }
}

// `x` is the buffer of the right-hand sides.
ffi::Error CholeskySolve(ffi::ThreadPool pool, Buffer factor, Buffer, Buffer starts, Buffer offsets,
                         Buffer rows, Output x) {
  const auto panels = Panels::Checked(starts, offsets, rows, Rows(*x), Count(factor));
  if (!panels) return CorruptAnalysis();
  const int64_t systems = Width(*x);
  return DispatchScalar(factor, [&](auto value) {
    using T = decltype(value);
    const Block<T> all{Data<T>(*x), systems};
    if (systems == 1) return Substitute<1>(*panels, Data<T>(factor), all, 1);
    Chunks{systems, CeilDiv(systems, kSystemsPerTask)}.ForEach(pool, [&](int64_t, Range some) {
      Substitute<0>(*panels, Data<T>(factor), all.From(some.begin, 0), some.size());
    });
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_cholesky_solve, CholeskySolve,
                BindThreadPool()
                    .Arg<Buffer>()  // factor
                    .Arg<Buffer>()  // b
                    .Arg<Buffer>()  // starts
                    .Arg<Buffer>()  // offsets
                    .Arg<Buffer>()  // rows
                    .Ret<Buffer>());

}  // namespace jsparse
