// Pools two screens and shrinks the result, redoing only the rows that have changed. ../screens.py is the
// other side. The build forbids fused multiply-adds here, since they would change the rounding.
#include <algorithm>
#include <cstring>

#include "export.h"

namespace {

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
  const uint8_t* shown;    // [height][width]: the emulator's newest screen, as colours
  uint8_t* colours;        // [2][height][width]: the two screens
  uint8_t* greys;          // [2][height][width]
  uint8_t* stale;          // [2][height]: the row's greys do not follow from its colours
  uint8_t* changed;        // [height]: either screen's row has changed since the last frame
  uint8_t* pooled;         // [width]
  float* narrowed;         // [height][out_width]: the pooled rows, shrunk across
  float* sums;             // [out_width]
  uint8_t* frame;          // [out_height][out_width]
};

void Narrow(const Screens& s, int64_t y) {
  const int64_t width = s.width, out_width = s.out_width;
  const uint8_t *first = s.greys + y * width, *second = first + s.height * width;
  uint8_t* __restrict pooled = s.pooled;
  for (int64_t x = 0; x < width; ++x) pooled[x] = std::max(first[x], second[x]);
  float* __restrict sums = s.narrowed + y * out_width;
  std::fill_n(sums, out_width, 0.0f);
  for (int64_t tap = 0; tap < s.across.count; ++tap) {
    const int32_t* source = s.across.source + tap * out_width;
    const float* weight = s.across.weight + tap * out_width;
    for (int64_t x = 0; x < out_width; ++x) sums[x] += pooled[source[x]] * weight[x];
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

// Makes `shown` the first or the second screen. Returns 0 if it has a colour whose grey is not known.
BATCH_RL_EXPORT int64_t take_screen(const Screens* screens, int64_t which) {
  const Screens s = *screens;
  for (int64_t y = 0; y < s.height; ++y) {
    const int64_t row = which * s.height + y;
    const uint8_t* shown = s.shown + y * s.width;
    if (!s.stale[row] && !std::memcmp(shown, s.colours + row * s.width, s.width)) continue;
    uint8_t* greys = s.greys + row * s.width;
    int signs = 0;
    for (int64_t x = 0; x < s.width; ++x) {
      const int grey = s.palette[shown[x]];
      greys[x] = grey, signs |= grey;
    }
    std::memcpy(s.colours + row * s.width, shown, s.width);
    s.changed[y] = true;
    s.stale[row] = signs < 0;
    if (signs < 0) return 0;
  }
  return 1;
}

// Brings `frame` up to date.
BATCH_RL_EXPORT int64_t shrink_screens(const Screens* screens) {
  const Screens s = *screens;
  for (int64_t y = 0; y < s.height; ++y) {
    if (s.changed[y]) Narrow(s, y);
  }
  for (int64_t y = 0; y < s.out_height; ++y) {
    bool changed = false;
    for (int64_t tap = 0; tap < s.down.count; ++tap)
      changed |= s.changed[s.down.source[tap * s.out_height + y]];
    if (changed) FinishRow(s, y);
  }
  std::fill_n(s.changed, s.height, false);
  return 0;
}
