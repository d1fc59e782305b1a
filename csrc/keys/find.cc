// The row of each key, and noting that it has been seen.
#include <utility>

#include "keys/chains.h"
#include "shared/pages.h"

namespace jsparse::keys {
namespace {

constexpr int kBlock = 512;
constexpr int64_t kKeysPerTask = 16 * kBlock;
constexpr uint32_t kBatchesPerMove = 256;

// The keys of a block walk their chains together, a link at a time. So their cache misses overlap,
// and no branch depends on a key.
void FindBlock(const Chains& chains, const Key* keys, int count, int32_t* rows) {
  const uint32_t* heads[kBlock];
  for (int i = 0; i < count; ++i) {
    heads[i] = chains.heads + chains.Bucket(keys[i]);
    PrefetchValue(*heads[i]);
  }

  uint32_t links[kBlock];
  uint16_t slots[kBlock];
  int walking = 0;
  const auto go_on = [&](int slot, uint32_t link) {
    chains.PrefetchEntry(link);
    links[walking] = link;
    slots[walking] = slot;
    walking += chains.Leads(link);
  };
  for (int i = 0; i < count; ++i) {
    rows[i] = kNoRow;
    go_on(i, *heads[i]);
  }
  for (int64_t length = 0; walking > 0 && length < chains.rows; ++length) {
    const int walked = std::exchange(walking, 0);
    for (int i = 0; i < walked; ++i) {
      const int slot = slots[i];
      const Entry& entry = chains.entries[links[i] - 1];
      const uint32_t if_other = static_cast<uint32_t>(entry.key == keys[slot]) - 1;
      rows[slot] = (links[i] - 1) | if_other;
      go_on(slot, entry.next & if_other);
    }
  }
}

// Calls `then(rows)` for each block, while its entries are in the cache.
template <typename Then>
void FindRange(const Chains& chains, const Key* keys, Range range, int32_t* rows, Then&& then) {
  for (int64_t begin = range.begin; begin < range.end; begin += kBlock) {
    const int count = Min<int64_t>(kBlock, range.end - begin);
    FindBlock(chains, keys + begin, count, rows + begin);
    then(rows + begin, count);
  }
}

template <typename Then>
void FindAll(ffi::ThreadPool& pool, const Chains& chains, Buffer keys, Buffer rows, Then&& then) {
  Chunks{Rows(keys), CeilDiv(Rows(keys), kKeysPerTask)}.ForEach(pool, [&](int64_t, Range range) {
    FindRange(chains, Data<Key>(keys), range, Data<int32_t>(rows), then);
  });
}

// Sets the rows' clocks, and returns the number of rows that are not -1. Threads may write one
// entry, but all write the same. A hot key's is written once, so that its cache line does not move
// between the cores.
int NoteSeen(const Chains& chains, const int32_t* rows, int count, uint32_t clock) {
  int32_t unseen[kBlock];
  int num_unseen = 0, hits = 0;
  for (int i = 0; i < count; ++i) {
    const uint32_t* last_seen = &chains.entries[Max(rows[i], 0)].last_seen;
    hits += rows[i] >= 0;
    unseen[num_unseen] = rows[i];
    num_unseen += (rows[i] >= 0) & (__atomic_load_n(last_seen, __ATOMIC_RELAXED) != clock);
  }
  for (int i = 0; i < num_unseen; ++i) {
    __atomic_store_n(&chains.entries[unseen[i]].last_seen, clock, __ATOMIC_RELAXED);
  }
  return hits;
}

void Count(uint32_t* counts, const int32_t* rows, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    PrefetchValue<Use::kWrite>(counts[Max(rows[Min(i + 4 * kAhead, count - 1)], 0)]);
    if (rows[i] >= 0) counts[rows[i]] = Min(counts[rows[i]] + 1, kMostCount);
  }
}

ffi::Error Find(ffi::ThreadPool pool, Buffer entries, Buffer heads, Buffer keys, Output rows) {
  FindAll(pool, Chains::Of(entries, heads), keys, *rows, [](const int32_t*, int) {});
  return ffi::Error::Success();
}

// The first two operands are the first two results.
ffi::Error Touch(ffi::ThreadPool pool, Buffer, Buffer, Buffer heads, Buffer keys, Buffer clock,
                 Output entries, Output counts, Output rows, Output num_hits) {
  const Chains chains = Chains::Of(*entries, heads, Data<uint32_t>(*counts));
  // In huge pages a key is found a quarter sooner. The move is made once; after that it is a check.
  if (*Data<uint32_t>(clock) % kBatchesPerMove == 2) {
    for (Buffer x : {*entries, heads}) Advise(x.untyped_data(), x.size_bytes(), kMoveToHugePages);
  }
  std::atomic<int32_t> hits = 0;
  FindAll(pool, chains, keys, *rows, [&](const int32_t* found, int count) {
    hits += NoteSeen(chains, found, count, *Data<uint32_t>(clock));
  });
  *Data<int32_t>(*num_hits) = hits;
  if (chains.counts) Count(chains.counts, Data<int32_t>(*rows), Rows(*rows));
  return ffi::Error::Success();
}

}  // namespace

JSPARSE_HANDLER(jsparse_find_keys, Find,
                BindThreadPool()
                    .Arg<Buffer>()  // entries
                    .Arg<Buffer>()  // heads
                    .Arg<Buffer>()  // keys
                    .Ret<Buffer>());

JSPARSE_HANDLER(jsparse_touch_keys, Touch,
                BindThreadPool()
                    .Arg<Buffer>()  // entries
                    .Arg<Buffer>()  // counts
                    .Arg<Buffer>()  // heads
                    .Arg<Buffer>()  // keys
                    .Arg<Buffer>()  // clock
                    .Ret<Buffer>()  // entries
                    .Ret<Buffer>()  // counts
                    .Ret<Buffer>()  // rows
                    .Ret<Buffer>());

// For the host, outside XLA.
JSPARSE_EXPORT bool jsparse_find_keys_on_host(Entry* entries, int64_t num_rows, uint32_t* heads,
                                              int64_t buckets, const Key* keys, int64_t count,
                                              int32_t* rows) {
  const Chains chains{entries, num_rows, heads, buckets, nullptr};
  FindRange(chains, keys, {0, count}, rows, [](const int32_t*, int) {});
  return true;
}

}  // namespace jsparse::keys
