// Gzip's CRC-32, with the CPU's own instructions where it has them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace batch_rl {

// Multiplies by x^power, modulo the CRC's polynomial. The highest bit is the constant term.
constexpr uint32_t TimesX(uint32_t value, int power) {
  while (power--) value = value >> 1 ^ (value & 1 ? 0xedb88320 : 0);
  return value;
}

inline uint32_t CrcByBytes(uint32_t crc, const uint8_t* data, size_t size) {
  static constexpr auto kTable = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t i = 0; i < 256; ++i) table[i] = TimesX(i, 8);
    return table;
  }();
  for (size_t i = 0; i < size; ++i) crc = crc >> 8 ^ kTable[(crc ^ data[i]) & 0xff];
  return crc;
}

#if defined(__x86_64__)
// Carry-less products fold `span` bytes onto the `span` that follow, which leaves the CRC as it was.
constexpr int64_t FoldLow(int span) { return TimesX(1u << 31, 8 * span + 31); }
constexpr int64_t FoldHigh(int span) { return TimesX(1u << 31, 8 * span - 33); }

#define BATCH_RL_FOLD(name, span, features, Vec, multiply, ...)                                            \
  __attribute__((target(features))) inline void name(uint8_t* folded, const uint8_t* data, size_t spans) { \
    constexpr int64_t low = FoldLow(span), high = FoldHigh(span);                                          \
    const Vec factors = {__VA_ARGS__};                                                                     \
    Vec sums[span / sizeof(Vec)], next;                                                                    \
    std::memcpy(sums, folded, span);                                                                       \
    while (spans--) {                                                                                      \
      for (Vec& sum : sums) {                                                                              \
        std::memcpy(&next, data, sizeof next), data += sizeof next;                                        \
        sum = multiply(sum, factors, 0x00) ^ multiply(sum, factors, 0x11) ^ next;                          \
      }                                                                                                    \
    }                                                                                                      \
    std::memcpy(folded, sums, span);                                                                       \
  }
constexpr size_t kLong = 128, kShort = 16;
BATCH_RL_FOLD(FoldShort, kShort, "pclmul", __m128i, _mm_clmulepi64_si128, low, high)
BATCH_RL_FOLD(FoldLong, kLong, "pclmul", __m128i, _mm_clmulepi64_si128, low, high)
BATCH_RL_FOLD(FoldLongWide, kLong, "avx2,vpclmulqdq", __m256i, _mm256_clmulepi64_epi128, low, high, low, high)
BATCH_RL_FOLD(FoldLongWidest, kLong, "avx512f,vpclmulqdq", __m512i, _mm512_clmulepi64_epi128, low, high, low,
              high, low, high, low, high)

// Folds long spans, and then short ones. What is left at the end goes byte by byte.
inline uint32_t Crc32(const uint8_t* data, size_t size) {
  if (size < kLong || !__builtin_cpu_supports("pclmul")) return ~CrcByBytes(~0u, data, size);
  uint8_t folded[kLong];
  std::memcpy(folded, data, kLong);
  for (int i = 0; i < 4; ++i) folded[i] ^= 0xff;  // The CRC begins as all ones.
  const bool wide = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq");
  const bool widest = wide && __builtin_cpu_supports("avx512f");
  (widest ? FoldLongWidest : wide ? FoldLongWide : FoldLong)(folded, data + kLong, size / kLong - 1);
  FoldShort(folded, folded + kShort, kLong / kShort - 1);
  FoldShort(folded, data + size - size % kLong, size % kLong / kShort);
  return ~CrcByBytes(CrcByBytes(0, folded, kShort), data + size - size % kShort, size % kShort);
}
#else
inline uint32_t Crc32(const uint8_t* data, size_t size) {
  uint32_t crc = ~0u;
#if defined(__aarch64__)
#if defined(__linux__)
  const bool has_instruction = getauxval(AT_HWCAP) & HWCAP_CRC32;
#else
  const bool has_instruction = true;  // as all of Apple's have
#endif
  for (uint64_t word; has_instruction && size >= sizeof word; data += sizeof word, size -= sizeof word) {
    std::memcpy(&word, data, sizeof word);
    asm(".arch_extension crc\n\tcrc32x %w0, %w0, %x1" : "+r"(crc) : "r"(word));
  }
#endif
  return ~CrcByBytes(crc, data, size);
}
#endif

}  // namespace batch_rl
