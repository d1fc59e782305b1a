// Gives rows to new keys: first those that are free, and then those of the stalest keys.
#include <numeric>
#include <utility>

#include "keys/victims.h"

namespace jsparse::keys {
namespace {

struct Room {
  int32_t size, capacity, hits, hand, length;
};

// An item of some list, and the bucket of its key.
struct Item {
  int32_t number, bucket;
};

// Calls `run(items, count)` on each thread with the items of its own chains, in their order.
template <typename KeyOf, typename Run>
void ShareByBucket(ffi::ThreadPool& pool, Scratch& scratch, const Chains& chains, int64_t count,
                   const KeyOf& key_of, const Run& run) {
  constexpr int64_t kItemsPerShare = 2048, kMostShares = 8;
  const int64_t shares = NumWorkers(pool, Min(count / kItemsPerShare, kMostShares));
  int32_t* const buckets = scratch.Take<int32_t>(count);
  Item* const all = scratch.Take<Item>(count * shares);
  Chunks{count, shares}.ForEach(pool, [&](int64_t, Range range) {
    for (int64_t i = range.begin; i < range.end; ++i) {
      PrefetchValue(key_of(Min(i + kAhead, count - 1)));
      buckets[i] = chains.Bucket(key_of(i));
    }
  });
  Chunks{chains.buckets, shares}.ForEach(pool, [&](int64_t share, Range range) {
    Item* const own = all + share * count;
    int64_t num_own = 0;
    for (int32_t i = 0; i < count; ++i) {
      own[num_own] = {i, buckets[i]};
      num_own += InRange(buckets[i] - range.begin, range.size());
    }
    run(own, num_own);
  });
}

// Damaged chains may lead into those of another thread, so a link is read once and then checked.
uint32_t Read(const uint32_t& link) { return __atomic_load_n(&link, __ATOMIC_RELAXED); }

// A victim costs a few cache misses in turn, so each of those is asked for a stage earlier.
void Unlink(const Chains& chains, const int32_t* victims, const Item* items, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const auto later = [&](int64_t steps) { return items[Min(i + steps, count - 1)]; };
    PrefetchValue<Use::kWrite>(chains.heads[later(2 * kAhead).bucket]);
    chains.PrefetchEntry<Use::kWrite>(Read(chains.heads[later(kAhead).bucket]));
    chains.PrefetchEntry(victims[later(kAhead).number] + 1);

    const uint32_t own = victims[items[i].number] + 1;
    uint32_t* link = &chains.heads[items[i].bucket];
    uint32_t next = Read(*link);
    for (int64_t length = 0; next != own && chains.Leads(next) && length < chains.rows; ++length) {
      link = &chains.entries[next - 1].next;
      next = Read(*link);
    }
    if (next == own) *link = Read(chains.entries[own - 1].next);
  }
}

// The keys that are to be inserted, each with its row.
struct Newcomers {
  const Key* keys;
  const uint32_t* occurrences;
  const int32_t* slots;  // Where each stands in those two.
  const int32_t* rows;

  void Link(const Chains& chains, uint32_t clock, const Item* items, int64_t count) const {
    for (int64_t i = 0; i < count; ++i) {
      const Item later = items[Min(i + 2 * kAhead, count - 1)];
      PrefetchValue<Use::kWrite>(chains.heads[later.bucket]);
      chains.PrefetchEntry<Use::kWrite>(rows[later.number] + 1);
      const int32_t slot = slots[items[i].number], row = rows[items[i].number];
      const uint32_t next = std::exchange(chains.heads[items[i].bucket], row + 1);
      chains.entries[row] = {keys[slot], next, clock};
      if (chains.counts) chains.counts[row] = Min(occurrences[slot], kMostCount);
    }
  }
};

// The first three operands are the first three results.
ffi::Error Insert(ffi::ThreadPool pool, Buffer, Buffer, Buffer, Buffer given, Buffer occurrences,
                  Buffer scalars, Buffer now, Output entries, Output heads, Output counts,
                  Output row_of_slot, Output num_added, Output num_evicted, Output turns,
                  bool evicts) {
  return WithScratch([&](Scratch& scratch) {
    const Chains chains = Chains::Of(*entries, *heads, Data<uint32_t>(*counts));
    const Key* const keys = Data<Key>(given);
    const Room room = *Data<Room>(scalars);
    const uint32_t clock = *Data<uint32_t>(now);
    const int64_t capacity = std::clamp<int64_t>(room.capacity, 0, chains.rows);
    const int64_t size = std::clamp<int64_t>(room.size, 0, capacity);
    const int64_t length = std::clamp<int64_t>(room.length, 0, Rows(given));

    int32_t* const slots = scratch.Take<int32_t>(length);
    int64_t num_new = 0;
    for (int64_t i = 0; i < length; ++i) {
      slots[num_new] = i;
      num_new += !keys[i].IsPadding();
    }

    const int64_t added = Min(num_new, capacity - size), wanted = evicts ? num_new - added : 0;
    int32_t* const rows = scratch.Take<int32_t>(num_new);
    int32_t* const victims = rows + added;
    std::iota(rows, victims, size);
    const Window window(chains, size, clock, wanted, Max(room.hits, 0), room.hand);
    const int64_t evicted = window.Choose(pool, scratch, victims);
    ShareByBucket(
        pool, scratch, chains, evicted,
        [&](int64_t i) -> const Key& { return chains.entries[victims[i]].key; },
        [&](const Item* items, int64_t count) { Unlink(chains, victims, items, count); });

    const Newcomers newcomers{keys, Data<uint32_t>(occurrences), slots, rows};
    ShareByBucket(
        pool, scratch, chains, added + evicted,
        [&](int64_t i) -> const Key& { return keys[slots[i]]; },
        [&](const Item* items, int64_t count) { newcomers.Link(chains, clock, items, count); });

    std::fill_n(Data<int32_t>(*row_of_slot), Rows(given), kNoRow);
    for (int64_t i = 0; i < added + evicted; ++i) Data<int32_t>(*row_of_slot)[slots[i]] = rows[i];
    *Data<int32_t>(*num_added) = added;
    *Data<int32_t>(*num_evicted) = evicted;
    *Data<int32_t>(*turns) = window.turns();
    return ffi::Error::Success();
  });
}

}  // namespace

JSPARSE_HANDLER(jsparse_insert_keys, Insert,
                BindThreadPool()
                    .Arg<Buffer>()  // entries
                    .Arg<Buffer>()  // heads
                    .Arg<Buffer>()  // counts
                    .Arg<Buffer>()  // keys
                    .Arg<Buffer>()  // occurrences
                    .Arg<Buffer>()  // room
                    .Arg<Buffer>()  // clock
                    .Ret<Buffer>()  // entries
                    .Ret<Buffer>()  // heads
                    .Ret<Buffer>()  // counts
                    .Ret<Buffer>()  // rows
                    .Ret<Buffer>()  // added
                    .Ret<Buffer>()  // evicted
                    .Ret<Buffer>()  // turns
                    .Attr<bool>("evicts"));

}  // namespace jsparse::keys
