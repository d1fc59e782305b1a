// Short vectors on the compiler's own extension. Only for code that is compiled per instruction
// set.
#pragma once

#include "products/row_sums.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace jsparse {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <typename T>
constexpr int kMaxLanes = kVectorBytes / sizeof(Accumulator<T>);

template <typename T, int kLanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kLanes * sizeof(T))));
};

template <typename T>
struct VectorOf<T, 1> {
  using type = T;
};

template <typename T, int kLanes>
using Vector = typename VectorOf<T, kLanes>::type;

// Loads and widens.
template <int kLanes, typename T>
JSPARSE_INLINE Vector<Accumulator<T>, kLanes> Load(const T* from) {
  if constexpr (kLanes == 1) {
    return Widen(*from);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    Vector<uint16_t, kLanes> bits;
    memcpy(&bits, from, sizeof(bits));
    return BitCast<Vector<float, kLanes>>(__builtin_convertvector(bits, Vector<uint32_t, kLanes>)
                                          << 16);
  } else {
    Vector<T, kLanes> vector;
    memcpy(&vector, from, sizeof(vector));
    return vector;
  }
}

// The upper half of each lane is the bfloat16 that `Narrow` gives.
template <int kLanes>
JSPARSE_INLINE Vector<uint32_t, kLanes> NearestBFloat16(Vector<float, kLanes> x) {
  const auto bits = BitCast<Vector<uint32_t, kLanes>>(x);
  const auto quiet_nan = Vector<uint32_t, kLanes>{} + 0x7fc00000u;
  return x == x ? bits + 0x7fffu + ((bits >> 16) & 1u) : quiet_nan;
}

// Narrows and stores.
template <int kLanes, typename T>
JSPARSE_INLINE void Store(Vector<Accumulator<T>, kLanes> vector, T* to) {
  if constexpr (kLanes == 1) {
    *to = Narrow<T>(vector);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const auto bits =
        __builtin_convertvector(NearestBFloat16<kLanes>(vector) >> 16, Vector<uint16_t, kLanes>);
    memcpy(to, &bits, sizeof(bits));
  } else {
    memcpy(to, &vector, sizeof(vector));
  }
}

// Stores a vector at an aligned address, past the cache if the processor can. Other threads see it
// only after `FinishStreaming`.
template <typename Lanes>
JSPARSE_INLINE void Stream(Lanes vector, void* to) {
#ifdef __AVX512F__
  if constexpr (sizeof(vector) == 64) {
    return _mm512_stream_si512(static_cast<__m512i*>(to), BitCast<__m512i>(vector));
  }
#endif
#ifdef __AVX2__
  if constexpr (sizeof(vector) == 32) {
    return _mm256_stream_si256(static_cast<__m256i*>(to), BitCast<__m256i>(vector));
  }
#endif
  memcpy(to, &vector, sizeof(vector));
}

JSPARSE_INLINE void FinishStreaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

template <int kLanes, typename T>
JSPARSE_INLINE T SumLanes(Vector<T, kLanes> vector) {
  if constexpr (kLanes == 1) {
    return vector;
  } else {
    Vector<T, kLanes / 2> halves[2];
    memcpy(halves, &vector, sizeof(vector));
    return SumLanes<kLanes / 2, T>(halves[0] + halves[1]);
  }
}

// Calls `run` with the most lanes, up to kLanes, that fit in a row, as a compile-time constant.
// A row's last vector then overlaps the one before it, so that no tail is left.
template <int kLanes, typename Run>
JSPARSE_INLINE void DispatchLanes(int64_t width, Run&& run) {
  if constexpr (kLanes > 1) {
    if (width < kLanes) return DispatchLanes<kLanes / 2>(width, run);
  }
  run(std::integral_constant<int, kLanes>{});
}

// More vectors than this would spill out of the registers.
constexpr int kMaxVectors = kVectorBytes == 64 ? 16 : 8;

// Calls `run` with `count`, from 1 to kMost, as a compile-time constant.
template <int kMost, typename Run>
JSPARSE_INLINE void DispatchCount(int64_t count, Run&& run) {
  if constexpr (kMost > 1) {
    if (count < kMost) return DispatchCount<kMost - 1>(count, run);
  }
  run(std::integral_constant<int, kMost>{});
}

// Calls `run(lanes, vectors, columns)` for each run of up to kMostVectors vectors of a row.
template <typename T, int kMostVectors, typename Run>
JSPARSE_INLINE void ForEachTileOfColumns(int64_t width, Run&& run) {
  DispatchLanes<kMaxLanes<T>>(width, [&](auto lanes) {
    constexpr int kLanes = decltype(lanes)::value;
    constexpr int kMost = kLanes == kMaxLanes<T> ? kMostVectors : kLanes > 1 ? 2 : 1;
    for (int64_t first = 0; first < width; first += kMost * kLanes) {
      const Range columns{Min(first, width - kLanes), Min(first + kMost * kLanes, width)};
      DispatchCount<kMost>(CeilDiv(columns.size(), kLanes),
                           [&](auto vectors) { run(lanes, vectors, columns); });
    }
  });
}

}  // namespace
}  // namespace jsparse
