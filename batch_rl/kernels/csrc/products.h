// Matrix products over scattered vectors, blocked for registers.
// Several vectors share each load of a matrix row, so a channel is skipped only if all of them lack it.
// That measured faster than skipping every zero, which pays a mispredicted branch per vector.
#pragma once

#include "simd.h"

namespace batch_rl {
namespace {

// A block of sums that fits the registers: up to kHeight rows of kVecs vectors, for outputs N wide.
template <int N>
struct Block {
  static constexpr int kVecs = kLanes == 16 ? N / kLanes : 2;
  static constexpr int kHeight = kLanes == 16 && kVecs == 2 ? 8 : kLanes == 4 ? 4 : 6;
};

// A queue of out[0:N] += x . matrix. The outputs must be distinct.
template <int N>
class Products {
 public:
  explicit Products(const float* matrix) : matrix_(matrix) {}

  BATCH_RL_INLINE void Push(float* out, const float* x, Mask nonzero) {
    outs_[count_] = out, xs_[count_] = x, channels_ |= nonzero;
    if (++count_ == kHeight) Flush();
  }

  void Flush() {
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
    if (++count_ == kDepth) Flush();
  }

  void Flush() {
    while (channels_) {
      WithConstant<kHeight>(std::min(__builtin_popcountll(channels_), int{kHeight}),
                            [&](auto height) { Multiply<height.value>(); });
    }
    count_ = 0;
  }

 private:
  static constexpr int kVecs = Block<N>::kVecs, kHeight = Block<N>::kHeight;
  static constexpr int kDepth = 32;  // pairs that stay in L1 beside the matrix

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
  Mask channels_ = 0;
  int count_ = 0;
};

}  // namespace
}  // namespace batch_rl
