// Pools two screens and shrinks the result, redoing only the parts that have changed. ../screens.py is the
// other side. The build forbids fused multiply-adds here, since they would change the rounding.
#include <algorithm>
#include <cstring>

#include "export.h"

namespace {

// A set of a row's chunks of kChunk pixels. The last member stands for all the rest of a longer row.
using Chunks = uint32_t;
constexpr int64_t kChunk = 16, kLastChunk = 31;

// Which source pixels make each output pixel along one axis. Taps that are not needed weigh zero.
struct Taps {
  int64_t count;
  const int32_t* source;  // [tap][output]
  const float* weight;    // [tap][output]
};

// The caller owns all of this memory.
struct Screens {
  int64_t height, width, out_height, out_width;
  Taps down, across;
  const int16_t* palette;  // [256]: the grey of each colour, or -1 if it is not known yet
  uint8_t* colours;        // [2][height][width]: the two screens
  uint8_t* greys;          // [2][height][width]
  uint8_t* stale;          // [2][height]: the row's greys do not follow from its colours
  Chunks* changed;         // [height]: where either screen's row has changed since the last frame
  uint8_t* pooled;         // [width]
  float* narrowed;         // [height][out_width]: the pooled rows, shrunk across
  float* sums;             // [out_width]
  uint8_t* frame;          // [out_height][out_width]
};

// Redoes the row's outputs from `begin` up to `end`.
void Narrow(const Screens& s, int64_t y, int64_t begin, int64_t end) {
  const uint8_t* __restrict pooled = s.pooled;
  float* __restrict sums = s.narrowed + y * s.out_width;
  std::fill(sums + begin, sums + end, 0.0f);
  for (int64_t tap = 0; tap < s.across.count; ++tap) {
    const int32_t* source = s.across.source + tap * s.out_width;
    const float* weight = s.across.weight + tap * s.out_width;
    for (int64_t x = begin; x < end; ++x) sums[x] += pooled[source[x]] * weight[x];
  }
}

void NarrowChanges(const Screens& s, int64_t y) {
  const uint8_t *first = s.greys + y * s.width, *second = first + s.height * s.width;
  uint8_t* __restrict pooled = s.pooled;
  for (int64_t x = 0; x < s.width; ++x) pooled[x] = std::max(first[x], second[x]);
  for (uint64_t left = s.changed[y]; left;) {  // A run of neighbouring chunks at a time.
    const int64_t begin = __builtin_ctzll(left), end = begin + __builtin_ctzll(~(left >> begin));
    const int64_t last_output = end > kLastChunk ? s.out_width : end * kChunk * s.out_width / s.width;
    const int64_t first_output = std::min(begin * kChunk * s.out_width / s.width, s.out_width);
    Narrow(s, y, first_output, std::min(last_output + 1, s.out_width));
    left &= ~uint64_t{0} << end;
  }
}

void FinishRow(const Screens& s, int64_t y) {
  const int64_t out_width = s.out_width;
  float* __restrict sums = s.sums;
  std::fill_n(sums, out_width, 0.0f);
  for (int64_t at = y; at < s.down.count * s.out_height; at += s.out_height) {
    const float *row = s.narrowed + s.down.source[at] * out_width, weight = s.down.weight[at];
    for (int64_t x = 0; x < out_width; ++x) sums[x] += row[x] * weight;
  }
  // Floats of this size are whole numbers, so adding it rounds half to even.
  constexpr float kRounder = 1 << 23;
  uint8_t* __restrict out = s.frame + y * out_width;
  for (int64_t x = 0; x < out_width; ++x) out[x] = int32_t(sums[x] + kRounder - kRounder);
}

}  // namespace

// Makes `shown`, which is [height][width] colours, the first or the second screen. Returns 0 if it has a
// colour whose grey is not known.
BATCH_RL_EXPORT int64_t take_screen(const Screens* screens, const uint8_t* shown, int64_t which) {
  const Screens s = *screens;
  for (int64_t y = 0; y < s.height; ++y, shown += s.width) {
    const int64_t row = which * s.height + y;
    uint8_t *colours = s.colours + row * s.width, *greys = s.greys + row * s.width;
    if (!s.stale[row] && !std::memcmp(shown, colours, s.width)) continue;
    int signs = 0;
    for (int64_t begin = 0; begin < s.width; begin += kChunk) {
      const int64_t end = std::min(begin + kChunk, s.width);
      if (!s.stale[row] && end - begin == kChunk && !std::memcmp(shown + begin, colours + begin, kChunk))
        continue;
      for (int64_t x = begin; x < end; ++x) {
        const int grey = s.palette[shown[x]];
        greys[x] = grey, signs |= grey;
      }
      s.changed[y] |= Chunks{1} << std::min(begin / kChunk, kLastChunk);
    }
    std::memcpy(colours, shown, s.width);
    s.stale[row] = signs < 0;
    if (signs < 0) return 0;
  }
  return 1;
}

// Brings `frame` up to date.
BATCH_RL_EXPORT int64_t shrink_screens(const Screens* screens) {
  const Screens s = *screens;
  for (int64_t y = 0; y < s.height; ++y) {
    if (s.changed[y]) NarrowChanges(s, y);
  }
  for (int64_t y = 0; y < s.out_height; ++y) {
    Chunks changed = 0;
    for (int64_t tap = 0; tap < s.down.count; ++tap)
      changed |= s.changed[s.down.source[tap * s.out_height + y]];
    if (changed) FinishRow(s, y);
  }
  std::fill_n(s.changed, s.height, 0);
  return 0;
}
