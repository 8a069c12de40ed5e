// Reads frames out of gzip members. ../blocks.py is the other side, and says what each field is.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <exception>
#include <tuple>
#include <vector>

#include "column.h"
#include "crc.h"
#include "export.h"
#include "inflate.h"

namespace batch_rl {
namespace {

constexpr int64_t kBlockRows = 16;
constexpr size_t kCacheLine = 64;
constexpr int64_t kHeader = 10, kTrailer = 8;  // bytes of a member that has no name and no comment

struct BlockFile {
  const char* path;  // null if the file is in memory
  const uint8_t* contents;
  uint16_t* fingerprints;  // null if the members need no check
  Column<uint32_t, int64_t> offsets;
  const int64_t *first_blocks, *rows;
};

struct BlockRead {
  int64_t frame_bytes, width;
  const BlockFile* const* files;
  const int64_t *episodes, *rows;
  uint8_t* frames;
  bool* unread;
};

// Inflates members one after another. It keeps its last file open, since the next member is often in it too.
class Reader {
 public:
  ~Reader() { Close(); }

  // Returns at least the first `needed` of the member's `raw_bytes`, or null if it is unreadable or damaged.
  const uint8_t* Read(const BlockFile& file, int64_t member, int64_t raw_bytes, int64_t needed) {
    thread_local std::vector<uint8_t> packed_buffer, raw_buffer;
    const int64_t start = file.offsets[member], size = file.offsets[member + 1] - start;
    if (size < kHeader + kTrailer) return nullptr;
    uint8_t *packed = Room(packed_buffer, size), *raw = Room(raw_buffer, raw_bytes + 1);
    if (!Load(file, start, size, packed) || std::memcmp(packed, "\x1f\x8b\x08\x00", 4)) return nullptr;

    // Gzip's CRC covers the whole member. Once the member has passed it, the fingerprint shows that its
    // compressed bytes are still the same, and so inflating can stop early.
    uint16_t* const known = file.fingerprints ? file.fingerprints + member : nullptr;
    const uint16_t fingerprint = known ? 1 + Crc32(packed, size) % 0xffff : 0;
    const bool trusted = !known || __atomic_load_n(known, __ATOMIC_RELAXED) == fingerprint;
    const int64_t wanted = trusted ? needed : raw_bytes + 1;
    const int64_t found = Inflate(packed + kHeader, size - kHeader - kTrailer, raw, wanted);
    if (trusted) return found < needed ? nullptr : raw;
    if (found != raw_bytes) return nullptr;
    const uint32_t trailer[2] = {Crc32(raw, found), uint32_t(found)};
    if (std::memcmp(trailer, packed + size - kTrailer, kTrailer)) return nullptr;
    __atomic_store_n(known, fingerprint, __ATOMIC_RELAXED);
    return raw;
  }

 private:
  // The room begins on a cache line. Otherwise the CRC's wide loads would straddle two.
  static uint8_t* Room(std::vector<uint8_t>& buffer, size_t bytes) {
    const size_t size = kCacheLine + bytes + kInflateSlack;
    if (buffer.size() < size) buffer.resize(size);
    return buffer.data() + -uintptr_t(buffer.data()) % kCacheLine;
  }

  bool Load(const BlockFile& file, int64_t start, int64_t size, uint8_t* to) {
    if (!file.path) return std::memcpy(to, file.contents + start, size);
    if (file.path != path_) {
      Close();
      descriptor_ = open(path_ = file.path, O_RDONLY | O_CLOEXEC);
    }
    return pread(descriptor_, to, size, start) == size;
  }

  void Close() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  const char* path_ = nullptr;
  int descriptor_ = -1;
};

// A frame that is wanted.
struct Frame {
  const BlockFile* file;
  int64_t member, member_rows;
  int64_t row;    // in the member
  int64_t place;  // in the output

  bool operator<(const Frame& other) const {
    return std::tie(file, member) < std::tie(other.file, other.member);
  }
};

// Lists the frames of these windows, in the order of their files and members. A window with a frame that no
// block holds is marked as unread instead.
std::vector<Frame> Wanted(const BlockRead& read, int64_t start, int64_t stop) {
  std::vector<Frame> frames;
  frames.reserve((stop - start) * read.width);
  for (int64_t i = start; i < stop; ++i) {
    const BlockFile* file = read.files[i];
    const int64_t first_block = file->first_blocks[read.episodes[i]], rows = file->rows[read.episodes[i]];
    const int64_t begin = i * read.width, end = begin + read.width;
    read.unread[i] = *std::max_element(read.rows + begin, read.rows + end) >= rows;
    for (int64_t place = begin; place < end && !read.unread[i]; ++place) {
      const int64_t block = read.rows[place] / kBlockRows, first = block * kBlockRows;
      const int64_t member_rows = std::min(kBlockRows, rows - first);
      frames.push_back({file, first_block + block, member_rows, read.rows[place] - first, place});
    }
  }
  std::sort(frames.begin(), frames.end());
  return frames;
}

}  // namespace

// Reads the windows from `start` up to `stop`. Returns how many it has marked as unread, or -1 if memory ran
// out.
BATCH_RL_EXPORT int64_t read_windows(const BlockRead* read, int64_t start, int64_t stop) try {
  const std::vector<Frame> frames = Wanted(*read, start, stop);
  const int64_t size = read->frame_bytes;
  Reader reader;
  for (auto first = frames.begin(), end = first; first != frames.end(); first = end) {
    int64_t rows = 0;
    for (; end != frames.end() && !(*first < *end); ++end) rows = std::max(rows, end->row + 1);
    const uint8_t* raw = reader.Read(*first->file, first->member, first->member_rows * size, rows * size);
    for (auto frame = first; frame != end; ++frame) {
      if (raw) {
        std::memcpy(read->frames + frame->place * size, raw + frame->row * size, size);
      } else {
        read->unread[frame->place / read->width] = true;
      }
    }
  }
  return std::count(read->unread + start, read->unread + stop, true);
} catch (const std::exception&) {
  return -1;
}

}  // namespace batch_rl
