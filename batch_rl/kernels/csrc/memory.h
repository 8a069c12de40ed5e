// Working memory that outlives a call, and a way to divide it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void)0)
#endif

namespace batch_rl {

// Asks Linux to move the whole 2 MB pages inside an array onto huge pages, as NumPy does for its own
// arrays and XLA does not. Streaming the dense kernel otherwise misses the TLB every other row.
// Where the system has no huge pages, this does nothing.
inline void PreferHugePages([[maybe_unused]] const void* array, [[maybe_unused]] size_t bytes) {
#if defined(__linux__)
  constexpr uintptr_t kPage = 2 << 20;
  constexpr int kCollapse = 25;  // MADV_COLLAPSE of Linux 6.1, which older headers lack
  const uintptr_t start = reinterpret_cast<uintptr_t>(array);
  const uintptr_t begin = (start + kPage - 1) / kPage * kPage, end = (start + bytes) / kPage * kPage;
  if (array && begin < end) {
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
    madvise(reinterpret_cast<void*>(begin), end - begin, kCollapse);
  }
#endif
}

// Hands out consecutive arrays, each on its own cache lines. Without memory it only measures.
class Arena {
 public:
  static constexpr size_t kLine = 64;

  explicit Arena(void* memory = nullptr, bool guarded = false)
      : start_(RoundUp(reinterpret_cast<uintptr_t>(memory))), guarded_(guarded && memory) {}

  template <typename T>
  T* Take(size_t count) {
    T* array = reinterpret_cast<T*>(start_ + used_);
    // The spare line lets AddressSanitizer see an overrun from one array into the next.
    used_ += RoundUp(count * sizeof(T)) + kLine;
    if (guarded_) ASAN_UNPOISON_MEMORY_REGION(array, count * sizeof(T));
    return array;
  }

  // The size that the arrays so far need, in memory of any alignment.
  size_t bytes() const { return used_ + kLine; }

 private:
  static uintptr_t RoundUp(uintptr_t n) { return (n + kLine - 1) / kLine * kLine; }

  uintptr_t start_;
  bool guarded_;
  size_t used_ = 0;
};

// Borrows an uninitialised block from a shelf: fresh memory would cost a page fault every 4 kB.
class Scratch {
 public:
  explicit Scratch(size_t bytes) {
    {
      std::lock_guard<std::mutex> lock(shelf().mutex);
      if (!shelf().blocks.empty()) {
        block_ = std::move(shelf().blocks.back());
        shelf().blocks.pop_back();
      }
    }
    if (block_.bytes < bytes) block_ = {std::unique_ptr<char[]>(new char[bytes]), bytes};
    ASAN_POISON_MEMORY_REGION(block_.data.get(), block_.bytes);
  }
  ~Scratch() {
    if (block_.bytes > kLargestKept) return;
    std::lock_guard<std::mutex> lock(shelf().mutex);
    shelf().blocks.push_back(std::move(block_));
  }

  Arena arena() { return Arena(block_.data.get(), /*guarded=*/true); }

 private:
  static constexpr size_t kLargestKept = size_t{256} << 20;

  struct Block {
    std::unique_ptr<char[]> data;
    size_t bytes = 0;
  };
  struct Shelf {
    std::mutex mutex;
    std::vector<Block> blocks;
  };
  static Shelf& shelf() {
    static Shelf* shelf = new Shelf;  // Never freed: a kernel may still run while Python exits.
    return *shelf;
  }

  Block block_;
};

}  // namespace batch_rl
