// Number types and rounding, shared by the CPU and CUDA kernels.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define JSPARSE_INLINE __host__ __device__ __forceinline__
#else
#define JSPARSE_INLINE inline __attribute__((always_inline))
#endif

#define JSPARSE_INLINED __attribute__((always_inline))  // For a lambda.
#define JSPARSE_EXPORT extern "C" __attribute__((visibility("default")))

namespace jsparse {

struct BFloat16 {
  uint16_t bits;
};

// The type in which values of type T are summed.
template <typename T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename To, typename From>
JSPARSE_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <typename T>
JSPARSE_INLINE T Min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
JSPARSE_INLINE T Max(T a, T b) {
  return a < b ? b : a;
}

JSPARSE_INLINE int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

JSPARSE_INLINE bool InRange(int64_t index, int64_t bound) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(bound);
}

JSPARSE_INLINE float Widen(float x) { return x; }
JSPARSE_INLINE double Widen(double x) { return x; }
JSPARSE_INLINE float Widen(BFloat16 x) { return BitCast<float>(uint32_t{x.bits} << 16); }

// Adds `increment` (below 2^16) to the bits that bfloat16 lacks, then cuts them off.
JSPARSE_INLINE BFloat16 Truncate(float x, uint32_t increment) {
  constexpr uint32_t kQuietNan = 0x7fc0;
  return {static_cast<uint16_t>(x != x ? kQuietNan : (BitCast<uint32_t>(x) + increment) >> 16)};
}

// Rounds to the nearest T, ties to even.
template <typename T>
JSPARSE_INLINE T Narrow(Accumulator<T> x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return Truncate(x, 0x7fff + ((BitCast<uint32_t>(x) >> 16) & 1));
  } else {
    return x;
  }
}

// MurmurHash3's finaliser. `rounding.py` defines the same stream of noise.
JSPARSE_INLINE uint32_t Scramble(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

// Rounds up with a probability that equals the distance from the value below.
JSPARSE_INLINE BFloat16 NarrowStochastically(float x, uint32_t seed, uint32_t row,
                                             uint32_t column) {
  return Truncate(x, Scramble(Scramble(seed + row) + column) >> 16);
}

}  // namespace jsparse
