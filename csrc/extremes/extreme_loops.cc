// The inner loops of maxima and of their derivatives, for the instruction set JSPARSE_ISA.
#include <cmath>

#include "extremes/extremes.h"
#include "shared/lanes.h"

namespace jsparse {
namespace {

// kColumns neighbouring columns, whose marks lie in one word.
template <int kColumns, typename Real>
class ColumnTile {
 public:
  JSPARSE_INLINE ColumnTile(const Messages<Real>& messages, int64_t first)
      : all_(messages),
        first_(first),
        words_(messages.words()),
        word_(first / kMarksPerWord),
        shift_(first % kMarksPerWord),
        last_entry_(messages.matrix.entries() - 1) {}

  // A minimum is the negated maximum of the negated messages.
  JSPARSE_INLINE void FindExtremes(int64_t row, Real sign) const {
    const Range entries = all_.matrix.Entries(row);
    Lanes largest[kVectors], nans[kVectors] = {};
    ForEachVector([&](int i) { largest[i] = Lanes{} - Real{INFINITY}; });
    for (int64_t k = entries.begin; k < entries.end; ++k) {
      PrefetchAfter(k);
      const Real weight = sign * Weight(k);
      ForEachVector([&](int i) {
        const Lanes message = weight * Load<kLanes>(Source(k, i));
        largest[i] = message > largest[i] ? message : largest[i];
        nans[i] = message == message ? nans[i] : message;
      });
    }
    ForEachVector([&](int i) {
      largest[i] = nans[i] == nans[i] ? largest[i] : nans[i];
      Store<kLanes>(entries.size() ? sign * largest[i] : Lanes{}, Reduced(row, i));
    });
    if (!all_.marks) return;
    for (int64_t k = entries.begin; k < entries.end; ++k) {
      const Real weight = sign * Weight(k);
      uint32_t marks = 0;
      ForEachVector([&](int i) {
        const Lanes message = weight * Load<kLanes>(Source(k, i));
        marks |= EqualLanes<kLanes, Real>(message, largest[i]) << i * kLanes;
      });
      Word(k) = shift_ ? Word(k) | marks << shift_ : marks;
    }
  }

  // The mean of the marked messages.
  JSPARSE_INLINE void Average(int64_t row) const {
    const Range entries = all_.matrix.Entries(row);
    Lanes sums[kVectors] = {};
    for (int64_t k = entries.begin; k < entries.end; ++k) {
      PrefetchAfter(k);
      const uint32_t marks = Marks(k);
      const Real weight = Weight(k);
      ForEachVector(
          [&](int i) { sums[i] += WhereMarked(marks, i, weight * Load<kLanes>(Source(k, i))); });
    }
    DivideByTies(entries, sums);
    ForEachVector([&](int i) { Store<kLanes>(sums[i], Reduced(row, i)); });
  }

  // The transpose of `Average` by `x`.
  JSPARSE_INLINE void Spread(int64_t row) const {
    ForEachShare<Use::kWrite>(row, [&](int64_t k, uint32_t marks, const Lanes* shares) {
      const Real weight = Weight(k);
      Real* const to = Source(k, 0);
      ForEachVector([&](int i) {
        const Lanes term = WhereMarked(marks, i, weight * shares[i]);
        Store<kLanes>(Load<kLanes>(to + i * kLanes) + term, to + i * kLanes);
      });
    });
  }

  // The transpose of `Average` by the weights.
  JSPARSE_INLINE void Dot(int64_t row) const {
    ForEachShare<Use::kRead>(row, [&](int64_t k, uint32_t marks, const Lanes* shares) {
      Lanes sum = {};
      ForEachVector(
          [&](int i) { sum += WhereMarked(marks, i, shares[i] * Load<kLanes>(Source(k, i))); });
      Weight(k) += SumLanes<kLanes, Real>(sum);
    });
  }

 private:
  static constexpr int kLanes = std::min(kColumns, kMaxLanes<Real>), kVectors = kColumns / kLanes;
  using Lanes = Vector<Real, kLanes>;
  using Integers = Vector<BitsOf<Real>, kLanes>;

  template <typename Visit>
  static JSPARSE_INLINE void ForEachVector(const Visit& visit) {
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) visit(i);
  }

  template <typename Values>
  static JSPARSE_INLINE Values WhereMarked(BitsOf<Real> marks, int vector, Values values) {
    return (BitOfEachLane<kLanes, Real>() << vector * kLanes & marks) != 0 ? values : Values{};
  }

  JSPARSE_INLINE Real& Weight(int64_t k) const { return all_.weights[all_.matrix.Slot(k)]; }
  JSPARSE_INLINE uint32_t Marks(int64_t k) const { return Word(k) >> shift_; }

  JSPARSE_INLINE uint32_t& Word(int64_t k) const {
    return all_.marks[all_.matrix.Slot(k) * words_ + word_];
  }

  JSPARSE_INLINE Real* Source(int64_t k, int vector) const {
    return all_.x + all_.matrix.sources[k] * all_.width + first_ + vector * kLanes;
  }

  JSPARSE_INLINE Real* Reduced(int64_t row, int vector) const {
    return all_.reduced + row * all_.width + first_ + vector * kLanes;
  }

  template <Use kUse = Use::kRead>
  JSPARSE_INLINE void PrefetchAfter(int64_t k) const {
    constexpr int64_t kBytes = kColumns * sizeof(Real);
    const int64_t later = Min(k + RowsAhead(2 * kBytes, kVectorBytes), last_entry_);
    const auto address = reinterpret_cast<uintptr_t>(Source(later, 0));
    Prefetch<kUse>(address, kBytes);
    if (all_.width % kColumns) Prefetch<kUse>(address + kBytes - 1);
    if (all_.matrix.slots) {
      Prefetch(reinterpret_cast<uintptr_t>(&Weight(later)));
      if (all_.marks) Prefetch(reinterpret_cast<uintptr_t>(&Word(later)));
    }
  }

  JSPARSE_INLINE void DivideByTies(Range entries, Lanes* values) const {
    Integers ties[kVectors] = {};
    for (int64_t k = entries.begin; k < entries.end; ++k) {
      const uint32_t marks = Marks(k);
      ForEachVector([&](int i) { ties[i] += WhereMarked(marks, i, Integers{} + 1); });
    }
    ForEachVector([&](int i) {
      const Integers count = ties[i] == 0 ? Integers{} + 1 : ties[i];
      if constexpr (kLanes == 1) {
        values[i] /= count;
      } else {
        values[i] /= __builtin_convertvector(count, Lanes);
      }
    });
  }

  // Calls `visit(k, marks, shares)` for each entry, with what each tie gets of the reduced row.
  template <Use kUse, typename Visit>
  JSPARSE_INLINE void ForEachShare(int64_t row, const Visit& visit) const {
    constexpr int64_t kOwnRowsAhead = 8;
    const Range entries = all_.matrix.Entries(row);
    Prefetch(RowAddress(Reduced(row, 0), kOwnRowsAhead, all_.width * sizeof(Real)),
             kColumns * sizeof(Real));
    Lanes shares[kVectors];
    ForEachVector([&](int i) { shares[i] = Load<kLanes>(Reduced(row, i)); });
    DivideByTies(entries, shares);
    for (int64_t k = entries.begin; k < entries.end; ++k) {
      PrefetchAfter<kUse>(k);
      visit(k, Marks(k), shares);
    }
  }

  const Messages<Real> all_;
  const int64_t first_, words_, word_, shift_, last_entry_;
};

template <int kColumns, typename Real>
__attribute__((noinline, flatten)) void PassColumns(Wanted wanted, const Messages<Real>& messages,
                                                    Range rows, int64_t first) {
  const ColumnTile<kColumns, Real> tile(messages, first);
  const auto for_each_row = [&](const auto& visit) {
    for (int64_t row = rows.begin; row < rows.end; ++row) visit(row);
  };
  if (wanted == Wanted::kMeans) return for_each_row([&](int64_t row) { tile.Average(row); });
  if (wanted == Wanted::kSpread) return for_each_row([&](int64_t row) { tile.Spread(row); });
  if (wanted == Wanted::kDots) return for_each_row([&](int64_t row) { tile.Dot(row); });
  const Real sign = wanted == Wanted::kMaxima ? 1 : -1;
  for_each_row([&](int64_t row) { tile.FindExtremes(row, sign); });
}

}  // namespace

template <Isa kIsa, typename Real>
void PassMessages(Loops<kIsa>, Wanted wanted, const Messages<Real>& messages, Range rows,
                  Range columns) {
  ForEachPowerOfTwo<kMarksPerWord>(columns, [&](auto size, int64_t first) {
    PassColumns<decltype(size)::value>(wanted, messages, rows, first);
  });
}

template void PassMessages(Loops<Isa::JSPARSE_ISA>, Wanted, const Messages<float>&, Range, Range);
template void PassMessages(Loops<Isa::JSPARSE_ISA>, Wanted, const Messages<double>&, Range, Range);

}  // namespace jsparse
