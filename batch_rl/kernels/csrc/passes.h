// The forward and backward pass of the whole torso: their memory, and their division into tasks.
// Tasks depend on shapes alone and never share a sum, so no result depends on the number of threads.
#pragma once

#include "conv.h"
#include "dense.h"
#include "dense_backward.h"
#include "pixels.h"

namespace batch_rl {
namespace {

constexpr float kPixelScale = 1.0f / 255;  // folded into the first kernel

template <typename Memory, typename Call>
size_t Measure(const Call& call) {
  Arena arena;
  Memory{arena, call};
  return arena.bytes();
}

struct ForwardMemory {
  static constexpr int kDenseParts = 8, kReferenceParts = 4;

  ForwardMemory(Arena& arena, const ForwardCall& call)
      : borrowed(call.tape), tape(call.tape ? borrowed : arena, call.plan, call.batch) {
    const Plan& plan = call.plan;
    image = arena.Take<uint8_t>(plan.planes * plan.height * plan.width);
    first_kernel = arena.Take<float>(plan.links[0].taps * Conv<0>::kTapSize);
    for (int i = 0; i < kLayers; ++i) sums[i] = arena.Take<float>(plan.positions(i + 1) * kChannels[i + 1]);
    for (int i = 0; i < kDenseParts; ++i) {
      dense_sums[i] = arena.Take<float>(size_t(call.batch + 1) * kFeatures);
      dense_rows[i] = arena.Take<int>(2 * (call.batch + 1));
    }
  }

  Arena borrowed;
  Tape tape;
  uint8_t* image;  // the reference
  float* first_kernel;
  float* sums[kLayers];
  float* dense_sums[kDenseParts];
  int* dense_rows[kDenseParts];
};

template <int kLayer>
void ForwardReference(const ForwardCall& call, const ForwardMemory& memory, Team& team) {
  const Conv<kLayer> conv(call.plan, memory.tape);
  const Level& out = memory.tape.levels[kLayer + 1];
  out.ActivateAll(kReference);
  team.For(memory.kReferenceParts, [&](int part) {
    conv.ForwardReference(Range(out.positions, memory.kReferenceParts, part),
                          kLayer ? call.kernels[kLayer] : memory.first_kernel, call.biases[kLayer],
                          memory.sums[kLayer]);
  });
}

// Lays out the first kernel by cells. Returns the Poison of all three kernels, since a weight that
// meets only zeros is never read.
inline float PrepareKernels(const ForwardCall& call, float* first_kernel) {
  constexpr int kOut = kChannels[1];
  float* to = first_kernel;
  for (const int row : call.plan.first_kernel_row) {
    for (int i = 0; i < kOut; i += kLanes) {
      Store(to + i, row < 0 ? Vec{} : Load(call.kernels[0] + row * kOut + i) * kPixelScale);
    }
    to += kOut;
  }
  return Poison(first_kernel, to - first_kernel) +
         Poison(call.kernels[1], call.plan.links[1].taps * Conv<1>::kTapSize) +
         Poison(call.kernels[2], call.plan.links[2].taps * Conv<2>::kTapSize);
}

void Forward(const ForwardCall& call, Team& team) {
  Scratch scratch(Measure<ForwardMemory>(call));
  Arena arena = scratch.arena();
  const ForwardMemory memory(arena, call);
  const Plan& plan = call.plan;
  const Level* levels = memory.tape.levels;
  const int image_size = plan.planes * plan.height * plan.width;
  const bool single = call.batch == 1;  // then the image is its own reference

  float poison = 0;
  team.For(2, [&](int task) {
    if (task == 0) {
      if (!single) Vote(call.images, call.batch, image_size, memory.image);
      ReadReference(plan, single ? call.images : memory.image, levels[0]);
    } else {
      poison = PrepareKernels(call, memory.first_kernel);
    }
  });
  ForwardReference<0>(call, memory, team);
  ForwardReference<1>(call, memory, team);
  ForwardReference<2>(call, memory, team);

  if (single) {
    for (int i = 0; i <= kLayers; ++i) levels[i].DeactivateAll(1);
  } else {
    team.For(call.batch, [&](int n) {
      ReadSample(plan, call.images + size_t(n) * image_size, memory.image, levels[0], n + 1);
      Conv<0>(plan, memory.tape).ForwardSample(n + 1, memory.first_kernel, memory.sums[0]);
      Conv<1>(plan, memory.tape).ForwardSample(n + 1, call.kernels[1], memory.sums[1]);
      Conv<2>(plan, memory.tape).ForwardSample(n + 1, call.kernels[2], memory.sums[2]);
    });
  }

  const Level& last = levels[kLayers];
  team.For(memory.kDenseParts, [&](int part) {
    const Range range(last.positions, memory.kDenseParts, part);
    float* sums = memory.dense_sums[part];
    if (single) return DenseForwardReference(range, last, call.kernels[kLayers], sums + kFeatures);
    DenseForward(range, last, call.kernels[kLayers], sums, memory.dense_rows[part]);
  });
  team.For(call.batch, [&](int n) {
    for (int i = 0; i < kFeatures; i += kLanes) {
      Vec sum = Load(call.biases[kLayers] + i) + poison;
      for (const float* sums : memory.dense_sums) sum += Load(sums + size_t(n + 1) * kFeatures + i);
      Store(call.features + size_t(n) * kFeatures + i, Relu(sum));
    }
  });
}

struct BackwardMemory {
  static constexpr int kDenseParts = 24, kGateParts = 8;

  BackwardMemory(Arena& arena, const BackwardCall& call) {
    const Plan& plan = call.plan;
    output_deltas = {arena.Take<float>(size_t(call.batch) * kFeatures), size_t(call.batch)};
    first_gradient = arena.Take<float>(plan.links[0].taps * Conv<0>::kTapSize);
    for (int i = 1; i <= kLayers; ++i)
      deltas[i] = Level(arena, call.batch + 1, plan.positions(i), kChannels[i]);
    for (int i = 1; i < kLayers; ++i) {
      transposed[i] = arena.Take<float>(plan.links[i].taps * kChannels[i] * kChannels[i + 1]);
    }
    for (int i = 0; i < kDenseParts; ++i) {
      dense[i] = DenseBackwardMemory(arena, call.batch, CeilDiv(plan.positions(kLayers), kDenseParts));
    }
  }

  OutputDeltas output_deltas;
  float* first_gradient;
  Level deltas[kLayers + 1];
  float* transposed[kLayers];
  DenseBackwardMemory dense[kDenseParts];
};

inline void BackwardDense(const BackwardCall& call, const Tape& tape, const BackwardMemory& memory,
                          Team& team) {
  float* bias_gradient = call.bias_gradients[kLayers];
  Zero<kFeatures>(bias_gradient);
  for (size_t n = 0; n < size_t(call.batch); ++n) {
    for (size_t i = 0; i < kFeatures; i += kLanes) {
      const Mask firing = NonzeroLanes(Load(call.features + n * kFeatures + i));
      const Vec delta = Select(firing, Load(call.cotangent + n * kFeatures + i));
      Store(memory.output_deltas.at(n, i), delta);
      Store(bias_gradient + i, Load(bias_gradient + i) + delta);
    }
  }

  const auto backward = call.rule == Rule::kGradient  ? DenseBackward<Rule::kGradient>::Run
                        : call.rule == Rule::kAdam    ? DenseBackward<Rule::kAdam>::Run
                        : call.rule == Rule::kRmsProp ? DenseBackward<Rule::kRmsProp>::Run
                                                      : DenseBackward<Rule::kCenteredRmsProp>::Run;
  const Level& in = tape.levels[kLayers];
  float poisons[memory.kDenseParts];
  // The two transposes ride along, to fill the time while the last part finishes.
  team.For(memory.kDenseParts + 2, [&](int part) {
    if (part < memory.kDenseParts) {
      poisons[part] = backward(Range(in.positions, memory.kDenseParts, part), call, in, memory.output_deltas,
                               memory.deltas[kLayers], memory.dense[part]);
    } else if (part == memory.kDenseParts) {
      Conv<2>(call.plan, tape).Transpose(call.kernels[2], memory.transposed[2]);
    } else {
      Conv<1>(call.plan, tape).Transpose(call.kernels[1], memory.transposed[1]);
    }
  });
  // The forward pass skips rows of the kernel, so a non-finite weight is reported from here.
  for (const float poison : poisons) bias_gradient[0] += poison;
}

template <int kLayer>
void BackwardConv(const BackwardCall& call, const Tape& tape, const BackwardMemory& memory, Team& team) {
  const Conv<kLayer> conv(call.plan, tape);
  const Level &deltas = memory.deltas[kLayer + 1], &below = memory.deltas[kLayer];
  conv.BiasGradient(deltas, call.bias_gradients[kLayer]);
  if constexpr (kLayer == 0) {
    team.For(conv.taps(), [&](int tap) { conv.KernelGradient(tap, deltas, memory.first_gradient); });
  } else {
    team.For(conv.taps() + below.rows, [&](int task) {
      if (task < conv.taps()) return conv.KernelGradient(task, deltas, call.kernel_results[kLayer]);
      conv.InputGradient(task - conv.taps(), memory.transposed[kLayer], deltas, below);
    });
    team.For(memory.kGateParts, [&](int part) {
      conv.GateInputGradients(Range(below.positions, memory.kGateParts, part), below);
    });
  }
}

void Backward(const BackwardCall& call, Team& team) {
  Scratch scratch(Measure<BackwardMemory>(call));
  Arena arena = scratch.arena(), borrowed(call.tape);
  const BackwardMemory memory(arena, call);
  const Tape tape(borrowed, call.plan, call.batch);
  BackwardDense(call, tape, memory, team);
  BackwardConv<2>(call, tape, memory, team);
  BackwardConv<1>(call, tape, memory, team);
  BackwardConv<0>(call, tape, memory, team);

  constexpr int kOut = kChannels[1];
  const float* from = memory.first_gradient;
  for (const int row : call.plan.first_kernel_row) {
    for (int i = 0; i < kOut && row >= 0; i += kLanes) {
      Store(call.kernel_results[0] + row * kOut + i, Load(from + i) * kPixelScale);
    }
    from += kOut;
  }
}

}  // namespace
}  // namespace batch_rl
