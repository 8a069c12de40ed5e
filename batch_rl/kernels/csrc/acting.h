// The forward pass for acting, which computes only what has changed since the last step.
// Whatever has changed is computed afresh and never updated, so the result does not depend on the past.
#pragma once

#include "passes.h"

namespace batch_rl {
namespace {

template <int kLayer>
void ActConv(const ActCall& call, const Memo& memo, Team& team) {
  const Conv<kLayer> conv(call.plan, memo.tape, call.norms);
  const Level& out = memo.tape.levels[kLayer + 1];
  const int parts = call.fresh ? CeilDiv(4, call.batch) : 1;
  team.For(call.batch * parts, [&](int task) {
    const int row = task / parts;
    conv.ForwardWhole(row, Range(out.positions, parts, task % parts),
                      kLayer ? call.kernels[kLayer] : memo.first_kernel, call.biases[kLayer],
                      out.values(row, 0));
  });
}

void Act(const ActCall& given, Team& team) {
  constexpr int kDenseParts = 8;
  ActCall call = given;
  const Plan& plan = call.plan;
  Arena arena(call.memo);
  const Memo memo(arena, plan, call.batch);
  call.fresh |= *memo.home != call.memo;  // A copy could be aligned differently, and so have another layout.
  *memo.home = call.memo;
  const size_t image_size = plan.planes * plan.height * plan.width;

  team.For(call.batch + call.fresh, [&](int row) {
    if (row == call.batch) {
      *memo.poison = PrepareKernels(call, memo.first_kernel);
      return;
    }
    const uint8_t* image = call.images + row * call.stride;
    uint8_t* previous = memo.images + row * image_size;
    ReadWhole(plan, image, call.fresh ? nullptr : previous, memo.tape.levels[0], row);
    std::memcpy(previous, image, image_size);
    Conv<0>(plan, memo.tape).Spread(row);
    Conv<1>(plan, memo.tape).Spread(row);
    Conv<2>(plan, memo.tape).Spread(row);
  });
  ActConv<0>(call, memo, team);
  ActConv<1>(call, memo, team);
  ActConv<2>(call, memo, team);

  const Level& last = memo.tape.levels[kLayers];
  const auto share = [&](size_t row, int p) { return memo.shares + (row * last.positions + p) * kFeatures; };
  team.For(kDenseParts, [&](int part) {
    const Range range(last.positions, kDenseParts, part);
    DenseStream stream(call.kernels[kLayers]);
    // Positions are outermost, so that the images share each trip to memory.
    for (int p = range.begin; p < range.end; ++p) {
      for (int row = 0; row < call.batch; ++row) {
        if (!last.IsActive(row, p)) continue;
        Zero<kFeatures>(share(row, p));
        stream.Push(share(row, p), last, row, p);
      }
    }
    stream.Flush();
  });
  team.For(call.batch, [&](int row) {
    float* features = call.features + size_t(row) * kFeatures;
    Copy<kFeatures>(features, call.biases[kLayers]);
    for (int p = 0; p < last.positions; ++p) Add<kFeatures>(features, share(row, p));
    for (int i = 0; i < kFeatures; i += kLanes) {
      const Vec sum = Load(features + i) + *memo.poison;
      Store(features + i, plan.normalized ? sum : Relu(sum));
    }
  });
}

}  // namespace
}  // namespace batch_rl
