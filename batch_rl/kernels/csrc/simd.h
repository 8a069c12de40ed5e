// Vectors of BATCH_RL_LANES floats, and the small operations that everything else is made of.
// Like every header that passes.h includes, this is compiled once per instruction set. Arrays of
// vectors become registers only at -O3, which unrolls the short loops over them.
#pragma once

#define BATCH_RL_INLINE inline __attribute__((always_inline))

namespace batch_rl {
namespace {

constexpr int kLanes = BATCH_RL_LANES;
constexpr int kLineFloats = 16;  // in a cache line
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));

BATCH_RL_INLINE Vec Load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
BATCH_RL_INLINE void Store(float* to, Vec v) { *reinterpret_cast<UnalignedVec*>(to) = v; }

// Into L2. The address may lie past the end of an array: a prefetch never faults.
BATCH_RL_INLINE void Prefetch(const float* address) { __builtin_prefetch(address, 0, 2); }

// Hides where a value came from. GCC otherwise repeats a load for each of its uses, and computes
// each address of a row separately.
template <typename T>
BATCH_RL_INLINE T* Pinned(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}
BATCH_RL_INLINE Vec Pinned(Vec v) {
#if defined(__x86_64__)
  asm("" : "+v"(v));
#endif
  return v;
}

// NaN counts as non-zero, and Relu keeps it, so that it reaches the loss.
// Select zeroes the lanes whose bit is clear.
#if BATCH_RL_LANES == 16
BATCH_RL_INLINE Mask NonzeroLanes(Vec v) { return _mm512_cmp_ps_mask(v, Vec{}, _CMP_NEQ_UQ); }
BATCH_RL_INLINE Vec Select(Mask lanes, Vec v) { return _mm512_maskz_mov_ps(__mmask16(lanes), v); }
BATCH_RL_INLINE Vec Sqrt(Vec v) { return _mm512_maskz_sqrt_ps(0xffff, v); }
#else
#if BATCH_RL_LANES == 8
constexpr Ints kLaneBits = {1, 2, 4, 8, 16, 32, 64, 128};
BATCH_RL_INLINE Mask NonzeroLanes(Vec v) { return _mm256_movemask_ps(Vec(v != 0)); }
BATCH_RL_INLINE Vec Sqrt(Vec v) { return _mm256_sqrt_ps(v); }
#else
constexpr Ints kLaneBits = {1, 2, 4, 8};
BATCH_RL_INLINE Mask NonzeroLanes(Vec v) {
  const Ints bits = (v != 0) & kLaneBits;
  return bits[0] | bits[1] | bits[2] | bits[3];
}
BATCH_RL_INLINE Vec Sqrt(Vec v) {
#if defined(__x86_64__)
  return _mm_sqrt_ps(v);
#elif defined(__aarch64__)
  return vsqrtq_f32(v);
#else
  return Vec{std::sqrt(v[0]), std::sqrt(v[1]), std::sqrt(v[2]), std::sqrt(v[3])};
#endif
}
#endif
BATCH_RL_INLINE Vec Select(Mask lanes, Vec v) { return Vec(Ints(v) & ((kLaneBits & int32_t(lanes)) != 0)); }
#endif

BATCH_RL_INLINE Vec Relu(Vec v) { return v < 0 ? Vec{} : v; }

BATCH_RL_INLINE float SumLanes(Vec v) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &v, sizeof v);
  for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

// AVX-512 would gain little: a line of an Atari frame has only 84 bytes.
constexpr int kBytes = std::min(4 * kLanes, 32);
typedef uint8_t Bytes __attribute__((vector_size(kBytes)));

BATCH_RL_INLINE Bytes LoadBytes(const uint8_t* from) {
  Bytes bytes;
  std::memcpy(&bytes, from, kBytes);
  return bytes;
}

BATCH_RL_INLINE Mask NonzeroBytes(Bytes bytes) {
#if BATCH_RL_LANES >= 8
  return uint32_t(_mm256_movemask_epi8(__m256i(bytes != 0)));
#else
  Mask set = 0;
  for (int i = 0; i < kBytes; ++i) set |= Mask{bytes[i] != 0} << i;
  return set;
#endif
}

// Removes the lowest member of a set, and returns it.
BATCH_RL_INLINE size_t Pop(Mask& set) {
  const size_t lowest = __builtin_ctzll(set);
  set &= set - 1;
  return lowest;
}

template <typename Visit>
BATCH_RL_INLINE void ForEachMember(Mask set, const Visit& visit) {
  while (set) visit(int(Pop(set)));
}

// Calls visit(position) for each position that is in both sets and passes a test. The test is made for a
// word at a time, where it costs no mispredicted branch.
template <typename Test, typename Visit>
BATCH_RL_INLINE void ForEach(const Mask* a, const Mask* b, int words, const Test& test, const Visit& visit) {
  for (int word = 0; word < words; ++word) {
    Mask passed = 0;
    ForEachMember(a[word] & b[word], [&](int bit) { passed |= Mask{test(word * 64 + bit)} << bit; });
    while (passed) visit(word * 64 + int(Pop(passed)));
  }
}

template <typename Visit>
BATCH_RL_INLINE void ForEachActive(const Level& level, int row, const Visit& visit) {
  for (int word = 0; word < level.words; ++word) {
    for (Mask set = level.active(row)[word]; set;) visit(word * 64 + int(Pop(set)));
  }
}

template <typename Visit>
BATCH_RL_INLINE void ForEachLed(const Level& level, int row, const Visit& visit) {
  ForEach(
      level.active(row), level.active(row), level.words, [&](int p) { return level.Leads(row, p); }, visit);
}

// Calls visit(std::integral_constant<int, size>) for a size of 1 to kMost.
template <int kMost, typename Visit>
BATCH_RL_INLINE void WithConstant(int size, const Visit& visit) {
  if (size == kMost) return visit(std::integral_constant<int, kMost>());
  if constexpr (kMost > 1) WithConstant<kMost - 1>(size, visit);
}

template <int N>
BATCH_RL_INLINE void Zero(float* to) {
  for (int i = 0; i < N; i += kLanes) Store(to + i, Vec{});
}

template <int N>
BATCH_RL_INLINE void Copy(float* to, const float* from) {
  for (int i = 0; i < N; i += kLanes) Store(to + i, Load(from + i));
}

template <int N>
BATCH_RL_INLINE void Add(float* to, const float* from) {
  for (int i = 0; i < N; i += kLanes) Store(to + i, Load(to + i) + Load(from + i));
}

template <int kVecs>
BATCH_RL_INLINE void AddVecs(float* to, const Vec* from) {
  for (int i = 0; i < kVecs; ++i) Store(to + i * kLanes, Load(to + i * kLanes) + from[i]);
}

template <int N>
BATCH_RL_INLINE Mask Nonzero(const float* values) {
  Mask set = 0;
  for (int i = 0; i < N; i += kLanes) set |= NonzeroLanes(Load(values + i)) << i;
  return set;
}

template <int N>
BATCH_RL_INLINE bool Equal(const float* a, const float* b) {
  Mask differs = 0;
  for (int i = 0; i < N; i += kLanes) differs |= NonzeroLanes(Load(a + i) - Load(b + i));
  return !differs;
}

// 0 if every value is finite, otherwise NaN. `count` is a multiple of 32.
inline float Poison(const float* values, size_t count) {
  Vec even = {}, odd = {};
  for (size_t i = 0; i < count; i += 2 * kLanes) {
    even += Load(values + i) * 0;
    odd += Load(values + i + kLanes) * 0;
  }
  return SumLanes(even + odd);
}

// out[0:N] += x[c] * matrix[c][0:N], over the channels c of a set.
template <int N>
BATCH_RL_INLINE void AddProduct(float* out, Mask channels, const float* x, const float* matrix) {
  constexpr int kVecs = 8;  // sums in flight, to hide the latency of an FMA
  for (int column = 0; column < N; column += kVecs * kLanes) {
    Vec sums[kVecs];
    for (int i = 0; i < kVecs; ++i) sums[i] = Load(out + column + i * kLanes);
    for (Mask left = channels; left;) {
      const size_t c = Pop(left);
      const float* row = Pinned(matrix + c * N + column);
      for (int i = 0; i < kVecs; ++i) sums[i] += x[c] * Load(row + i * kLanes);
    }
    for (int i = 0; i < kVecs; ++i) Store(out + column + i * kLanes, sums[i]);
  }
}

// Part `index` of [0, total) cut into `parts`.
struct Range {
  Range(int total, int parts, int index)
      : begin(int64_t{total} * index / parts), end(int64_t{total} * (index + 1) / parts) {}
  int begin, end;
};

}  // namespace
}  // namespace batch_rl
