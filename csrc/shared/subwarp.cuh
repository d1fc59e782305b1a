// How the lanes of a warp share rows.
//
// All 32 lanes take every loop and every shuffle together; one with nothing to do only skips its
// stores. So the subwarps of a warp never run one after the other.
#pragma once

#include "shared/launch.cuh"

namespace jsparse::cuda {

constexpr size_t kWidestLoad = 16;

// Neighbouring elements of a row, which one lane moves with one instruction, or with two.
template <typename T, int kLength>
struct alignas(sizeof(T) * kLength < kWidestLoad ? sizeof(T) * kLength : kWidestLoad) Vector {
  T at[kLength];
};

template <int kLength, typename T>
JSPARSE_DEVICE void Store(const Vector<T, kLength>& vector, T* to) {
  *reinterpret_cast<Vector<T, kLength>*>(to) = vector;
}

// The vector of `element(i)` for each i.
template <int kLength, typename Element>
JSPARSE_DEVICE auto MakeVector(Element&& element) {
  Vector<decltype(element(0)), kLength> vector;
#pragma unroll
  for (int i = 0; i < kLength; ++i) vector.at[i] = element(i);
  return vector;
}

// A vector, widened to the accumulator's type.
template <int kLength, typename T>
JSPARSE_DEVICE Vector<Accumulator<T>, kLength> Load(const T* from) {
  if constexpr (std::is_same_v<T, BFloat16> && kLength > 1) {
    // Widening a pair in its word takes one instruction for each, half of what nvcc would use.
    const auto pairs = *reinterpret_cast<const Vector<uint32_t, kLength / 2>*>(from);
    return MakeVector<kLength>([&](int i) {
      return BitCast<float>(i % 2 ? pairs.at[i / 2] & 0xffff0000 : pairs.at[i / 2] << 16);
    });
  } else {
    const auto vector = *reinterpret_cast<const Vector<T, kLength>*>(from);
    return MakeVector<kLength>([&](int i) { return Widen(vector.at[i]); });
  }
}

// The vector at `columns + start`. For a negative start it is that of the first row, which the
// caller must ignore: nvcc makes a load that has a condition wait for the loads before it.
template <int kLength, typename T>
JSPARSE_DEVICE Vector<Accumulator<T>, kLength> LoadRow(const T* columns, int64_t start) {
  return Load<kLength>(columns + Max<int64_t>(start, 0));
}

// Calls `run` with the longest vector, up to `kLongest`, that suits rows of `width` at these
// addresses.
template <typename T, int kLongest = 8, typename Run>
ffi::Error DispatchLength(int64_t width, uintptr_t address_bits, Run&& run) {
  const bool is_aligned = address_bits % kWidestLoad == 0;
  if constexpr (kLongest >= 8 && std::is_same_v<T, BFloat16>) {
    if (width % 8 == 0 && is_aligned) return run(std::integral_constant<int, 8>{});
  }
  if constexpr (!std::is_same_v<T, double>) {
    if (width % 4 == 0 && is_aligned) return run(std::integral_constant<int, 4>{});
  }
  return run(std::integral_constant<int, 1>{});
}

template <typename... Ts>
uintptr_t AddressBits(const Ts*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...);
}

JSPARSE_DEVICE int WarpMax(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kWholeWarp, value);
#else
  for (int distance = 1; distance < kWarp; distance *= 2) {
    value = Max(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
#endif
}

// The exponent of the first power of two that reaches `count`, or 5 for more than a warp.
inline int LaneBits(int64_t count) { return Min(BitsNeeded(Max<int64_t>(count, 1) - 1), 5); }

// The neighbouring lanes that work on one row. They form a grid of `ways` by `columns`: the lanes
// of one way hold a vector each of the same entry, and the ways take entries in turn.
struct Subwarp {
  int size_bits;
  int column_bits;

  // Lanes that narrow rows cannot use for columns become more ways.
  static Subwarp ForRows(int64_t vectors, int64_t mean_entries) {
    constexpr int kFewestSizeBits = 2;
    const int column_bits = LaneBits(vectors);
    const int wanted_bits = LaneBits(mean_entries / kLoadsInFlight);
    return {Max(Max(column_bits, wanted_bits), kFewestSizeBits), column_bits};
  }

  JSPARSE_INLINE int size() const { return 1 << size_bits; }
  JSPARSE_INLINE int columns() const { return 1 << column_bits; }
  JSPARSE_INLINE int ways() const { return size() >> column_bits; }

  JSPARSE_DEVICE int Lane() const { return threadIdx.x & (size() - 1); }
  JSPARSE_DEVICE int Column() const { return threadIdx.x & (columns() - 1); }
  JSPARSE_DEVICE int Way() const { return Lane() >> column_bits; }

  // The value that one of the subwarp's lanes has.
  template <typename T>
  JSPARSE_DEVICE T From(int lane, T value) const {
    return __shfl_sync(kWholeWarp, value, lane, size());
  }

  template <typename Real>
  JSPARSE_DEVICE Real SumOverColumns(Real value) const {
    return SumOverLanes(1, columns(), value);
  }

  template <typename Real>
  JSPARSE_DEVICE Real SumOverWays(Real value) const {
    return SumOverLanes(columns(), size(), value);
  }

  // Calls `visit(i)` on one subwarp for each i below `count`, and with i >= count to fill a warp.
  template <typename Visit>
  JSPARSE_DEVICE void ForEachRow(int64_t count, Visit&& visit) const {
    const int subwarps_before = LaneInWarp() >> size_bits;
    const int64_t subwarps = ThreadsInGrid() >> size_bits;
    for (int64_t i = ThreadInGrid() >> size_bits; i - subwarps_before < count; i += subwarps)
      visit(i);
  }

 private:
  // Every lane gets the same bits, since each addition has the same two terms on both sides.
  template <typename Real>
  JSPARSE_DEVICE static Real SumOverLanes(int nearest, int end, Real value) {
#pragma unroll 1
    for (int distance = nearest; distance < end; distance *= 2) {
      value += __shfl_xor_sync(kWholeWarp, value, distance);
    }
    return value;
  }
};

}  // namespace jsparse::cuda
