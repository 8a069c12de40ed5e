// The dense layer's forward pass. Its kernel outgrows the caches, so each pass streams it once, a position
// (64 rows) at a time. At a position, the reference stands in for all the inactive samples, and a leader for
// its twins.
#pragma once

#include "simd.h"

namespace batch_rl {
namespace {

constexpr int kDenseIn = kChannels[kLayers];
constexpr size_t kSlab = kDenseIn * kFeatures;  // floats of the kernel per position

// The rows of a level that are computed at one position: the leaders, and the reference if any sample is
// inactive. Each has a slot, which the samples that it stands for share.
struct Lineup {
  Lineup() = default;
  Lineup(Arena& arena, size_t batch)
      : rows(arena.Take<int>(batch + 1)),
        slots(arena.Take<int>(batch + 1)),
        shared(arena.Take<bool>(batch + 1)) {}

  void Read(const Level& level, int position) {
    count = 0, has_reference = false;
    for (int row = 1; row < level.rows; ++row) {
      rows[count] = row, slots[row] = count, shared[count] = false;
      count += level.Leads(row, position);
      has_reference |= !level.IsActive(row, position);
    }
    if (has_reference) slots[kReference] = count, rows[count++] = kReference;
    for (int row = 1; row < level.rows; ++row) {
      slots[row] = slots[level.IsActive(row, position) ? level.Leader(row, position) : kReference];
      shared[slots[row]] = rows[slots[row]] != row;
    }
    channels = 0, inputs = 0;
    for (int i = 0; i < count; ++i) {
      channels |= level.nonzero(rows[i], position);
      inputs += __builtin_popcountll(level.nonzero(rows[i], position));
    }
  }

  // Whether most rows use most of the channels that any does.
  bool IsDense() const { return 3 * inputs > 2 * count * __builtin_popcountll(channels); }

  int* rows;     // by slot
  int* slots;    // by row
  bool* shared;  // by slot: whether it stands for any sample but its own
  int count = 0;
  int inputs = 0;  // that are not zero, in all of them
  bool has_reference = false;
  Mask channels = 0;  // that any of them uses
};

// Asks for the given rows of a slab a few lines at a time, so that memory and arithmetic overlap.
class Prefetcher {
 public:
  Prefetcher(const float* slab, Mask rows) : slab_(slab), rows_(rows) {}

  int lines() const { return __builtin_popcountll(rows_) * kRowLines; }

  // kLines must divide a row's.
  template <int kLines>
  BATCH_RL_INLINE void Advance() {
    if (__builtin_expect(line_ == end_, false)) {
      if (!rows_) return;
      line_ = slab_ + Pop(rows_) * kFeatures, end_ = line_ + kFeatures;
    }
    for (int i = 0; i < kLines; ++i, line_ += kLineFloats) Prefetch(line_);
  }

 private:
  static constexpr int kRowLines = kFeatures / kLineFloats;
  const float *slab_, *line_ = nullptr, *end_ = nullptr;
  Mask rows_;
};

struct DenseForwardMemory {
  DenseForwardMemory() = default;
  DenseForwardMemory(Arena& arena, size_t batch)
      : sums(arena.Take<float>(batch * kFeatures)),
        shares(arena.Take<float>(batch * kFeatures)),
        lineup(arena, batch),
        next(arena, batch) {}
  float* sums;    // [sample][kFeatures]
  float* shares;  // [slot][kFeatures]: what a shared slot adds to each of its samples
  Lineup lineup, next;
};

// The products of one position, in two forms that give the same bits. Each requests the next position's rows.
class DenseProducts {
 public:
  DenseProducts(const Level& in, int position, const float* kernel, const DenseForwardMemory& memory)
      : in_(in), p_(position), slab_(kernel + position * kSlab), memory_(memory), lineup_(memory.lineup) {}

  // Skips every zero, and pays a load per product.
  void OneByOne() const {
    constexpr int kWidth = 8 * kLanes;
    alignas(64) float packed[kDenseIn * kWidth];
    Prefetcher prefetcher(slab_ + kSlab, memory_.next.channels);
    const int requests = CeilDiv(prefetcher.lines() / 4, lineup_.count * (kFeatures / kWidth));
    for (int column = 0; column < kFeatures; column += kWidth) {
      Pack<kWidth>(column, packed);
      for (int i = 0; i < lineup_.count; ++i) {
        const int row = lineup_.rows[i];
        if (lineup_.shared[i]) Zero<kWidth>(Out(i) + column);
        for (int n = 0; n < requests; ++n) prefetcher.Advance<4>();
        AddProduct<kWidth>(Out(i) + column, in_.nonzero(row, p_), in_.values(row, p_), packed);
      }
    }
  }

  // Several rows share each load, and multiply their few zeros too.
  void InBlocks() const {
    constexpr int kWidth = kVecs * kLanes;
    alignas(64) float packed[kDenseIn * kWidth];
    Prefetcher prefetcher(slab_ + kSlab, memory_.next.channels);
    const int blocks = CeilDiv(lineup_.count, kHeight);
    for (int column = 0; column < kFeatures; column += kWidth) {
      Pack<kWidth>(column, packed);
      for (int block = 0, first = 0; block < blocks; ++block) {
        const int size = CeilDiv(lineup_.count - first, blocks - block);
        WithConstant<kHeight>(
            size, [&](auto height) { Multiply<height.value>(first, column, packed, prefetcher); });
        first += size;
      }
    }
  }

 private:
  static constexpr int kVecs = 4, kHeight = 6;

  // Rows of the kernel lie 2 kB apart, so a tile of them would compete for a few sets of L1.
  template <int kWidth>
  BATCH_RL_INLINE void Pack(int column, float* packed) const {
    for (Mask left = lineup_.channels; left;) {
      const size_t c = Pop(left);
      Copy<kWidth>(packed + c * kWidth, slab_ + c * kFeatures + column);
    }
  }

  float* Out(int slot) const {
    if (lineup_.shared[slot]) return memory_.shares + size_t(slot) * kFeatures;
    return memory_.sums + size_t(lineup_.rows[slot] - 1) * kFeatures;
  }

  template <int kCount>
  __attribute__((noinline)) void Multiply(int first, int column, const float* packed,
                                          Prefetcher& shared) const {
    Prefetcher prefetcher = shared;  // A copy stays in registers.
    const float* xs[kCount];
    float* outs[kCount];
    Vec sums[kCount][kVecs];
    Mask channels = 0;
    for (int j = 0; j < kCount; ++j) {
      const int slot = first + j, row = lineup_.rows[slot];
      xs[j] = in_.values(row, p_), outs[j] = Out(slot) + column, channels |= in_.nonzero(row, p_);
      const Mask kept = lineup_.shared[slot] ? 0 : ~Mask{0};
      for (int i = 0; i < kVecs; ++i) sums[j][i] = Select(kept, Load(outs[j] + i * kLanes));
    }
    while (channels) {
      const size_t c = Pop(channels);
      const float* row = Pinned(packed + c * kVecs * kLanes);
      prefetcher.Advance<1>();
      Vec weights[kVecs];
      for (int i = 0; i < kVecs; ++i) weights[i] = Pinned(Load(row + i * kLanes));
      for (int j = 0; j < kCount; ++j) {
        for (int i = 0; i < kVecs; ++i) sums[j][i] += xs[j][c] * weights[i];
      }
    }
    for (int j = 0; j < kCount; ++j) {
      for (int i = 0; i < kVecs; ++i) Store(outs[j] + i * kLanes, sums[j][i]);
    }
    shared = prefetcher;
  }

  const Level& in_;
  const int p_;
  const float* slab_;
  const DenseForwardMemory& memory_;
  const Lineup& lineup_;
};

// Fills `memory.sums` with the contribution of a range of positions.
inline void DenseForward(Range range, const Level& in, const float* kernel, DenseForwardMemory memory) {
  auto& [sums, shares, lineup, next] = memory;
  std::fill_n(sums, size_t(in.rows - 1) * kFeatures, 0.0f);
  if (range.begin < range.end) next.Read(in, range.begin);
  for (int p = range.begin; p < range.end; ++p) {
    std::swap(lineup, next);
    next.channels = 0;
    if (p + 1 < range.end) next.Read(in, p + 1);
    const DenseProducts products(in, p, kernel, memory);
    // A block needs the 32 registers of AVX-512.
    kLanes == 16 && lineup.IsDense() ? products.InBlocks() : products.OneByOne();
    for (int row = 1; row < in.rows; ++row) {
      const size_t slot = lineup.slots[row];
      if (lineup.shared[slot]) Add<kFeatures>(sums + size_t(row - 1) * kFeatures, shares + slot * kFeatures);
    }
  }
}

// The products of single images, for which no weight is used twice and so nothing is packed. A few rows of
// the kernel are read side by side, to keep more requests to memory in flight.
class DenseStream {
 public:
  explicit DenseStream(const float* kernel) : kernel_(kernel) {}

  // Queues sums[0:kFeatures] += the contribution of a row of a level at a position.
  BATCH_RL_INLINE void Push(float* sums, const Level& in, int row, int position) {
    if (next_.count && next_.sums != sums) Advance();
    for (Mask left = in.nonzero(row, position); left;) {
      const size_t c = Pop(left);
      next_.sums = sums;
      next_.rows[next_.count] = kernel_ + position * kSlab + c * kFeatures;
      next_.inputs[next_.count] = in.values(row, position)[c];
      if (++next_.count == kMost) Advance();
    }
  }

  void Flush() { Advance(), Advance(); }

 private:
  static constexpr int kMost = 4;
  struct Rows {
    float* sums = nullptr;
    const float* rows[kMost] = {};
    float inputs[kMost] = {};
    int count = 0;
  };

  // Adds the products of some rows, and meanwhile requests the rows that follow them.
  __attribute__((noinline)) void Advance() {
    const Rows now = now_, next = next_;
    WithConstant<kMost>(now.count, [&](auto count) {
      for (int line = 0; line < kFeatures; line += kLineFloats) {
        for (int j = 0; j < next.count; ++j) Prefetch(next.rows[j] + line);
        for (int i = line; i < line + kLineFloats; i += kLanes) {
          Vec sum = Load(now.sums + i);
          for (int j = 0; j < count.value; ++j) sum += now.inputs[j] * Load(now.rows[j] + i);
          Store(now.sums + i, sum);
        }
      }
    });
    now_ = next, next_.count = 0;
  }

  const float* kernel_;
  Rows now_, next_;
};

}  // namespace
}  // namespace batch_rl
