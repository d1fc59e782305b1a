// How coordinates become radix-sort keys, shared by the CPU and CUDA kernels.
#pragma once

#include <vector>

#include "shared/numbers.h"

namespace jsparse {

constexpr int kMaxKeyColumns = 16;  // The same limit stands in `kernels/group`.

inline int BitsNeeded(uint64_t largest) { return largest ? 64 - __builtin_clzll(largest) : 0; }

// A [slots, columns] array of coordinates. A slot with one out of range is padding.
template <typename Index>
struct Keys {
  const Index* data;
  int64_t slots;
  int columns;
  int64_t bounds[kMaxKeyColumns];

  JSPARSE_INLINE const Index* operator[](int64_t slot) const { return data + slot * columns; }

  JSPARSE_INLINE bool IsEntry(int64_t slot) const {
    bool is_entry = true;
    for (int column = 0; column < columns; ++column) {
      is_entry &= InRange((*this)[slot][column], bounds[column]);
    }
    return is_entry;
  }

  // Writes a slot's coordinates, or -1 in place of padding's.
  JSPARSE_INLINE void CopyTo(int64_t slot, Index* out) const {
    const bool is_entry = IsEntry(slot);
    for (int column = 0; column < columns; ++column) {
      out[column] = is_entry ? (*this)[slot][column] : -1;
    }
  }

  // For sorted keys whose padding is -1: whether a slot differs from the one before it.
  JSPARSE_INLINE bool StartsRun(int64_t slot) const {
    if (slot == 0) return true;
    bool differs = false;
    for (int column = 0; column < columns; ++column) {
      differs |= (*this)[slot][column] != (*this)[slot - 1][column];
    }
    return differs;
  }
};

// As many bits of the coordinates as one sort can take.
struct KeyWord {
  struct Field {
    int column;
    int shift;
    int bits;
  };

  Field fields[2 * kMaxKeyColumns];  // Least significant first.
  int num_fields = 0;
  int bits = 0;

  // Padding reads as (bounds[0], 0, ...), which sorts last.
  template <typename Index>
  JSPARSE_INLINE uint64_t Read(const Keys<Index>& keys, int64_t slot) const {
    const bool is_entry = keys.IsEntry(slot);
    uint64_t word = 0;
    for (int i = num_fields - 1; i >= 0; --i) {
      const Field field = fields[i];
      const uint64_t padding = field.column == 0 ? keys.bounds[0] : 0;
      const uint64_t coordinate = is_entry ? keys[slot][field.column] : padding;
      word = word << field.bits | static_cast<uint32_t>(coordinate >> field.shift);
    }
    return word;
  }
};

// Stable sorts by these words, in order, sort by the coordinates. `word_bits` is at least 32.
template <typename Index>
std::vector<KeyWord> SplitIntoWords(const Keys<Index>& keys, int word_bits) {
  std::vector<KeyWord> words(1);
  for (int column = keys.columns - 1; column >= 0; --column) {
    const int column_bits = BitsNeeded(Max<int64_t>(keys.bounds[column] - (column > 0), 0));
    for (int shift = 0; shift < column_bits; shift += 32) {
      const int bits = Min(32, column_bits - shift);
      if (words.back().bits + bits > word_bits) words.emplace_back();
      KeyWord& word = words.back();
      word.fields[word.num_fields++] = {column, shift, bits};
      word.bits += bits;
    }
  }
  return words;
}

}  // namespace jsparse
