// The inner loop of a sum of quantised rows, for the instruction set JSPARSE_ISA.
#include "shared/loops.h"
#include "shared/vectors.h"

namespace jsparse {
namespace {

// Compilers widen a vector of bytes in several steps, where one instruction does it.
template <int kLanes>
JSPARSE_INLINE Vector<int32_t, kLanes> LoadBytes(const uint8_t* from) {
  using Result = Vector<int32_t, kLanes>;
  Vector<uint8_t, kLanes> bytes;
  memcpy(&bytes, from, kLanes);
  if constexpr (kLanes == 1) {
    return bytes;
#ifdef __AVX512F__
  } else if constexpr (kLanes == 16) {
    return BitCast<Result>(_mm512_maskz_cvtepu8_epi32(0xffff, BitCast<__m128i>(bytes)));
#endif
#ifdef __AVX2__
  } else if constexpr (kLanes == 8) {
    return BitCast<Result>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(BitCast<int64_t>(bytes))));
#endif
  } else {
    return __builtin_convertvector(bytes, Result);
  }
}

template <int kLanes>
JSPARSE_INLINE Vector<float, kLanes> AsFloats(Vector<int32_t, kLanes> codes) {
  if constexpr (kLanes == 1) {
    return codes;
  } else {
    return __builtin_convertvector(codes, Vector<float, kLanes>);
  }
}

// The sum of one bag over kVectors vectors of bytes. The rows' offsets are summed apart.
template <int kBits, int kLanes, int kVectors>
struct CodeSum {
  static constexpr int kPerByte = Codes<kBits>::kPerByte;

  Vector<float, kLanes> vectors[kVectors][kPerByte] = {};
  float offset = 0;
  int64_t last;  // Where the last vector starts.

  JSPARSE_INLINE int64_t Start(int vector) const {
    return vector + 1 < kVectors ? vector * kLanes : last;
  }

  JSPARSE_INLINE void Add(float weight, const uint8_t* codes, const uint8_t* grid) {
    float scale, own_offset;
    memcpy(&scale, grid, sizeof(float));
    memcpy(&own_offset, grid + sizeof(float), sizeof(float));
    scale *= weight, offset += weight * own_offset;
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) {
      const auto bytes = LoadBytes<kLanes>(codes + Start(i));
      if constexpr (kBits == 8) {
        vectors[i][0] += scale * AsFloats<kLanes>(bytes);
      } else {
        vectors[i][0] += scale * AsFloats<kLanes>(bytes & 15);
        vectors[i][1] += scale * AsFloats<kLanes>(bytes >> 4);
      }
    }
  }

  // Writes at most `width` numbers: the last byte of an odd row holds just one code.
  JSPARSE_INLINE void StoreTo(float* row, int64_t width) const {
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) {
      float parts[kPerByte][kLanes], joined[kLanes * kPerByte];
      for (int j = 0; j < kPerByte; ++j) Store<kLanes>(vectors[i][j] + offset, parts[j]);
      for (int lane = 0; lane < kLanes; ++lane) {
        for (int j = 0; j < kPerByte; ++j) joined[lane * kPerByte + j] = parts[j][lane];
      }
      const int64_t first = Start(i) * kPerByte;
      if (first + kLanes * kPerByte <= width) {
        memcpy(row + first, joined, sizeof(joined));
      } else {
        memcpy(row + first, joined, sizeof(joined) - sizeof(float));
      }
    }
  }
};

template <int kBits, typename Index>
void AddPieces(const RowSums<Codes<kBits>, Index>& sums, Range entries, float* row) {
  std::fill_n(row, sums.width, 0);
  sums.row_offsets.ForEachPiece(entries, [&](int64_t piece) {
    for (int64_t i = 0; i < sums.width; ++i) row[i] += sums.partials[piece * sums.width + i];
  });
}

// Not inlined into its dispatch, where the inner loop would be short of registers.
template <int kLanes, int kVectors, int kBits, typename Index>
__attribute__((noinline)) void SumBytes(const RowSums<Codes<kBits>, Index> sums, Range rows,
                                        Range bytes, Destination out) {
  using Row = Codes<kBits>;
  const uint8_t* const x = &sums.x->byte + bytes.begin;
  const int64_t row_bytes = Row::RowBytes(sums.width), first = bytes.begin * Row::kPerByte;
  const int64_t to_grid = Row::CodeBytes(sums.width) - bytes.begin;
  const int64_t ahead = RowsAhead(kLanes * kVectors + kCacheLine, kVectorBytes);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float* const to = static_cast<float*>(out.data) + (row - rows.begin) * out.stride;
    const Range entries = sums.row_offsets.Entries(row);
    if (sums.row_offsets.IsLong(entries)) {
      if (first == 0) AddPieces(sums, entries, to);
      continue;
    }
    CodeSum<kBits, kLanes, kVectors> sum;
    sum.last = bytes.size() - kLanes;
    const Index* const upcoming = sums.sources + Min(ahead, sums.row_offsets.entries - entries.end);
    const auto add = [&](int64_t k, float weight) JSPARSE_INLINED {
      const uintptr_t next = RowAddress(x, Max<int64_t>(upcoming[k], 0), row_bytes);
      Prefetch(next, kLanes * kVectors);
      Prefetch(next + to_grid + 2 * sizeof(float) - 1);
      if (__builtin_expect(InRange(sums.sources[k], sums.x_rows), true)) {
        const uint8_t* const codes = x + sums.sources[k] * row_bytes;
        sum.Add(weight, codes, codes + to_grid);
      }
    };
    if (sums.weights) {
      for (int64_t k = entries.begin; k < entries.end; ++k) add(k, sums.weights[k]);
    } else {
      for (int64_t k = entries.begin; k < entries.end; ++k) add(k, 1);
    }
    sum.StoreTo(to + first, sums.width - first);
  }
}

}  // namespace

template <Isa kIsa>
template <int kBits, typename Index>
void Loops<kIsa>::SumRows(const RowSums<Codes<kBits>, Index>& sums, Range rows, Destination out) {
  ForEachTileOfColumns<float, kMaxVectors / Codes<kBits>::kPerByte>(
      Codes<kBits>::CodeBytes(sums.width), [&](auto lanes, auto vectors, Range bytes) {
        SumBytes<decltype(lanes)::value, decltype(vectors)::value>(sums, rows, bytes, out);
      });
}

using These = Loops<Isa::JSPARSE_ISA>;

template void These::SumRows(const RowSums<Codes<8>, int32_t>&, Range, Destination);
template void These::SumRows(const RowSums<Codes<8>, int64_t>&, Range, Destination);
template void These::SumRows(const RowSums<Codes<4>, int32_t>&, Range, Destination);
template void These::SumRows(const RowSums<Codes<4>, int64_t>&, Range, Destination);

}  // namespace jsparse
