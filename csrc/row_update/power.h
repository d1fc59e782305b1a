// Powers of floats in vectors, since `std::pow` is a library call for each element. Only for code
// that is compiled per instruction set.
#pragma once

#include <cmath>
#include <limits>

#include "shared/numbers.h"

namespace jsparse {
namespace {

constexpr double kLn2 = 0.6931471805599453;

// For a positive, normal x = m * 2^e with m near 1, ln m = 2 atanh((m - 1) / (m + 1)).
JSPARSE_INLINE double Logarithm(float x) {
  constexpr uint32_t kRootOfHalf = 0x3f3504f3;
  const uint32_t bits = BitCast<uint32_t>(x);
  const int32_t e = static_cast<int32_t>(bits - kRootOfHalf) >> 23;
  const double m = BitCast<float>(bits - (static_cast<uint32_t>(e) << 23));
  const double s = (m - 1) / (m + 1), q = s * s;
  const double series =
      1 + q * (1. / 3 + q * (1. / 5 + q * (1. / 7 + q * (1. / 9 + q * (1. / 11)))));
  return e * kLn2 + 2 * s * series;
}

// For x = k ln 2 + r below 700 in size, exp x = 2^k exp r.
JSPARSE_INLINE double Exponential(double x) {
  constexpr double kRounder = 0x1.8p52;  // Adding this leaves the nearest integer in the low bits.
  const double shifted = x * (1 / kLn2) + kRounder;
  const double r = x - (shifted - kRounder) * kLn2;
  const double tail = 1. / 120 + r * (1. / 720 + r * (1. / 5040 + r * (1. / 40320)));
  const double series = 1 + r * (1 + r * (1. / 2 + r * (1. / 6 + r * (1. / 24 + r * tail))));
  return BitCast<double>(BitCast<uint64_t>(series) + (BitCast<uint64_t>(shifted) << 52));
}

// `result[i] = pow(base[i], exponent[i])`, to within a float's last bit.
inline void Powers(float* __restrict result, const float* base, const float* exponent,
                   int64_t size) {
  const auto is_ordinary = [&](int64_t i) {
    using Limits = std::numeric_limits<float>;
    return (base[i] >= Limits::min()) & (base[i] <= Limits::max()) & (std::abs(exponent[i]) <= 7);
  };
  int all_are_ordinary = 1;
  for (int64_t i = 0; i < size; ++i) {
    result[i] = Exponential(exponent[i] * Logarithm(base[i]));
    all_are_ordinary &= is_ordinary(i);
  }
  if (all_are_ordinary) return;
  for (int64_t i = 0; i < size; ++i) {
    if (!is_ordinary(i)) result[i] = std::pow(base[i], exponent[i]);
  }
}

}  // namespace
}  // namespace jsparse
