// Turns XLA's untyped buffers into the kernels' typed arguments, on the CPU and for CUDA.
// An empty buffer stands for an operand that was left out.
#pragma once

#include <vector>

#include "group/sort_key.h"
#include "products/row_sums.h"
#include "row_update/rule.h"
#include "xla/ffi/api/ffi.h"

namespace jsparse {

namespace ffi = xla::ffi;

using Buffer = ffi::AnyBuffer;
using Output = ffi::Result<ffi::AnyBuffer>;

#define JSPARSE_HANDLER(name, function, ...)              \
  JSPARSE_EXPORT XLA_FFI_Error* name(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(name, function, __VA_ARGS__)

template <typename T>
T* Data(Buffer buffer) {
  return buffer.element_count() ? static_cast<T*>(buffer.untyped_data()) : nullptr;
}

inline int64_t Rows(Buffer buffer) { return buffer.dimensions()[0]; }

inline int64_t Width(Buffer buffer) {
  int64_t width = 1;
  for (size_t axis = 1; axis < buffer.dimensions().size(); ++axis) {
    width *= buffer.dimensions()[axis];
  }
  return width;
}

// Calls `run` with a value of the buffer's index type.
template <typename Run>
ffi::Error DispatchIndex(Buffer buffer, Run&& run) {
  if (buffer.element_type() == ffi::S32) return run(int32_t{});
  if (buffer.element_type() == ffi::S64) return run(int64_t{});
  return ffi::Error::InvalidArgument("jsparse: indices must be int32 or int64");
}

// Calls `run` with a value of the buffer's float type.
template <typename Run>
ffi::Error DispatchFloat(Buffer buffer, Run&& run) {
  if (buffer.element_type() == ffi::F32) return run(float{});
  if (buffer.element_type() == ffi::F64) return run(double{});
  if (buffer.element_type() == ffi::BF16) return run(BFloat16{});
  return ffi::Error::InvalidArgument("jsparse: values must be float32, float64 or bfloat16");
}

template <typename Run>
ffi::Error DispatchKeys(Buffer keys, ffi::Span<const int64_t> bounds, Run&& run) {
  if (bounds.size() > kMaxKeyColumns || Width(keys) != static_cast<int64_t>(bounds.size())) {
    return ffi::Error::InvalidArgument("jsparse: keys do not match their bounds");
  }
  return DispatchIndex(keys, [&](auto index) {
    using Index = decltype(index);
    Keys<Index> typed{Data<Index>(keys), Rows(keys), static_cast<int>(bounds.size()), {}};
    std::copy(bounds.begin(), bounds.end(), typed.bounds);
    return run(typed);
  });
}

// The operands that spmm and the row update have in common.
struct RowSumOperands {
  Buffer offsets, sources, slots, weights, x, partials;
  int64_t piece_length;

  RowOffsets TypedOffsets() const {
    return {Data<int32_t>(offsets), Rows(offsets) - 1, Rows(sources), piece_length};
  }

  bool HasRoomForPieces() const { return Rows(partials) >= TypedOffsets().NumPieces(); }

  template <typename T, typename Index>
  RowSums<T, Index> Typed() const {
    return {TypedOffsets(),
            Data<Index>(sources),
            Data<int32_t>(slots),
            Data<Accumulator<T>>(weights),
            Data<T>(x),
            Rows(x),
            Width(x),
            Data<Accumulator<T>>(partials)};
  }

  // Calls `run` with the typed RowSums.
  template <typename Run>
  ffi::Error Dispatch(Run&& run) const {
    if (!HasRoomForPieces()) {
      return ffi::Error::InvalidArgument("jsparse: too little room for partial sums");
    }
    return DispatchFloat(x, [&](auto value) {
      return DispatchIndex(
          sources, [&](auto index) { return run(Typed<decltype(value), decltype(index)>()); });
    });
  }
};

// Calls `run` with the typed RowDots. `a` has the type of `b` or of its accumulator.
template <typename Run>
ffi::Error DispatchRowDots(Buffer a, Buffer b, Buffer rows, Buffer cols, Buffer out, Run&& run) {
  return DispatchFloat(b, [&](auto b_value) {
    return DispatchIndex(rows, [&](auto index) {
      using B = decltype(b_value);
      using Index = decltype(index);
      const auto run_with = [&](auto a_value) {
        using A = decltype(a_value);
        return run(RowDots<A, B, Index>{Data<A>(a), Data<B>(b), Data<Index>(rows),
                                        Data<Index>(cols), Rows(a), Rows(b), Width(b), Rows(out),
                                        Data<Accumulator<B>>(out)});
      };
      return a.element_type() == b.element_type() ? run_with(B{}) : run_with(Accumulator<B>{});
    });
  });
}

// The operands that describe a row rule. The arrays are results that alias their inputs.
struct RuleOperands {
  Buffer scalars, step, seed;
  ffi::RemainingArgs inputs;
  ffi::RemainingRets outputs;  // The arrays that are written, in their order.
  ffi::Span<const uint8_t> program, storages, accesses, results;
  int64_t num_registers;
  bool stochastic_rounding;

  bool IsWithinLimits() const {
    return storages.size() <= kMaxArrays && num_registers <= kMaxRegisters &&
           program.size() <= kMaxInstructions * sizeof(Instruction);
  }

  std::vector<Buffer> Reports() const {
    std::vector<Buffer> reports;
    const size_t count = storages.size() - inputs.size();
    for (size_t i = outputs.size() - count; i < outputs.size(); ++i) {
      reports.push_back(**outputs.get<Buffer>(i));
    }
    return reports;
  }

  template <typename Real>
  RowRule<Real> Typed(int64_t width) const {
    RowRule<Real> rule{};
    rule.width = width;
    rule.num_arrays = storages.size();
    rule.num_inputs = inputs.size();
    for (int i = 0, written = 0; i < rule.num_arrays; ++i) {
      UpdatedArray& array = rule.arrays[i];
      array = {nullptr, Storage{storages[i]}, Access{accesses[i]}, false, results[i]};
      const Buffer buffer =
          array.IsWritten() ? **outputs.get<Buffer>(written++) : *inputs.get<Buffer>(i);
      array.data = Data<char>(buffer);
      array.per_row = Width(buffer) != width;
    }
    std::copy(program.begin(), program.end(), reinterpret_cast<uint8_t*>(rule.program));
    rule.num_instructions = program.size() / sizeof(Instruction);
    rule.num_scalars = Rows(scalars);
    rule.num_registers = num_registers;
    rule.stochastic_rounding = stochastic_rounding;
    rule.scalars = Data<Real>(scalars);
    rule.step = Data<int32_t>(step);
    rule.seed = Data<uint32_t>(seed);
    return rule;
  }
};

// Each kernel's operands, results and attributes, added to a platform's own context.

template <typename Binding>
auto BindCompress(Binding&& context) {
  return std::move(context)
      .template Arg<Buffer>()  // rows
      .template Arg<Buffer>()  // cols
      .template Ret<Buffer>()  // offsets
      .template Ret<Buffer>()  // sources
      .template Ret<Buffer>()  // slots
      .template Attr<int64_t>("num_cols");
}

template <typename Binding>
auto BindGroup(Binding&& context) {
  return std::move(context)
      .template Arg<Buffer>()  // keys
      .template Ret<Buffer>()  // order
      .template Ret<Buffer>()  // sorted keys
      .template Ret<Buffer>()  // group numbers
      .template Ret<Buffer>()  // starts
      .template Ret<Buffer>()  // count
      .template Attr<ffi::Span<const int64_t>>("bounds");
}

template <typename Binding>
auto BindRowSums(Binding&& context) {
  return std::move(context)
      .template Arg<Buffer>()  // offsets
      .template Arg<Buffer>()  // sources
      .template Arg<Buffer>()  // slots
      .template Arg<Buffer>()  // weights
      .template Arg<Buffer>()  // x
      .template Ret<Buffer>()  // partial sums
      .template Attr<int64_t>("piece_length");
}

template <typename Binding>
auto BindSpmm(Binding&& context) {
  return BindRowSums(std::move(context)).template Ret<Buffer>();
}

template <typename Binding>
auto BindSddmm(Binding&& context) {
  return std::move(context)
      .template Arg<Buffer>()  // a
      .template Arg<Buffer>()  // b
      .template Arg<Buffer>()  // rows
      .template Arg<Buffer>()  // cols
      .template Ret<Buffer>();
}

template <typename Binding>
auto BindRule(Binding&& context) {
  return std::move(context)
      .template Arg<Buffer>()  // scalars
      .template Arg<Buffer>()  // step
      .template Arg<Buffer>()  // seed
      .RemainingArgs()
      .RemainingRets()
      .template Attr<ffi::Span<const uint8_t>>("program")
      .template Attr<ffi::Span<const uint8_t>>("storages")
      .template Attr<ffi::Span<const uint8_t>>("accesses")
      .template Attr<ffi::Span<const uint8_t>>("results")
      .template Attr<int64_t>("num_registers")
      .template Attr<bool>("stochastic_rounding");
}

}  // namespace jsparse
