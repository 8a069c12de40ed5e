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
    channels = 0;
    for (int i = 0; i < count; ++i) channels |= level.nonzero(rows[i], position);
  }

  int* rows;     // by slot
  int* slots;    // by row
  bool* shared;  // by slot: whether it stands for any sample but its own
  int count = 0;
  bool has_reference = false;
  Mask channels = 0;  // that any of them uses
};

// Asks for the given rows of a slab a few lines at a time, so that memory and arithmetic overlap.
class Prefetcher {
 public:
  Prefetcher(const float* slab, Mask rows, int calls)
      : slab_(slab), rows_(rows), pieces_per_call_(CeilDiv(__builtin_popcountll(rows) * kPieces, calls)) {}

  BATCH_RL_INLINE void Advance() {
    for (int i = 0; i < pieces_per_call_ && rows_; ++i) {
      const float* piece = slab_ + __builtin_ctzll(rows_) * kFeatures + piece_ * kPiece;
      for (int j = 0; j < kPiece; j += kLineFloats) Prefetch(piece + j);
      if (++piece_ == kPieces) piece_ = 0, Pop(rows_);
    }
  }

 private:
  static constexpr int kPiece = 4 * kLineFloats, kPieces = kFeatures / kPiece;
  const float* slab_;
  Mask rows_;
  int pieces_per_call_, piece_ = 0;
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

// Fills `memory.sums` with the contribution of a range of positions.
inline void DenseForward(Range range, const Level& in, const float* kernel, DenseForwardMemory memory) {
  constexpr int kWidth = 8 * kLanes;
  // Rows of the kernel lie 2 kB apart, so a tile of them would compete for a few sets of L1.
  alignas(64) float packed[kDenseIn * kWidth];
  auto& [sums, shares, lineup, next] = memory;
  std::fill_n(sums, size_t(in.rows - 1) * kFeatures, 0.0f);
  if (range.begin < range.end) next.Read(in, range.begin);
  for (int p = range.begin; p < range.end; ++p) {
    std::swap(lineup, next);
    next.channels = 0;
    if (p + 1 < range.end) next.Read(in, p + 1);
    const float* slab = kernel + p * kSlab;
    Prefetcher prefetcher(slab + kSlab, next.channels, lineup.count * (kFeatures / kWidth));
    for (int column = 0; column < kFeatures; column += kWidth) {
      for (Mask left = lineup.channels; left;) {
        const size_t c = Pop(left);
        Copy<kWidth>(packed + c * kWidth, slab + c * kFeatures + column);
      }
      for (int i = 0; i < lineup.count; ++i) {
        const int row = lineup.rows[i];
        float* out = lineup.shared[i] ? shares + size_t(i) * kFeatures + column
                                      : sums + size_t(row - 1) * kFeatures + column;
        if (lineup.shared[i]) Zero<kWidth>(out);
        prefetcher.Advance();
        AddProduct<kWidth>(out, in.nonzero(row, p), in.values(row, p), packed);
      }
    }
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
