// A matrix in compressed rows. Its integers are checked once, so that inner loops need no checks.
#pragma once

#include <optional>
#include <vector>

#include "shared/parallel.h"
#include "shared/scalars.h"

namespace jsparse {

struct Compressed {
  const int32_t* offsets;
  const int32_t* sources;
  const int32_t* slots;  // Null: position k has slot k.
  int64_t rows, columns, num_slots;

  // Nothing, unless the three arrays are the `CompressedRows` of a matrix with this many columns
  // and slots.
  static std::optional<Compressed> Checked(ffi::ThreadPool& pool, Buffer offsets, Buffer sources,
                                           Buffer slots, int64_t columns, int64_t num_slots);

  int64_t entries() const { return offsets[rows]; }
  Range Entries(int64_t row) const { return {offsets[row], offsets[row + 1]}; }
  int64_t Slot(int64_t position) const { return slots ? slots[position] : position; }
  RowOffsets Offsets() const { return {offsets, rows, entries(), /*piece_length=*/num_slots}; }

  // The value at each position. If the slots are in another order, `room` gets a copy.
  template <typename T>
  const T* InOrder(const T* values, std::vector<T>& room) const {
    if (!slots) return values;
    room.resize(entries());
    for (size_t k = 0; k < room.size(); ++k) room[k] = values[slots[k]];
    return room.data();
  }
};

inline ffi::Error CorruptRows() {
  return ffi::Error::InvalidArgument("jsparse: the plan or the prepared matrix is corrupt");
}

template <typename Binding>
auto BindCompressed(Binding&& binding) {
  return std::move(binding).template Arg<Buffer>().template Arg<Buffer>().template Arg<Buffer>();
}

}  // namespace jsparse
