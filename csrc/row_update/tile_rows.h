// Moves a tile's rows between their arrays and the rule's registers.
#pragma once

#include "shared/loops.h"
#include "shared/vectors.h"

namespace jsparse {
namespace {

// The last vector starts at `last`, and may overlap the one before it.
template <int kLanes, int kVectors, typename From, typename To>
JSPARSE_INLINE void CopyVectors(const From* from, To* to, int64_t last) {
#pragma GCC unroll 16
  for (int i = 0; i + 1 < kVectors; ++i)
    Store<kLanes>(Load<kLanes>(from + i * kLanes), to + i * kLanes);
  Store<kLanes>(Load<kLanes>(from + last), to + last);
}

// It also asks for the next tile's rows. The fewer instructions a row takes here, the more rows the
// processor waits for at once, and that sets the speed of the whole update.
template <int kLanes, int kVectors, typename T, typename Real>
__attribute__((noinline)) void ReadColumns(const T* data, int64_t width, Range columns,
                                           const Tile<Real> tile, Real* to) {
  const int64_t last = columns.size() - kLanes, row_bytes = width * sizeof(T);
  const bool may_straddle = MayStraddle(row_bytes);
  data += columns.begin, to += columns.begin;
  const int64_t* const upcoming = tile.ids + tile.lead;
  for (int64_t i = 0; i < tile.rows; ++i, to += width) {
    const uintptr_t address = RowAddress(data, upcoming[i], row_bytes);
    Prefetch<Use::kWrite>(address, kLanes * kVectors * sizeof(T));
    if (may_straddle) Prefetch<Use::kWrite>(address + columns.size() * sizeof(T) - 1);
    CopyVectors<kLanes, kVectors>(data + tile.ids[i] * width, to, last);
  }
}

template <int kLanes, int kVectors, typename T, typename Real>
__attribute__((noinline)) void WriteColumns(const Real* from, int64_t width, Range columns,
                                            const Tile<Real> tile, bool is_report, T* data) {
  const int64_t last = columns.size() - kLanes;
  data += columns.begin, from += columns.begin;
  for (int64_t i = 0; i < tile.rows; ++i, from += width) {
    CopyVectors<kLanes, kVectors>(from, data + tile.RowOf(is_report, i) * width, last);
  }
}

JSPARSE_INLINE bool HasWholeRows(const UpdatedArray& array) {
  return !array.per_row && array.storage != Storage::kLastStep;
}

// Calls `run` with the array's data, if its rows can be copied as they are.
template <typename Real, typename Run>
JSPARSE_INLINE bool IfWholeRows(const UpdatedArray& array, Run&& run) {
  if (!HasWholeRows(array)) return false;
  if constexpr (std::is_same_v<Real, float>) {
    if (array.storage == Storage::kBFloat16) return run(static_cast<BFloat16*>(array.data)), true;
  }
  return run(static_cast<Real*>(array.data)), true;
}

template <typename Real>
void ReadRows(const RowRule<Real>& rule, const UpdatedArray& array, const Tile<Real> tile,
              Real* to) {
  const int64_t width = rule.width;
  const bool copied = IfWholeRows<Real>(array, [&](const auto* data) {
    ForEachTileOfColumns<Real, kMaxVectors>(width, [&](auto lanes, auto vectors, Range columns) {
      ReadColumns<lanes(), vectors()>(data, width, columns, tile, to);
    });
  });
  if (copied) return;
  const int64_t bytes = array.storage == Storage::kAccumulator ? sizeof(Real)
                        : array.storage == Storage::kBFloat16  ? sizeof(BFloat16)
                                                               : sizeof(int32_t);
  for (int64_t i = 0; i < tile.rows; ++i) {
    Prefetch<Use::kWrite>(RowAddress(array.data, tile.ids[tile.lead + i], bytes));
    to[i] = rule.Read(array, tile.ids[i], 0);
  }
}

template <typename Real>
void WriteWholeRows(const RowRule<Real>& rule, const UpdatedArray& array, const Tile<Real> tile,
                    const Real* from) {
  const int64_t width = rule.width;
  if (array.storage == Storage::kBFloat16 && rule.stochastic_rounding) {
    const uint32_t seed = *rule.seed;
    for (int64_t i = 0; i < tile.rows; ++i) {
      const int64_t id = tile.ids[i];
      BFloat16* const row = static_cast<BFloat16*>(array.data) + id * width;
      for (int64_t j = 0; j < width; ++j) {
        row[j] = NarrowStochastically(from[i * width + j], seed, id, j);
      }
    }
    return;
  }
  IfWholeRows<Real>(array, [&](auto* data) {
    ForEachTileOfColumns<Real, kMaxVectors>(width, [&](auto lanes, auto vectors, Range columns) {
      const bool is_report = array.access == Access::kReport;
      WriteColumns<lanes(), vectors()>(from, width, columns, tile, is_report, data);
    });
  });
}

}  // namespace
}  // namespace jsparse
