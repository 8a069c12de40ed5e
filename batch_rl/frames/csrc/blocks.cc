// Reads stretches of gzip members, from files or from memory. ../blocks.py is the other side.
#include <fcntl.h>
#include <unistd.h>

#include <new>
#include <vector>

#include "crc.h"
#include "export.h"
#include "inflate.h"

namespace batch_rl {
namespace {

constexpr int64_t kHeader = 10, kTrailer = 8;  // bytes of a member that has no name and no comment

struct Read {
  const char* path;       // of the member's file, or null
  const uint8_t* memory;  // without a path: the file's bytes, or null for the call's `members`
  int64_t start, stop;    // of the member
  uint16_t* seal;         // null if the member needs no check
  int64_t raw_bytes;      // of the whole member; without a seal, at least up to the end of the stretch
  int64_t skip, take;     // the stretch of those that is wanted
  int64_t at;             // its place in the output
};

// Keeps the last file open, since a transition's frames often lie in two neighbouring members.
class File {
 public:
  ~File() { Close(); }

  bool Load(const Read& read, uint8_t* to) {
    if (read.path != path_) {
      Close();
      descriptor_ = open(path_ = read.path, O_RDONLY | O_CLOEXEC);
    }
    return pread(descriptor_, to, read.stop - read.start, read.start) == read.stop - read.start;
  }

 private:
  void Close() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  const char* path_ = nullptr;
  int descriptor_ = -1;
};

uint8_t* Room(std::vector<uint8_t>& buffer, size_t bytes) {
  if (buffer.size() < bytes + kInflateSlack) buffer.resize(bytes + kInflateSlack);
  return buffer.data();
}

bool Carry(const Read& read, const uint8_t* members, File& file, uint8_t* out) {
  thread_local std::vector<uint8_t> packed_buffer, raw_buffer;
  const int64_t size = read.stop - read.start;
  if (size < kHeader + kTrailer) return false;
  uint8_t *packed = Room(packed_buffer, size), *raw = Room(raw_buffer, read.raw_bytes + 1);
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

}  // namespace

// Returns 1 if all the reads succeeded.
BATCH_RL_EXPORT int64_t read_blocks(const Read* reads, int64_t count, const uint8_t* members, uint8_t* out) {
  try {
    File file;
    for (int64_t i = 0; i < count; ++i) {
      if (!Carry(reads[i], members, file, out)) return 0;
    }
    return 1;
  } catch (const std::bad_alloc&) {
    return 0;
  }
}

}  // namespace batch_rl
