// Left-looking supernodal Cholesky, its derivative and that derivative's adjoint.
// `kernels/cholesky/with_numpy.py` defines the results.
#include "cholesky/panels.h"
#include "shared/pages.h"

namespace jsparse {
namespace {

// Computes L from A or, given L, its tangent from that of A. Both work in place on `values`.
template <typename T>
class Elimination : public Schedule::Steps {
 public:
  using Real = RealOf<T>;

  // For the factor itself, `factor` is `values` and `pivots` is not null.
  Elimination(const Panels& panels, const Schedule& schedule, int64_t workers, const T* factor,
              T* values, Real* pivots)
      : panels_(panels),
        schedule_(schedule),
        factor_(factor),
        values_(values),
        pivots_(pivots),
        scratch_(workers) {}

  void Receive(int64_t p, Range rows, int64_t worker) override {
    const Panel target = panels_[p];
    std::vector<int32_t>& scratch = scratch_[worker];
    scratch.resize(3 * panels_.order());
    int32_t* const places = scratch.data();
    int32_t* const target_rows = places + panels_.order();
    int32_t* const target_columns = target_rows + panels_.order();
    for (int64_t i = rows.begin; i < rows.end; ++i) places[target.Row(i)] = i;

    schedule_.ForEachUpdate(p, [&](Update update) {
      const Panel source = panels_[update.source];
      Range some{update.begin, source.height()};
      if (rows.begin > 0) some.begin = source.Seek(target.Row(rows.begin), some.begin);
      if (rows.end < target.height()) some.end = source.Seek(target.Row(rows.end), some.begin);
      if (some.size() == 0) return;
      // A corrupt analysis may name a row that the target lacks, whose place is stale.
      const int32_t last = target.height() - 1;
      for (int64_t i = 0; i < some.size(); ++i) {
        target_rows[i] = Min(places[source.rows[some.begin - source.width + i]], last);
      }
      for (int64_t i = update.begin; i < update.end; ++i) {
        target_columns[i - update.begin] = source.rows[i - source.width] - target.first;
      }
      Subtract(source, some, {update.begin, update.end}, {0, source.width}, target.In(values_),
               target_rows, target_columns);
    });
  }

  void Finish(int64_t p, int64_t) override { FinishColumns(panels_[p], {0, panels_[p].width}); }

 private:
  // Subtracts L[rows, inner] L[columns, inner]^H, or its tangent.
  void Subtract(const Panel& source, Range rows, Range columns, Range inner, Block<T> target,
                const int32_t* target_rows = nullptr, const int32_t* target_columns = nullptr) {
    const auto subtract = [&](const T* left, const T* right) {
      Product<T>{rows.size(), columns.size(), inner.size(),
                 source.In(left).From(rows.begin, inner.begin),
                 Right<T>::Adjoint(source.In(right).From(columns.begin, inner.begin))}
          .SubtractFrom(target, target_rows, target_columns);
    };
    subtract(values_, factor_);
    if (!pivots_) subtract(factor_, values_);
  }

  // The columns before these have been subtracted.
  void FinishColumns(const Panel& panel, Range columns) {
    if (columns.size() == 1) return FinishColumn(panel, columns.begin);
    const int64_t middle = columns.begin + columns.size() / 2;
    FinishColumns(panel, {columns.begin, middle});
    Subtract(panel, {middle, panel.height()}, {middle, columns.end}, {columns.begin, middle},
             panel.In(values_).From(middle, middle));
    FinishColumns(panel, {middle, columns.end});
  }

  void FinishColumn(const Panel& panel, int64_t j) {
    T* const column = &panel.In(values_)(0, j);
    const int64_t height = panel.height();
    std::fill_n(column, j, T{});
    if (pivots_) {
      const Real root = std::sqrt(pivots_[panel.first + j] = std::real(column[j]));
      const Real inverse = 1 / root;
      column[j] = root;
      for (int64_t i = j + 1; i < height; ++i) column[i] *= inverse;
    } else {
      const T* const known = &panel.In(factor_)(0, j);
      const Real inverse = 1 / std::real(known[j]), change = std::real(column[j]) * inverse / 2;
      column[j] = change;
      for (int64_t i = j + 1; i < height; ++i) {
        column[i] = (column[i] - known[i] * change) * inverse;
      }
    }
  }

  const Panels& panels_;
  const Schedule& schedule_;
  const T* factor_;
  T* values_;
  Real* pivots_;
  std::vector<std::vector<int32_t>> scratch_;
};

// Turns the cotangent of L into that of A, in place. Below, S is the Hermitian matrix that has the
// finished columns as its lower triangle, with their diagonal doubled.
template <typename T>
class Adjoint : public Schedule::Steps {
 public:
  using Real = RealOf<T>;

  Adjoint(const Panels& panels, const Schedule& schedule, int64_t workers, const T* factor,
          T* values)
      : panels_(panels), schedule_(schedule), factor_(factor), values_(values), scratch_(workers) {}

  // Subtracts S[rows, below] L[below, :].
  void Receive(int64_t p, Range rows, int64_t worker) override {
    const Panel panel = panels_[p];
    rows.begin = Max(rows.begin, panel.width);
    if (rows.size() <= 0) return;
    Scratch& scratch = scratch_[worker];
    const Block<T> gathered = scratch.Reserve(rows.size(), panel.below);
    scratch.places.resize(panels_.order());
    Gather(panel, {rows.begin - panel.width, rows.end - panel.width}, scratch.places.data(),
           gathered);
    Product<T>{rows.size(), panel.width, panel.below, gathered,
               Right<T>::Plain(panel.In(factor_).From(panel.width, 0))}
        .SubtractFrom(panel.In(values_).From(rows.begin, 0));
  }

  void Finish(int64_t p, int64_t worker) override {
    const Panel panel = panels_[p];
    FinishColumns(panel, {0, panel.width}, scratch_[worker].Reserve(panel.width, panel.height()));
    const Block<T> block = panel.In(values_);
    for (int64_t j = 0; j < panel.width; ++j) {
      std::fill_n(&block(0, j), j, T{});
      block(j, j) /= 2;
    }
  }

 private:
  struct Scratch {
    std::vector<T> numbers;
    std::vector<int32_t> places;

    Block<T> Reserve(int64_t rows, int64_t columns) {
      numbers.resize(Max<size_t>(numbers.size(), rows * columns));
      return {numbers.data(), rows};
    }
  };

  // Reads S at the rows `wanted` of those below the panel, and at all of them as columns.
  void Gather(const Panel& panel, Range wanted, int32_t* places, Block<T> out) const {
    for (int64_t j = 0; j < wanted.end;) {
      const Panel owner = panels_[schedule_.Owner(panel.rows[j])];
      const int64_t owned = panel.Seek(owner.first + owner.width, panel.width + j) - panel.width;
      const int64_t needed = owned > wanted.begin ? panel.below : wanted.end;
      for (int64_t i = Max(j, wanted.begin), place = 0; i < needed; ++i) {
        places[i] = Min(place = owner.Seek(panel.rows[i], place), owner.height() - 1);
        ++place;
      }
      for (; j < Min(owned, wanted.end); ++j) {
        const T* const column = &owner.In(values_)(0, panel.rows[j] - owner.first);
        for (int64_t i = Max(j, wanted.begin); i < wanted.end; ++i) {
          out(i - wanted.begin, j) = column[places[i]];
        }
        if (j < wanted.begin) continue;
        out(j - wanted.begin, j) *= 2;
        for (int64_t i = j + 1; i < panel.below; ++i) {
          out(j - wanted.begin, i) = Conj(column[places[i]]);
        }
      }
    }
  }

  // S[end:, end:] L[end:, columns] has been subtracted. The panel's finished columns hold whole
  // columns of S, and `mirror` holds the same rows.
  void FinishColumns(const Panel& panel, Range columns, Block<T> mirror) {
    if (columns.size() == 1) return FinishColumn(panel, columns.begin, mirror);
    const auto [begin, end] = columns;
    const int64_t middle = begin + columns.size() / 2, height = panel.height();
    FinishColumns(panel, {middle, end}, mirror);
    const Block<T> block = panel.In(values_);
    const Block<const T> known = panel.In(factor_);
    Product<T>{height - middle, middle - begin, end - middle, block.From(middle, middle),
               Right<T>::Plain(known.From(middle, begin))}
        .SubtractFrom(block.From(middle, begin));
    Product<T>{end - middle, middle - begin, height - end, mirror.From(middle, end),
               Right<T>::Plain(known.From(end, begin))}
        .SubtractFrom(block.From(middle, begin));
    FinishColumns(panel, {begin, middle}, mirror);
  }

  void FinishColumn(const Panel& panel, int64_t j, Block<T> mirror) {
    const Block<T> block = panel.In(values_);
    const T* const known = &panel.In(factor_)(0, j);
    const Real inverse = 1 / std::real(known[j]);
    Real diagonal = std::real(block(j, j));
    for (int64_t i = j + 1; i < panel.height(); ++i) {
      mirror(j, i) = Conj(block(i, j) *= inverse);
      diagonal -= std::real(Times(Conj(known[i]), block(i, j)));
    }
    block(j, j) = diagonal * inverse;
    for (int64_t i = j + 1; i < panel.width; ++i) block(j, i) = mirror(j, i);
  }

  const Panels& panels_;
  const Schedule& schedule_;
  const T* factor_;
  T* values_;
  std::vector<Scratch> scratch_;
};

int64_t MostWorkers(ffi::ThreadPool& pool) { return NumWorkers(pool, INT64_MAX); }

ffi::Error Cholesky(ffi::ThreadPool pool, Buffer entries, Buffer places, Buffer starts,
                    Buffer offsets, Buffer rows, Output factor, Output diagonal, Output pivots) {
  const int64_t size = Count(*factor);
  const auto panels = Panels::Checked(starts, offsets, rows, Count(*pivots), size);
  if (!panels || !AreInt32({places}) || Count(places) != Count(entries)) return CorruptAnalysis();
  const Schedule schedule(*panels);
  return DispatchScalar(entries, [&](auto value) {
    using T = decltype(value);
    T* const values = Data<T>(*factor);
    FillWithZeros(pool, *factor);
    const T* const from = Data<T>(entries);
    const int32_t* const to = Data<int32_t>(places);
    for (int64_t k = 0, count = Count(entries); k < count; ++k) {
      if (InRange(to[k], size)) values[to[k]] += from[k];
    }
    RealOf<T>* const original = Data<RealOf<T>>(*diagonal);
    for (int64_t p = 0; p < panels->count(); ++p) {
      const Panel panel = (*panels)[p];
      for (int64_t j = 0; j < panel.width; ++j) {
        original[panel.first + j] = std::real(panel.In(values)(j, j));
      }
    }
    Elimination<T> steps(*panels, schedule, MostWorkers(pool), values, values,
                         Data<RealOf<T>>(*pivots));
    schedule.FromLeaves(pool, steps);
  });
}

// `out` is the operand's own buffer.
ffi::Error CholeskyDerivative(ffi::ThreadPool pool, Buffer factor, Buffer, Buffer starts,
                              Buffer offsets, Buffer rows, Output out, int64_t order,
                              bool adjoint) {
  const auto panels = Panels::Checked(starts, offsets, rows, order, Count(factor));
  if (!panels) return CorruptAnalysis();
  const Schedule schedule(*panels);
  return DispatchScalar(factor, [&](auto value) {
    using T = decltype(value);
    if (adjoint) {
      Adjoint<T> steps(*panels, schedule, MostWorkers(pool), Data<T>(factor), Data<T>(*out));
      schedule.FromRoots(pool, steps);
    } else {
      Elimination<T> steps(*panels, schedule, MostWorkers(pool), Data<T>(factor), Data<T>(*out),
                           nullptr);
      schedule.FromLeaves(pool, steps);
    }
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_cholesky, Cholesky,
                BindThreadPool()
                    .Arg<Buffer>()  // entries
                    .Arg<Buffer>()  // places
                    .Arg<Buffer>()  // starts
                    .Arg<Buffer>()  // offsets
                    .Arg<Buffer>()  // rows
                    .Ret<Buffer>()  // factor
                    .Ret<Buffer>()  // diagonal
                    .Ret<Buffer>()  // pivots
);

JSPARSE_HANDLER(jsparse_cholesky_derivative, CholeskyDerivative,
                BindThreadPool()
                    .Arg<Buffer>()  // factor
                    .Arg<Buffer>()  // tangent or cotangent
                    .Arg<Buffer>()  // starts
                    .Arg<Buffer>()  // offsets
                    .Arg<Buffer>()  // rows
                    .Ret<Buffer>()
                    .Attr<int64_t>("order")
                    .Attr<bool>("adjoint"));

}  // namespace jsparse
