// Reads stretches of gzip members, from files or from memory.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdint>

namespace batch_rl {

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

// Returns false if the member could not be read, or is damaged.
bool Carry(const Read& read, const uint8_t* members, File& file, uint8_t* out);

}  // namespace batch_rl
