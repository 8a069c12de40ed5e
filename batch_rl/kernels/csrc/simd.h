// Vectors of BATCH_RL_LANES floats, and the sparse products that everything else is made of.
// Like every header that passes.h includes, this is compiled once per instruction set.
#pragma once

#define BATCH_RL_INLINE inline __attribute__((always_inline))
#define BATCH_RL_UNROLL _Pragma("GCC unroll 16")

namespace batch_rl {
namespace {

constexpr int kLanes = BATCH_RL_LANES;
constexpr int kLineFloats = 16;  // in a cache line
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));

BATCH_RL_INLINE Vec Load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
BATCH_RL_INLINE void Store(float* to, Vec v) { *reinterpret_cast<UnalignedVec*>(to) = v; }

// NaN counts as non-zero, and Relu keeps it, so that it reaches the loss.
// Select zeroes the lanes whose bit is clear.
#if BATCH_RL_LANES == 16
BATCH_RL_INLINE Mask NonzeroLanes(Vec v) { return _mm512_cmp_ps_mask(v, Vec{}, _CMP_NEQ_UQ); }
BATCH_RL_INLINE Vec Select(Mask lanes, Vec v) { return _mm512_maskz_mov_ps(__mmask16(lanes), v); }
BATCH_RL_INLINE Vec Sqrt(Vec v) { return _mm512_maskz_sqrt_ps(0xffff, v); }
#else
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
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
  BATCH_RL_UNROLL
  for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

// Removes the lowest member of a set, and returns it.
BATCH_RL_INLINE size_t Pop(Mask& set) {
  const size_t lowest = __builtin_ctzll(set);
  set &= set - 1;
  return lowest;
}

// Calls visit(position) for each position that is in both sets.
template <typename Visit>
BATCH_RL_INLINE void ForEach(const Mask* a, const Mask* b, int words, const Visit& visit) {
  for (int word = 0; word < words; ++word) {
    for (Mask set = a[word] & b[word]; set;) visit(word * 64 + int(Pop(set)));
  }
}

template <typename Visit>
BATCH_RL_INLINE void ForEachActive(const Level& level, int row, const Visit& visit) {
  ForEach(level.active(row), level.active(row), level.words, visit);
}

template <int N>
BATCH_RL_INLINE void Zero(float* to) {
  BATCH_RL_UNROLL
  for (int i = 0; i < N; i += kLanes) Store(to + i, Vec{});
}

template <int N>
BATCH_RL_INLINE void Copy(float* to, const float* from) {
  BATCH_RL_UNROLL
  for (int i = 0; i < N; i += kLanes) Store(to + i, Load(from + i));
}

template <int N>
BATCH_RL_INLINE void Add(float* to, const float* from) {
  BATCH_RL_UNROLL
  for (int i = 0; i < N; i += kLanes) Store(to + i, Load(to + i) + Load(from + i));
}

template <int N>
BATCH_RL_INLINE Mask Nonzero(const float* values) {
  Mask set = 0;
  BATCH_RL_UNROLL
  for (int i = 0; i < N; i += kLanes) set |= NonzeroLanes(Load(values + i)) << i;
  return set;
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
template <int N, int kStride = N>
BATCH_RL_INLINE void AddProduct(float* out, Mask channels, const float* x, const float* matrix) {
  // Eight sums in flight hide the latency of an FMA. Narrow outputs get them from two channels at once.
  constexpr int kVecs = std::min(N / kLanes, 8);
  for (int column = 0; column < N; column += kVecs * kLanes) {
    Vec even[kVecs], odd[kVecs];
    BATCH_RL_UNROLL
    for (int i = 0; i < kVecs; ++i) even[i] = Load(out + column + i * kLanes), odd[i] = Vec{};
    for (Mask left = channels; left;) {
      const size_t c = Pop(left);
      const float* row = matrix + c * kStride + column;
      BATCH_RL_UNROLL
      for (int i = 0; i < kVecs; ++i) even[i] += x[c] * Load(row + i * kLanes);
      if (kVecs == 8 || !left) continue;
      const size_t d = Pop(left);
      row = matrix + d * kStride + column;
      BATCH_RL_UNROLL
      for (int i = 0; i < kVecs; ++i) odd[i] += x[d] * Load(row + i * kLanes);
    }
    BATCH_RL_UNROLL
    for (int i = 0; i < kVecs; ++i) Store(out + column + i * kLanes, kVecs == 8 ? even[i] : even[i] + odd[i]);
  }
}

// matrix[c][0:N] += x[c] * y[0:N], over the channels c of a set.
template <int N>
BATCH_RL_INLINE void AddOuter(float* matrix, Mask channels, const float* x, const float* y) {
  constexpr int kVecs = std::min(N / kLanes, 8);
  for (int column = 0; column < N; column += kVecs * kLanes) {
    Vec held[kVecs];
    BATCH_RL_UNROLL
    for (int i = 0; i < kVecs; ++i) held[i] = Load(y + column + i * kLanes);
    for (Mask left = channels; left;) {
      const size_t c = Pop(left);
      const float scale = x[c];
      float* row = matrix + c * N + column;
      BATCH_RL_UNROLL
      for (int i = 0; i < kVecs; ++i) Store(row + i * kLanes, Load(row + i * kLanes) + scale * held[i]);
    }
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
