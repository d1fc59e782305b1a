// The inner loops for the instruction set JSPARSE_ISA, which this file is compiled for.
#include <algorithm>

#include "axis_sums/run_loop.h"
#include "pool/add_loop.h"
#include "products/dot_loop.h"
#include "products/sum_and_dot_loop.h"
#include "products/sum_loop.h"
#include "row_update/common_loop.h"
#include "row_update/rule_loop.h"

namespace jsparse {

template <Isa kIsa>
template <typename T, typename Index>
void Loops<kIsa>::SumRows(const RowSums<T, Index>& sums, Range rows, Destination out) {
  SumAllColumns(sums, rows, out);
}

template <Isa kIsa>
template <typename Real>
void Loops<kIsa>::SumAndDotRows(const RowSums<Real, int32_t>& sums, Range rows, Destination out,
                                const Dots<Real>& dots) {
  SumAndDotAllColumns(sums, rows, out, dots);
}

template <Isa kIsa>
template <typename T, typename Index>
void Loops<kIsa>::AddRows(const RowSums<T, Index>& sums, const Placed* placed, int64_t size,
                          Accumulator<T>* out) {
  DispatchLanes<kMaxLanes<T>>(
      sums.width, [&](auto lanes) { AddPlaced<decltype(lanes)::value>(sums, placed, size, out); });
}

template <Isa kIsa>
template <typename T>
void Loops<kIsa>::SumRuns(const RowOffsets& runs, const T* values, Range rows,
                          Accumulator<T>* out) {
  SumEachRun(runs, values, rows, out);
}

template <Isa kIsa>
template <typename A, typename B, typename Index>
void Loops<kIsa>::DotRows(const RowDots<A, B, Index>& dots, Range entries) {
  DispatchLanes<kMaxLanes<B>>(
      dots.width, [&](auto lanes) { DotEntries<decltype(lanes)::value>(dots, entries); });
}

template <Isa kIsa>
template <typename Real>
void Loops<kIsa>::UpdateRows(const RowRule<Real>& rule, const Tile<Real>& tile) {
  DispatchLanes<kMaxLanes<Real>>(
      rule.width, [&](auto lanes) { UpdateTile<decltype(lanes)::value>(rule, tile); });
}

template <Isa kIsa>
void Loops<kIsa>::UpdateCommonRows(int number, const RowRule<float>& rule,
                                   const Tile<float>& tile) {
  UpdateCommonTile(std::make_integer_sequence<int, std::size(kCommonRules)>{}, number, rule, tile);
}

using These = Loops<Isa::JSPARSE_ISA>;

#define JSPARSE_INSTANTIATE_SUMS(T, Index)                                                         \
  template void These::SumRows(const RowSums<T, Index>&, Range, Destination);                      \
  template void These::AddRows(const RowSums<T, Index>&, const Placed*, int64_t, Accumulator<T>*); \
  template void These::DotRows(const RowDots<T, T, Index>&, Range)

#define JSPARSE_INSTANTIATE_INDEX(Index)     \
  JSPARSE_INSTANTIATE_SUMS(float, Index);    \
  JSPARSE_INSTANTIATE_SUMS(double, Index);   \
  JSPARSE_INSTANTIATE_SUMS(BFloat16, Index); \
  template void These::DotRows(const RowDots<float, BFloat16, Index>&, Range)

#define JSPARSE_INSTANTIATE_REAL(Real)                                                  \
  template void These::SumAndDotRows(const RowSums<Real, int32_t>&, Range, Destination, \
                                     const Dots<Real>&);                                \
  template void These::UpdateRows(const RowRule<Real>&, const Tile<Real>&)

JSPARSE_INSTANTIATE_INDEX(int32_t);
JSPARSE_INSTANTIATE_INDEX(int64_t);
JSPARSE_INSTANTIATE_REAL(float);
JSPARSE_INSTANTIATE_REAL(double);
template void These::UpdateCommonRows(int, const RowRule<float>&, const Tile<float>&);
template void These::SumRuns(const RowOffsets&, const float*, Range, float*);
template void These::SumRuns(const RowOffsets&, const double*, Range, double*);
template void These::SumRuns(const RowOffsets&, const BFloat16*, Range, float*);

}  // namespace jsparse
