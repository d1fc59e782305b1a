// The inner loops. `loops.cc` is compiled once for each instruction set.
#pragma once

#include <algorithm>

#include "products/row_sums.h"
#include "quantized/codes.h"
#include "row_update/rule.h"
#include "shared/prefetch.h"

namespace jsparse {

enum class Isa { kBaseline, kAvx2, kAvx512 };

// Where sums go: rows of the accumulator's type or of bfloat16, `stride` elements apart.
struct Destination {
  void* data;
  int64_t stride;
  bool is_bfloat16 = false;
  bool is_streamed = false;  // Whether whole cache lines may go past the cache.

  template <typename Real>
  Destination At(int64_t row, int64_t column) const {
    const int64_t bytes = (row * stride + column) * (is_bfloat16 ? sizeof(BFloat16) : sizeof(Real));
    return {static_cast<char*>(data) + bytes, stride, is_bfloat16, is_streamed};
  }
};

// A result of this size would push out of the cache the rows that it is summed from.
constexpr size_t kFewestStreamedBytes = 16 << 20;

// The products of each row that a sum gathers with a row of the sum's own.
template <typename Real>
struct Dots {
  const Real* own_rows;  // That of the first sum; the others follow, `stride` elements apart.
  int64_t stride;
  Real* out;      // One for each entry.
  bool is_added;  // To those of earlier columns.
};

// A slot, and the row of the result that it is added to.
struct Placed {
  int64_t row, slot;
};

// A few distinct rows of a table, with the rule's registers for them.
template <typename Real>
struct Tile {
  const int64_t* ids;
  int64_t rows;
  int64_t lead;         // The row of `ids[lead + i]` is prefetched when that of `ids[i]` is read.
  int64_t first_group;  // The number of distinct ids before these.
  Real* registers;
  int64_t register_size;

  JSPARSE_INLINE int64_t RowOf(bool is_report, int64_t i) const {
    return is_report ? first_group + i : ids[i];
  }
};

template <Isa kIsa>
struct Loops {
  // Sums some rows. The weights must be in the order of the entries, and the partial sums of the
  // long rows ready.
  template <typename T, typename Index>
  static void SumRows(const RowSums<T, Index>& sums, Range rows, Destination out);

  // The same, for quantised rows. `out` holds floats.
  template <int kBits, typename Index>
  static void SumRows(const RowSums<Codes<kBits>, Index>& sums, Range rows, Destination out);

  // The same, with weights. A long row's dots are left to its pieces.
  template <typename Real>
  static void SumAndDotRows(const RowSums<Real, int32_t>& sums, Range rows, Destination out,
                            const Dots<Real>& dots);

  // Adds the terms of some slots to their rows of `out`. It reads no offsets.
  template <typename T, typename Index>
  static void AddRows(const RowSums<T, Index>& sums, const Placed* placed, int64_t size,
                      Accumulator<T>* out);

  // out[row] is the sum of the row's own entries of `values`.
  template <typename T>
  static void SumRuns(const RowOffsets& runs, const T* values, Range rows, Accumulator<T>* out);

  template <typename A, typename B, typename Index>
  static void DotRows(const RowDots<A, B, Index>& dots, Range entries);

  // Reads the tile's rows, runs the rule on the gradient in register 0, and writes them back.
  template <typename Real>
  static void UpdateRows(const RowRule<Real>& rule, const Tile<Real>& tile);

  // The same, for a rule that is `kCommonRules[number]`.
  static void UpdateCommonRows(int number, const RowRule<float>& rule, const Tile<float>& tile);
};

// The widest set that the processor has and JSPARSE_CPU_ISA allows.
Isa ChosenIsa();

// Calls `run` with the Loops of the chosen instruction set.
template <typename Run>
void DispatchIsa(Run&& run) {
#ifdef JSPARSE_X86
  if (ChosenIsa() == Isa::kAvx512) return run(Loops<Isa::kAvx512>{});
  if (ChosenIsa() == Isa::kAvx2) return run(Loops<Isa::kAvx2>{});
#endif
  run(Loops<Isa::kBaseline>{});
}

constexpr int64_t kMostRowsAhead = 96;

// How many rows of `bytes` each are asked for ahead of their use. The processors that have 64-byte
// vectors also keep more loads in flight; the older ones are slowed by so long a lead.
constexpr int64_t RowsAhead(int64_t bytes, int vector_bytes) {
  const int64_t lines = vector_bytes == 64 ? 256 : 96;
  return std::min(vector_bytes == 64 ? kMostRowsAhead : 32, (lines * kCacheLine - 1) / bytes + 1);
}

}  // namespace jsparse
