// Solves L L^H x = b in place. `kernels/cholesky/with_numpy.py` defines the result.
#include "cholesky/panels.h"

namespace jsparse {
namespace {

constexpr int64_t kSystemsPerTask = 48;
// Up to this width, a plain loop over a few systems beats the setting up of a dense product.
constexpr int64_t kNarrowPanel = 8;
// The processor foresees neither a panel's columns, read side by side, nor the backward sweep.
constexpr int64_t kPrefetchedBytes = 16 << 10;

// x[:, i] holds unknown i of each system. `kSystems` is their number if it is small, else 0.
template <int kSystems, typename T>
class Substitution {
 public:
  Substitution(const Panels& panels, const T* factor, Block<T> x, int64_t systems)
      : panels_(panels), factor_(factor), x_(x), systems_(systems) {}

  void Run() {
    for (int64_t p = 0; p < panels_.count(); ++p) {
      if (p + 1 < panels_.count()) Fetch(panels_[p + 1]);
      Forward(panels_[p]);
    }
    for (int64_t p = panels_.count() - 1; p >= 0; --p) {
      if (p > 0) Fetch(panels_[p - 1]);
      Backward(panels_[p]);
    }
  }

 private:
  int64_t systems() const { return kSystems ? kSystems : systems_; }
  T* Unknown(int64_t i) const { return x_.data + i * (kSystems ? kSystems : x_.step); }
  bool IsNarrow(const Panel& panel) const { return kSystems && panel.width <= kNarrowPanel; }

  void Fetch(const Panel& panel) const {
    const int64_t bytes = panel.width * panel.height() * sizeof(T);
    Prefetch(RowAddress(factor_, panel.base, sizeof(T)), Min(bytes, kPrefetchedBytes));
  }

  void Subtract(T* __restrict to, T weight, const T* __restrict from) const {
    for (int64_t s = 0; s < systems(); ++s) to[s] -= Times(weight, from[s]);
  }

  void Divide(T* unknown, T pivot) const {
    const RealOf<T> inverse = 1 / std::real(pivot);
    for (int64_t s = 0; s < systems(); ++s) unknown[s] *= inverse;
  }

  void Forward(const Panel& panel) const {
    const Block<const T> block = panel.In(factor_), lower = block.From(panel.width, 0);
    for (int64_t j = 0; j < panel.width; ++j) {
      Divide(Unknown(panel.first + j), block(j, j));
      for (int64_t i = j + 1; i < panel.width; ++i) {
        Subtract(Unknown(panel.first + i), block(i, j), Unknown(panel.first + j));
      }
    }
    const Block<const T> solved = x_.From(0, panel.first);
    if (IsNarrow(panel)) {
      for (int64_t j = 0; j < panel.width; ++j) {
        T known[kSystems ? kSystems : 1];
        std::copy_n(Unknown(panel.first + j), kSystems, known);
        for (int64_t i = 0; i < panel.below; ++i) {
          Subtract(Unknown(panel.rows[i]), lower(i, j), known);
        }
      }
    } else if (kSystems == 1) {  // Transposed, so that vectors run down the panel.
      Product<T>{panel.below, 1, panel.width, lower, Right<T>::Transpose(solved)}.SubtractFrom(
          x_, panel.rows);
    } else {
      Product<T>{systems(), panel.below, panel.width, solved, Right<T>::Transpose(lower)}
          .SubtractFrom(x_, nullptr, panel.rows);
    }
  }

  void Backward(const Panel& panel) {
    const Block<const T> block = panel.In(factor_), lower = block.From(panel.width, 0);
    if (IsNarrow(panel)) {
      for (int64_t j = 0; j < panel.width; ++j) {
        T sums[kSystems ? kSystems : 1];
        std::copy_n(Unknown(panel.first + j), kSystems, sums);
        for (int64_t i = 0; i < panel.below; ++i) {
          Subtract(sums, Conj(lower(i, j)), Unknown(panel.rows[i]));
        }
        std::copy_n(sums, kSystems, Unknown(panel.first + j));
      }
    } else {
      gathered_.resize(Max<size_t>(gathered_.size(), panel.below * systems()));
      for (int64_t i = 0; i < panel.below; ++i) {
        std::copy_n(Unknown(panel.rows[i]), systems(), &gathered_[i * systems()]);
      }
      const Block<const T> known{gathered_.data(), systems()};
      Product<T>{systems(), panel.width, panel.below, known, Right<T>::Conjugate(lower)}
          .SubtractFrom(x_.From(0, panel.first));
    }
    for (int64_t i = panel.width - 1; i >= 0; --i) {
      Divide(Unknown(panel.first + i), block(i, i));
      for (int64_t j = 0; j < i; ++j) {
        Subtract(Unknown(panel.first + j), Conj(block(i, j)), Unknown(panel.first + i));
      }
    }
  }

  const Panels& panels_;
  const T* factor_;
  Block<T> x_;
  int64_t systems_;
  std::vector<T> gathered_;
};

// `x` is the buffer of the right-hand sides.
ffi::Error CholeskySolve(ffi::ThreadPool pool, Buffer factor, Buffer, Buffer starts, Buffer offsets,
                         Buffer rows, Output x) {
  const auto panels = Panels::Checked(starts, offsets, rows, Rows(*x), Count(factor));
  if (!panels) return CorruptAnalysis();
  const int64_t systems = Width(*x);
  return DispatchScalar(factor, [&](auto value) {
    using T = decltype(value);
    const Block<T> all{Data<T>(*x), systems};
    if (systems == 1) return Substitution<1, T>(*panels, Data<T>(factor), all, 1).Run();
    // The block of the eigensolver.
    if (systems == 4) return Substitution<4, T>(*panels, Data<T>(factor), all, 4).Run();
    Chunks{systems, CeilDiv(systems, kSystemsPerTask)}.ForEach(pool, [&](int64_t, Range some) {
      Substitution<0, T>(*panels, Data<T>(factor), all.From(some.begin, 0), some.size()).Run();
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
