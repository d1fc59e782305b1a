// Sums each touched row's gradients and applies the rule, in place. `kernels/row_update` defines
// the result.
#pragma once

#include "products/sums.cuh"
#include "row_update/machine.cuh"

namespace jsparse::cuda {

template <typename T, typename Index, int kLength>
struct UpdateRows {
  static constexpr int kThreads = 128;
  using Real = Accumulator<T>;
  using RuleMachine = Machine<Real, kLength>;

  Summer<T, Index, kLength> summer;
  RowRule<Real> rule;
  // These and the offsets come from the group kernel, so each group has a distinct, valid id.
  const Index* sorted_ids;
  const int32_t* num_groups;
  // A subwarp cannot hold a row of several tiles at once. It finds each of the program's row sums
  // in a pass of its own, which stops at that instruction, and only the last pass writes.
  int sum_passes;

  JSPARSE_DEVICE void Run() const {
    const RuleMachine machine(rule);
    const int64_t count = *num_groups;
    summer.subwarp.ForEachRow(count, [&](int64_t group) {
      const bool exists = group < count;
      const Range entries = exists ? summer.sums.row_offsets.Entries(group) : Range{0, 0};
      const Index id = exists ? sorted_ids[entries.begin] : -1;
      for (int pass = 0; pass <= sum_passes; ++pass) {
        if (pass < sum_passes) machine.SavedSum(pass) = 0;
        for (int64_t tile = 0; tile < summer.NumTiles(); ++tile) {
          UpdateTile(machine, entries, id, group, tile, pass);
        }
      }
    });
  }

 private:
  JSPARSE_DEVICE void UpdateTile(const RuleMachine& machine, Range entries, Index id, int64_t group,
                                 int64_t tile, int pass) const {
    const int64_t column = summer.FirstColumn(tile);
    const bool is_owner = id >= 0 && summer.Owns(column);
    if (is_owner) machine.Prefetch(id, column);
    machine.Gradient() = summer.SumRow(entries, column);
    if (is_owner) machine.ReadArrays(id, column);
    RunProgram(machine, is_owner, pass);
    __syncwarp();  // Every lane has read the numbers that belong to the whole row.
    if (is_owner && pass == sum_passes) {
      const bool finishes_row = tile == summer.NumTiles() - 1 && summer.subwarp.Lane() == 0;
      machine.WriteArrays(id, group, column, finishes_row);
    }
  }

  JSPARSE_DEVICE void RunProgram(const RuleMachine& machine, bool is_owner, int pass) const {
    int sums_seen = 0;
#pragma unroll 1
    for (int i = 0; i < rule.num_instructions; ++i) {
      const Instruction next = rule.program[i];
      if (next.op != Op::kRowSum) {
        if (is_owner) machine.RunElementWise(next);
      } else if (sums_seen < pass) {
        machine[next.result] = RuleMachine::Filled(machine.SavedSum(sums_seen++));
      } else if (const Real sum = SumOverTile(machine[next.a], is_owner); pass < sum_passes) {
        machine.SavedSum(pass) += sum;
        return;
      } else {
        machine[next.result] = RuleMachine::Filled(sum);
      }
    }
  }

  JSPARSE_DEVICE Real SumOverTile(const Vector<Real, kLength>& values, bool is_owner) const {
    Real sum = 0;
    if (is_owner) {
#pragma unroll
      for (int i = 0; i < kLength; ++i) sum += values.at[i];
    }
    return summer.subwarp.SumOverColumns(sum);
  }
};

template <typename T, typename Index, int kLength>
ffi::Error LaunchUpdateRows(cudaStream_t stream, const Summer<T, Index, kLength>& summer,
                            const RowRule<Accumulator<T>>& rule, Buffer sorted_ids, Buffer count) {
  using Kernel = UpdateRows<T, Index, kLength>;
  const int row_sums = std::count_if(rule.program, rule.program + rule.num_instructions,
                                     [](Instruction next) { return next.op == Op::kRowSum; });
  const Kernel kernel{summer, WithScalarsFirst(rule), Data<Index>(sorted_ids), Data<int32_t>(count),
                      summer.NumTiles() > 1 ? row_sums : 0};
  // A rule with many registers gets smaller blocks. The largest that `rule.h` allows fits a warp.
  const auto bytes_for = [&](int threads) {
    return Kernel::RuleMachine::SharedBytes(rule, kernel.sum_passes, threads);
  };
  int threads = Kernel::kThreads;
  while (threads > kWarp && bytes_for(threads) > kMostSharedBytes) threads /= 2;
  const Grid grid{summer.sums.row_offsets.rows * summer.subwarp.size(), 1, bytes_for(threads)};
  return Launch(stream, kernel, grid, threads);
}

inline ffi::Error RowUpdate(cudaStream_t stream, Buffer starts, Buffer sources, Buffer slots,
                            Buffer weights, Buffer values, Output partials, int64_t piece_length,
                            Buffer sorted_ids, Buffer count, Buffer scalars, Buffer step,
                            Buffer seed, ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
                            ffi::Span<const uint8_t> program, ffi::Span<const uint8_t> storages,
                            ffi::Span<const uint8_t> accesses, ffi::Span<const uint8_t> results,
                            int64_t num_registers, bool stochastic_rounding) {
  const RuleOperands untyped{scalars,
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
  if (!untyped.IsWithinLimits()) {
    return ffi::Error::InvalidArgument("jsparse: the rule is too long");
  }
  for (const Buffer report : untyped.Reports()) {
    JSPARSE_TRY(Checked(cudaMemsetAsync(report.untyped_data(), 0, report.size_bytes(), stream)));
  }
  const RowSumOperands operands{starts, sources, slots, weights, values, *partials, piece_length};
  return operands.Dispatch([&](const auto& sums) {
    const auto rule = untyped.Typed<std::decay_t<decltype(*sums.partials)>>(sums.width);
    uintptr_t address_bits = 0;
    for (int i = 0; i < rule.num_arrays; ++i) address_bits |= AddressBits(rule.arrays[i].data);
    // The rule's registers hold floats, so longer vectors would only crowd shared memory.
    return AfterPieces<4>(stream, sums, address_bits, [&](const auto& summer) {
      return LaunchUpdateRows(stream, summer, rule, sorted_ids, count);
    });
  });
}

}  // namespace jsparse::cuda
