// What the handlers pass to the kernels, whichever instruction set those were compiled for.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "memory.h"
#include "plan.h"
#include "team.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace batch_rl {

// Row 0 of a level is the reference, and row n + 1 is sample n.
constexpr int kReference = 0;

// Values of shape [row][position][channel]. Only a row's active positions hold anything. Samples that
// see the same pixels from a position are twins there, and only the first of them, their leader, is computed.
struct Level {
  Level() = default;
  Level(Arena& arena, int rows, int positions, int channels)
      : rows(rows), positions(positions), channels(channels), words(CeilDiv(positions, 64)) {
    values_ = arena.Take<float>(Index(rows, 0) * channels);
    nonzero_ = arena.Take<Mask>(Index(rows, 0));
    firing_ = arena.Take<Mask>(Index(rows, 0));
    active_ = arena.Take<Mask>(size_t(rows) * words);
    behind_ = arena.Take<uint8_t>(Index(rows, 0));
  }

  float* values(int row, int position) const { return values_ + Index(row, position) * channels; }
  // The channels whose value is not zero.
  Mask& nonzero(int row, int position) const { return nonzero_[Index(row, position)]; }
  // The channels that ReLU let through.
  Mask& firing(int row, int position) const { return firing_[Index(row, position)]; }
  // The positions where a sample may differ from the reference; for the reference, all of them.
  Mask* active(int row) const { return active_ + size_t(row) * words; }
  bool IsActive(int row, int position) const { return active(row)[position / 64] >> position % 64 & 1; }
  void Activate(int row, int position) const {
    active(row)[position / 64] |= Mask{1} << position % 64;
    behind(row, position) = 0;
  }
  void DeactivateAll(int row) const {
    std::fill_n(&behind(row, 0), positions, 1);
    std::fill_n(active(row), words, 0);
  }
  void ActivateAll(int row) const {
    std::fill_n(&behind(row, 0), positions, 0);
    std::fill_n(active(row), words, ~Mask{0});
    active(row)[words - 1] >>= words * 64 - positions;
  }

  // How many rows an active sample lies behind its leader. It is not 0 for an inactive one.
  uint8_t& behind(int row, int position) const { return behind_[Index(row, position)]; }
  bool Leads(int row, int position) const { return !behind(row, position); }
  int Leader(int row, int position) const { return row - behind(row, position); }

  int rows = 0, positions = 0, channels = 0, words = 0;

 private:
  size_t Index(int row, int position) const { return size_t(row) * positions + position; }

  float* values_ = nullptr;
  Mask *nonzero_ = nullptr, *firing_ = nullptr, *active_ = nullptr;
  uint8_t* behind_ = nullptr;
};

// What layer normalisation keeps of a level's sums: each position's channels with mean 0 and variance 1, and
// the factor that gave them that variance.
struct Standardized {
  Standardized() = default;
  Standardized(Arena& arena, const Level& level) : positions_(level.positions), channels_(level.channels) {
    values_ = arena.Take<float>(size_t(level.rows) * positions_ * channels_);
    factors_ = arena.Take<float>(size_t(level.rows) * positions_);
  }
  float* values(size_t row, int position) const {
    return values_ + (row * positions_ + position) * channels_;
  }
  float& factor(size_t row, int position) const { return factors_[row * positions_ + position]; }

 private:
  int positions_ = 0, channels_ = 0;
  float *values_ = nullptr, *factors_ = nullptr;
};

// The normalisations' parameters are one array: for each convolution in turn, its scales and then its
// offsets.
constexpr int NormStart(int layer) { return layer ? NormStart(layer - 1) + 2 * kChannels[layer] : 0; }
constexpr int kNormSize = NormStart(kLayers);

// What the forward pass leaves for the backward pass. A sample's values are its differences from
// the reference, except in the last level, which holds the activations themselves.
struct Tape {
  Tape(Arena& arena, const Plan& plan, int batch) {
    for (int i = 0; i <= kLayers; ++i) levels[i] = Level(arena, batch + 1, plan.positions(i), kChannels[i]);
    for (int i = 1; i <= kLayers && plan.normalized; ++i) standardized[i] = Standardized(arena, levels[i]);
  }
  Level levels[kLayers + 1];
  Standardized standardized[kLayers + 1];
};

// What acting keeps from one step to the next. Here a row is an image, its values are its activations, and
// its active positions are those that have changed.
struct Memo {
  Memo(Arena& arena, const Plan& plan, int batch) : home(arena.Take<void*>(1)), tape(arena, plan, batch - 1) {
    images = arena.Take<uint8_t>(size_t(batch) * plan.planes * plan.height * plan.width);
    first_kernel = arena.Take<float>(plan.links[0].taps * kChannels[0] * kChannels[1]);
    poison = arena.Take<float>(1);
    shares = arena.Take<float>(size_t(batch) * plan.positions(kLayers) * kFeatures);
  }
  void** home;  // the address at which it was filled
  Tape tape;
  uint8_t* images;
  float *first_kernel, *poison;  // from PrepareKernels
  float* shares;                 // [image][position][kFeatures]: of the dense layer's sums
};

// An optimiser's step. The plain gradient is the step "replace the weight by its gradient".
enum class Rule : int32_t { kGradient, kAdam, kRmsProp, kCenteredRmsProp };

// With m and v the running means of g and g^2:
//   Adam:    w -= rate * m / (sqrt(v * correction) + eps) + shrink * w, where `rate` holds m's bias
//   correction RMSProp: w -= rate * g / sqrt(v - m^2 + eps), without m unless centred
struct Settings {
  float rate, eps, correction, m_decay, m_gain, v_decay, v_gain, shrink;
};

// Parameters are in Flax's layout; the dense layer's come last. If its kernel is null there is no such layer,
// and the features are the last convolution's activations, [batch][position][channel].
struct ForwardCall {
  const Plan& plan;
  int batch;
  const uint8_t* images;  // [batch][plane][y][x]
  size_t stride;          // from one image to the next
  const float* kernels[kLayers + 1];
  const float* biases[kLayers + 1];
  const float* norms;  // null if the plan has none
  // [batch][kFeatures]. With normalisation these are the sums, and the caller does the rest.
  float* features;
  void* tape;  // null if no backward pass follows
};

struct ActCall : ForwardCall {
  void* memo;
  bool fresh;  // the memo is empty, or was made with other weights
};

struct BackwardCall {
  const Plan& plan;
  int batch;
  void* tape;  // only read
  const float* features;
  const float* cotangent;  // of the features
  const float* kernels[kLayers + 1];
  float* kernel_results[kLayers + 1];  // gradients; for the dense layer, whatever `rule` makes
  float* bias_gradients[kLayers + 1];
  const float* norms;
  float* norm_gradients;
  Rule rule;
  Settings settings;
  float *m, *v;   // of the dense kernel, updated in place
  uint8_t* idle;  // per row of the dense kernel, updated in place; null if no row may be skipped
};

// An array of weights, with its moments and its gradient. `m` is null if the rule has none.
struct Parameter {
  float *weights, *v, *m;
  int64_t size;
  const float* gradient;
};

struct StepCall {
  Rule rule;
  Settings settings;
  const Parameter* parameters;
  int count;
};

// A step with no gradient often leaves a row's weights as they are, and only shrinks its moments. Such
// steps are counted and not taken, and the moments catch up when the row is next needed. A row's count is
// kBusy if its next step must be taken, and otherwise kRested plus the steps that it owes.
constexpr uint8_t kBusy = 0, kRested = 1, kMostIdle = 255;

struct Kernels {
  const char* name;
  void (*forward)(const ForwardCall&, Team&);
  void (*act)(const ActCall&, Team&);
  void (*backward)(const BackwardCall&, Team&);
  void (*step)(const StepCall&, Team&);
  void (*catch_up)(float* moment, float decay, const uint8_t* idle, size_t rows);
};

extern const Kernels kPortable;
#if defined(__x86_64__)
extern const Kernels kAvx2, kAvx512;
#endif

}  // namespace batch_rl
