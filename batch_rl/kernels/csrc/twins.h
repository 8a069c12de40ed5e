// Finds the samples that see the same pixels from a position: the same score, say, or the same bricks.
#pragma once

#include "simd.h"

namespace batch_rl {
namespace {

// Twins are sought within groups of this many samples, so that a set of them is one word.
constexpr int kGroup = 32;
using Samples = uint32_t;

// A group of samples at one position.
struct Likeness {
  Samples active;
  Samples alike[kGroup];  // per sample: those that equal it, itself included
};

// Fills `likeness` [position] for a range of level 0. The group begins at row `first`.
inline void CompareCells(Range range, const Level& level, int first, Likeness* likeness) {
  const int size = std::min(kGroup, level.rows - first);
  for (int p = range.begin; p < range.end; ++p) {
    Likeness& like = likeness[p];
    Mask nonzero[kGroup];
    like.active = 0;
    for (int n = 0; n < size; ++n) like.active |= Samples{level.IsActive(first + n, p)} << n;
    std::fill_n(like.alike, kGroup, ~like.active);
    ForEachMember(like.active, [&](int n) { nonzero[n] = level.nonzero(first + n, p); });
    for (Mask left = like.active; left;) {
      const int leader = Pop(left);
      Samples twins = Samples{1} << leader;
      ForEachMember(left, [&](int n) {
        if (nonzero[n] != nonzero[leader]) return;
        twins |= Samples{Equal<kChannels[0]>(level.values(first + n, p), level.values(first + leader, p))}
                 << n;
      });
      ForEachMember(twins, [&](int n) { like.alike[n] = twins; });
      left &= ~Mask{twins};
    }
  }
}

// An output is active if any of its inputs is, and samples are twins there if they are at all of its inputs.
inline void SpreadLikeness(const Links& links, const Likeness* inputs, Likeness* outputs, const Level& out,
                           int first) {
  for (int row = first; row < std::min(first + kGroup, out.rows); ++row) out.DeactivateAll(row);
  for (int p = 0; p < links.outputs; ++p) {
    Likeness like{};
    std::fill_n(like.alike, kGroup, ~Samples{0});
    for (int tap = 0; tap < links.taps; ++tap) {
      const int q = links.source[p * links.taps + tap];
      if (q < 0) continue;
      like.active |= inputs[q].active;
      for (int n = 0; n < kGroup; ++n) like.alike[n] &= inputs[q].alike[n];
    }
    outputs[p] = like;
    ForEachMember(like.active, [&](int n) {
      out.Activate(first + n, p);
      out.behind(first + n, p) = n - __builtin_ctz(like.alike[n]);
    });
  }
}

}  // namespace
}  // namespace batch_rl
