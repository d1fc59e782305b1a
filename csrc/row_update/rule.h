// An optimiser's row rule as a short program, shared by the CPU and CUDA kernels.
//
// Rules are written in JAX and translated by `kernels/row_update/program.py`. A register holds one
// number for each element of a row. Register 0 starts as the summed gradient; the arrays that the
// rule takes, and then the scalars, follow.
#pragma once

#include <cmath>

#include "shared/numbers.h"

namespace jsparse {

// In the order of `Op` in `kernels/row_update/program.py`. Comparisons give 0 or 1.
enum class Op : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMinimum,
  kMaximum,
  kPower,
  kLess,
  kLessEqual,
  kEqual,
  kNotEqual,
  kNegate,
  kAbs,
  kSign,
  kSqrt,
  kExp,
  kLog,
  kSelect,
  kRowSum,  // Not element-wise: every element gets the sum over its row.
  kExpm1,
  // Sequences that most rules have.
  kMultiplyAdd,
  kDivideByRoot,
};

struct Instruction {
  Op op;
  uint8_t result;  // Never one of the operands.
  uint8_t a, b, c;
};

template <Op kOp, typename T>
JSPARSE_INLINE T Evaluate(T a, T b, T c) {
  if constexpr (kOp == Op::kAdd) return a + b;
  if constexpr (kOp == Op::kSubtract) return a - b;
  if constexpr (kOp == Op::kMultiply) return a * b;
  if constexpr (kOp == Op::kDivide) return a / b;
  if constexpr (kOp == Op::kMinimum) return ((a < b) | (a != a)) ? a : b;
  if constexpr (kOp == Op::kMaximum) return ((a > b) | (a != a)) ? a : b;
  if constexpr (kOp == Op::kPower) return std::pow(a, b);
  if constexpr (kOp == Op::kLess) return a < b ? T{1} : T{0};
  if constexpr (kOp == Op::kLessEqual) return a <= b ? T{1} : T{0};
  if constexpr (kOp == Op::kEqual) return a == b ? T{1} : T{0};
  if constexpr (kOp == Op::kNotEqual) return a != b ? T{1} : T{0};
  if constexpr (kOp == Op::kNegate) return -a;
  if constexpr (kOp == Op::kAbs) return std::abs(a);
  if constexpr (kOp == Op::kSign) return a > 0 ? T{1} : a < 0 ? T{-1} : a;
  if constexpr (kOp == Op::kSqrt) return std::sqrt(a);
  if constexpr (kOp == Op::kExp) return std::exp(a);
  if constexpr (kOp == Op::kExpm1) return std::expm1(a);
  if constexpr (kOp == Op::kLog) return std::log(a);
  if constexpr (kOp == Op::kSelect) return a != 0 ? c : b;
  if constexpr (kOp == Op::kMultiplyAdd) return a * b + c;
  if constexpr (kOp == Op::kDivideByRoot) return a / (std::sqrt(b) + c);
}

// Calls `run` with an element-wise op as a compile-time constant.
template <typename Run>
JSPARSE_INLINE void DispatchOp(Op op, Run&& run) {
#define JSPARSE_CASE(name) \
  case Op::name:           \
    return run(std::integral_constant<Op, Op::name>{})
  switch (op) {
    JSPARSE_CASE(kAdd);
    JSPARSE_CASE(kSubtract);
    JSPARSE_CASE(kMultiply);
    JSPARSE_CASE(kDivide);
    JSPARSE_CASE(kMinimum);
    JSPARSE_CASE(kMaximum);
    JSPARSE_CASE(kPower);
    JSPARSE_CASE(kLess);
    JSPARSE_CASE(kLessEqual);
    JSPARSE_CASE(kEqual);
    JSPARSE_CASE(kNotEqual);
    JSPARSE_CASE(kNegate);
    JSPARSE_CASE(kAbs);
    JSPARSE_CASE(kSign);
    JSPARSE_CASE(kSqrt);
    JSPARSE_CASE(kExp);
    JSPARSE_CASE(kExpm1);
    JSPARSE_CASE(kLog);
    JSPARSE_CASE(kSelect);
    JSPARSE_CASE(kMultiplyAdd);
    JSPARSE_CASE(kDivideByRoot);
    case Op::kRowSum:
      return;
  }
#undef JSPARSE_CASE
}

// What an array holds, as `kernels/row_update/native.py` declares it.
enum class Storage : uint8_t {
  kAccumulator,
  kBFloat16,
  kLastStep,  // An int32 a row. Reads as the steps since then; is set to the present step.
};

// What the kernel does with an array, as `kernels/row_update/native.py` declares it.
enum class Access : uint8_t {
  kUpdate,
  kRead,
  kIgnore,  // The rule takes it, but uses and changes nothing of it. It has no data.
  kReport,  // A further result of the rule. Its row i belongs to the i-th distinct id.
};

// A table, one array of its optimiser state, or a report.
struct UpdatedArray {
  void* data;
  Storage storage;
  Access access;
  bool per_row;    // One number a row, which the rule sees in every element.
  uint8_t result;  // The register that holds the new value.

  JSPARSE_INLINE bool IsRead() const { return access <= Access::kRead; }
  JSPARSE_INLINE bool IsWritten() const {
    return access == Access::kUpdate || access == Access::kReport;
  }
};

// The same limits stand in `kernels/row_update/program.py`.
constexpr int kMaxArrays = 8;
constexpr int kMaxInstructions = 128;
constexpr int kMaxRegisters = 48;

constexpr int kMostCommonArrays = 3;

// A rule that a CPU has a loop of its own for. It updates all of its arrays, which hold float32.
struct CommonRule {
  int num_arrays, num_scalars, length;
  bool per_row[kMostCommonArrays];
  uint8_t results[kMostCommonArrays];
  Instruction program[24];

  // The first instruction from `position` on that sums a row; if none does, the program's end.
  constexpr int FindRowSum(int position) const {
    while (position < length && program[position].op != Op::kRowSum) ++position;
    return position;
  }
};

template <typename Real>
struct RowRule {
  UpdatedArray arrays[kMaxArrays];
  Instruction program[kMaxInstructions];
  int num_arrays;
  int num_inputs;  // The arrays but for the reports, which come last.
  int num_scalars;
  int num_instructions;
  int num_registers;
  bool stochastic_rounding;
  int64_t width;
  const Real* scalars;
  const int32_t* step;
  const uint32_t* seed;

  JSPARSE_INLINE int FirstScalarRegister() const { return 1 + num_inputs; }

  JSPARSE_INLINE Real Read(const UpdatedArray& array, int64_t row, int64_t column) const {
    const int64_t at = array.per_row ? row : row * width + column;
    if (array.storage == Storage::kAccumulator) return static_cast<const Real*>(array.data)[at];
    if (array.storage == Storage::kBFloat16) {
      return Widen(static_cast<const BFloat16*>(array.data)[at]);
    }
    return static_cast<Real>(int64_t{*step} - static_cast<const int32_t*>(array.data)[at]);
  }

  JSPARSE_INLINE BFloat16 Round(Real value, int64_t row, int64_t column) const {
    return stochastic_rounding ? NarrowStochastically(value, *seed, row, column)
                               : Narrow<BFloat16>(value);
  }

  JSPARSE_INLINE void Write(const UpdatedArray& array, int64_t row, int64_t column,
                            Real value) const {
    const int64_t at = array.per_row ? row : row * width + column;
    if (array.storage == Storage::kAccumulator) {
      static_cast<Real*>(array.data)[at] = value;
    } else if (array.storage == Storage::kBFloat16) {
      static_cast<BFloat16*>(array.data)[at] = Round(value, row, column);
    } else {
      static_cast<int32_t*>(array.data)[at] = *step;
    }
  }
};

}  // namespace jsparse
