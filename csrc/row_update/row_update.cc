// Sums each touched row's gradients and applies the rule, in place. `kernels/row_update` defines
// the result.
#include <algorithm>
#include <vector>

#include "products/row_tasks.h"
#include "shared/pages.h"

namespace jsparse {
namespace {

// A rule's live registers at this size fit in the first-level cache.
constexpr int64_t kTileElements = 512;
constexpr int64_t kMostTileRows = 64;
// Updating a row takes about as long as adding this many gradients to it.
constexpr int64_t kCostPerRow = 8;

// One thread's registers, with the scalars filled in.
template <typename Real>
class Registers {
 public:
  Registers(const RowRule<Real>& rule, int64_t elements)
      // An odd number of cache lines keeps the registers in different cache sets.
      : size_((CeilDiv(elements, kLine) | 1) * kLine), memory_(rule.num_registers * size_ + kLine) {
    for (int i = 0; i < rule.num_scalars; ++i) {
      std::fill_n(data() + (rule.FirstScalarRegister() + i) * size_, size_, rule.scalars[i]);
    }
  }

  int64_t size() const { return size_; }
  Real* data() {
    return memory_.data() +
           -reinterpret_cast<uintptr_t>(memory_.data()) % kCacheLine / sizeof(Real);
  }

 private:
  static constexpr int64_t kLine = kCacheLine / sizeof(Real);
  int64_t size_;
  std::vector<Real> memory_;
};

template <typename Real>
void PrefetchArrays(const RowRule<Real>& rule, int64_t row) {
  for (int i = 0; i < rule.num_arrays; ++i) {
    const UpdatedArray& array = rule.arrays[i];
    if (!array.IsRead()) continue;
    const int64_t element_bytes = array.storage == Storage::kAccumulator ? sizeof(Real)
                                  : array.storage == Storage::kBFloat16  ? sizeof(BFloat16)
                                                                         : sizeof(int32_t);
    PrefetchRow(array.data, row, array.per_row ? element_bytes : element_bytes * rule.width);
  }
}

// `sorted_ids` and the offsets come from the group kernel, so each group has a distinct, valid id.
template <typename Loops, typename T, typename Index>
void Update(ffi::ThreadPool& pool, Loops loops, const RowSums<T, Index>& sums,
            const Index* sorted_ids, const RowRule<Accumulator<T>>& rule) {
  using Real = Accumulator<T>;
  SumPieces(pool, loops, sums);
  const RowTasks tasks(sums.row_offsets, sums.width, kCostPerRow);
  const int64_t tile_rows =
      std::clamp<int64_t>(kTileElements / sums.width, 1, Min(kMostTileRows, sums.row_offsets.rows));
  std::vector<Registers<Real>> registers;
  for (int64_t worker = 0; worker < NumWorkers(pool, tasks.count()); ++worker) {
    registers.emplace_back(rule, tile_rows * sums.width);
  }
  const auto id_of = [&](int64_t group) { return sorted_ids[sums.row_offsets.offsets[group]]; };

  ParallelFor(pool, tasks.count(), [&](int64_t task, int64_t worker) {
    const Range groups = tasks[task];
    int64_t ids[kMostTileRows];
    int64_t prefetched = groups.begin;
    for (int64_t first = groups.begin; first < groups.end; first += tile_rows) {
      const int64_t end = Min(first + tile_rows, groups.end);
      while (prefetched < Min(end + tile_rows, groups.end)) {
        PrefetchArrays(rule, id_of(prefetched++));
      }
      for (int64_t group = first; group < end; ++group) ids[group - first] = id_of(group);
      Registers<Real>& own = registers[worker];
      const Tile<Real> tile{ids, end - first, first, own.data(), own.size()};
      loops.SumRows(sums, {first, end}, {tile.registers, false});
      loops.UpdateRows(rule, tile);
    }
  });
}

ffi::Error RowUpdate(ffi::ThreadPool pool, Buffer starts, Buffer sources, Buffer slots,
                     Buffer weights, Buffer values, Output partials, int64_t piece_length,
                     Buffer sorted_ids, Buffer count, Buffer scalars, Buffer step, Buffer seed,
                     ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
                     ffi::Span<const uint8_t> program, ffi::Span<const uint8_t> storages,
                     ffi::Span<const uint8_t> accesses, ffi::Span<const uint8_t> results,
                     int64_t num_registers, bool stochastic_rounding) {
  const RuleOperands rule{scalars,
                          step,
                          seed,
                          inputs,
                          outputs,
                          program,
                          storages,
                          accesses,
                          results,
                          num_registers,
                          stochastic_rounding};
  if (!rule.IsWithinLimits()) return ffi::Error::InvalidArgument("jsparse: the rule is too long");
  const int32_t touched_rows = *Data<int32_t>(count);
  for (const Buffer report : rule.Reports()) {
    AskForHugePages({report});
    ClearPadding(pool, report, touched_rows);
  }
  const RowSumOperands operands{starts, sources, slots, weights, values, *partials, piece_length};
  return operands.Dispatch([&](auto sums) {
    using Index = std::decay_t<decltype(*sums.sources)>;
    using Real = std::decay_t<decltype(*sums.partials)>;
    sums.row_offsets.rows = touched_rows;
    if (sums.row_offsets.rows == 0) return ffi::Error::Success();
    DispatchIsa([&](auto loops) {
      Update(pool, loops, sums, Data<Index>(sorted_ids), rule.Typed<Real>(sums.width));
    });
    return ffi::Error::Success();
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_row_update, RowUpdate, BindRowUpdate(BindThreadPool()));

}  // namespace jsparse
