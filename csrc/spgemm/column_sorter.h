// Puts the columns of one row of a product in order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

namespace jsparse {

// Sorts distinct columns, through two levels of bits unless they lie far apart.
class ColumnSorter {
 public:
  // An array to be sorted must have room for at least this many.
  static constexpr int kFew = 16;

  explicit ColumnSorter(int64_t columns) : fine_(columns / 64 + 1), coarse_(columns / 4096 + 1) {}

  void Sort(int32_t* columns, int64_t count) {
    if (count <= kFew) return SortByRank(columns, count);
    const auto [least, most] = std::minmax_element(columns, columns + count);
    const int64_t first = *least / 4096, last = *most / 4096;
    if (last - first > 16 * count) return std::sort(columns, columns + count);
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t column = columns[i];
      fine_[column / 64] |= uint64_t{1} << column % 64;
      coarse_[column / 4096] |= uint64_t{1} << column / 64 % 64;
    }
    for (int64_t top = first; top <= last; ++top) {
      for (uint64_t words = std::exchange(coarse_[top], 0); words; words &= words - 1) {
        const int64_t word = 64 * top + __builtin_ctzll(words);
        for (uint64_t bits = std::exchange(fine_[word], 0); bits; bits &= bits - 1) {
          *columns++ = 64 * word + __builtin_ctzll(bits);
        }
      }
    }
  }

 private:
  // Counts the smaller ones for all at once, which takes no branches.
  static void SortByRank(int32_t* columns, int64_t count) {
    typedef int32_t Four __attribute__((vector_size(16)));
    Four given[kFew / 4], ranks[kFew / 4] = {};
    memcpy(given, columns, sizeof(given));
    for (int64_t j = 0; j < count; ++j) {
      for (int v = 0; v < kFew / 4; ++v) ranks[v] -= given[v] > columns[j];
    }
    int32_t flat_given[kFew], flat_ranks[kFew];
    memcpy(flat_given, given, sizeof(given));
    memcpy(flat_ranks, ranks, sizeof(ranks));
    for (int64_t i = 0; i < count; ++i) columns[flat_ranks[i]] = flat_given[i];
  }

  std::vector<uint64_t> fine_, coarse_;
};

}  // namespace jsparse
