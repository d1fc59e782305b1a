// Coordinates whose number of columns the compiler knows, which unrolls every loop over them.
#pragma once

#include "shared/operands.h"

namespace jsparse {

// Calls `run` with the number of columns as a constant, or with 0 for an uncommon number.
template <typename Run>
void DispatchColumns(int columns, Run&& run) {
  if (columns == 1) return run(std::integral_constant<int, 1>{});
  if (columns == 2) return run(std::integral_constant<int, 2>{});
  run(std::integral_constant<int, 0>{});
}

template <int kColumns, typename Index>
JSPARSE_INLINE Keys<Index> Known(Keys<Index> keys) {
  if (kColumns) keys.columns = kColumns;
  return keys;
}

// The first position at which `holds` is true, given that it stays true from there on.
template <typename Holds>
int64_t FirstWhere(Range range, const Holds& holds) {
  while (range.begin < range.end) {
    const int64_t middle = (range.begin + range.end) / 2;
    range = holds(middle) ? Range{range.begin, middle} : Range{middle + 1, range.end};
  }
  return range.begin;
}

// For keys whose padding comes last.
template <typename Index>
int64_t CountEntries(const Keys<Index>& keys) {
  return FirstWhere({0, keys.slots}, [&](int64_t slot) { return !keys.IsEntry(slot); });
}

}  // namespace jsparse
