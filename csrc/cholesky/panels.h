// The structure of a Cholesky factor, which `kernels/cholesky/panels.py` describes, and an order of
// work on it.
#pragma once

#include <optional>
#include <vector>

#include "cholesky/dense.h"
#include "shared/parallel.h"

namespace jsparse {

// Consecutive columns of the factor: their square diagonal block, on top of the rows below it.
struct Panel {
  int64_t first, width;
  const int32_t* rows;  // Of the part below, ascending.
  int64_t below;
  int64_t base;

  int64_t height() const { return width + below; }

  // The row of the matrix that the panel's row `i` stands for.
  int64_t Row(int64_t i) const { return i < width ? first + i : rows[i - width]; }

  // The first of the panel's rows, from `i` on, that stands for `row` or a later one.
  int64_t Seek(int64_t row, int64_t i = 0) const {
    if (row < first + width) return Max(i, row - first);
    if (i >= height() || Row(i) >= row) return i;
    return width + (std::lower_bound(rows + Max<int64_t>(i - width, 0), rows + below, row) - rows);
  }

  template <typename T>
  Block<T> In(T* values) const {
    return {values + base, height()};
  }
};

class Panels {
 public:
  // Nothing, unless the arrays describe a factor of `order` columns that is held in `size` numbers.
  static std::optional<Panels> Checked(Buffer starts, Buffer offsets, Buffer rows, int64_t order,
                                       int64_t size);

  int64_t count() const { return bases_.size(); }
  int64_t order() const { return starts_[count()]; }

  Panel operator[](int64_t p) const {
    return {starts_[p], starts_[p + 1] - starts_[p], rows_ + offsets_[p],
            offsets_[p + 1] - offsets_[p], bases_[p]};
  }

 private:
  const int32_t *starts_, *offsets_, *rows_;
  std::vector<int64_t> bases_;
};

inline ffi::Error CorruptAnalysis() {
  return ffi::Error::InvalidArgument("jsparse: the Cholesky analysis is corrupt");
}

// Rows `begin` to `end` of a source panel, which are columns of one later panel.
struct Update {
  int32_t source, begin, end;
};

// Small subtrees of the elimination tree are tasks of their own. The panels above them are taken
// level by level, and shared out by rows. Neither depends on the number of threads.
class Schedule {
 public:
  explicit Schedule(const Panels& panels);

  int64_t Owner(int64_t column) const { return owners_[column]; }

  template <typename Visit>
  void ForEachUpdate(int64_t target, const Visit& visit) const {
    for (int64_t u = update_offsets_[target]; u < update_offsets_[target + 1]; ++u) {
      visit(updates_[u]);
    }
  }

  // What is done to a panel: first to each chunk of its rows, then once to the whole.
  struct Steps {
    virtual void Receive(int64_t panel, Range rows, int64_t worker) = 0;
    virtual void Finish(int64_t panel, int64_t worker) = 0;
  };

  void FromLeaves(ffi::ThreadPool& pool, Steps& steps) const;
  void FromRoots(ffi::ThreadPool& pool, Steps& steps) const;

 private:
  using Group = std::vector<int32_t>;

  // Returns the cost of each panel.
  std::vector<double> ListUpdates();
  void GroupPanels(std::vector<double> costs);
  void RunLevel(ffi::ThreadPool& pool, const Group& level, Steps& steps) const;
  void RunPanel(int64_t panel, int64_t worker, Steps& steps) const;

  const Panels& panels_;
  std::vector<int32_t> owners_;
  std::vector<int64_t> update_offsets_;
  std::vector<Update> updates_;
  std::vector<Group> subtrees_, levels_;
};

}  // namespace jsparse
