// Sums compressed rows, for spmm and the row update.
//
// No subwarp adds more than `piece_length` entries at a time. A first kernel sums the pieces of
// long rows, as `row_sums.h` cuts them. Each of its thread blocks takes a chunk of consecutive
// blocks of entries, and where one row covers the whole chunk, folds its pieces into the first.
// That leaves few partial sums to add even for a row that holds most of the entries.
#pragma once

#include "shared/subwarp.cuh"

namespace jsparse::cuda {

constexpr int kSumThreads = 256;

// One row of a matrix, times a weight.
template <typename Real>
struct Term {
  int64_t start;  // The row's first element. A negative one adds nothing.
  Real weight;
};

// Adds the terms `term_at(0)` to `term_at(count - 1)`, over the vector at `columns` in each row.
// Each way gets its own share. A lane fetches one term a round, and passes it to the others.
template <int kLength, typename T, typename Real, typename TermAt>
JSPARSE_DEVICE void AddTerms(Subwarp subwarp, const T* columns, int count, TermAt&& term_at,
                             Vector<Real, kLength>& sum) {
  const auto fetch = [&](int i) { return i < count ? term_at(i) : Term<Real>{-1, 0}; };
  Term<Real> next = fetch(subwarp.Lane());
  const int most = WarpMax(count);
  for (int first = 0; first < most; first += subwarp.size()) {
    const Term<Real> own = next;
    next = fetch(first + subwarp.size() + subwarp.Lane());
    const int end = Min(subwarp.size(), most - first);
#pragma unroll 1
    for (int base = 0; base < end; base += kLoadsInFlight * subwarp.ways()) {
      Term<Real> terms[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int lane = base + i * subwarp.ways() + subwarp.Way();
        terms[i] = {subwarp.From(lane, own.start), subwarp.From(lane, own.weight)};
      }
      Vector<Real, kLength> rows[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) rows[i] = LoadRow<kLength>(columns, terms[i].start);
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        // A way has only as many terms a round as the subwarp has columns.
        const bool counts = terms[i].start >= 0 && i < subwarp.columns();
        sum = MakeVector<kLength>([&](int j) {
          return counts ? sum.at[j] + terms[i].weight * rows[i].at[j] : sum.at[j];
        });
      }
    }
  }
}

// The partial sums that make up a long row, in order.
class RowPartials {
 public:
  JSPARSE_DEVICE RowPartials(Range row, int block_bits, int chunk_bits)
      : first_block_(row.begin >> block_bits),
        starts_later_(row.begin > int64_t{first_block_} << block_bits),
        blocks_per_chunk_(1 << (chunk_bits - block_bits)) {
    const int64_t chunk = int64_t{1} << chunk_bits;
    const int first_whole = (row.begin + chunk - 1) >> chunk_bits;
    folded_ = row.size() > chunk ? (row.end >> chunk_bits) - first_whole : 0;
    before_folded_ = first_whole * blocks_per_chunk_ - first_block_;
    count_ = ((row.end - 1) >> block_bits) + 1 - first_block_ - Skipped(folded_);
  }

  JSPARSE_DEVICE int count() const { return count_; }

  JSPARSE_DEVICE int Piece(int i) const {
    const int block = first_block_ + i + Skipped(Min(Max(i - before_folded_, 0), folded_));
    return 2 * block + (i == 0 && starts_later_);
  }

 private:
  JSPARSE_DEVICE int Skipped(int chunks) const { return chunks * (blocks_per_chunk_ - 1); }

  int first_block_;
  bool starts_later_;
  int blocks_per_chunk_, folded_, before_folded_, count_;
};

template <typename T, typename Index, int kLength>
struct Summer {
  using Real = Accumulator<T>;
  using Sum = Vector<Real, kLength>;

  RowSums<T, Index> sums;
  Subwarp subwarp;
  int block_bits;  // `piece_length` is a power of two.
  int chunk_bits;

  explicit Summer(const RowSums<T, Index>& operands)
      : sums(operands),
        subwarp(Subwarp::ForRows(sums.width / kLength,
                                 sums.row_offsets.entries / sums.row_offsets.rows)),
        block_bits(BitsNeeded(sums.row_offsets.piece_length - 1)),
        chunk_bits(block_bits + BitsNeeded(kSumThreads - 1) - subwarp.size_bits) {}

  // A subwarp covers the columns a tile at a time.
  JSPARSE_INLINE int64_t NumTiles() const {
    return (sums.width / kLength + subwarp.columns() - 1) >> subwarp.column_bits;
  }

  JSPARSE_DEVICE int64_t FirstColumn(int64_t tile) const {
    return ((tile << subwarp.column_bits) + subwarp.Column()) * kLength;
  }

  // Whether this lane is the one that stores the vector at `column`.
  JSPARSE_DEVICE bool Owns(int64_t column) const {
    return subwarp.Way() == 0 && column < sums.width;
  }

  JSPARSE_DEVICE Sum SumEntries(Range entries, int64_t column) const {
    Sum sum = {};
    AddEntries(entries, column, sum);
    return JoinWays(sum);
  }

  // The partial sums must be ready.
  JSPARSE_DEVICE Sum SumRow(Range row, int64_t column) const {
    const bool is_long = sums.row_offsets.IsLong(row);
    Sum sum = {};
    AddEntries(is_long ? Range{0, 0} : row, column, sum);
    if (__any_sync(kWholeWarp, is_long)) {
      const RowPartials partials(row, block_bits, chunk_bits);
      const auto term_at = [&](int i) { return Term<Real>{partials.Piece(i) * sums.width, 1}; };
      AddTerms(subwarp, sums.partials + Readable(column), is_long ? partials.count() : 0, term_at,
               sum);
    }
    return JoinWays(sum);
  }

 private:
  JSPARSE_DEVICE void AddEntries(Range entries, int64_t column, Sum& sum) const {
    const auto term_at = [&](int i) {
      const Index source = sums.sources[entries.begin + i];
      const Real weight = sums.Weight(entries.begin + i);
      return Term<Real>{InRange(source, sums.x_rows) ? source * sums.width : -1, weight};
    };
    const int count = sums.x_rows ? entries.size() : 0;  // `LoadRow` needs a first row.
    AddTerms(subwarp, sums.x + Readable(column), count, term_at, sum);
  }

  // A lane past the last column sums the first, for nobody.
  JSPARSE_DEVICE int64_t Readable(int64_t column) const { return column < sums.width ? column : 0; }

  JSPARSE_DEVICE Sum JoinWays(const Sum& sum) const {
    if (subwarp.ways() == 1) return sum;
    return MakeVector<kLength>([&](int i) { return subwarp.SumOverWays(sum.at[i]); });
  }
};

template <typename T, typename Index, int kLength>
struct SumPieces {
  static constexpr int kThreads = kSumThreads;
  using Sum = typename Summer<T, Index, kLength>::Sum;

  Summer<T, Index, kLength> summer;

  JSPARSE_DEVICE void Run() const {
    const int64_t entries = summer.sums.row_offsets.entries;
    for (int64_t i = blockIdx.x; i << summer.chunk_bits < entries; i += gridDim.x) SumChunk(i);
  }

 private:
  JSPARSE_DEVICE void SumChunk(int64_t chunk) const {
    const Subwarp subwarp = summer.subwarp;
    const int64_t block = (chunk * kThreads + threadIdx.x) >> subwarp.size_bits;
    // Three searches at once: lanes 0 and 1 find the block's pieces, and lane 2 the chunk's.
    RowOffsets row_offsets = summer.sums.row_offsets;
    const bool seeks_chunk = subwarp.Lane() >= 2;
    if (seeks_chunk) row_offsets.piece_length = int64_t{1} << summer.chunk_bits;
    const int64_t sought = seeks_chunk ? 2 * chunk : 2 * block + subwarp.Lane();
    const bool exists = sought / 2 * row_offsets.piece_length < row_offsets.entries;
    const Range found = exists ? row_offsets.Piece(sought) : Range{0, 0};
    const int begin = found.begin, size = found.size();
    const bool folds = subwarp.From(2, size) == 1 << summer.chunk_bits;

    for (int64_t tile = blockIdx.y; tile < summer.NumTiles(); tile += gridDim.y) {
      const int64_t column = summer.FirstColumn(tile);
#pragma unroll 1
      for (int half = 0; half < (folds ? 1 : 2); ++half) {
        const int64_t first = subwarp.From(half, begin);
        const Range entries{first, first + subwarp.From(half, size)};
        Sum sum = summer.SumEntries(entries, column);
        if (folds) sum = FoldIntoFirstSubwarp(sum);
        const bool has_sum =
            folds ? static_cast<int>(threadIdx.x) < subwarp.size() : entries.size();
        if (has_sum && summer.Owns(column)) {
          Store(sum, summer.sums.partials + (2 * block + half) * summer.sums.width + column);
        }
      }
    }
  }

  JSPARSE_DEVICE Sum FoldIntoFirstSubwarp(Sum sum) const {
    Sum* const shared = reinterpret_cast<Sum*>(shared_memory);
    const int thread = threadIdx.x;
    // Each round has its own part of the memory, so one barrier a round is enough.
    for (int half = kThreads / 2; half >= summer.subwarp.size(); half /= 2) {
      if (half <= thread && thread < 2 * half) shared[thread] = sum;
      __syncthreads();
      if (thread < half) {
        const Sum other = shared[thread + half];
        sum = MakeVector<kLength>([&](int i) { return sum.at[i] + other.at[i]; });
      }
    }
    return sum;
  }
};

// Starts the sums of the pieces, then calls `run` with the Summer that can finish the rows.
template <int kLongest, typename T, typename Index, typename Run>
ffi::Error AfterPieces(cudaStream_t stream, const RowSums<T, Index>& sums, uintptr_t address_bits,
                       Run&& run) {
  const int64_t length = sums.row_offsets.piece_length;
  if (length < kWarp || length > 1024 || (length & (length - 1))) {
    return ffi::Error::InvalidArgument("jsparse: piece_length must be 32, 64, ... or 1024");
  }
  address_bits |= AddressBits(sums.x, sums.partials);
  return DispatchLength<T, kLongest>(sums.width, address_bits, [&](auto vector_length) {
    using Kernel = SumPieces<T, Index, decltype(vector_length)::value>;
    const decltype(Kernel::summer) summer(sums);
    if (sums.row_offsets.entries > length) {
      const Grid grid{CeilDiv(sums.row_offsets.entries, length) * summer.subwarp.size(),
                      summer.NumTiles(), Kernel::kThreads * sizeof(typename Kernel::Sum)};
      JSPARSE_TRY(Launch(stream, Kernel{summer}, grid));
    }
    return run(summer);
  });
}

}  // namespace jsparse::cuda
