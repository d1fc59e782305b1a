// Adds two tensors whose entries are sorted and distinct. `kernels/merge` defines the result.
#include <algorithm>
#include <vector>

#include "shared/known_columns.h"
#include "shared/pages.h"
#include "shared/parallel.h"

namespace jsparse {
namespace {

template <typename T, typename Index>
struct Entries {
  Index* keys;
  T* values;
};

template <int kColumns, typename T, typename Index>
struct Merger {
  Entries<T, Index> a, b, out;
  int any_columns;

  JSPARSE_INLINE int columns() const { return kColumns ? kColumns : any_columns; }

  JSPARSE_INLINE bool IsNotAfter(const Index* first, const Index* second) const {
    if constexpr (kColumns == 2 && sizeof(Index) == 4) {
      const auto joined = [](const Index* key) {
        return uint64_t(key[0]) << 32 | uint32_t(key[1]);
      };
      return joined(first) <= joined(second);
    }
    bool result = true;
    for (int column = columns() - 1; column >= 0; --column) {
      result = (first[column] < second[column]) | ((first[column] == second[column]) & result);
    }
    return result;
  }

  // Moves entries to `out` from `position` on, and returns where they end.
  int64_t Move(Entries<T, Index> from, Range range, int64_t position) const {
    if (from.values + range.begin != out.values + position) {
      std::copy(from.keys + range.begin * columns(), from.keys + range.end * columns(),
                out.keys + position * columns());
      std::copy(from.values + range.begin, from.values + range.end, out.values + position);
    }
    return position + range.size();
  }

  // Writes where the entries would go if none before them were shared, and returns that range.
  Range Merge(Range in_a, Range in_b) const {
    const Merger self = *this;  // A copy, which the stores below cannot alias.
    const int64_t begin = in_a.begin + in_b.begin;
    int64_t i = in_a.begin, j = in_b.begin, position = begin;
    // Without branches, which would be wrong half of the time.
    for (; i < in_a.end && j < in_b.end; ++position) {
      const Index* const keys[] = {self.b.keys + j * self.columns(),
                                   self.a.keys + i * self.columns()};
      const bool takes_a = self.IsNotAfter(keys[1], keys[0]);
      const bool takes_b = self.IsNotAfter(keys[0], keys[1]);
      const Accumulator<T> x = Widen(self.a.values[i]), y = Widen(self.b.values[j]);
      const Accumulator<T> sums[] = {x, y, x + y};
      memcpy(self.out.keys + position * self.columns(), keys[takes_a],
             self.columns() * sizeof(Index));
      self.out.values[position] = Narrow<T>(sums[takes_a + 2 * takes_b - 1]);
      i += takes_a;
      j += takes_b;
    }
    return {begin, Move(b, {j, in_b.end}, Move(a, {i, in_a.end}, position))};
  }

  // Returns the number of entries.
  int64_t Run(ffi::ThreadPool& pool, int64_t a_size, int64_t b_size, int64_t slots) const {
    const Chunks chunks{a_size, NumWorkers(pool, Min(a_size, (a_size + b_size) / kWorkPerTask))};
    std::vector<int64_t> cuts(chunks.count + 1, b_size);
    cuts[0] = 0;
    for (int64_t chunk = 1; chunk < chunks.count; ++chunk) {
      const Index* const first = a.keys + chunks[chunk].begin * columns();
      cuts[chunk] = FirstWhere({cuts[chunk - 1], b_size}, [&](int64_t j) {
        return IsNotAfter(first, b.keys + j * columns());
      });
    }
    std::vector<Range> written(chunks.count);
    chunks.ForEach(pool, [&](int64_t chunk, Range range) {
      written[chunk] = Merge(range, {cuts[chunk], cuts[chunk + 1]});
    });
    int64_t count = 0;
    for (const Range range : written) count = Move(out, range, count);
    std::fill(out.keys + count * columns(), out.keys + slots * columns(), -1);
    std::fill(out.values + count, out.values + slots, T{});
    return count;
  }
};

ffi::Error Merge(ffi::ThreadPool pool, Buffer a_keys, Buffer a_values, Buffer b_keys,
                 Buffer b_values, Output keys, Output values, Output count,
                 ffi::Span<const int64_t> bounds) {
  AskForHugePages({*keys, *values});
  return DispatchKeys(a_keys, bounds, [&](auto a) {
    return DispatchFloat(a_values, [&](auto value) {
      using T = decltype(value);
      using Index = std::decay_t<decltype(*a.data)>;
      auto b = a;
      b.data = Data<Index>(b_keys);
      b.slots = Rows(b_keys);
      DispatchColumns(a.columns, [&](auto known) {
        const Merger<known, T, Index> merger{{Data<Index>(a_keys), Data<T>(a_values)},
                                             {Data<Index>(b_keys), Data<T>(b_values)},
                                             {Data<Index>(*keys), Data<T>(*values)},
                                             a.columns};
        *Data<int32_t>(*count) = merger.Run(pool, CountEntries(a), CountEntries(b), Rows(*keys));
      });
      return ffi::Error::Success();
    });
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_merge, Merge,
                BindThreadPool()
                    .Arg<Buffer>()  // a's keys
                    .Arg<Buffer>()  // a's values
                    .Arg<Buffer>()  // b's keys
                    .Arg<Buffer>()  // b's values
                    .Ret<Buffer>()  // keys
                    .Ret<Buffer>()  // values
                    .Ret<Buffer>()  // count
                    .Attr<ffi::Span<const int64_t>>("bounds"));

}  // namespace jsparse
