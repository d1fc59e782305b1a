// Sums a tensor over some axes, straight from its coordinates. `kernels/axis_sums` defines the
// result.
//
// Each chunk of slots is added into its own copy of the result, and the copies are then summed
// in order. A place holds -0 until its first term, and never after it.
#include <algorithm>

#include "shared/known_columns.h"
#include "shared/parallel.h"

namespace jsparse {
namespace {

template <int kColumns, typename T, typename Index>
void AddChunk(const Keys<Index>& shared, const int64_t* shared_strides, const T* values,
              Range slots, Accumulator<T>* __restrict sums) {
  const Keys<Index> keys = Known<kColumns>(shared);
  int64_t strides[kMaxKeyColumns];
  std::copy_n(shared_strides, keys.columns, strides);
  const auto add = [&](int64_t slot) JSPARSE_INLINED {
    if (!keys.IsEntry(slot)) return;
    int64_t place = 0;
    for (int column = 0; column < keys.columns; ++column) {
      place += keys[slot][column] * strides[column];
    }
    sums[place] = sums[place] + Widen(values[slot]) + 0;
  };
  // Sorted neighbours add to one place and so wait for each other. Distant slots do not.
  constexpr int kStreams = 4;
  const int64_t length = slots.size() / kStreams;
  for (int64_t slot = slots.begin; slot < slots.begin + length; ++slot) {
#pragma GCC unroll 4
    for (int stream = 0; stream < kStreams; ++stream) add(slot + stream * length);
  }
  for (int64_t slot = slots.begin + kStreams * length; slot < slots.end; ++slot) add(slot);
}

template <typename Real>
void Total(const Real* copies, int64_t count, int64_t stride, Range places, Real* __restrict sums,
           bool* __restrict has_terms) {
  using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  std::fill(sums + places.begin, sums + places.end, 0);
  std::fill(has_terms + places.begin, has_terms + places.end, false);
  for (int64_t chunk = 0; chunk < count; ++chunk, copies += stride) {
    for (int64_t i = places.begin; i < places.end; ++i) {
      sums[i] += copies[i];
      has_terms[i] |= BitCast<Bits>(copies[i]) != BitCast<Bits>(-Real{0});
    }
  }
}

ffi::Error AxisSums(ffi::ThreadPool pool, Buffer keys, Buffer values, Output sums, Output has_terms,
                    Output copies, ffi::Span<const int64_t> bounds,
                    ffi::Span<const int64_t> strides) {
  const Chunks chunks{Rows(keys), Rows(*copies)};
  const int64_t size = Rows(*sums), stride = Width(*copies);
  return DispatchKeys(keys, bounds, [&](auto typed) {
    return DispatchFloat(values, [&](auto value) {
      using T = decltype(value);
      using Real = Accumulator<T>;
      chunks.ForEach(pool, [&](int64_t chunk, Range slots) {
        Real* const own = Data<Real>(*copies) + chunk * stride;
        std::fill_n(own, size, -Real{0});
        DispatchColumns(typed.columns, [&](auto known) {
          AddChunk<known>(typed, strides.begin(), Data<T>(values), slots, own);
        });
      });
      ChunkPerWorker(pool, size).ForEach(pool, [&](int64_t, Range places) {
        Total(Data<Real>(*copies), chunks.count, stride, places, Data<Real>(*sums),
              Data<bool>(*has_terms));
      });
      return ffi::Error::Success();
    });
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_axis_sums, AxisSums,
                BindThreadPool()
                    .Arg<Buffer>()  // keys
                    .Arg<Buffer>()  // values
                    .Ret<Buffer>()  // sums
                    .Ret<Buffer>()  // which of them have terms
                    .Ret<Buffer>()  // [chunks, places or more] copies
                    .Attr<ffi::Span<const int64_t>>("bounds")
                    .Attr<ffi::Span<const int64_t>>("strides"));

}  // namespace jsparse
