// Written by `scripts/specialise_rules.py`, from the rules' definitions in Python.
#pragma once

#include "row_update/rule.h"

namespace jsparse {

// clang-format off
constexpr CommonRule kCommonRules[] = {
    // train.sgd
    {1, 1, 2,
     {false},
     {0}, {
        {Op::kMultiply, 3, 2, 0, 2},
        {Op::kSubtract, 0, 1, 3, 1},
    }},
    // train.sgd, with momentum
    {2, 2, 3,
     {false, false},
     {2, 5}, {
        {Op::kMultiplyAdd, 5, 3, 2, 0},
        {Op::kMultiply, 0, 4, 5, 4},
        {Op::kSubtract, 2, 1, 0, 1},
    }},
    // train.adagrad
    {2, 2, 4,
     {false, false},
     {2, 5}, {
        {Op::kMultiplyAdd, 5, 0, 0, 2},
        {Op::kMultiply, 2, 3, 0, 3},
        {Op::kDivideByRoot, 0, 2, 5, 4},
        {Op::kSubtract, 2, 1, 0, 1},
    }},
    // train.rowwise_adagrad
    {2, 3, 7,
     {false, true},
     {0, 7}, {
        {Op::kMultiply, 6, 0, 0, 0},
        {Op::kRowSum, 7, 6, 6, 6},
        {Op::kDivide, 6, 7, 3, 7},
        {Op::kAdd, 7, 2, 6, 2},
        {Op::kDivideByRoot, 6, 5, 7, 4},
        {Op::kMultiply, 2, 6, 0, 6},
        {Op::kSubtract, 0, 1, 2, 1},
    }},
    // train.adam
    {3, 6, 8,
     {false, false, false},
     {0, 11, 10}, {
        {Op::kMultiply, 10, 5, 0, 5},
        {Op::kMultiplyAdd, 11, 4, 2, 10},
        {Op::kMultiply, 10, 0, 0, 0},
        {Op::kMultiply, 0, 7, 10, 7},
        {Op::kMultiplyAdd, 10, 6, 3, 0},
        {Op::kMultiply, 0, 8, 11, 8},
        {Op::kDivideByRoot, 3, 0, 10, 9},
        {Op::kSubtract, 0, 1, 3, 1},
    }},
    // train.adamw
    {3, 7, 10,
     {false, false, false},
     {3, 13, 12}, {
        {Op::kMultiply, 11, 4, 1, 4},
        {Op::kMultiply, 12, 6, 0, 6},
        {Op::kMultiplyAdd, 13, 5, 2, 12},
        {Op::kMultiply, 12, 0, 0, 0},
        {Op::kMultiply, 0, 8, 12, 8},
        {Op::kMultiplyAdd, 12, 7, 3, 0},
        {Op::kMultiply, 0, 9, 13, 9},
        {Op::kDivideByRoot, 3, 0, 12, 10},
        {Op::kSubtract, 0, 11, 3, 11},
        {Op::kAdd, 3, 1, 0, 1},
    }},
    // train.ftrl
    {3, 8, 17,
     {false, false, false},
     {3, 12, 14}, {
        {Op::kMultiplyAdd, 12, 0, 0, 2},
        {Op::kSqrt, 13, 12, 12, 12},
        {Op::kSqrt, 14, 2, 2, 2},
        {Op::kSubtract, 2, 13, 14, 13},
        {Op::kMultiply, 14, 2, 1, 2},
        {Op::kAdd, 2, 3, 0, 3},
        {Op::kMultiply, 0, 14, 4, 14},
        {Op::kSubtract, 14, 2, 0, 2},
        {Op::kMaximum, 0, 5, 14, 5},
        {Op::kMinimum, 2, 6, 0, 6},
        {Op::kSubtract, 0, 2, 14, 2},
        {Op::kMultiply, 2, 0, 7, 0},
        {Op::kAdd, 0, 13, 8, 13},
        {Op::kEqual, 13, 0, 9, 0},
        {Op::kSelect, 3, 13, 0, 10},
        {Op::kDivide, 0, 2, 3, 2},
        {Op::kSelect, 3, 11, 0, 1},
    }},
    // optax.sgd
    {1, 1, 1,
     {false},
     {3}, {
        {Op::kMultiplyAdd, 3, 2, 0, 1},
    }},
    // optax.adagrad
    {2, 5, 8,
     {false, false},
     {0, 8}, {
        {Op::kMultiplyAdd, 8, 0, 0, 2},
        {Op::kLess, 2, 3, 8, 3},
        {Op::kAdd, 9, 8, 4, 8},
        {Op::kSqrt, 10, 9, 9, 9},
        {Op::kDivide, 9, 5, 10, 5},
        {Op::kSelect, 10, 2, 6, 9},
        {Op::kMultiply, 9, 10, 0, 10},
        {Op::kMultiplyAdd, 0, 7, 9, 1},
    }},
    // optax.adam
    {3, 9, 10,
     {false, false, false},
     {14, 2, 3}, {
        {Op::kMultiply, 13, 5, 3, 5},
        {Op::kMultiplyAdd, 3, 4, 0, 13},
        {Op::kMultiply, 13, 0, 0, 0},
        {Op::kMultiply, 0, 7, 2, 7},
        {Op::kMultiplyAdd, 2, 6, 13, 0},
        {Op::kDivide, 0, 3, 8, 3},
        {Op::kDivide, 13, 2, 9, 2},
        {Op::kAdd, 14, 13, 10, 13},
        {Op::kDivideByRoot, 13, 0, 14, 11},
        {Op::kMultiplyAdd, 14, 12, 13, 1},
    }},
    // optax.adamw
    {3, 10, 11,
     {false, false, false},
     {14, 2, 3}, {
        {Op::kMultiply, 14, 5, 3, 5},
        {Op::kMultiplyAdd, 3, 4, 0, 14},
        {Op::kMultiply, 14, 0, 0, 0},
        {Op::kMultiply, 0, 7, 2, 7},
        {Op::kMultiplyAdd, 2, 6, 14, 0},
        {Op::kDivide, 0, 3, 8, 3},
        {Op::kDivide, 14, 2, 9, 2},
        {Op::kAdd, 15, 14, 10, 14},
        {Op::kDivideByRoot, 14, 0, 15, 11},
        {Op::kMultiplyAdd, 15, 12, 1, 14},
        {Op::kMultiplyAdd, 14, 13, 15, 1},
    }},
};
// clang-format on

}  // namespace jsparse
