// Turns (row, column) pairs into compressed rows. `compress.py` defines the result.
#pragma once

#include "sorter.cuh"

namespace jsparse::cuda {

template <typename Index>
struct RowOfSlot {
  const Index* rows;
  const Index* cols;
  int64_t num_rows, num_cols;

  // Padding gets the row after the last.
  JSPARSE_DEVICE uint32_t operator()(int64_t slot) const {
    return InRange(rows[slot], num_rows) & InRange(cols[slot], num_cols) ? rows[slot] : num_rows;
  }
};

template <typename Index>
struct WriteLayout {
  static constexpr int kThreads = kSlotThreads;

  const uint32_t* sorted_rows;
  const int32_t* order;
  const Index* cols;
  int64_t num_slots, num_rows;
  int32_t* offsets;
  Index* sources;
  int32_t* slots;

  JSPARSE_DEVICE void Run() const {
    ForEachIndex(num_slots, [&](int64_t i) {
      const bool is_entry = sorted_rows[i] < num_rows;
      const int32_t slot = order[i];
      sources[i] = is_entry ? cols[slot] : -1;
      slots[i] = is_entry ? slot : -1;
    });
    // A search for each row costs the same however many of them are empty.
    ForEachIndex(num_rows + 1, [&](int64_t row) { offsets[row] = FirstPositionOf(row); });
  }

 private:
  JSPARSE_DEVICE uint32_t FirstPositionOf(uint32_t row) const {
    uint32_t low = 0, high = num_slots;
    while (low < high) {
      const uint32_t middle = (low + high) / 2;
      if (sorted_rows[middle] < row) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

inline ffi::Error Compress(cudaStream_t stream, Buffer rows, Buffer cols, Output offsets,
                           Output sources, Output slots, Output scratch, int64_t num_cols) {
  const int64_t num_slots = Rows(rows), num_rows = Rows(*offsets) - 1;
  if (num_rows > UINT32_MAX) {
    return ffi::Error::InvalidArgument(
        "jsparse: the CUDA kernels take fewer than 2**32 rows. Use implementation='xla'.");
  }
  return DispatchIndex(rows, [&](auto index) {
    using Index = decltype(index);
    SlotSorter sorter(stream, num_slots, *scratch);
    const RowOfSlot<Index> row_of{Data<Index>(rows), Data<Index>(cols), num_rows, num_cols};
    JSPARSE_TRY(sorter.SortBy(BitsNeeded(num_rows), row_of));
    const WriteLayout<Index> kernel{
        sorter.keys(), sorter.slots(),          row_of.cols,           num_slots,
        num_rows,      Data<int32_t>(*offsets), Data<Index>(*sources), Data<int32_t>(*slots)};
    return Launch(stream, kernel, {Max(num_slots, num_rows + 1)});
  });
}

}  // namespace jsparse::cuda
