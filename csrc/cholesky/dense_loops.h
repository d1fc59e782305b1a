// The one dense loop of the factorisations. It is compiled once for each instruction set.
#pragma once

#include "shared/loops.h"

namespace jsparse {

// c -= a * b', where `a` is [rows, depth], `b` is [columns, depth], and `a` and `c` are stored by
// columns.
template <typename Real>
struct RealProduct {
  int64_t rows, columns, depth;
  const Real* a;
  int64_t a_step;
  const Real* b;
  int64_t b_column_step, b_depth_step;
  int paired;  // 1 if b's columns come in adjacent pairs: real and imaginary parts. Otherwise 0.
  Real* c;
  int64_t c_step;
  bool from_zero;  // Take `c` to hold zeros.
};

template <Isa kIsa, typename Real>
void SubtractRealProduct(Loops<kIsa>, const RealProduct<Real>& product);

}  // namespace jsparse
