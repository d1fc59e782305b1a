// Vectors whose lanes are told apart. Only for code that is compiled per instruction set.
#pragma once

#include <utility>

#include "shared/vectors.h"

namespace jsparse {
namespace {

// Calls `run(size, first)` for runs of columns that do not overlap. Their sizes are powers of two,
// up to kMost, as compile-time constants.
template <int kMost, typename Run>
JSPARSE_INLINE void ForEachPowerOfTwo(Range columns, Run&& run) {
  for (; columns.size() >= kMost; columns.begin += kMost) {
    run(std::integral_constant<int, kMost>{}, columns.begin);
  }
  if constexpr (kMost > 1) ForEachPowerOfTwo<kMost / 2>(columns, run);
}

// Integers with as many bits as Real.
template <typename Real>
using BitsOf = std::conditional_t<sizeof(Real) == 8, uint64_t, uint32_t>;

template <typename Real, int... kLane>
JSPARSE_INLINE auto BitOfEachLane(std::integer_sequence<int, kLane...>) {
  return Vector<BitsOf<Real>, sizeof...(kLane)>{(1u << kLane)...};
}

// Lane i holds 2^i.
template <int kLanes, typename Real>
JSPARSE_INLINE auto BitOfEachLane() {
  return BitOfEachLane<Real>(std::make_integer_sequence<int, kLanes>{});
}

// Bit i says whether lane i is the same in both.
template <int kLanes, typename Real>
JSPARSE_INLINE uint32_t EqualLanes(Vector<Real, kLanes> a, Vector<Real, kLanes> b) {
  [[maybe_unused]] constexpr bool kIsFloat = std::is_same_v<Real, float>;
#ifdef __AVX512F__
  if constexpr (kIsFloat && kLanes == 16) return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ);
#endif
#ifdef __AVX2__
  if constexpr (kIsFloat && kLanes == 8) return _mm256_movemask_ps(BitCast<__m256>(a == b));
#endif
  const Vector<BitsOf<Real>, kLanes> none = {};
  return SumLanes<kLanes, BitsOf<Real>>(a == b ? BitOfEachLane<kLanes, Real>() : none);
}

template <int kParity, typename Lanes, int... kLane>
JSPARSE_INLINE Lanes EveryOtherLane(Lanes a, Lanes b, std::integer_sequence<int, kLane...>) {
  return Lanes{a[2 * kLane + kParity]..., b[2 * kLane + kParity]...};
}

// Lane i of the result is the sum of the lanes of `vectors[i]`, which are overwritten.
template <int kCount, int kLanes, typename Real, int kAddends = kLanes>
JSPARSE_INLINE Vector<Real, kLanes> SumLanesOfEach(Vector<Real, kLanes>* vectors) {
  if constexpr (kAddends == 1) {
    return vectors[0];
  } else {
    constexpr int kPairs = (kCount + 1) / 2;
    constexpr auto half = std::make_integer_sequence<int, kLanes / 2>{};
#pragma GCC unroll 8
    for (int i = 0; i < kPairs; ++i) {
      const auto a = vectors[2 * i], b = vectors[Min(2 * i + 1, kCount - 1)];
      vectors[i] = EveryOtherLane<0>(a, b, half) + EveryOtherLane<1>(a, b, half);
    }
    return SumLanesOfEach<kPairs, kLanes, Real, kAddends / 2>(vectors);
  }
}

}  // namespace
}  // namespace jsparse
