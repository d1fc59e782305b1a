// The rows of a quantised table. `kernels/quantized/layout.py` describes them.
#pragma once

#include "shared/numbers.h"

namespace jsparse {

// One byte of such a row. As the `x` of RowSums, whose `width` is that of the decoded rows.
template <int kBits>
struct Codes {
  static constexpr int kPerByte = 8 / kBits;

  uint8_t byte;

  static int64_t CodeBytes(int64_t width) { return CeilDiv(width, kPerByte); }
  static int64_t RowBytes(int64_t width) { return CodeBytes(width) + 2 * sizeof(float); }
};

template <typename T>
constexpr bool kIsQuantized = false;
template <int kBits>
constexpr bool kIsQuantized<Codes<kBits>> = true;

}  // namespace jsparse
