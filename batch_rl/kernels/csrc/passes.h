// The forward and backward pass of the whole torso: their memory, and their division into tasks.
// Tasks depend on shapes alone and never share a sum, so no result depends on the number of threads.
#pragma once

#include "conv.h"
#include "dense.h"
#include "dense_backward.h"
#include "pixels.h"
#include "twins.h"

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
  static constexpr int kDenseParts = 8, kReferenceParts = 4, kCellParts = 8;

  ForwardMemory(Arena& arena, const ForwardCall& call)
      : borrowed(call.tape), tape(call.tape ? borrowed : arena, call.plan, call.batch) {
    const Plan& plan = call.plan;
    image = arena.Take<uint8_t>(plan.planes * plan.height * plan.width);
    first_kernel = arena.Take<float>(plan.links[0].taps * Conv<0>::kTapSize);
    for (int i = 0; i < kLayers; ++i) sums[i] = arena.Take<float>(plan.positions(i + 1) * kChannels[i + 1]);
    groups = call.batch > 1 ? CeilDiv(call.batch, kGroup) : 0;
    for (int i = 0; i <= kLayers; ++i) likeness[i] = arena.Take<Likeness>(size_t(groups) * plan.positions(i));
    for (DenseForwardMemory& part : dense) part = DenseForwardMemory(arena, call.batch);
  }

  Likeness* Alike(int level, int group) const {
    return likeness[level] + size_t(group) * tape.levels[level].positions;
  }

  Arena borrowed;
  Tape tape;
  uint8_t* image;  // the reference
  float* first_kernel;
  float* sums[kLayers];
  int groups;  // in which twins are sought
  Likeness* likeness[kLayers + 1];
  DenseForwardMemory dense[kDenseParts];
};

template <int kLayer>
void ForwardConv(const ForwardCall& call, const ForwardMemory& memory, Team& team) {
  const Conv<kLayer> conv(call.plan, memory.tape, call.norms);
  const Level& out = memory.tape.levels[kLayer + 1];
  const float* kernel = kLayer ? call.kernels[kLayer] : memory.first_kernel;
  out.ActivateAll(kReference);
  team.For(memory.kReferenceParts + memory.groups, [&](int task) {
    if (const int group = task - memory.kReferenceParts; group >= 0) {
      return SpreadLikeness(call.plan.links[kLayer], memory.Alike(kLayer, group),
                            memory.Alike(kLayer + 1, group), out, 1 + group * kGroup);
    }
    conv.ForwardWhole(kReference, Range(out.positions, memory.kReferenceParts, task), kernel,
                      call.biases[kLayer], memory.sums[kLayer]);
  });
  if (call.batch == 1) return out.DeactivateAll(1);
  team.For(call.batch, [&](int n) { conv.ForwardSample(n + 1, kernel, memory.sums[kLayer]); });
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
      if (!single) Vote(call.images, call.batch, image_size, call.stride, memory.image);
      ReadWhole(plan, single ? call.images : memory.image, nullptr, levels[0], kReference);
    } else {
      poison = PrepareKernels(call, memory.first_kernel);
    }
  });
  if (single) {
    levels[0].DeactivateAll(1);
  } else {
    team.For(call.batch,
             [&](int n) { ReadSample(plan, call.images + n * call.stride, memory.image, levels[0], n + 1); });
    team.For(memory.groups * memory.kCellParts, [&](int task) {
      const int group = task / memory.kCellParts;
      CompareCells(Range(levels[0].positions, memory.kCellParts, task % memory.kCellParts), levels[0],
                   1 + group * kGroup, memory.Alike(0, group));
    });
  }
  ForwardConv<0>(call, memory, team);
  ForwardConv<1>(call, memory, team);
  ForwardConv<2>(call, memory, team);

  const Level& last = levels[kLayers];
  if (!call.kernels[kLayers]) {
    return team.For(call.batch, [&](int n) {
      CopyActivations(last, n + 1, poison, call.features + size_t(n) * last.positions * kDenseIn);
    });
  }
  team.For(memory.kDenseParts, [&](int part) {
    const Range range(last.positions, memory.kDenseParts, part);
    if (!single) return DenseForward(range, last, call.kernels[kLayers], memory.dense[part]);
    DenseStream stream(call.kernels[kLayers]);
    Zero<kFeatures>(memory.dense[part].sums);
    for (int p = range.begin; p < range.end; ++p) stream.Push(memory.dense[part].sums, last, kReference, p);
    stream.Flush();
  });
  team.For(call.batch, [&](int n) {
    for (int i = 0; i < kFeatures; i += kLanes) {
      Vec sum = Load(call.biases[kLayers] + i) + poison;
      for (const DenseForwardMemory& part : memory.dense) sum += Load(part.sums + size_t(n) * kFeatures + i);
      Store(call.features + size_t(n) * kFeatures + i, plan.normalized ? sum : Relu(sum));
    }
  });
}

struct BackwardMemory {
  static constexpr int kDenseParts = 24, kGateParts = 8;
  static_assert(kGateParts <= kDenseParts, "Gating adds to the dense parts' norm_gradients.");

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
  const bool has_dense = call.kernels[kLayers];
  for (size_t n = 0; has_dense && n < size_t(call.batch); ++n) {
    for (size_t i = 0; i < kFeatures; i += kLanes) {
      const Mask firing = call.norms ? ~Mask{0} : NonzeroLanes(Load(call.features + n * kFeatures + i));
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
  float poisons[BackwardMemory::kDenseParts] = {};
  // The two transposes ride along, to fill the time while the last part finishes.
  team.For(memory.kDenseParts + 2, [&](int part) {
    if (part < memory.kDenseParts) {
      const Range range(in.positions, memory.kDenseParts, part);
      const DenseBackwardMemory& own = memory.dense[part];
      if (!has_dense)
        return TakeCotangents(range, call, tape, memory.deltas[kLayers], own.lineup, own.norm_gradients);
      poisons[part] = backward(range, call, tape, memory.output_deltas, memory.deltas[kLayers], own);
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
      conv.GateInputGradients(Range(below.positions, memory.kGateParts, part), below,
                              Norm<kLayer - 1>(call.norms, tape), memory.dense[part].norm_gradients);
    });
  }
}

void Backward(const BackwardCall& call, Team& team) {
  Scratch scratch(Measure<BackwardMemory>(call));
  Arena arena = scratch.arena(), borrowed(call.tape);
  const BackwardMemory memory(arena, call);
  const Tape tape(borrowed, call.plan, call.batch);
  for (const DenseBackwardMemory& part : memory.dense) Zero<kNormSize>(part.norm_gradients);
  BackwardDense(call, tape, memory, team);
  BackwardConv<2>(call, tape, memory, team);
  BackwardConv<1>(call, tape, memory, team);
  BackwardConv<0>(call, tape, memory, team);
  if (call.norms) {
    Zero<kNormSize>(call.norm_gradients);
    for (const DenseBackwardMemory& part : memory.dense)
      Add<kNormSize>(call.norm_gradients, part.norm_gradients);
  }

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
