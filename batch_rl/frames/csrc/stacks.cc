// Moves the stack of frames to the last axis. ../stacks.py is the other side.
#include "export.h"

namespace {

constexpr int64_t kPiece = 64;    // pixels, which fill four cache lines of stacks
constexpr int64_t kAhead = 4096;  // bytes

inline void StackPiece(const uint8_t* __restrict frames, int64_t pixels, int64_t count,
                       uint8_t* __restrict out) {
  for (int64_t i = 0; i < count; ++i) {  // With the number known, the compiler shuffles whole vectors.
    for (int plane = 0; plane < 4; ++plane) out[4 * i + plane] = frames[plane * pixels + i];
  }
}

void StackFour(const uint8_t* frames, int64_t pixels, uint8_t* out) {
  int64_t i = 0;
  for (; i + kPiece <= pixels; i += kPiece) {
    // A batch is larger than the core's own cache, so the stores would otherwise wait for their lines.
    for (int line = 0; line < 4; ++line) __builtin_prefetch(out + 4 * i + kAhead + 64 * line, 1);
    StackPiece(frames + i, pixels, kPiece, out + 4 * i);
  }
  StackPiece(frames + i, pixels, pixels - i, out + 4 * i);
}

void Stack(const uint8_t* __restrict frames, int64_t planes, int64_t pixels, uint8_t* __restrict out) {
  if (planes == 4) return StackFour(frames, pixels, out);
  for (int64_t plane = 0; plane < planes; ++plane) {
    for (int64_t i = 0; i < pixels; ++i) out[planes * i + plane] = frames[plane * pixels + i];
  }
}

}  // namespace

// From `count` windows that begin `width` frames apart, with `pixels` bytes to a frame. Stacks each one's
// first `planes` frames into `firsts`, and the last `planes` of its `width` into `lasts` unless that is null.
BATCH_RL_EXPORT int64_t stack_windows(const uint8_t* windows, int64_t count, int64_t width, int64_t planes,
                                      int64_t pixels, uint8_t* firsts, uint8_t* lasts) {
  for (int64_t n = 0; n < count; ++n, windows += width * pixels) {
    Stack(windows, planes, pixels, firsts + n * planes * pixels);
    if (lasts) Stack(windows + (width - planes) * pixels, planes, pixels, lasts + n * planes * pixels);
  }
  return 0;
}
