// Moves the stack of frames to the last axis. ../stacks.py is the other side.
#include "export.h"

// From `count` stacks of `planes` frames of `pixels` bytes each. The stacks begin `stride` bytes apart.
BATCH_RL_EXPORT int64_t stack_last(const uint8_t* __restrict stacks, int64_t count, int64_t stride,
                                   int64_t planes, int64_t pixels, uint8_t* __restrict out) {
  for (int64_t n = 0; n < count; ++n, stacks += stride, out += planes * pixels) {
    if (planes == 4) {  // With the usual number known, the compiler shuffles whole vectors.
      for (int64_t i = 0; i < pixels; ++i) {
        for (int plane = 0; plane < 4; ++plane) out[4 * i + plane] = stacks[plane * pixels + i];
      }
    } else {
      for (int64_t plane = 0; plane < planes; ++plane) {
        for (int64_t i = 0; i < pixels; ++i) out[planes * i + plane] = stacks[plane * pixels + i];
      }
    }
  }
  return 0;
}
