// Matrix products over scattered vectors, in two forms that give the same bits.
#pragma once

#include "simd.h"

namespace batch_rl {
namespace {

// Skipping every zero pays a load per product and a mispredicted branch per vector. In the blocked form
// several vectors share each load, so a channel is skipped only if all of them lack it. The first measured
// faster with AVX2, where one vector's sums just fill the pipelines, and the second with AVX-512.
constexpr bool kSkipEveryZero = kLanes == 8;

// out[0:N] += the sum of scale(i) * row(i)[0:N], over the members i of a set.
template <int N, typename Scale, typename Row>
BATCH_RL_INLINE void AddRows(float* out, Mask members, const Scale& scale, const Row& row) {
  Vec sums[N / kLanes] = {};
  while (members) {
    const size_t member = Pop(members);
    const float* values = Pinned(row(member));
    for (int i = 0; i < N / kLanes; ++i) sums[i] += scale(member) * Load(values + i * kLanes);
  }
  AddVecs<N / kLanes>(out, sums);
}

// A block of sums that fits the registers: up to kHeight rows of kVecs vectors, for outputs N wide.
template <int N>
struct Block {
  static constexpr int kVecs = kLanes == 16 ? N / kLanes : 2;
  static constexpr int kHeight = kLanes == 4 ? 4 : kVecs == 2 ? 8 : 6;
};

// A queue of out[0:N] += x . matrix. The outputs must be distinct.
template <int N>
class Products {
 public:
  explicit Products(const float* matrix) : matrix_(matrix) {}

  BATCH_RL_INLINE void Push(float* out, const float* x, Mask nonzero) {
    if constexpr (kSkipEveryZero) {
      AddRows<N>(out, nonzero, [&](size_t c) { return x[c]; }, [&](size_t c) { return matrix_ + c * N; });
    } else {
      outs_[count_] = out, xs_[count_] = x, channels_ |= nonzero;
      if (++count_ == kHeight) Flush();
    }
  }

  void Flush() {
    if constexpr (kSkipEveryZero) return;
    WithConstant<kHeight>(count_, [&](auto height) { Multiply<height.value>(); });
    count_ = 0, channels_ = 0;
  }

 private:
  static constexpr int kVecs = Block<N>::kVecs, kHeight = Block<N>::kHeight;

  template <int kCount>
  void Multiply() const {
    for (int column = 0; column < N; column += kVecs * kLanes) {
      // Starting from zero lets the products run while the outputs are still on their way.
      Vec sums[kCount][kVecs] = {};
      for (Mask left = channels_; left;) {
        const size_t c = Pop(left);
        const float* row = Pinned(matrix_ + c * N + column);
        Vec weights[kVecs];
        for (int i = 0; i < kVecs; ++i) weights[i] = Pinned(Load(row + i * kLanes));
        for (int j = 0; j < kCount; ++j) {
          for (int i = 0; i < kVecs; ++i) sums[j][i] += xs_[j][c] * weights[i];
        }
      }
      for (int j = 0; j < kCount; ++j) AddVecs<kVecs>(outs_[j] + column, sums[j]);
    }
  }

  const float* matrix_;
  float* outs_[kHeight];
  const float* xs_[kHeight];
  Mask channels_ = 0;
  int count_ = 0;
};

// A queue of matrix[c][0:N] += x[c] * y[0:N], for c below kIn.
template <int kIn, int N>
class OuterProducts {
 public:
  explicit OuterProducts(float* matrix) : matrix_(matrix) {}

  BATCH_RL_INLINE void Push(const float* x, Mask nonzero, const float* y) {
    // The dense layer's pass has pushed the tape out of the caches.
    for (int i = 0; i < kIn; i += kLineFloats) __builtin_prefetch(x + i);
    for (int i = 0; i < N; i += kLineFloats) __builtin_prefetch(y + i);
    xs_[count_] = x, ys_[count_] = y, channels_ |= nonzero;
    for (int i = 0; kSkipEveryZero && i < kIn / 8; ++i) nonzero_[i][count_] = nonzero >> 8 * i;
    if (++count_ == kDepth) Flush();
  }

  void Flush() {
    while (channels_) {
      if constexpr (kSkipEveryZero) {
        AddChannel(Pop(channels_));
      } else {
        WithConstant<kHeight>(std::min(__builtin_popcountll(channels_), int{kHeight}),
                              [&](auto height) { Multiply<height.value>(); });
      }
    }
    count_ = 0;
  }

 private:
  static constexpr int kVecs = Block<N>::kVecs, kHeight = Block<N>::kHeight;
  static constexpr int kDepth = 32;  // pairs that stay in L1 beside the matrix

  BATCH_RL_INLINE void AddChannel(size_t c) {
    static_assert(!kSkipEveryZero || kDepth == kBytes);
    const Mask queued = (Mask{1} << count_) - 1;
    const Mask pairs = NonzeroBytes(LoadBytes(nonzero_[c / 8]) & uint8_t(1 << c % 8)) & queued;
    AddRows<N>(matrix_ + c * N, pairs, [&](size_t k) { return xs_[k][c]; }, [&](size_t k) { return ys_[k]; });
  }

  // Takes the next kCount channels.
  template <int kCount>
  void Multiply() {
    size_t channels[kCount];
    for (int j = 0; j < kCount; ++j) channels[j] = Pop(channels_);
    for (int column = 0; column < N; column += kVecs * kLanes) {
      Vec sums[kCount][kVecs] = {};
      for (int k = 0; k < count_; ++k) {
        Vec y[kVecs];
        for (int i = 0; i < kVecs; ++i) y[i] = Pinned(Load(ys_[k] + column + i * kLanes));
        for (int j = 0; j < kCount; ++j) {
          for (int i = 0; i < kVecs; ++i) sums[j][i] += xs_[k][channels[j]] * y[i];
        }
      }
      for (int j = 0; j < kCount; ++j) AddVecs<kVecs>(matrix_ + channels[j] * N + column, sums[j]);
    }
  }

  float* matrix_;
  const float *xs_[kDepth], *ys_[kDepth];
  uint8_t nonzero_[kIn / 8][kDepth] = {};  // [byte of the set of channels][pair]
  Mask channels_ = 0;
  int count_ = 0;
};

}  // namespace
}  // namespace batch_rl
