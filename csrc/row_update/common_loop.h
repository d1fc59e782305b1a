// The row update of the common rules, whose programs the compiler knows. Their values stay in the
// processor's registers, and their arithmetic is done while later rows are being fetched.
#pragma once

#include <algorithm>
#include <iterator>
#include <utility>

#include "row_update/common_rules.h"
#include "shared/loops.h"
#include "shared/vectors.h"

namespace jsparse {
namespace {

template <int kNumber>
class CommonLoop {
 public:
  __attribute__((noinline)) static void UpdateTile(const RowRule<float>& rule,
                                                   const Tile<float> tile) {
    const int64_t width = rule.width, row_bytes = width * sizeof(float);
    const int64_t lead = Min(tile.lead, RowsAhead(row_bytes * kRule.num_arrays, kVectorBytes));
    float* arrays[kMostCommonArrays] = {};
    for (int i = 0; i < kRule.num_arrays; ++i) arrays[i] = static_cast<float*>(rule.arrays[i].data);
    CommonLoop loop;
    std::copy_n(rule.scalars, kRule.num_scalars, loop.same_ + 1 + kRule.num_arrays);
    for (int64_t i = 0; i < tile.rows; ++i) {
      float* rows[kMostCommonArrays] = {};
      uintptr_t upcoming[kMostCommonArrays] = {};
      ForEachArray([&](auto array) JSPARSE_INLINED {
        const int64_t length = kRule.per_row[array] ? 1 : width;
        rows[array] = arrays[array] + tile.ids[i] * length;
        upcoming[array] = RowAddress(arrays[array], tile.ids[i + lead], length * sizeof(float));
      });
      loop.UpdateRow(tile.registers + i * width, rows, upcoming, width);
    }
  }

 private:
  static constexpr const CommonRule& kRule = kCommonRules[kNumber];
  static constexpr int kLine = kCacheLine / sizeof(float);

  static constexpr int kRowSum = kRule.FindRowSum(0);
  static_assert(kRule.FindRowSum(kRowSum + 1) >= kRule.length, "A row is summed at most once.");

  template <typename Body, int... kIndices>
  JSPARSE_INLINE static void Unroll(std::integer_sequence<int, kIndices...>, const Body& body) {
    (body(std::integral_constant<int, kIndices>{}), ...);
  }

  template <typename Body>
  JSPARSE_INLINE static void ForEachArray(const Body& body) {
    Unroll(std::make_integer_sequence<int, kRule.num_arrays>{}, body);
  }

  // Runs the first kLength instructions for one column, and passes the registers to `finish`.
  template <int kLength, typename Finish>
  JSPARSE_INLINE void Run(const float* gradient, float* const* rows, int64_t column,
                          const Finish& finish) const {
    float values[kMaxRegisters];
    values[0] = gradient[column];
    Unroll(std::make_integer_sequence<int, kRule.num_arrays + kRule.num_scalars>{},
           [&](auto i) JSPARSE_INLINED {
             if constexpr (i < kRule.num_arrays) {
               values[1 + i] = kRule.per_row[i] ? same_[1 + i] : rows[i][column];
             } else {
               values[1 + i] = same_[1 + i];
             }
           });
    Unroll(std::make_integer_sequence<int, kLength>{}, [&](auto i) JSPARSE_INLINED {
      constexpr Instruction kNext = kRule.program[i];
      if constexpr (kNext.op == Op::kRowSum) {
        values[kNext.result] = row_sum_;
      } else {
        values[kNext.result] =
            Evaluate<kNext.op>(values[kNext.a], values[kNext.b], values[kNext.c]);
      }
    });
    finish(values);
  }

  JSPARSE_INLINE float SumRow(const float* gradient, float* const* rows, int64_t width) const {
    float lanes[kLine] = {};
    const auto add = [&](int64_t first, int64_t count) JSPARSE_INLINED {
#pragma GCC unroll 1
      for (int64_t j = 0; j < count; ++j) {
        Run<kRowSum>(gradient, rows, first + j, [&](const float* values) JSPARSE_INLINED {
          lanes[j] += values[kRule.program[kRowSum].a];
        });
      }
    };
    int64_t first = 0;
    for (; first + kLine <= width; first += kLine) add(first, kLine);
    add(first, width - first);
    Vector<float, kMaxLanes<float>> sum = {};
    for (int j = 0; j < kLine; j += kMaxLanes<float>) sum += Load<kMaxLanes<float>>(lanes + j);
    return SumLanes<kMaxLanes<float>, float>(sum);
  }

  JSPARSE_INLINE void UpdateColumns(const float* __restrict gradient, float* __restrict first,
                                    float* __restrict second, float* __restrict third,
                                    int64_t begin, int64_t count) const {
    float* const rows[kMostCommonArrays] = {first, second, third};
    for (int64_t j = 0; j < count; ++j) {
      Run<kRule.length>(gradient, rows, begin + j, [&](const float* values) JSPARSE_INLINED {
        ForEachArray([&](auto i) JSPARSE_INLINED {
          if constexpr (!kRule.per_row[i]) rows[i][begin + j] = values[kRule.results[i]];
        });
      });
    }
  }

  JSPARSE_INLINE void UpdateRow(const float* gradient, float* const* rows,
                                const uintptr_t* upcoming, int64_t width) {
    ForEachArray([&](auto i) JSPARSE_INLINED {
      if constexpr (kRule.per_row[i]) same_[1 + i] = *rows[i], Prefetch<Use::kWrite>(upcoming[i]);
    });
    if constexpr (kRowSum < kRule.length) row_sum_ = SumRow(gradient, rows, width);
    Run<kRule.length>(gradient, rows, 0, [&](const float* values) JSPARSE_INLINED {
      ForEachArray([&](auto i) JSPARSE_INLINED {
        if constexpr (kRule.per_row[i]) *rows[i] = values[kRule.results[i]];
      });
    });
    const auto prefetch = [&](int64_t column) JSPARSE_INLINED {
      ForEachArray([&](auto i) JSPARSE_INLINED {
        if (!kRule.per_row[i]) Prefetch<Use::kWrite>(upcoming[i] + column * sizeof(float));
      });
    };
    int64_t first = 0;
    for (; first + kLine <= width; first += kLine) {
      prefetch(first);
      UpdateColumns(gradient, rows[0], rows[1], rows[2], first, kLine);
    }
    if (first == width) return;
    prefetch(first), prefetch(width - 1);
    UpdateColumns(gradient, rows[0], rows[1], rows[2], first, width - first);
  }

  // By register: the scalars, and this row's values of the arrays with one number a row.
  float same_[kMaxRegisters];
  float row_sum_ = 0;
};

template <int... kNumbers>
void UpdateCommonTile(std::integer_sequence<int, kNumbers...>, int number,
                      const RowRule<float>& rule, const Tile<float>& tile) {
  ((number == kNumbers ? CommonLoop<kNumbers>::UpdateTile(rule, tile) : void()), ...);
}

}  // namespace
}  // namespace jsparse
