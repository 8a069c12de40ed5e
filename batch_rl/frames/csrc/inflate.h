// An inflater (RFC 1951) that stops as soon as it has the bytes that are wanted. libdeflate cannot stop
// early, and zlib, which can, is several times slower. Frames repeat each other, so nearly all of their bytes
// come from long matches, which this copies in wide pieces.
#pragma once

#include <cstddef>
#include <cstdint>

namespace batch_rl {

// Inflate may read this many bytes past the end of its input, and write this many past the end of its output.
constexpr size_t kInflateSlack = 512;

// Inflates until the stream ends or at least `wanted` bytes are out. Returns how many are out, or -1 if the
// stream is malformed. Any input is safe.
int64_t Inflate(const uint8_t* in, size_t in_bytes, uint8_t* out, size_t wanted);

}  // namespace batch_rl
