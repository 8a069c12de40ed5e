// ../blocks.py is the other side.
#include "blocks.h"

#include <exception>
#include <vector>

#include "crc.h"
#include "export.h"
#include "inflate.h"

namespace batch_rl {
namespace {

constexpr int64_t kHeader = 10, kTrailer = 8;  // bytes of a member that has no name and no comment

uint8_t* Room(std::vector<uint8_t>& buffer, size_t bytes) {
  try {
    if (buffer.size() < bytes + kInflateSlack) buffer.resize(bytes + kInflateSlack);
    return buffer.data();
  } catch (const std::exception&) {
    return nullptr;
  }
}

}  // namespace

bool Carry(const Read& read, const uint8_t* members, File& file, uint8_t* out) {
  thread_local std::vector<uint8_t> packed_buffer, raw_buffer;
  const int64_t size = read.stop - read.start;
  if (size < kHeader + kTrailer) return false;
  uint8_t *packed = Room(packed_buffer, size), *raw = Room(raw_buffer, read.raw_bytes + 1);
  if (!packed || !raw) return false;
  if (!read.path) {
    std::memcpy(packed, (read.memory ? read.memory : members) + read.start, size);
  } else if (!file.Load(read, packed)) {
    return false;
  }
  if (std::memcmp(packed, "\x1f\x8b\x08\x00", 4)) return false;

  // Gzip's CRC covers the whole member. Once the member has passed it, the seal shows that its compressed
  // bytes are still the same, and so inflating can stop early. Zero means that it has not passed yet.
  const uint16_t seal = read.seal ? 1 + Crc32(packed, size) % 0xffff : 0;
  const bool trusted = !read.seal || __atomic_load_n(read.seal, __ATOMIC_RELAXED) == seal;
  const int64_t wanted = trusted ? read.skip + read.take : read.raw_bytes + 1;
  const int64_t found = Inflate(packed + kHeader, size - kHeader - kTrailer, raw, wanted);
  if (trusted) {
    if (found < wanted) return false;
  } else {
    if (found != read.raw_bytes) return false;
    const uint32_t trailer[2] = {Crc32(raw, found), uint32_t(found)};
    if (std::memcmp(trailer, packed + size - kTrailer, kTrailer)) return false;
    __atomic_store_n(read.seal, seal, __ATOMIC_RELAXED);
  }
  std::memcpy(out + read.at, raw + read.skip, read.take);
  return true;
}

// Returns 1 if all the reads succeeded.
BATCH_RL_EXPORT int64_t read_blocks(const Read* reads, int64_t count, const uint8_t* members, uint8_t* out) {
  File file;
  for (int64_t i = 0; i < count; ++i) {
    if (!Carry(reads[i], members, file, out)) return 0;
  }
  return 1;
}

}  // namespace batch_rl
