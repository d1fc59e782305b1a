// Runs a row rule's program. Each thread works on one vector of a row.
//
// The program picks its registers at run time, which a GPU's own registers do not allow, so they
// are in shared memory: the scalars once for the block, and all others once for each thread.
#pragma once

#include "shared/subwarp.cuh"

namespace jsparse::cuda {

// The same rule with the scalars as its first registers, followed by the gradient and the arrays.
template <typename Real>
RowRule<Real> WithScalarsFirst(RowRule<Real> rule) {
  const int first = rule.FirstScalarRegister(), count = rule.num_scalars;
  const auto renumber = [&](uint8_t& number) {
    if (number < first + count) number = number < first ? number + count : number - first;
  };
  for (int i = 0; i < rule.num_arrays; ++i) renumber(rule.arrays[i].result);
  for (int i = 0; i < rule.num_instructions; ++i) {
    Instruction& next = rule.program[i];
    for (uint8_t* number : {&next.result, &next.a, &next.b, &next.c}) renumber(*number);
  }
  return rule;
}

JSPARSE_DEVICE void PrefetchToL2([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
#endif
}

template <typename Real, int kLength>
class Machine {
 public:
  using Register = Vector<Real, kLength>;

  // `saved_sums` is how many row sums a thread keeps aside.
  static size_t SharedBytes(const RowRule<Real>& rule, int saved_sums, int threads) {
    const int own_registers = rule.num_registers - rule.num_scalars;
    return (rule.num_scalars + own_registers * threads) * sizeof(Register) +
           saved_sums * threads * sizeof(Real);
  }

  // The whole block must construct it together. The rule has its scalars first.
  JSPARSE_DEVICE explicit Machine(const RowRule<Real>& rule) : rule_(rule) {
    for (int i = threadIdx.x; i < rule.num_scalars; i += blockDim.x) {
      (*this)[i] = Filled(rule.scalars[i]);
    }
    __syncthreads();
  }

  JSPARSE_DEVICE static Register Filled(Real value) {
    return MakeVector<kLength>([&](int) { return value; });
  }

  JSPARSE_DEVICE Register& operator[](int number) const {
    const int at = number < rule_.num_scalars ? number : Start(number) + threadIdx.x;
    return reinterpret_cast<Register*>(shared_memory)[at];
  }

  JSPARSE_DEVICE Register& Gradient() const { return (*this)[rule_.num_scalars]; }

  JSPARSE_DEVICE Real& SavedSum(int number) const {
    Register* const end = reinterpret_cast<Register*>(shared_memory) + Start(rule_.num_registers);
    return reinterpret_cast<Real*>(end)[number * blockDim.x + threadIdx.x];
  }

  // Asks for the arrays' vectors, so that they travel together and while the gradient is summed.
  JSPARSE_DEVICE void Prefetch(int64_t row, int64_t column) const {
    for (int i = 0; i < rule_.num_arrays; ++i) {
      const UpdatedArray& array = rule_.arrays[i];
      if (!array.IsRead()) continue;
      const int bytes = array.storage == Storage::kAccumulator ? sizeof(Real)
                        : array.storage == Storage::kBFloat16  ? sizeof(BFloat16)
                                                               : sizeof(int32_t);
      const int64_t at = array.per_row ? row : row * rule_.width + column;
      PrefetchToL2(static_cast<const char*>(array.data) + at * bytes);
    }
  }

  JSPARSE_DEVICE void ReadArrays(int64_t row, int64_t column) const {
#pragma unroll 1
    for (int i = 0; i < rule_.num_inputs; ++i) {
      if (!rule_.arrays[i].IsRead()) continue;
      (*this)[rule_.num_scalars + 1 + i] = Read(rule_.arrays[i], row, column);
    }
  }

  // An array with one number a row is written only if `finishes_row`.
  JSPARSE_DEVICE void WriteArrays(int64_t id, int64_t group, int64_t column,
                                  bool finishes_row) const {
#pragma unroll 1
    for (int i = 0; i < rule_.num_arrays; ++i) {
      const UpdatedArray& array = rule_.arrays[i];
      if (!array.IsWritten()) continue;
      const Register value = (*this)[array.result];
      const int64_t row = array.access == Access::kReport ? group : id;
      const int64_t at = row * rule_.width + column;
      if (!HasVectors(array)) {
        if (finishes_row) rule_.Write(array, row, 0, value.at[0]);
      } else if (array.storage == Storage::kAccumulator) {
        Store(value, static_cast<Real*>(array.data) + at);
      } else {
        const auto round = [&](int j) { return rule_.Round(value.at[j], row, column + j); };
        Store(MakeVector<kLength>(round), static_cast<BFloat16*>(array.data) + at);
      }
    }
  }

  JSPARSE_DEVICE void RunElementWise(Instruction next) const {
    DispatchOp(next.op, [&](auto op) {
      // The compiler drops the loads of operands that the op does not have.
      const Register a = (*this)[next.a], b = (*this)[next.b], c = (*this)[next.c];
      (*this)[next.result] = MakeVector<kLength>(
          [&](int i) { return Evaluate<decltype(op)::value>(a.at[i], b.at[i], c.at[i]); });
    });
  }

 private:
  // Neighbouring threads' copies of a register are neighbours, so no two lanes share a bank.
  JSPARSE_DEVICE int Start(int number) const {
    return rule_.num_scalars + (number - rule_.num_scalars) * blockDim.x;
  }

  JSPARSE_DEVICE static bool HasVectors(const UpdatedArray& array) {
    return !array.per_row && array.storage != Storage::kLastStep;
  }

  JSPARSE_DEVICE Register Read(const UpdatedArray& array, int64_t row, int64_t column) const {
    if (!HasVectors(array)) return Filled(rule_.Read(array, row, 0));
    const int64_t at = row * rule_.width + column;
    if (array.storage == Storage::kAccumulator) {
      return Load<kLength>(static_cast<const Real*>(array.data) + at);
    }
    const auto floats = Load<kLength>(static_cast<const BFloat16*>(array.data) + at);
    return MakeVector<kLength>([&](int i) -> Real { return floats.at[i]; });
  }

  const RowRule<Real>& rule_;
};

}  // namespace jsparse::cuda
