// The inner loops of the softmax, for the instruction set JSPARSE_ISA. Each lane has a head.
#include <cmath>

#include "products/row_tasks.h"
#include "shared/lanes.h"
#include "softmax/softmax.h"

namespace jsparse {
namespace {

// For x = k ln 2 + r that is not positive, exp x = 2^k exp r.
template <int kLanes, typename Real>
JSPARSE_INLINE Vector<Real, kLanes> Exp(Vector<Real, kLanes> x) {
  if constexpr (std::is_same_v<Real, float>) {
    using Floats = Vector<float, kLanes>;
    constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
    constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f, kUnderflow = -87.3f;
    const Floats shifted = x * 1.44269504f + kRounder, k = shifted - kRounder;
    const Floats r = x - k * kLn2High - k * kLn2Low;
    const Floats tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    const Floats series = 1.f + r * (1.f + r * (1.f / 2 + r * (1.f / 6 + r * tail)));
    const auto power = BitCast<Floats>((BitCast<Vector<uint32_t, kLanes>>(shifted) + 127u) << 23);
    return x < kUnderflow ? Floats{} : series * power;
  } else {
    Real lanes[kLanes];
    Store<kLanes>(x, lanes);
    for (Real& lane : lanes) lane = std::exp(lane);
    return Load<kLanes>(lanes);
  }
}

// A long row is summed in pieces, which keeps the rounding errors small.
template <typename Term>
JSPARSE_INLINE auto SumOver(Range entries, const Term& term) {
  decltype(term(0)) total = {};
  for (int64_t first = entries.begin; first < entries.end; first += kLongRow) {
    decltype(total) piece = {};
    for (int64_t k = first; k < Min(first + kLongRow, entries.end); ++k) piece += term(k);
    total += piece;
  }
  return total;
}

// Some heads of an array that has a row for each slot, by the position of the slot.
template <int kLanes, typename Real>
struct AtPositions {
  const Compressed& matrix;
  Real* data;
  int64_t heads;

  JSPARSE_INLINE Real* Address(int64_t k) const { return data + matrix.Slot(k) * heads; }
  JSPARSE_INLINE auto operator[](int64_t k) const { return Load<kLanes>(Address(k)); }

  template <typename Lanes>
  JSPARSE_INLINE Lanes Set(int64_t k, Lanes value) const {
    Store<kLanes>(value, Address(k));
    return value;
  }

  JSPARSE_INLINE void PrefetchAfter(int64_t k) const {
    constexpr int64_t kAhead = 32;
    if (matrix.slots) {
      PrefetchRow(data, matrix.slots[Min(k + kAhead, matrix.num_slots - 1)], heads * sizeof(Real));
    }
  }
};

template <int kLanes, typename Real>
__attribute__((noinline)) void Weights(const RowSoftmax<Real> softmax, int64_t head, Range rows) {
  const AtPositions<kLanes, Real> data{softmax.matrix, softmax.data + head, softmax.heads};
  const Vector<Real, kLanes> zero = {}, lowest = zero - Real{INFINITY};
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Range entries = softmax.matrix.Entries(row);
    auto largest = lowest;  // A NaN is passed over here, but spoils the total.
    for (int64_t k = entries.begin; k < entries.end; ++k) {
      data.PrefetchAfter(k);
      largest = data[k] > largest ? data[k] : largest;
    }
    const auto shift = largest == lowest ? zero : largest;
    const auto total = SumOver(entries, [&](int64_t k) JSPARSE_INLINED {
      return data.Set(k, Exp<kLanes, Real>(data[k] - shift));
    });
    const auto scale = total == zero ? zero : 1 / total;
    for (int64_t k = entries.begin; k < entries.end; ++k) data.Set(k, data[k] * scale);
  }
}

template <int kLanes, typename Real>
__attribute__((noinline)) void Tangents(const RowSoftmax<Real> softmax, int64_t head, Range rows) {
  const AtPositions<kLanes, Real> data{softmax.matrix, softmax.data + head, softmax.heads};
  const AtPositions<kLanes, const Real> weights{softmax.matrix, softmax.weights + head,
                                                softmax.heads};
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Range entries = softmax.matrix.Entries(row);
    const auto mean = SumOver(entries, [&](int64_t k) JSPARSE_INLINED {
      data.PrefetchAfter(k), weights.PrefetchAfter(k);
      return weights[k] * data[k];
    });
    for (int64_t k = entries.begin; k < entries.end; ++k) {
      data.Set(k, weights[k] * (data[k] - mean));
    }
  }
}

}  // namespace

template <Isa kIsa, typename Real>
void NormalizeRows(Loops<kIsa>, const RowSoftmax<Real>& softmax, Range rows) {
  ForEachPowerOfTwo<kMaxLanes<Real>>({0, softmax.heads}, [&](auto lanes, int64_t head) {
    constexpr int kLanes = decltype(lanes)::value;
    (softmax.weights ? Tangents<kLanes, Real> : Weights<kLanes, Real>)(softmax, head, rows);
  });
}

template void NormalizeRows(Loops<Isa::JSPARSE_ISA>, const RowSoftmax<float>&, Range);
template void NormalizeRows(Loops<Isa::JSPARSE_ISA>, const RowSoftmax<double>&, Range);

}  // namespace jsparse
