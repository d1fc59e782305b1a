// The inner loops. `loops.cc` is compiled once for each instruction set.
#pragma once

#include "products/row_sums.h"
#include "row_update/rule.h"

namespace jsparse {

enum class Isa { kBaseline, kAvx2, kAvx512 };

// Where sums go: consecutive rows, of the accumulator's type or of bfloat16.
struct Destination {
  void* data;
  bool is_bfloat16;
};

// A few distinct rows of a table, with the rule's registers for them.
template <typename Real>
struct Tile {
  const int64_t* ids;
  int64_t rows;
  int64_t first_group;  // The number of distinct ids before these.
  Real* registers;
  int64_t register_size;

  JSPARSE_INLINE int64_t RowOf(const UpdatedArray& array, int64_t i) const {
    return array.access == Access::kReport ? first_group + i : ids[i];
  }
};

template <Isa kIsa>
struct Loops {
  // Sums some rows. The partial sums of the long ones among them must be ready.
  template <typename T, typename Index>
  static void SumRows(const RowSums<T, Index>& sums, Range rows, Destination out);

  template <typename A, typename B, typename Index>
  static void DotRows(const RowDots<A, B, Index>& dots, Range entries);

  // Reads the tile's rows, runs the rule on the gradient in register 0, and writes them back.
  template <typename Real>
  static void UpdateRows(const RowRule<Real>& rule, const Tile<Real>& tile);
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

constexpr int64_t kCacheLine = 64;
constexpr int64_t kMostRowsAhead = 96;

// How many rows of `bytes` each are asked for ahead of their use. The processors that have 64-byte
// vectors also keep more loads in flight; the older ones are slowed by so long a lead.
JSPARSE_INLINE int64_t RowsAhead(int64_t bytes, int vector_bytes) {
  const int64_t lines = vector_bytes == 64 ? 256 : 96;
  return Min(kMostRowsAhead, CeilDiv(lines * kCacheLine, bytes));
}

// Takes an integer, since the address may come from an index that is out of range.
JSPARSE_INLINE void Prefetch(uintptr_t address, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset));
  }
  asm volatile("");  // GCC drops the calls of a function that only prefetches.
}

JSPARSE_INLINE uintptr_t RowAddress(const void* data, int64_t row, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(data) + static_cast<uintptr_t>(row) * bytes;
}

// Prefetches row `row` of an array whose rows take `bytes` each.
JSPARSE_INLINE void PrefetchRow(const void* data, int64_t row, int64_t bytes) {
  const uintptr_t address = RowAddress(data, row, bytes);
  Prefetch(address, bytes);
  if (bytes % kCacheLine && kCacheLine % bytes) Prefetch(address + bytes - 1, 1);
}

}  // namespace jsparse
