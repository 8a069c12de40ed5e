// The dense layer's backward pass and optimiser step, in one pass over its kernel and moments.
// The kernel's gradient lives only in registers.
#pragma once

#include "dense.h"
#include "last_level.h"
#include "step.h"

namespace batch_rl {
namespace {

// The pass works on blocks of kBlock rows of the kernel, a tile of columns at a time. Then the
// output's deltas for the tile stay in L1, and the next block arrives from memory meanwhile.
constexpr int kBlock = 8;
constexpr int kTileVecs = kLanes == 16 ? 8 : 4;  // of weights and of gradient: half of the registers
constexpr int kTile = kTileVecs * kLanes;

// The deltas of the layer's output, as [tile][sample][kTile].
struct OutputDeltas {
  float* at(size_t sample, size_t column) const {
    return data + (column / kTile * batch + sample) * kTile + column % kTile;
  }
  float* data;
  size_t batch;
};

// A slot of the lineup, at the position under way.
struct Source {
  const float* deltas;  // of the output, in the first tile
  const float* inputs;
  float* gradients;  // of the inputs
  Mask nonzero;
};

struct DenseBackwardMemory {
  DenseBackwardMemory() = default;
  DenseBackwardMemory(Arena& arena, size_t batch, size_t positions)
      : lineup(arena, batch),
        due(arena.Take<int>(positions * kDenseIn + kBlock)),
        sources(arena.Take<Source>(batch)),
        terms(arena.Take<const Source*>(kBlock * batch + 1)),
        dots(arena.Take<Vec>(kBlock * batch)),
        shared{arena.Take<float>(batch * kFeatures), batch},
        norm_gradients(arena.Take<float>(kNormSize)) {}
  Lineup lineup;
  int* due;  // the rows of the kernel that take a step, in order
  Source* sources;
  const Source** terms;   // [row of the block][up to batch]: those whose input is not zero
  Vec* dots;              // per term: lanes of (row of the kernel) . delta
  OutputDeltas shared;    // by slot of the lineup: the sum of the deltas of its samples
  float* norm_gradients;  // this part's share of them
};

// A moment after some steps with no gradient. A power of the decay would round differently.
template <int kVecs>
BATCH_RL_INLINE void Decay(float* moment, float decay, int steps) {
  Vec values[kVecs];
  for (int i = 0; i < kVecs; ++i) values[i] = Load(moment + i * kLanes);
  while (steps-- > 0) {
    for (Vec& value : values) value *= decay;
  }
  for (int i = 0; i < kVecs; ++i) Store(moment + i * kLanes, values[i]);
}

// Takes the steps that the rows of one moment owe.
void CatchUp(float* moment, float decay, const uint8_t* idle, size_t rows) {
  for (size_t i = 0; i < rows * kFeatures; i += kTile)
    Decay<kTileVecs>(moment + i, decay, idle[i / kFeatures] - kRested);
}

template <Rule kRule>
class DenseBackward {
 public:
  // Handles a range of positions, and writes their deltas to `below`. Returns the Poison of the weights.
  static float Run(Range range, const BackwardCall& call, const Tape& tape, OutputDeltas deltas,
                   const Level& below, const DenseBackwardMemory& memory) {
    DenseBackward pass(call, tape, deltas, below, memory);
    const int* const end = pass.ListDueRows(range);
    const int* due = memory.due;
    for (int p = range.begin; p < range.end; ++p) {
      pass.BeginPosition(p);
      for (const int* last = std::lower_bound(due, end, (p + 1) * kDenseIn); due < last;) {
        const int size = std::min(int(last - due), kBlock);
        pass.DoBlock(due, size);
        due += size;
      }
      CloseDeltas(pass.lineup_, pass.in_, pass.norm_, p, below, memory.norm_gradients);
    }
    return SumLanes(pass.poison_);
  }

 private:
  static constexpr bool kHasV = kRule != Rule::kGradient, kHasM = kHasV && kRule != Rule::kRmsProp;

  DenseBackward(const BackwardCall& call, const Tape& tape, OutputDeltas deltas, const Level& below,
                const DenseBackwardMemory& memory)
      : call_(call),
        in_(tape.levels[kLayers]),
        below_(below),
        norm_(call.norms, tape),
        deltas_(deltas),
        memory_(memory),
        lineup_(memory.lineup) {}

  // Fills `due`, and returns its end. A row that no sample uses is left out if it may rest.
  int* ListDueRows(Range range) {
    int* end = memory_.due;
    for (int p = range.begin; p < range.end; ++p) {
      lineup_.Read(in_, p);
      for (int c = 0, row = p * kDenseIn; c < kDenseIn; ++c, ++row) {
        const bool rests = call_.idle && !(lineup_.channels >> c & 1) && call_.idle[row] != kBusy &&
                           call_.idle[row] != kMostIdle;
        rests ? ++call_.idle[row] : * end++ = row;
      }
    }
    // Prefetches run a block ahead, and so into the next range.
    for (int i = 0; i < kBlock; ++i) end[i] = range.end * kDenseIn + i;
    return end;
  }

  void BeginPosition(int p) {
    lineup_.Read(in_, p);
    OpenDeltas(lineup_, p, below_);
    for (int slot = 0; slot < lineup_.count; ++slot) {
      const int row = lineup_.rows[slot];
      const float* deltas = lineup_.shared[slot] ? memory_.shared.at(slot, 0) : deltas_.at(row - 1, 0);
      memory_.sources[slot] = {deltas, in_.values(row, p), below_.values(row, p), in_.nonzero(row, p)};
      for (int i = 0; lineup_.shared[slot] && i < kFeatures; i += kTile)
        Zero<kTile>(memory_.shared.at(slot, i));
    }
    for (int row = 1; row < in_.rows; ++row) {
      const int slot = lineup_.slots[row];
      if (!lineup_.shared[slot]) continue;
      for (int i = 0; i < kFeatures; i += kTile)
        Add<kTile>(memory_.shared.at(slot, i), deltas_.at(row - 1, i));
    }
  }

  // An input of zero adds nothing to the kernel's gradient, and ReLU would drop its own.
  void DoBlock(const int* due, int size) {
    const Source *const sources = memory_.sources, *const sources_end = sources + lineup_.count;
    const size_t batch = deltas_.batch;
    int counts[kBlock];
    for (int j = 0; j < size; ++j) {
      const Source **const terms = memory_.terms + j * batch, **end = terms;
      const int c = due[j] % kDenseIn;
      for (const Source* source = sources; source < sources_end; ++source)
        *end = source, end += source->nonzero >> c & 1;  // A branch would often be mispredicted.
      counts[j] = end - terms;
    }
    DoTiles(due, size, counts);
    for (int j = 0; j < size; ++j) {
      const int c = due[j] % kDenseIn;
      for (size_t k = j * batch, end = k + counts[j]; k < end; ++k)
        memory_.terms[k]->gradients[c] = SumLanes(memory_.dots[k]);
      if (call_.idle) call_.idle[due[j]] = CanRest(due[j], counts[j]) ? kRested : kBusy;
    }
  }

  // Without a gradient, RMSProp leaves the weights alone at once, and Adam once its mean has reached zero.
  bool CanRest(size_t row, int terms) const {
    if (kRule != Rule::kAdam) return true;
    for (int i = 0; !terms && i < kFeatures; i += kLanes)
      terms = NonzeroLanes(Load(call_.m + row * kFeatures + i)) != 0;
    return !terms;
  }

  // A function of its own, or GCC keeps the innermost loop's values on the stack.
  __attribute__((noinline)) void DoTiles(const int* due, int size, const int* counts) {
    for (size_t column = 0, requested = 0; column < kFeatures; column += kTile) {
      for (int j = 0; j < size; ++j, requested += kTile) {
        const size_t k = j * deltas_.batch, index = size_t(due[j]) * kFeatures + column;
        const size_t ahead = size_t(due[kBlock + requested / kFeatures]) * kFeatures + requested % kFeatures;
        if (const int owed = call_.idle ? call_.idle[due[j]] - kRested : 0; owed > 0) {
          if (kHasM) Decay<kTileVecs>(call_.m + index, call_.settings.m_decay, owed);
          Decay<kTileVecs>(call_.v + index, call_.settings.v_decay, owed);
        }
        DoTile(index, ahead, column, memory_.terms + k, memory_.dots + k, counts[j]);
      }
    }
  }

  // Steps the kTile weights at `index`, and requests those at `ahead`. The requests are spread
  // through the arithmetic: in a burst they would fill the queue and stall it.
  BATCH_RL_INLINE void DoTile(size_t index, size_t ahead, int column, const Source* const* terms, Vec* dots,
                              int count) {
    const float* const kernel = call_.kernels[kLayers];
    float *const result = call_.kernel_results[kLayers], *const m = call_.m, *const v = call_.v;
    const size_t tile = column * deltas_.batch, channel = index / kFeatures % kDenseIn;
    size_t requested = 0;
    const auto request_line = [&] {
      Prefetch(kernel + ahead + requested);
      if (kHasM) Prefetch(m + ahead + requested);
      requested += kLineFloats;
    };

    constexpr bool kSpread = kTile > 2 * kLineFloats;  // Two lines are no burst.
    while (!kSpread && requested < kTile) request_line();

    Vec w[kTileVecs], g[kTileVecs];
    for (int i = 0; i < kTileVecs; ++i) w[i] = Load(kernel + index + i * kLanes), g[i] = Vec{};
    for (int k = 0; k < count; ++k) {
      const float* deltas = Pinned(terms[k]->deltas + tile);
      const float input = terms[k]->inputs[channel];
      if (kSpread && requested < kTile) request_line();
      Vec even = column ? dots[k] : Vec{}, odd = {};
      for (int i = 0; i < kTileVecs; ++i) {
        const Vec delta = Pinned(Load(deltas + i * kLanes));
        g[i] += input * delta;
        (i % 2 ? odd : even) += w[i] * delta;
      }
      dots[k] = even + odd;
    }
    while (requested < kTile) request_line();

    const Settings settings = call_.settings;
    Vec poison = {};
    for (int i = 0; i < kTileVecs; ++i) {
      const Vec stepped = Step<kRule>(settings, w[i], g[i], m, v, index + i * kLanes);
      poison += (kHasV ? stepped : w[i]) * 0;
      Store(result + index + i * kLanes, stepped);
      if (kHasV && i * kLanes % kLineFloats == 0) Prefetch(v + ahead + i * kLanes);
    }
    poison_ += poison;
  }

  const BackwardCall& call_;
  const Level in_, below_;
  const Norm<kLayers - 1> norm_;
  const OutputDeltas deltas_;
  const DenseBackwardMemory memory_;
  Lineup lineup_;
  Vec poison_ = {};
};

}  // namespace
}  // namespace batch_rl
