// The inner loops for the instruction set JSPARSE_ISA, which this file is compiled for.
#include <algorithm>

#include "products/dot_loop.h"
#include "products/sum_loop.h"
#include "row_update/rule_loop.h"

namespace jsparse {

template <Isa kIsa>
template <typename T, typename Index>
void Loops<kIsa>::SumRows(const RowSums<T, Index>& sums, Range rows, Destination out) {
  SumAllColumns(sums, rows, out);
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

using These = Loops<Isa::JSPARSE_ISA>;

#define JSPARSE_INSTANTIATE(Index)                                                   \
  template void These::SumRows(const RowSums<float, Index>&, Range, Destination);    \
  template void These::SumRows(const RowSums<double, Index>&, Range, Destination);   \
  template void These::SumRows(const RowSums<BFloat16, Index>&, Range, Destination); \
  template void These::DotRows(const RowDots<float, float, Index>&, Range);          \
  template void These::DotRows(const RowDots<double, double, Index>&, Range);        \
  template void These::DotRows(const RowDots<BFloat16, BFloat16, Index>&, Range);    \
  template void These::DotRows(const RowDots<float, BFloat16, Index>&, Range)

JSPARSE_INSTANTIATE(int32_t);
JSPARSE_INSTANTIATE(int64_t);
template void These::UpdateRows(const RowRule<float>&, const Tile<float>&);
template void These::UpdateRows(const RowRule<double>&, const Tile<double>&);

}  // namespace jsparse
