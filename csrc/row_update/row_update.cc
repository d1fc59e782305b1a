// Sorts a gradient's ids, sums each touched row's terms and applies the rule, in place.
// `kernels/row_update` defines the result.
#include <algorithm>
#include <vector>

#include "products/row_tasks.h"
#include "row_update/common_rules.h"
#include "row_update/touched_rows.h"
#include "shared/pages.h"

namespace jsparse {
namespace {

// A tile's rows are fetched together. A smaller one keeps the registers in the first-level cache,
// but loses more than that gains by waiting for memory more often.
constexpr int64_t kTileElements = 2048;
constexpr int64_t kMostTileRows = 128;
// Updating a row takes about as long as adding this many gradients to it.
constexpr int64_t kCostPerRow = 8;

// One thread's registers, with the scalars filled in.
template <typename Real>
class Registers {
 public:
  Registers(Scratch& scratch, const RowRule<Real>& rule, int64_t elements)
      // An odd number of cache lines keeps the registers in different cache sets.
      : size_((CeilDiv(elements, kLine) | 1) * kLine),
        memory_(scratch.Take<Real>(rule.num_registers * size_)) {
    std::fill_n(memory_, rule.num_registers * size_, 0);
    for (int i = 0; i < rule.num_scalars; ++i) {
      std::fill_n(data() + (rule.FirstScalarRegister() + i) * size_, size_, rule.scalars[i]);
    }
  }

  int64_t size() const { return size_; }
  Real* data() { return memory_; }

 private:
  static constexpr int64_t kLine = kCacheLine / sizeof(Real);
  int64_t size_;
  Real* memory_;
};

bool IsSame(const RowRule<float>& rule, const CommonRule& common) {
  bool is_same = rule.num_arrays == common.num_arrays && rule.num_scalars == common.num_scalars &&
                 rule.num_instructions == common.length;
  for (int i = 0; is_same && i < rule.num_arrays; ++i) {
    const UpdatedArray& array = rule.arrays[i];
    is_same = array.storage == Storage::kAccumulator && array.access == Access::kUpdate &&
              array.per_row == common.per_row[i] && array.result == common.results[i];
  }
  return is_same && memcmp(rule.program, common.program, common.length * sizeof(Instruction)) == 0;
}

// The rule's number among `kCommonRules`, or -1. Narrow rows fill a vector only in the interpreter.
template <typename Real>
int FindCommon(const RowRule<Real>& rule) {
  constexpr int64_t kFewestColumns = 8;
  if constexpr (std::is_same_v<Real, float>) {
    for (size_t i = 0; rule.width >= kFewestColumns && i < std::size(kCommonRules); ++i) {
      if (IsSame(rule, kCommonRules[i])) return i;
    }
  }
  return -1;
}

// Row r of `sums` is the gradient of the table's row `ids[r]`.
template <typename Loops, typename T, typename Index>
void Update(ffi::ThreadPool& pool, Scratch& scratch, Loops loops, const RowSums<T, Index>& sums,
            const int64_t* ids, const RowRule<Accumulator<T>>& rule) {
  using Real = Accumulator<T>;
  SumPieces(pool, loops, sums, FindPieces(sums.row_offsets));
  const RowTasks tasks(sums.row_offsets, sums.width, kCostPerRow);
  const int64_t tile_rows =
      std::clamp<int64_t>(kTileElements / sums.width, 1, Min(kMostTileRows, sums.row_offsets.rows));
  std::vector<Registers<Real>> registers;
  for (int64_t worker = 0; worker < NumWorkers(pool, tasks.count()); ++worker) {
    registers.emplace_back(scratch, rule, tile_rows * sums.width);
  }
  const int common = FindCommon(rule);
  ParallelFor(pool, tasks.count(), [&](int64_t task, int64_t worker) {
    const Range groups = tasks[task];
    Registers<Real>& own = registers[worker];
    for (int64_t first = groups.begin; first < groups.end; first += tile_rows) {
      const int64_t end = Min(first + tile_rows, groups.end);
      const int64_t lead = Min(tile_rows, sums.row_offsets.rows - end);
      const Tile<Real> tile{ids + first, end - first, lead, first, own.data(), own.size()};
      loops.SumRows(sums, {first, end}, {tile.registers, sums.width});
      if (common < 0) {
        loops.UpdateRows(rule, tile);
      } else if constexpr (std::is_same_v<Real, float>) {
        loops.UpdateCommonRows(common, rule, tile);
      }
    }
  });
}

template <typename T, typename Index>
void SortAndUpdate(ffi::ThreadPool& pool, Scratch& scratch,
                   const Terms<Index, Accumulator<T>>& terms, Buffer values, int64_t height,
                   const RuleOperands& rule) {
  using Real = Accumulator<T>;
  const TouchedRows touched(pool, scratch, terms, height);
  for (const Buffer report : rule.Reports()) ClearPadding(pool, report, touched.count);
  if (touched.count == 0) return;
  const RowOffsets row_offsets{touched.offsets, touched.count, touched.entries, kLongRow};
  const int64_t width = Width(values);
  Real* const partials = scratch.Take<Real>(row_offsets.NumPieces() * width);
  const RowSums<T, Index> sums{row_offsets,     touched.sources, nullptr, touched.weights,
                               Data<T>(values), Rows(values),    width,   partials};
  DispatchIsa([&](auto loops) {
    Update(pool, scratch, loops, sums, touched.ids, rule.Typed<Real>(width));
  });
}

ffi::Error RowUpdate(ffi::ThreadPool pool, Buffer ids, Buffer sources, Buffer weights,
                     Buffer values, int64_t height, Buffer scalars, Buffer step, Buffer seed,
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
  if (!FitInOneItem(height, Max(Rows(ids), Rows(values)))) return TooManyToSort();
  // The system moves the arrays to huge pages over some minutes, which makes their rows quicker to
  // find.
  for (size_t i = 0; i < outputs.size(); ++i) AskForHugePages({**outputs.get<Buffer>(i)});
  return DispatchFloat(values, [&](auto value) {
    return DispatchIndex(ids, [&](auto index) {
      using T = decltype(value);
      using Index = decltype(index);
      using Real = Accumulator<T>;
      const Terms<Index, Real> terms{Data<Index>(ids), Data<Index>(sources), Data<Real>(weights),
                                     Rows(ids), Rows(values)};
      return WithScratch([&](Scratch& scratch) {
        SortAndUpdate<T>(pool, scratch, terms, values, height, rule);
        return ffi::Error::Success();
      });
    });
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_row_update, RowUpdate,
                BindRule(BindThreadPool()
                             .Arg<Buffer>()  // ids
                             .Arg<Buffer>()  // sources
                             .Arg<Buffer>()  // weights
                             .Arg<Buffer>()  // values
                             .Attr<int64_t>("height")));

}  // namespace jsparse
