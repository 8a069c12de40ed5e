// Moves the stack of frames to the last axis. ../stacks.py is the other side.
#include "export.h"

namespace {

void StackFour(const uint8_t* __restrict frames, int64_t pixels, uint8_t* __restrict out) {
  for (int64_t i = 0; i < pixels; ++i) {  // With the number known, the compiler shuffles whole vectors.
    for (int plane = 0; plane < 4; ++plane) out[4 * i + plane] = frames[plane * pixels + i];
  }
}

void Stack(const uint8_t* __restrict frames, int64_t planes, int64_t pixels, uint8_t* __restrict out) {
  if (planes == 4) return StackFour(frames, pixels, out);
  for (int64_t plane = 0; plane < planes; ++plane) {
    for (int64_t i = 0; i < pixels; ++i) out[planes * i + plane] = frames[plane * pixels + i];
  }
}

}  // namespace

// From `count` windows that begin `stride` bytes apart, each of `width` frames of `pixels` bytes. Stacks each
// one's first `planes` frames into `firsts`, and its last ones into `lasts` unless that is null.
BATCH_RL_EXPORT int64_t stack_ends(const uint8_t* windows, int64_t count, int64_t stride, int64_t width,
                                   int64_t planes, int64_t pixels, uint8_t* firsts, uint8_t* lasts) {
  for (int64_t n = 0; n < count; ++n, windows += stride) {
    Stack(windows, planes, pixels, firsts + n * planes * pixels);
    if (lasts) Stack(windows + (width - planes) * pixels, planes, pixels, lasts + n * planes * pixels);
  }
  return 0;
}
