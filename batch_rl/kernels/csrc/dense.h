// The dense layer. Its kernel outgrows the caches, so each pass streams it once, a position
// (64 rows) at a time. At a position, the reference stands in for all the inactive samples.
#pragma once

#include "simd.h"

namespace batch_rl {
namespace {

constexpr int kDenseIn = kChannels[kLayers];
constexpr size_t kSlab = kDenseIn * kFeatures;  // floats of the kernel per position

// The rows of a level that matter at one position, and the channels that any of them uses.
struct Cast {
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
      BATCH_RL_UNROLL
      for (int j = 0; j < kPiece; j += kLineFloats) __builtin_prefetch(piece + j, 0, 2);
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
  constexpr int kTile = 8 * kLanes;
  // Rows of the kernel lie 2 kB apart, so a tile of them would compete for a few sets of L1.
  alignas(64) float packed[kDenseIn * kTile];
  std::fill_n(sums, size_t(in.rows) * kFeatures, 0.0f);
  Cast cast{rows}, next{rows + in.rows};
  if (range.begin < range.end) next.Read(in, range.begin);
  for (int p = range.begin; p < range.end; ++p) {
    std::swap(cast, next);
    next.channels = 0;
    if (p + 1 < range.end) next.Read(in, p + 1);
    const float* slab = kernel + p * kSlab;
    Prefetcher prefetcher(slab + kSlab, next.channels, cast.count * (kFeatures / kTile));
    for (int column = 0; column < kFeatures; column += kTile) {
      for (Mask left = cast.channels; left;) {
        const size_t c = Pop(left);
        Copy<kTile>(packed + c * kTile, slab + c * kFeatures + column);
      }
      Zero<kTile>(sums + column);
      for (int i = 0; i < cast.count; ++i) {
        const int row = cast.rows[i];
        prefetcher.Advance();
        AddProduct<kTile>(sums + size_t(row) * kFeatures + column, in.nonzero(row, p), in.values(row, p),
                          packed);
      }
    }
    for (int row = 1; row < in.rows; ++row) {
      if (!in.IsActive(row, p)) Add<kFeatures>(sums + size_t(row) * kFeatures, sums);
    }
  }
}

// The same for a single image, which is the reference. No weight is used twice, so nothing is packed.
inline void DenseForwardReference(Range range, const Level& in, const float* kernel, float* sums) {
  Zero<kFeatures>(sums);
  for (int p = range.begin; p < range.end; ++p) {
    AddProduct<kFeatures, kFeatures>(sums, in.nonzero(kReference, p), in.values(kReference, p),
                                     kernel + p * kSlab);
  }
}

// Applies a rule to the kLanes weights at `index`.
template <Rule kRule>
BATCH_RL_INLINE Vec Step(const Settings& s, Vec w, Vec g, float* ms, float* vs, size_t index) {
  if (kRule == Rule::kGradient) return g;
  const Vec v = s.v_decay * Load(vs + index) + s.v_gain * (g * g);
  Store(vs + index, v);
  if (kRule == Rule::kRmsProp) return w - s.rate * g / Sqrt(v + s.eps);
  const Vec m = s.m_decay * Load(ms + index) + s.m_gain * g;
  Store(ms + index, m);
  if (kRule == Rule::kCenteredRmsProp) return w - s.rate * g / Sqrt(v - m * m + s.eps);
  return w - s.rate * m / (Sqrt(v * s.correction) + s.eps);
}

// One non-zero input of a row of the kernel.
struct Term {
  Vec dot;             // lanes of (row of the kernel) . delta
  const float* delta;  // [kFeatures]
  float input;
  int row;
};

// For each row of the kernel in turn: the gradient of its input, its own gradient, and the step.
// The kernel's gradient lives only in registers. `output_deltas` is [batch][kFeatures]; `rows` and
// `terms` are room for the batch. Returns the Poison of the weights.
template <Rule kRule>
float DenseBackward(Range range, const BackwardCall& call, const Level& in, const float* output_deltas,
                    const Level& below, int* rows, Term* terms) {
  constexpr int kVecs = kLanes == 16 ? 8 : 4;  // of weights and of gradient: half of the registers
  constexpr size_t kAhead = 2 * kFeatures;
  constexpr bool kHasM = kRule == Rule::kAdam || kRule == Rule::kCenteredRmsProp;
  const Settings settings = call.settings;
  const float* const kernel = call.kernels[kLayers];
  float *const result = call.kernel_results[kLayers], *const m = call.m, *const v = call.v;
  alignas(64) float inactive_delta[kFeatures];
  Vec poison = {};
  Cast cast{rows};
  for (int p = range.begin; p < range.end; ++p) {
    cast.Read(in, p);
    Zero<kFeatures>(inactive_delta);
    Zero<kDenseIn>(below.values(kReference, p));
    for (int row = 1; row < in.rows; ++row) {
      if (in.IsActive(row, p)) {
        Zero<kDenseIn>(below.values(row, p));
      } else {
        Add<kFeatures>(inactive_delta, output_deltas + size_t(row - 1) * kFeatures);
      }
    }
    for (int c = 0; c < kDenseIn; ++c) {
      Term* end = terms;
      for (int i = 0; i < cast.count && cast.channels >> c & 1; ++i) {
        end->row = rows[i];
        end += in.nonzero(rows[i], p) >> c & 1;
      }
      for (Term* term = terms; term < end; ++term) {
        const int row = term->row;
        term->dot = Vec{};
        term->delta = row == kReference ? inactive_delta : output_deltas + size_t(row - 1) * kFeatures;
        term->input = in.values(row, p)[c];
      }
      for (int column = 0; column < kFeatures; column += kVecs * kLanes) {
        const size_t index = p * kSlab + c * kFeatures + column;
        BATCH_RL_UNROLL
        for (int i = 0; i < kVecs * kLanes; i += kLineFloats) {
          __builtin_prefetch(kernel + index + kAhead + i);
          if (kHasM) __builtin_prefetch(m + index + kAhead + i);
          if (kRule != Rule::kGradient) __builtin_prefetch(v + index + kAhead + i);
        }
        Vec w[kVecs], g[kVecs];
        BATCH_RL_UNROLL
        for (int i = 0; i < kVecs; ++i) w[i] = Load(kernel + index + i * kLanes), g[i] = Vec{};
        for (Term* term = terms; term < end; ++term) {
          Vec dots[2] = {term->dot, Vec{}};
          BATCH_RL_UNROLL
          for (int i = 0; i < kVecs; ++i) {
            const Vec delta = Load(term->delta + column + i * kLanes);
            g[i] += term->input * delta;
            dots[i % 2] += w[i] * delta;
          }
          term->dot = dots[0] + dots[1];
        }
        Vec checked = {};
        BATCH_RL_UNROLL
        for (int i = 0; i < kVecs; ++i) {
          checked += w[i] * 0;
          Store(result + index + i * kLanes, Step<kRule>(settings, w[i], g[i], m, v, index + i * kLanes));
        }
        poison += checked;
      }
      for (Term* term = terms; term < end; ++term) below.values(term->row, p)[c] = SumLanes(term->dot);
    }
    float* total = below.values(kReference, p);
    for (int i = 0; i < cast.count - cast.has_reference; ++i) {
      Add<kDenseIn>(total, below.values(rows[i], p));
      below.nonzero(rows[i], p) = in.nonzero(rows[i], p);
    }
    below.nonzero(kReference, p) = Nonzero<kDenseIn>(total);
  }
  return SumLanes(poison);
}

}  // namespace
}  // namespace batch_rl
