// A dense product that skips the zeros of its left factor. `kernels/skipping` defines the result.
//
// The non-zeros are listed once. Each task then takes a panel of the right factor, a block at a
// time so that it stays in the cache, and adds up the rows of it that the non-zeros name. Every
// sum runs over the inner axis in order, however the work is cut.
#include "skipping/skipping.h"

#include <algorithm>

#include "shared/parallel.h"
#include "shared/scratch.h"

namespace jsparse {
namespace {

// Each task copies its panel, so it needs many rows; but their sums must stay in the cache.
constexpr int64_t kMostRowsPerTask = 1024;
// Fewer non-zeros than this in a row of a block do not repay loading and storing the row's sums.
constexpr float kNonzerosPerVisit = 24;

// A matrix stored by rows or by columns.
template <typename T>
struct Strided {
  T* data;
  int64_t row_stride, column_stride;

  static Strided Of(Buffer buffer, bool is_transposed) {
    const Strided stored{Data<T>(buffer), Width(buffer), 1};
    return is_transposed ? stored.Transposed() : stored;
  }

  Strided Transposed() const { return {data, column_stride, row_stride}; }
  T* At(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
  Strided From(int64_t row, int64_t column) const {
    return {At(row, column), row_stride, column_stride};
  }
};

template <typename T>
void CopyRows(Strided<T> from, Strided<float> to, int64_t rows, int64_t columns) {
  constexpr int64_t kRowsAhead = 4;
  for (int64_t row = 0; row < rows; ++row) {
    Prefetch(reinterpret_cast<uintptr_t>(from.At(Min(row + kRowsAhead, rows - 1), 0)),
             columns * sizeof(T));
    const T* __restrict const source = from.At(row, 0);
    float* __restrict const target = to.At(row, 0);
    for (int64_t column = 0; column < columns; ++column) target[column] = Widen(source[column]);
  }
}

// `from` has contiguous columns and `to` contiguous rows. Each cache line is visited once, since
// lines that are a long stride apart evict each other.
template <typename T>
void CopyColumnsToRows(Strided<T> from, Strided<float> to, int64_t rows, int64_t columns) {
  constexpr int64_t kTile = 16;
  for (int64_t left = 0; left < columns; left += kTile) {
    for (int64_t top = 0; top < rows; top += kTile) {
      const auto copy_tile = [&](auto height, auto width) {
        float tile[kTile][kTile];
        for (int64_t j = 0; j < width; ++j) {
          __builtin_prefetch(from.At(top, Min(left + kTile + j, columns - 1)));
          const T* const source = from.At(top, left + j);
          for (int64_t i = 0; i < height; ++i) tile[j][i] = Widen(source[i]);
        }
        for (int64_t i = 0; i < height; ++i) {
          float* const target = to.At(top + i, left);
          __builtin_prefetch(to.At(top + i, Min(left + kTile, columns - 1)), 1);
          for (int64_t j = 0; j < width; ++j) target[j] = tile[j][i];
        }
      };
      if (constexpr std::integral_constant<int64_t, kTile> kWhole;
          top + kTile <= rows && left + kTile <= columns) {
        copy_tile(kWhole, kWhole);
      } else {
        copy_tile(Min(kTile, rows - top), Min(kTile, columns - left));
      }
    }
  }
}

// Copies and widens a block. At least one of the two has contiguous rows.
template <typename T>
void Copy(Strided<T> from, Strided<float> to, int64_t rows, int64_t columns) {
  if (from.column_stride != 1) return CopyColumnsToRows(from, to, rows, columns);
  if (to.column_stride == 1) return CopyRows(from, to, rows, columns);
  CopyColumnsToRows(from.Transposed(), to.Transposed(), columns, rows);
}

template <typename T>
void ListBand(Strided<T> left, const Nonzeros& nonzeros, int64_t block, Range rows,
              float* workspace) {
  const Range columns = nonzeros.Block(block);
  const Strided<float> band{workspace, columns.size(), 1};
  Copy(left.From(rows.begin, columns.begin), band, rows.size(), columns.size());
  Nonzero* const items = nonzeros.Band(block, rows.begin);
  uint32_t count = 0;
  for (int64_t row = 0; row < rows.size(); ++row) {
    const float* const values = band.At(row, 0);
    // Without a branch: a zero is written too, and then overwritten.
    for (uint32_t column = 0; column < columns.size(); ++column) {
      items[count] = {column, values[column]};
      count += BitCast<uint32_t>(values[column]) << 1 != 0;
    }
    nonzeros.ends[block * nonzeros.rows + rows.begin + row] = count;
  }
}

template <typename T>
void ListNonzeros(ffi::ThreadPool& pool, Scratch& scratch, Strided<T> left,
                  const Nonzeros& nonzeros) {
  const int64_t bands = CeilDiv(nonzeros.rows, Nonzeros::kBand);
  const int64_t room = Nonzeros::kBand * nonzeros.depth;
  float* const workspaces = scratch.Take<float>(NumWorkers(pool, bands) * room);
  ParallelFor(pool, bands, [&](int64_t band, int64_t worker) {
    const Range rows{band * Nonzeros::kBand, Min((band + 1) * Nonzeros::kBand, nonzeros.rows)};
    for (int64_t block = 0; block < nonzeros.NumBlocks(); ++block) {
      ListBand(left, nonzeros, block, rows, workspaces + worker * room);
    }
  });
}

template <typename Loops, typename T>
void Multiply(ffi::ThreadPool& pool, Scratch& scratch, Loops loops, const Nonzeros& left,
              Strided<T> right, Strided<float> out, int64_t columns) {
  constexpr int64_t kWidth = PanelWidth(Loops{});
  const int64_t panels = CeilDiv(columns, kWidth), bands = CeilDiv(left.rows, Nonzeros::kBand);
  const int64_t for_threads = CeilDiv(NumWorkers(pool, panels * bands), panels);
  const Chunks parts{bands, Max(CeilDiv(left.rows, kMostRowsPerTask), for_threads)};
  const int64_t tasks = panels * parts.count;
  const int64_t room = (left.depth + kMostRowsPerTask) * kWidth;
  float* const workspaces = scratch.Take<float>(NumWorkers(pool, tasks) * room);
  ParallelFor(pool, tasks, [&](int64_t task, int64_t worker) {
    const Range part = parts[task / panels];
    const Range rows{part.begin * Nonzeros::kBand, Min(part.end * Nonzeros::kBand, left.rows)};
    const int64_t first = task % panels * kWidth, width = Min(kWidth, columns - first);
    const Strided<float> panel{workspaces + worker * room, kWidth, 1};
    const Strided<float> sums = panel.From(left.depth, 0);
    if (width < kWidth) std::fill(panel.data, sums.data, 0.0f);
    for (int64_t block = 0; block < left.NumBlocks(); ++block) {
      Copy(right.From(left.Block(block).begin, first), panel, left.Block(block).size(), width);
      AddBlockProduct(loops, left, block, rows, panel.data, sums.data);
    }
    Copy(sums, out.From(rows.begin, first), rows.size(), width);
  });
}

int64_t DepthFor(float density) {
  int64_t depth = Nonzeros::kLeastDepth;
  while (depth < Nonzeros::kMostDepth && depth * density < kNonzerosPerVisit) depth *= 2;
  return depth;
}

// Calls `run` with the typed matrix, which is bfloat16 or float32.
template <typename Run>
void DispatchMatrix(Buffer buffer, bool is_transposed, Run&& run) {
  if (buffer.element_type() == ffi::BF16) return run(Strided<BFloat16>::Of(buffer, is_transposed));
  run(Strided<float>::Of(buffer, is_transposed));
}

ffi::Error SkippingMatmul(ffi::ThreadPool pool, Buffer left, Buffer right, Buffer density,
                          Output out, Output items, Output ends, bool left_is_transposed,
                          bool right_is_transposed, bool out_is_transposed) {
  const Nonzeros nonzeros{Data<Nonzero>(*items), Data<uint32_t>(*ends),
                          left.dimensions()[left_is_transposed],
                          left.dimensions()[!left_is_transposed], DepthFor(*Data<float>(density))};
  if (Rows(*ends) < nonzeros.NumBlocks()) {
    return ffi::Error::InvalidArgument("jsparse: too little room for the non-zeros");
  }
  const auto product = Strided<float>::Of(*out, out_is_transposed);
  const int64_t columns = out->dimensions()[!out_is_transposed];
  return WithScratch([&](Scratch& scratch) {
    DispatchMatrix(left, left_is_transposed,
                   [&](auto typed) { ListNonzeros(pool, scratch, typed, nonzeros); });
    DispatchMatrix(right, right_is_transposed, [&](auto typed) {
      DispatchIsa(
          [&](auto loops) { Multiply(pool, scratch, loops, nonzeros, typed, product, columns); });
    });
    return ffi::Error::Success();
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_skipping_matmul, SkippingMatmul,
                BindThreadPool()
                    .Arg<Buffer>()  // left
                    .Arg<Buffer>()  // right
                    .Arg<Buffer>()  // about which share of the left factor is not zero
                    .Ret<Buffer>()  // out
                    .Ret<Buffer>()  // non-zeros
                    .Ret<Buffer>()  // their ends
                    .Attr<bool>("left_is_transposed")
                    .Attr<bool>("right_is_transposed")
                    .Attr<bool>("out_is_transposed"));

}  // namespace jsparse
