// Combines rows of `x` into bags, straight from padded ids or from coordinates in any order.
// `kernels/pool` defines the result. spmm on a pattern that is not compressed is its plain sum.
#include "compress/sort_rows.h"
#include "pool/bags.h"
#include "products/panels.h"
#include "shared/disk.h"
#include "shared/pages.h"

namespace jsparse {
namespace {

// In the order of `Combiner` in `kernels/pool/combiners.py`.
enum class Combiner { kSum, kMean, kSqrtN };

// Rows up to this size are added where they belong, rather than sorted first.
constexpr int64_t kMostScatteredBytes = 2 * kCacheLine;

template <typename T, typename Index>
class Pooling {
 public:
  using Real = Accumulator<T>;

  // `sums` lacks its offsets and partial sums. `totals` is null for a plain sum.
  Pooling(ffi::ThreadPool& pool, Scratch& scratch, const RowSums<T, Index>& sums, Combiner combiner,
          Destination out, Real* totals)
      : pool_(pool),
        scratch_(scratch),
        sums_(sums),
        combiner_(combiner),
        out_(out),
        totals_(totals) {}

  void FromPadded(int64_t length) {
    int32_t* const offsets = scratch_.Take<int32_t>(count() + 1);
    for (int64_t bag = 0; bag <= count(); ++bag) offsets[bag] = bag * length;
    Gather(offsets, sums_.sources, sums_.weights);
  }

  template <int kColumns>
  void FromCoordinates(const Bags<kColumns, Index> bags) {
    int32_t* const offsets = scratch_.Take<int32_t>(count() + 1);
    if (const Index* const ids = FindBagsInOrder(pool_, scratch_, bags, count(), offsets)) {
      return Gather(offsets, ids, sums_.weights);
    }
    const Shares shares(pool_, bags.slots, count(), bags);
    if constexpr (!kIsQuantized<T>) {
      const bool is_narrow = sums_.width * int64_t{sizeof(Real)} <= kMostScatteredBytes;
      if (is_narrow && !shares.has_hot_key() && !out_.is_bfloat16 && !sums_.is_rounded) {
        return Scatter(bags, shares);
      }
    }
    Index* const ids = scratch_.Take<Index>(bags.slots);
    const Real* const given = sums_.weights;
    Real* const weights = given ? scratch_.Take<Real>(bags.slots) : nullptr;
    SortByRow(pool_, scratch_, shares, bags.slots, count(), bags, offsets,
              [=](int64_t position, int64_t slot) {
                ids[position] = bags.ids[slot];
                if (given) weights[position] = given[slot];
              });
    Gather(offsets, ids, weights);
  }

 private:
  int64_t count() const { return sums_.row_offsets.rows; }

  void Gather(const int32_t* offsets, const Index* ids, const Real* weights) {
    RowSums<T, Index> sums = sums_;
    sums.row_offsets = {offsets, count(), offsets[count()], kLongRow};
    sums.sources = ids, sums.weights = weights;
    sums.partials = scratch_.Take<Real>(sums.row_offsets.NumPieces() * sums.width);
    SumAllRows(pool_, scratch_, sums, out_, [&](Range bags) {
      if (!totals_) return;
      for (int64_t bag = bags.begin; bag < bags.end; ++bag) {
        totals_[bag] = Total(sums, sums.row_offsets.Entries(bag));
      }
      Divide(bags);
    });
  }

  // Each thread picks out the slots of its own bags, a block at a time, and adds them in order.
  template <int kColumns>
  void Scatter(const Bags<kColumns, Index> bags, const Shares& shares) {
    ParallelFor(pool_, shares.count(), [&](int64_t share, int64_t) {
      const Range own{shares[share].begin,
                      share + 1 < shares.count() ? shares[share].end : count()};
      Real* const out = static_cast<Real*>(out_.data);
      std::fill(out + own.begin * sums_.width, out + own.end * sums_.width, 0);
      if (totals_) std::fill(totals_ + own.begin, totals_ + own.end, 0);
      ForEachBlockOfShare(bags.slots, bags, shares[share], [&](const Placed* placed, int64_t size) {
        DispatchIsa([&](auto loops) { loops.AddRows(sums_, placed, size, out); });
        for (int64_t i = 0; totals_ && i < size; ++i) {
          totals_[placed[i].row] += Term(sums_.Weight(placed[i].slot));
        }
      });
      if (totals_) Divide(own);
    });
  }

  Real Term(Real weight) const { return combiner_ == Combiner::kMean ? weight : weight * weight; }

  // An id beyond the table reads as zero, and so counts.
  Real Total(const RowSums<T, Index>& sums, Range entries) const {
    if (!sums.weights) {
      int32_t count = 0;
      for (int64_t k = entries.begin; k < entries.end; ++k) count += sums.sources[k] >= 0;
      return count;
    }
    double total = 0;
    for (int64_t k = entries.begin; k < entries.end; ++k) {
      total += sums.sources[k] >= 0 ? Term(sums.weights[k]) : 0;
    }
    return total;
  }

  void Divide(Range bags) const {
    const int64_t width = sums_.width;
    for (int64_t bag = bags.begin; bag < bags.end; ++bag) {
      Real* const row = static_cast<Real*>(out_.data) + bag * width;
      const Real divisor = combiner_ == Combiner::kMean ? totals_[bag] : std::sqrt(totals_[bag]);
      for (int64_t i = 0; i < width; ++i) row[i] = divisor == 0 ? 0 : row[i] / divisor;
    }
  }

  ffi::ThreadPool& pool_;
  Scratch& scratch_;
  RowSums<T, Index> sums_;
  Combiner combiner_;
  Destination out_;
  Real* totals_;
};

// Without coordinates, each bag has `length` slots. A mean's `out` has the accumulator's type.
template <typename T>
ffi::Error PoolRows(ffi::ThreadPool& pool, Buffer coordinates, Buffer ids, Buffer weights, Buffer x,
                    Output out, Output totals, int64_t length, int64_t combiner, bool is_rounded) {
  const int64_t count = Rows(*out), slots = ids.element_count();
  const int64_t columns = coordinates.element_count() / Max<int64_t>(slots, 1);
  if (slots == 0 || Rows(x) == 0 || columns > 2 || (columns == 0 && count * length != slots)) {
    return ffi::Error::InvalidArgument("jsparse: the bags do not match their ids");
  }
  if (!FitInOneItem(count, slots)) return TooManyToSort();
  AskForHugePages({*out});
  return DispatchIndex(ids, [&](auto index) {
    using Index = decltype(index);
    using Real = Accumulator<T>;
    using Key = std::make_unsigned_t<Index>;
    const auto as_bound = [](uint64_t bound) -> Key {
      return Min<uint64_t>(bound, uint64_t{std::numeric_limits<Index>::max()} + 1);
    };
    RowSums<T, Index> sums{{nullptr, count, slots, kLongRow},
                           Data<Index>(ids),
                           nullptr,
                           Data<Real>(weights),
                           Data<T>(x),
                           Rows(x),
                           Width(*out),
                           nullptr};
    sums.is_rounded = is_rounded;
    return WithScratch([&](Scratch& scratch) {
      ReadAheadFromDisk(pool, x, sums.sources, slots);
      Pooling<T, Index> pooling(pool, scratch, sums, static_cast<Combiner>(combiner),
                                DestinationIn(*out), Data<Real>(*totals));
      const auto from_coordinates = [&](auto known) {
        pooling.FromCoordinates(Bags<known, Index>{Data<Index>(coordinates), sums.sources, slots,
                                                   as_bound(count), as_bound(length)});
      };
      if (columns == 0) pooling.FromPadded(length);
      if (columns == 1) from_coordinates(std::integral_constant<int, 1>{});
      if (columns == 2) from_coordinates(std::integral_constant<int, 2>{});
      return ffi::Error::Success();
    });
  });
}

ffi::Error Pool(ffi::ThreadPool pool, Buffer coordinates, Buffer ids, Buffer weights, Buffer x,
                Output out, Output totals, int64_t length, int64_t combiner, bool is_rounded) {
  return DispatchFloat(x, [&](auto value) {
    return PoolRows<decltype(value)>(pool, coordinates, ids, weights, x, out, totals, length,
                                     combiner, is_rounded);
  });
}

ffi::Error PoolQuantized(ffi::ThreadPool pool, Buffer coordinates, Buffer ids, Buffer weights,
                         Buffer x, Output out, Output totals, int64_t length, int64_t combiner,
                         int64_t bits) {
  const auto run = [&](auto codes) {
    if (Width(x) != codes.RowBytes(Width(*out))) {
      return ffi::Error::InvalidArgument("jsparse: the quantised rows do not match their width");
    }
    return PoolRows<decltype(codes)>(pool, coordinates, ids, weights, x, out, totals, length,
                                     combiner, false);
  };
  return bits == 8 ? run(Codes<8>{}) : run(Codes<4>{});
}

auto BindPool() {
  return BindThreadPool()
      .Arg<Buffer>()  // coordinates
      .Arg<Buffer>()  // ids
      .Arg<Buffer>()  // weights
      .Arg<Buffer>()  // x
      .Ret<Buffer>()  // out
      .Ret<Buffer>()  // each bag's total of weights, or of their squares
      .Attr<int64_t>("length")
      .Attr<int64_t>("combiner");
}

}  // namespace

JSPARSE_HANDLER(jsparse_pool, Pool, BindPool().Attr<bool>("is_rounded"));
JSPARSE_HANDLER(jsparse_pool_quantized, PoolQuantized, BindPool().Attr<int64_t>("bits"));

}  // namespace jsparse
