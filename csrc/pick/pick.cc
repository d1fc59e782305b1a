// Copies the entries of the slices that some ids name, on the host. `gather` defines the result.
#include <cstring>
#include <vector>

#include "shared/prefetch.h"

namespace jsparse::pick {

// Consecutive slots, and the place of their id among the ids.
struct Run {
  int32_t start, length, place;
};

constexpr size_t kRunsAhead = 32;

// A call of `memcpy` takes longer than to move one word.
JSPARSE_INLINE void Copy(char* to, const char* from, int64_t bytes) {
  if (bytes == 4) {
    std::memcpy(to, from, 4);
  } else if (bytes == 8) {
    std::memcpy(to, from, 8);
  } else {
    std::memcpy(to, from, bytes);
  }
}

// The processor fetches the middle of a long run by itself.
JSPARSE_INLINE void PrefetchEnds(const char* data, Run run, int64_t bytes) {
  Prefetch(RowAddress(data, run.start, bytes));
  if (run.length > 1) Prefetch(RowAddress(data, run.start + run.length - 1, bytes));
}

// Id i owns the positions from `offsets[i]` up to `offsets[i + 1]`, and `order` has the slot at
// each position, or is null if the two are the same. A slot has `rank` coordinates of `width`
// bytes, of which number `axis` becomes the place of its id, and a value of `value_bytes`.
//
// Declines unless all ids are in range and own `size` slots in all.
JSPARSE_EXPORT bool jsparse_pick_slices(const int64_t* ids, int64_t count, const int32_t* offsets,
                                        int64_t height, const int32_t* order, const char* indices,
                                        int64_t rank, int64_t width, int64_t axis,
                                        const char* values, int64_t value_bytes, int64_t size,
                                        char* new_indices, char* new_values) {
  int64_t total = 0;
  for (int64_t place = 0; place < count; ++place) {
    if (ids[place] < 0 || ids[place] >= height) return false;
    total += offsets[ids[place] + 1] - offsets[ids[place]];
    if (order) Prefetch(RowAddress(order, offsets[ids[place]], sizeof *order));
  }
  if (total != size) return false;

  std::vector<Run> runs(order ? size : count);
  Run* next = runs.data();
  for (int32_t place = 0; place < count; ++place) {
    const int32_t start = offsets[ids[place]], end = offsets[ids[place] + 1];
    if (order) {
      for (int32_t k = start; k < end; ++k) *next++ = {order[k], 1, place};
    } else {
      *next++ = {start, end - start, place};
    }
  }

  const int64_t index_bytes = rank * width;
  for (size_t k = 0; k < runs.size(); ++k) {
    if (k + kRunsAhead < runs.size()) {
      const Run ahead = runs[k + kRunsAhead];
      PrefetchEnds(indices, ahead, index_bytes);
      PrefetchEnds(values, ahead, value_bytes);
    }
    const Run run = runs[k];
    Copy(new_values, values + run.start * value_bytes, run.length * value_bytes);
    Copy(new_indices, indices + run.start * index_bytes, run.length * index_bytes);
    new_values += run.length * value_bytes;
    for (int32_t slot = 0; slot < run.length; ++slot, new_indices += index_bytes) {
      if (width == sizeof(int32_t)) {
        reinterpret_cast<int32_t*>(new_indices)[axis] = run.place;
      } else {
        reinterpret_cast<int64_t*>(new_indices)[axis] = run.place;
      }
    }
  }
  return true;
}

}  // namespace jsparse::pick
