// Reads a matrix in compressed rows, trusting none of its integers.
#pragma once

#include "scalars.h"

namespace jsparse {

// The three arrays of a `Layout`.
struct LayoutOperands {
  Buffer offsets, sources, slots;

  bool IsSound() const {
    return AreInt32({offsets, sources, slots}) && Count(offsets) > 0 &&
           (Count(slots) == 0 || Count(slots) == Count(sources));
  }
};

inline ffi::Error CorruptLayout() {
  return ffi::Error::InvalidArgument("jsparse: the plan or the prepared matrix is corrupt");
}

class Compressed {
 public:
  // The matrix has `columns` columns, and `values` has a number for each slot.
  Compressed(const LayoutOperands& layout, int64_t columns, Buffer values)
      : offsets_{Data<int32_t>(layout.offsets), Count(layout.offsets) - 1, Count(layout.sources),
                 1},
        sources_(Data<int32_t>(layout.sources)),
        slots_(Data<int32_t>(layout.slots)),
        columns_(columns),
        num_slots_(Count(values)) {}

  const RowOffsets& offsets() const { return offsets_; }
  int64_t rows() const { return offsets_.rows; }
  int64_t columns() const { return columns_; }

  // Calls `visit(column)` for each entry of the row.
  template <typename Visit>
  JSPARSE_INLINE void ForEachColumn(int64_t row, const Visit& visit) const {
    const Range entries = offsets_.Entries(row);
    for (int64_t k = entries.begin; k < entries.end; ++k) {
      if (const int64_t column = sources_[k]; InRange(column, columns_)) visit(column);
    }
  }

  // Calls `visit(column, slot)` for each entry of the row.
  template <typename Visit>
  JSPARSE_INLINE void ForEach(int64_t row, const Visit& visit) const {
    const Range entries = offsets_.Entries(row);
    if (entries.size() == 0) return;
    // A row's slots ascend, so its ends tell whether they are consecutive.
    const int64_t first = Slot(entries.begin), last = Slot(entries.end - 1);
    if (last - first + 1 == entries.size() && first >= 0 && last < num_slots_) {
      const int32_t* const sources = sources_ + entries.begin;
      for (int64_t k = 0; k < entries.size(); ++k) {
        if (const int64_t column = sources[k]; InRange(column, columns_)) visit(column, first + k);
      }
      return;
    }
    for (int64_t k = entries.begin; k < entries.end; ++k) {
      const int64_t column = sources_[k], slot = Slot(k);
      if (InRange(column, columns_) && InRange(slot, num_slots_)) visit(column, slot);
    }
  }

 private:
  int64_t Slot(int64_t position) const { return slots_ ? slots_[position] : position; }

  RowOffsets offsets_;
  const int32_t *sources_, *slots_;
  int64_t columns_, num_slots_;
};

template <typename Binding>
auto BindLayout(Binding&& binding) {
  return std::move(binding).template Arg<Buffer>().template Arg<Buffer>().template Arg<Buffer>();
}

}  // namespace jsparse
