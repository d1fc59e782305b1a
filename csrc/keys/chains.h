// The hash table from keys to rows. `kernels/keys/chains.py` describes its layout.
#pragma once

#include "shared/operands.h"
#include "shared/prefetch.h"

namespace jsparse::keys {

constexpr int32_t kNoRow = -1;
constexpr uint32_t kMostCount = 0xFFFF;
// How many keys ahead a loop asks for the memory that it will need.
constexpr int64_t kAhead = 16;

struct Key {
  uint32_t low, high;

  bool operator==(Key other) const { return BitCast<uint64_t>(*this) == BitCast<uint64_t>(other); }
  bool IsPadding() const { return (low & high) == UINT32_MAX; }
};

enum class Salt : uint32_t {
  kBucket = 0x243F6A88,
  kSet = 0x13198A2E,
  kTag = 0x299F31D0,
  kPool = 0x452821E6,
};

JSPARSE_INLINE uint32_t Hashed(Key key, Salt salt) {
  return Scramble(key.low ^ Scramble(key.high + static_cast<uint32_t>(salt)));
}

struct Entry {
  Key key;
  uint32_t next;  // A link: a row plus one.
  uint32_t last_seen;
};

// The arrays may come from a damaged file, so no link is trusted, and no chain is sure to end.
struct Chains {
  Entry* entries;
  int64_t rows;
  uint32_t* heads;
  int64_t buckets;
  uint32_t* counts;  // Null unless the keys are counted.

  static Chains Of(Buffer entries, Buffer heads, uint32_t* counts = nullptr) {
    return {Data<Entry>(entries), Rows(entries), Data<uint32_t>(heads), Rows(heads), counts};
  }

  int32_t Bucket(Key key) const { return uint64_t{Hashed(key, Salt::kBucket)} * buckets >> 32; }
  bool Leads(uint32_t link) const { return link - 1 < static_cast<uint32_t>(rows); }

  template <Use kUse = Use::kRead>
  void PrefetchEntry(uint32_t link) const {
    Prefetch<kUse>(RowAddress(entries, int64_t{link} - 1, sizeof(Entry)));
  }
};

template <Use kUse = Use::kRead, typename T>
JSPARSE_INLINE void PrefetchValue(const T& value) {
  Prefetch<kUse>(reinterpret_cast<uintptr_t>(&value));
}

}  // namespace jsparse::keys
