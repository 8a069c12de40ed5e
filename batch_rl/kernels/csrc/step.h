// An optimiser's step: its formulas, and a pass over all the parameters but the dense kernel.
#pragma once

#include "simd.h"

namespace batch_rl {
namespace {

// Applies a rule to the kLanes weights at `index`.
template <Rule kRule>
BATCH_RL_INLINE Vec Step(const Settings& s, Vec w, Vec g, float* ms, float* vs, size_t index) {
  if (kRule == Rule::kGradient) return g;
  const Vec v = s.v_decay * Load(vs + index) + s.v_gain * (g * g);
  if (kRule == Rule::kRmsProp) {
    Store(vs + index, v);
    return w - s.rate * g / Sqrt(v + s.eps);
  }
  // Loads before stores: the arrays tend to share their page offsets, which stalls a load behind a store.
  const Vec m = s.m_decay * Load(ms + index) + s.m_gain * g;
  Store(vs + index, v);
  Store(ms + index, m);
  if (kRule == Rule::kCenteredRmsProp) return w - s.rate * g / Sqrt(v - m * m + s.eps);
  return w - (s.rate * m / (Sqrt(v * s.correction) + s.eps) + s.shrink * w);
}

template <Rule kRule>
void StepRange(const Settings settings, const Parameter p, size_t begin, size_t end) {
  for (; begin + kLanes <= end; begin += kLanes) {
    const Vec stepped =
        Step<kRule>(settings, Load(p.weights + begin), Load(p.gradient + begin), p.m, p.v, begin);
    Store(p.weights + begin, stepped);
  }
  if (begin == end) return;
  // The last few weights take their step in a copy that fills a vector.
  float w[kLanes] = {}, g[kLanes] = {}, v[kLanes] = {}, m[kLanes] = {};
  const size_t bytes = (end - begin) * sizeof(float);
  const std::pair<float*, float*> copies[] = {{p.weights, w}, {p.v, v}, {p.m, m}};
  std::memcpy(g, p.gradient + begin, bytes);
  for (const auto& [array, copy] : copies) {
    if (array) std::memcpy(copy, array + begin, bytes);
  }
  Store(w, Step<kRule>(settings, Load(w), Load(g), m, v, 0));
  for (const auto& [array, copy] : copies) {
    if (array) std::memcpy(array + begin, copy, bytes);
  }
}

void StepParameters(const StepCall& call, Team& team) {
  constexpr int64_t kPiece = 8192;  // weights per task
  const auto step = call.rule == Rule::kAdam      ? StepRange<Rule::kAdam>
                    : call.rule == Rule::kRmsProp ? StepRange<Rule::kRmsProp>
                                                  : StepRange<Rule::kCenteredRmsProp>;
  const auto pieces = [](const Parameter& p) { return int((p.size + kPiece - 1) / kPiece); };
  int tasks = 0;
  for (int i = 0; i < call.count; ++i) tasks += pieces(call.parameters[i]);
  team.For(tasks, [&](int task) {
    const Parameter* p = call.parameters;
    while (task >= pieces(*p)) task -= pieces(*p++);
    step(call.settings, *p, task * kPiece, std::min(p->size, (task + 1) * kPiece));
  });
}

}  // namespace
}  // namespace batch_rl
