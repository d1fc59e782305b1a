// The function that FarmHash (Geoff Pike, Google) calls Fingerprint64, and TensorFlow hashes by.
//
// Its values are fixed for good. The package pyfarmhash gives the same, but has few wheels, and a
// call of it from Python costs twenty times as much as hashing a short string.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

namespace jsparse::fingerprint {

constexpr uint64_t kPrimes[] = {0xc3a5c85c97cb3127, 0xb492b66fbe98f273, 0x9ae16a3b2f90404f};
constexpr size_t kBlockBytes = 64;

struct Pair {
  uint64_t low = 0, high = 0;
};

template <typename Word = uint64_t>
uint64_t Read(const char* bytes) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  Word word;
  std::memcpy(&word, bytes, sizeof(word));
  return word;
}

inline uint64_t RotateRight(uint64_t x, int bits) { return x >> bits | x << (64 - bits); }
inline uint64_t FoldHighBits(uint64_t x) { return x ^ x >> 47; }

inline uint64_t MixTwo(uint64_t a, uint64_t b, uint64_t factor) {
  return FoldHighBits((b ^ FoldHighBits((a ^ b) * factor)) * factor) * factor;
}

inline uint64_t HashUpTo16(const char* bytes, uint64_t size, uint64_t factor) {
  const char* const end = bytes + size;
  if (size >= 8) {
    const uint64_t first = Read(bytes) + kPrimes[2], last = Read(end - 8);
    return MixTwo(RotateRight(last, 37) * factor + first, (RotateRight(first, 25) + last) * factor,
                  factor);
  }
  if (size >= 4)
    return MixTwo(size + (Read<uint32_t>(bytes) << 3), Read<uint32_t>(end - 4), factor);
  if (size == 0) return kPrimes[2];
  const uint64_t front = Read<uint8_t>(bytes) + (Read<uint8_t>(bytes + size / 2) << 8);
  const uint64_t back = size + (Read<uint8_t>(end - 1) << 2);
  return FoldHighBits(front * kPrimes[2] ^ back * kPrimes[0]) * kPrimes[2];
}

// Two words from the front of a string and two from its back, as two.
inline Pair MixEnds(Pair front, Pair back, uint64_t salt) {
  return {RotateRight(front.low + front.high, 43) + RotateRight(back.low, 30) + back.high,
          front.low + RotateRight(front.high + salt, 18) + back.low};
}

inline uint64_t HashUpTo64(const char* bytes, uint64_t size, uint64_t factor) {
  const char* const end = bytes + size;
  const uint64_t first = Read(bytes) * kPrimes[size <= 32 ? 1 : 2];
  const Pair outer = MixEnds({first, Read(bytes + 8)},
                             {Read(end - 8) * factor, Read(end - 16) * kPrimes[2]}, kPrimes[2]);
  const uint64_t hash = MixTwo(outer.low, outer.high, factor);
  if (size <= 32) return hash;
  const Pair inner =
      MixEnds({Read(bytes + 16) * factor, Read(bytes + 24)},
              {(outer.low + Read(end - 32)) * factor, (hash + Read(end - 24)) * factor}, first);
  return MixTwo(inner.low, inner.high, factor);
}

inline Pair MixHalfBlock(const char* bytes, Pair seeds) {
  const uint64_t start = seeds.low + Read(bytes), last = Read(bytes + 24);
  const uint64_t sum = start + Read(bytes + 8) + Read(bytes + 16);
  return {sum + last, RotateRight(seeds.high + start + last, 21) + RotateRight(sum, 44) + start};
}

// What a long string's blocks so far have left.
struct State {
  uint64_t x, y, z;
  Pair front, back;  // Of the last block's halves.

  void Absorb(const char* block, uint64_t factor, uint64_t weight) {
    x = RotateRight(x + y + front.low + Read(block + 8), 37) * factor ^ back.high * weight;
    y = RotateRight(y + front.high + Read(block + 48), 42) * factor;
    y += front.low * weight + Read(block + 40);
    z = RotateRight(z + back.low, 33) * factor;
    front = MixHalfBlock(block, {front.high * factor, x + back.low});
    back = MixHalfBlock(block + 32, {z + back.high, y + Read(block + 16)});
    std::swap(x, z);
  }
};

inline uint64_t HashBlocks(const char* bytes, uint64_t size) {
  constexpr uint64_t kSeed = 81, kOffset = 113, kY = kSeed * kPrimes[1] + kOffset;
  State state{kSeed * kPrimes[2] + Read(bytes),
              kY,
              FoldHighBits(kY * kPrimes[2] + kOffset) * kPrimes[2],
              {},
              {}};
  for (uint64_t at = 0; at + kBlockBytes < size; at += kBlockBytes) {
    state.Absorb(bytes + at, kPrimes[1], 1);
  }
  // The last block ends with the string, so may overlap the one before it.
  const uint64_t factor = kPrimes[1] + 2 * (state.z & 0xff);
  state.back.low += (size - 1) % kBlockBytes;
  state.front.low += state.back.low;
  state.back.low += state.front.low;
  state.Absorb(bytes + size - kBlockBytes, factor, 9);
  const uint64_t lows = MixTwo(state.front.low, state.back.low, factor);
  const uint64_t highs = MixTwo(state.front.high, state.back.high, factor);
  return MixTwo(lows + FoldHighBits(state.y) * kPrimes[0] + state.z, highs + state.x, factor);
}

inline uint64_t Fingerprint64(const char* bytes, uint64_t size) {
  const uint64_t factor = kPrimes[2] + 2 * size;
  if (size <= 16) return HashUpTo16(bytes, size, factor);
  return size <= kBlockBytes ? HashUpTo64(bytes, size, factor) : HashBlocks(bytes, size);
}

}  // namespace jsparse::fingerprint
