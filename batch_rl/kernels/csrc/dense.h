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
  constexpr int kStreams = 4;  // rows read side by side, to keep more requests to memory in flight
  for (int p = range.begin; p < range.end; ++p) {
    for (Mask left = in.nonzero(kReference, p); left;) {
      WithConstant<kStreams>(std::min(__builtin_popcountll(left), int{kStreams}), [&](auto count) {
        const float* rows[count.value];
        float inputs[count.value];
        for (int j = 0; j < count.value; ++j) {
          const size_t c = Pop(left);
          rows[j] = kernel + p * kSlab + c * kFeatures;
          inputs[j] = in.values(kReference, p)[c];
        }
        for (int i = 0; i < kFeatures; i += kLanes) {
          Vec sum = Load(sums + i);
          for (int j = 0; j < count.value; ++j) sum += inputs[j] * Load(rows[j] + i);
          Store(sums + i, sum);
        }
      });
    }
  }
}

// Applies a rule to the kLanes weights at `index`.
template <Rule kRule>
BATCH_RL_INLINE Vec Step(const Settings& s, Vec w, Vec g, float* ms, float* vs, size_t index) {
  if (kRule == Rule::kGradient) return g;
  const Vec v = s.v_decay * Load(vs + index) + s.v_gain * (g * g);
  if (kRule == Rule::kRmsProp) return Store(vs + index, v), w - s.rate * g / Sqrt(v + s.eps);
  // Loads before stores: the arrays tend to share their page offsets, which stalls a load behind a store.
  const Vec m = s.m_decay * Load(ms + index) + s.m_gain * g;
  Store(vs + index, v);
  Store(ms + index, m);
  if (kRule == Rule::kCenteredRmsProp) return w - s.rate * g / Sqrt(v - m * m + s.eps);
  return w - s.rate * m / (Sqrt(v * s.correction) + s.eps);
}

// The backward pass works on blocks of kBlock rows, a tile of columns at a time. Then the output's
// deltas for the tile stay in L1, and the next block arrives from memory meanwhile.
constexpr int kBlock = 8;
constexpr int kTileVecs = kLanes == 16 ? 8 : 4;  // of weights and of gradient: half of the registers
constexpr int kTile = kTileVecs * kLanes;

// A non-zero input of a row of the kernel.
struct Term {
  int row;  // of the level
  float input;
};

struct DenseBackwardMemory {
  DenseBackwardMemory() = default;
  DenseBackwardMemory(Arena& arena, int batch)
      : rows(arena.Take<int>(batch)),
        terms(arena.Take<Term>(size_t(batch) * kBlock)),
        dots(arena.Take<Vec>(size_t(batch) * kBlock)) {}
  int* rows;
  Term* terms;
  Vec* dots;  // per term: lanes of (row of the kernel) . delta
};

// For each row of the kernel: the gradient of its input, its own gradient, and the step. The
// kernel's gradient lives only in registers. Returns the Poison of the weights.
template <Rule kRule>
float DenseBackward(Range range, const BackwardCall& call, const Level& in, const float* output_deltas,
                    const Level& below, const DenseBackwardMemory& memory) {
  constexpr bool kHasM = kRule == Rule::kAdam || kRule == Rule::kCenteredRmsProp;
  const Settings settings = call.settings;
  const float* const kernel = call.kernels[kLayers];
  float *const result = call.kernel_results[kLayers], *const m = call.m, *const v = call.v;
  int* const rows = memory.rows;
  Term* const terms = memory.terms;
  Vec* const dots = memory.dots;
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
        continue;
      }
      for (int column = 0; column < kFeatures; column += kTile) {
        Add<kTile>(inactive_delta + column, output_deltas + size_t(column) * in.rows + row * kTile);
      }
    }
    for (int first = 0; first < kDenseIn; first += kBlock) {
      // Channel first + c has its terms from c * batch on.
      const int batch = call.batch;
      int counts[kBlock] = {};
      for (int i = 0; i < cast.count; ++i) {
        const float* inputs = in.values(rows[i], p) + first;
        for (Mask left = in.nonzero(rows[i], p) >> first & ((Mask{1} << kBlock) - 1); left;) {
          const size_t c = Pop(left), k = c * batch + counts[c]++;
          terms[k] = {rows[i], inputs[c]};
          dots[k] = Vec{};
        }
      }
      const size_t block = p * kSlab + first * kFeatures;
      size_t ahead = block + kBlock * kFeatures;
      for (int column = 0; column < kFeatures; column += kTile) {
        const float* tile = output_deltas + size_t(column) * in.rows;
        for (int c = 0; c < kBlock; ++c, ahead += kTile) {
          const size_t index = block + c * kFeatures + column;
          Vec w[kTileVecs], g[kTileVecs];
          for (int i = 0; i < kTileVecs; ++i) w[i] = Load(kernel + index + i * kLanes), g[i] = Vec{};
          // Requests are spread through the arithmetic. In a burst they would fill the queue and stall it.
          size_t requested = 0;
          const auto request_line = [&] {
            Prefetch(kernel + ahead + requested);
            if (kHasM) Prefetch(m + ahead + requested);
            requested += kLineFloats;
          };
          for (size_t k = size_t(c) * batch, end = k + counts[c]; k < end; ++k) {
            const Term term = terms[k];
            const float* deltas =
                Pinned(term.row == kReference ? inactive_delta + column : tile + term.row * kTile);
            if (requested < kTile) request_line();
            Vec even = dots[k], odd = {};
            for (int i = 0; i < kTileVecs; ++i) {
              const Vec delta = Pinned(Load(deltas + i * kLanes));
              g[i] += term.input * delta;
              (i % 2 ? odd : even) += w[i] * delta;
            }
            dots[k] = even + odd;
          }
          while (requested < kTile) request_line();
          Vec checked = {};
          for (int i = 0; i < kTileVecs; ++i) {
            checked += w[i] * 0;
            Store(result + index + i * kLanes, Step<kRule>(settings, w[i], g[i], m, v, index + i * kLanes));
            if (kRule != Rule::kGradient && i * kLanes % kLineFloats == 0) Prefetch(v + ahead + i * kLanes);
          }
          poison += checked;
        }
      }
      for (int c = 0; c < kBlock; ++c) {
        for (size_t k = size_t(c) * batch, end = k + counts[c]; k < end; ++k) {
          below.values(terms[k].row, p)[first + c] = SumLanes(dots[k]);
        }
      }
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
