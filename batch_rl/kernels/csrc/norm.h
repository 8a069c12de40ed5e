// Layer normalisation over the channels of one position, as Flax's LayerNorm does it.
// Equal sums give equal results, so the reference and twins work as they do without it.
#pragma once

#include "simd.h"

namespace batch_rl {
namespace {

template <int kLayer>
class Norm {
 public:
  static constexpr int kSize = kChannels[kLayer + 1];

  // Without `norms`, both passes do nothing.
  Norm(const float* norms, const Tape& tape)
      : scales_(norms ? norms + NormStart(kLayer) : nullptr), kept_(tape.standardized[kLayer + 1]) {}

  explicit operator bool() const { return scales_; }

  // Returns where the values before ReLU are: in `out`, which may be `sums`, or without normalisation in
  // `sums`.
  BATCH_RL_INLINE const float* Forward(int row, int position, const float* sums, float* out) const {
    if (!scales_) return sums;
    Vec x[kVecs], total = {}, squares = {};
    for (int i = 0; i < kVecs; ++i) total += x[i] = Load(sums + i * kLanes);
    const float mean = SumLanes(total) / kSize;
    for (Vec& value : x) value -= mean, squares += value * value;
    const float factor = kept_.factor(row, position) = 1 / std::sqrt(SumLanes(squares) / kSize + kEpsilon);
    for (int i = 0; i < kSize; i += kLanes) {
      const Vec standard = x[i / kLanes] * factor;
      Store(kept_.values(row, position) + i, standard);
      Store(out + i, standard * Load(scales_ + i) + Load(scales_ + kSize + i));
    }
    return out;
  }

  // Turns the gradient of the results into that of the sums, in place, and adds to `gradients` [kNormSize].
  BATCH_RL_INLINE void Backward(int row, int position, float* deltas, float* gradients) const {
    if (!scales_) return;
    float* const own = gradients + NormStart(kLayer);
    Vec standard[kVecs], scaled[kVecs], total = {}, along = {};
    for (int i = 0, j = 0; j < kVecs; ++j, i += kLanes) {
      const Vec delta = Load(deltas + i);
      standard[j] = Load(kept_.values(row, position) + i);
      Store(own + i, Load(own + i) + delta * standard[j]);
      Store(own + kSize + i, Load(own + kSize + i) + delta);
      total += scaled[j] = delta * Load(scales_ + i);
      along += scaled[j] * standard[j];
    }
    const float mean = SumLanes(total) / kSize, slope = SumLanes(along) / kSize;
    const float factor = kept_.factor(row, position);
    for (int j = 0; j < kVecs; ++j)
      Store(deltas + j * kLanes, factor * (scaled[j] - mean - standard[j] * slope));
  }

 private:
  static constexpr int kVecs = kSize / kLanes;
  static constexpr float kEpsilon = 1e-6f;

  const float* scales_;  // The offsets follow them.
  const Standardized kept_;
};

}  // namespace
}  // namespace batch_rl
