// The dense product for the instruction set JSPARSE_ISA, which this file is compiled for.
#include "cholesky/dense_loops.h"

#include "shared/vectors.h"

namespace jsparse {
namespace {

// A tile of kTileVectors by kTileColumns sums fills three quarters of the registers.
constexpr int kTileVectors = 3;
constexpr int kTileColumns = kVectorBytes == 64 ? 8 : 4;

// Leaves the first `done` rows as they are: a last vector overlaps the rows before it.
template <int kLanes, int kVectors, int kColumns, typename Real>
JSPARSE_INLINE void SubtractTile(const RealProduct<Real>& p, int64_t row, int64_t column,
                                 int done) {
  using Lanes = Vector<Real, kLanes>;
  Lanes sums[kColumns][kVectors] = {};
  const Real* b[kColumns];
#pragma GCC unroll 8
  for (int j = 0; j < kColumns; ++j) {
    b[j] = p.b + ((column + j) >> p.paired) * p.b_column_step + ((column + j) & p.paired);
  }
  for (int64_t k = 0; k < p.depth; ++k) {
    Lanes a[kVectors];
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) a[v] = Load<kLanes>(p.a + k * p.a_step + row + v * kLanes);
#pragma GCC unroll 8
    for (int j = 0; j < kColumns; ++j) {
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) sums[j][v] += a[v] * b[j][k * p.b_depth_step];
    }
  }
  static constexpr Real kCounting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#pragma GCC unroll 8
  for (int j = 0; j < kColumns; ++j) {
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) {
      Real* const c = p.c + (column + j) * p.c_step + row + v * kLanes;
      if (p.from_zero) {
        Store<kLanes>(-sums[j][v], c);
      } else if constexpr (kVectors > 1) {
        Store<kLanes>(Load<kLanes>(c) - sums[j][v], c);
      } else {
        const Lanes old = Load<kLanes>(c);
        Store<kLanes>(Load<kLanes>(kCounting) < Real(done) ? old : old - sums[j][v], c);
      }
    }
  }
}

template <int kLanes, int kVectors, int kColumns = kTileColumns, typename Real>
JSPARSE_INLINE void SubtractTiles(const RealProduct<Real>& p, int64_t row, int64_t column,
                                  int done) {
  for (; column + kColumns <= p.columns; column += kColumns) {
    SubtractTile<kLanes, kVectors, kColumns>(p, row, column, done);
  }
  if constexpr (kColumns > 1) SubtractTiles<kLanes, kVectors, kColumns / 2>(p, row, column, done);
}

template <int kLanes, typename Real>
void SubtractRows(const RealProduct<Real> p) {
  int64_t row = 0;
  if constexpr (kLanes == kMaxLanes<Real>) {
    for (; row + kTileVectors * kLanes <= p.rows; row += kTileVectors * kLanes) {
      SubtractTiles<kLanes, kTileVectors>(p, row, 0, 0);
    }
  }
  for (; row < p.rows; row += kLanes) {
    const int64_t first = Min(row, p.rows - kLanes);
    SubtractTiles<kLanes, 1>(p, first, 0, row - first);
  }
}

}  // namespace

template <Isa kIsa, typename Real>
void SubtractRealProduct(Loops<kIsa>, const RealProduct<Real>& product) {
  DispatchLanes<kMaxLanes<Real>>(
      product.rows, [&](auto lanes) { SubtractRows<decltype(lanes)::value>(product); });
}

template void SubtractRealProduct(Loops<Isa::JSPARSE_ISA>, const RealProduct<float>&);
template void SubtractRealProduct(Loops<Isa::JSPARSE_ISA>, const RealProduct<double>&);

}  // namespace jsparse
