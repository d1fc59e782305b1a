// Real and complex numbers under one set of names.
#pragma once

#include <complex>

#include "shared/operands.h"

namespace jsparse {

template <typename T>
using RealOf = decltype(std::real(T{}));

template <typename T>
constexpr bool kIsComplex = !std::is_same_v<T, RealOf<T>>;

template <typename T>
JSPARSE_INLINE T Conj(T x) {
  if constexpr (kIsComplex<T>) {
    return std::conj(x);
  } else {
    return x;
  }
}

// The complex operator* has a slow path for infinities, which keeps loops from vectorising.
template <typename T>
JSPARSE_INLINE T Times(T a, T b) {
  if constexpr (kIsComplex<T>) {
    return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
  } else {
    return a * b;
  }
}

// Calls `run`, which returns nothing, with a value of the buffer's type.
template <typename Run>
ffi::Error DispatchScalar(Buffer buffer, Run&& run) {
  if (buffer.element_type() == ffi::F32) {
    run(float{});
  } else if (buffer.element_type() == ffi::F64) {
    run(double{});
  } else if (buffer.element_type() == ffi::C64) {
    run(std::complex<float>{});
  } else if (buffer.element_type() == ffi::C128) {
    run(std::complex<double>{});
  } else {
    return ffi::Error::InvalidArgument("jsparse: values must be float32, float64 or complex");
  }
  return ffi::Error::Success();
}

// The same, for real numbers alone.
template <typename Run>
ffi::Error DispatchReal(Buffer buffer, Run&& run) {
  if (buffer.element_type() == ffi::F32) {
    run(float{});
  } else if (buffer.element_type() == ffi::F64) {
    run(double{});
  } else {
    return ffi::Error::InvalidArgument("jsparse: values must be float32 or float64");
  }
  return ffi::Error::Success();
}

inline bool AreInt32(std::initializer_list<Buffer> buffers) {
  for (const Buffer& buffer : buffers) {
    if (buffer.element_type() != ffi::S32) return false;
  }
  return true;
}

inline int64_t Count(Buffer buffer) { return buffer.element_count(); }

}  // namespace jsparse
