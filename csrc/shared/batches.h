// Loops whose stores go to places that depend on the data.
//
// A processor may hold a load back until it knows where all earlier stores go. So these loops read
// a batch of items before they write any, which often halves their time.
#pragma once

#include "products/row_sums.h"

namespace jsparse {

// `finish(begin(read(i)))` for each i in order, but a batch goes through each stage together.
template <typename Read, typename Begin, typename Finish>
JSPARSE_INLINE void InBatches(Range range, const Read& read, const Begin& begin,
                              const Finish& finish) {
  constexpr int kBatch = 8;
  int64_t i = range.begin;
  for (; i + kBatch <= range.end; i += kBatch) {
    decltype(read(i)) items[kBatch];
    decltype(begin(read(i))) begun[kBatch];
#pragma GCC unroll 8
    for (int j = 0; j < kBatch; ++j) items[j] = read(i + j);
#pragma GCC unroll 8
    for (int j = 0; j < kBatch; ++j) begun[j] = begin(items[j]);
#pragma GCC unroll 8
    for (int j = 0; j < kBatch; ++j) finish(begun[j]);
  }
  for (; i < range.end; ++i) finish(begin(read(i)));
}

template <typename Read, typename Write>
JSPARSE_INLINE void InBatches(Range range, const Read& read, const Write& write) {
  InBatches(range, read, [](auto item) { return item; }, write);
}

}  // namespace jsparse
