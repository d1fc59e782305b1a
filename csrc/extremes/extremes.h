// What the maxima of rows, and their derivatives, share with the inner loops in `extreme_loops.cc`.
//
// An entry's message is its weight times a row of `x`. Its marks have a bit for each column, which
// is set where the message is the extreme of its row.
#pragma once

#include "shared/compressed.h"
#include "shared/loops.h"

namespace jsparse {

constexpr int kMarksPerWord = 32;

// Which of the arrays is computed from the others.
enum class Wanted { kMaxima, kMinima, kMeans, kSpread, kDots };

template <typename Real>
struct Messages {
  Compressed matrix;
  int64_t width;
  Real* weights;    // [slots]. Dots are added to it.
  Real* x;          // [columns, width]. What is spread is added to it.
  Real* reduced;    // [rows, width]. It gets the maxima, minima or means.
  uint32_t* marks;  // [slots, words]. Maxima and minima set them, unless this is null.

  int64_t words() const { return CeilDiv(width, kMarksPerWord); }
};

// Works on some columns of some rows. For maxima and minima the columns start at a word.
template <Isa kIsa, typename Real>
void PassMessages(Loops<kIsa>, Wanted wanted, const Messages<Real>& messages, Range rows,
                  Range columns);

}  // namespace jsparse
