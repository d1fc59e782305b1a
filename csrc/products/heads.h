// The inner loops of the products with heads. A row of a dense operand is `heads` runs of columns.
#pragma once

#include "shared/loops.h"

namespace jsparse {

// Like `Loops::SumRows`, but the weights are `[slots, heads]`, in the order of the slots.
template <Isa kIsa, typename Real>
void SumRowsByHead(Loops<kIsa>, const RowSums<Real, int32_t>& sums, int64_t heads, Range rows,
                   Real* out);

// Like `Loops::DotRows`, but the results are `[slots, heads]`.
template <Isa kIsa, typename Real>
void DotRowsByHead(Loops<kIsa>, const RowDots<Real, Real, int32_t>& dots, int64_t heads,
                   Range entries);

}  // namespace jsparse
