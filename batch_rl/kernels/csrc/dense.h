// The dense layer's forward pass. Its kernel outgrows the caches, so each pass streams it once, a position
// (64 rows) at a time. At a position, the reference stands in for all the inactive samples.
#pragma once

#include "simd.h"

namespace batch_rl {
namespace {

constexpr int kDenseIn = kChannels[kLayers];
constexpr size_t kSlab = kDenseIn * kFeatures;  // floats of the kernel per position

// The rows of a level that matter at one position, and the channels that any of them uses.
struct Lineup {
  void Read(const Level& level, int position) {
    count = 0;
    for (int row = 1; row < level.rows; ++row) {
      rows[count] = row;
      count += level.IsActive(row, position);
    }
    has_reference = count < level.rows - 1;
    if (has_reference) rows[count++] = kReference;
    channels = 0;
    for (int i = 0; i < count; ++i) channels |= level.nonzero(rows[i], position);
  }

  int* rows;  // room for the batch
  int count = 0;
  bool has_reference = false;
  Mask channels = 0;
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

// Fills `sums` [row][kFeatures] with the contribution of a range of positions.
// `rows` is room for two lists of the batch.
inline void DenseForward(Range range, const Level& in, const float* kernel, float* sums, int* rows) {
  constexpr int kWidth = 8 * kLanes;
  // Rows of the kernel lie 2 kB apart, so a tile of them would compete for a few sets of L1.
  alignas(64) float packed[kDenseIn * kWidth];
  std::fill_n(sums, size_t(in.rows) * kFeatures, 0.0f);
  Lineup lineup{rows}, next{rows + in.rows};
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
      Zero<kWidth>(sums + column);
      for (int i = 0; i < lineup.count; ++i) {
        const int row = lineup.rows[i];
        prefetcher.Advance();
        AddProduct<kWidth>(sums + size_t(row) * kFeatures + column, in.nonzero(row, p), in.values(row, p),
                           packed);
      }
    }
    for (int row = 1; row < in.rows; ++row) {
      if (!in.IsActive(row, p)) Add<kFeatures>(sums + size_t(row) * kFeatures, sums);
    }
  }
}

// The next few rows of the kernel that a single image needs. They are read side by side, to keep more
// requests to memory in flight.
struct Streams {
  static constexpr int kMost = 4;
  const float* rows[kMost] = {};
  float inputs[kMost] = {};
  int count = 0;
};

// Adds the products of some rows, and meanwhile requests the rows that follow them.
BATCH_RL_INLINE void AddStreams(const Streams& now, const Streams& next, float* sums) {
  WithConstant<Streams::kMost>(now.count, [&](auto count) {
    for (int line = 0; line < kFeatures; line += kLineFloats) {
      for (int j = 0; j < next.count; ++j) Prefetch(next.rows[j] + line);
      for (int i = line; i < line + kLineFloats; i += kLanes) {
        Vec sum = Load(sums + i);
        for (int j = 0; j < count.value; ++j) sum += now.inputs[j] * Load(now.rows[j] + i);
        Store(sums + i, sum);
      }
    }
  });
}

// DenseForward for a single image, which is the reference. No weight is used twice, so nothing is packed.
inline void DenseForwardReference(Range range, const Level& in, const float* kernel, float* sums) {
  Zero<kFeatures>(sums);
  Streams now, next;
  for (int p = range.begin; p < range.end; ++p) {
    for (Mask left = in.nonzero(kReference, p); left;) {
      const size_t c = Pop(left);
      next.rows[next.count] = kernel + p * kSlab + c * kFeatures;
      next.inputs[next.count] = in.values(kReference, p)[c];
      if (++next.count < Streams::kMost) continue;
      AddStreams(now, next, sums);
      now = next, next.count = 0;
    }
  }
  AddStreams(now, next, sums);
  AddStreams(next, Streams{}, sums);
}

}  // namespace
}  // namespace batch_rl
