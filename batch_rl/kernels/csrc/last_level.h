// Where the convolutions end: their activations on the way out, and their deltas on the way in.
#pragma once

#include "dense.h"
#include "norm.h"

namespace batch_rl {
namespace {

// Clears the deltas of a position, for its lineup and the reference.
inline void OpenDeltas(const Lineup& lineup, int p, const Level& deltas) {
  for (int i = 0; i < lineup.count; ++i) Zero<kDenseIn>(deltas.values(lineup.rows[i], p));
  Zero<kDenseIn>(deltas.values(kReference, p));
}

// Takes a position's deltas back through the normalisation. The reference's row comes with only the inactive
// samples' deltas, and leaves with the sum of everyone's.
inline void CloseDeltas(const Lineup& lineup, const Level& in, const Norm<kLayers - 1>& norm, int p,
                        const Level& deltas, float* norm_gradients) {
  float* total = deltas.values(kReference, p);
  norm.Backward(kReference, p, total, norm_gradients);
  for (int i = 0; i < lineup.count - lineup.has_reference; ++i) {
    const int row = lineup.rows[i];
    float* own = deltas.values(row, p);
    norm.Backward(row, p, own, norm_gradients);
    Add<kDenseIn>(total, own);
    deltas.nonzero(row, p) = norm ? Nonzero<kDenseIn>(own) : in.nonzero(row, p);
  }
  deltas.nonzero(kReference, p) = Nonzero<kDenseIn>(total);
}

// Writes out all of one sample's activations, for a torso that has no dense layer.
inline void CopyActivations(const Level& in, int row, float poison, float* out) {
  for (int p = 0; p < in.positions; ++p, out += kDenseIn) {
    const int source = in.IsActive(row, p) ? in.Leader(row, p) : kReference;
    for (int i = 0; i < kDenseIn; i += kLanes)
      Store(out + i, Select(in.nonzero(source, p) >> i, Load(in.values(source, p) + i)) + poison);
  }
}

// The reverse, for a range of positions. Each sample's cotangent goes to the row that stood in for it.
inline void TakeCotangents(Range range, const BackwardCall& call, const Tape& tape, const Level& deltas,
                           Lineup lineup, float* norm_gradients) {
  const Level& in = tape.levels[kLayers];
  for (int p = range.begin; p < range.end; ++p) {
    lineup.Read(in, p);
    OpenDeltas(lineup, p, deltas);
    for (size_t n = 0; n < size_t(call.batch); ++n) {
      const int row = lineup.rows[lineup.slots[n + 1]];
      const float* from = call.cotangent + (n * in.positions + p) * kDenseIn;
      float* to = deltas.values(row, p);
      for (int i = 0; i < kDenseIn; i += kLanes)
        Store(to + i, Load(to + i) + Select(in.nonzero(row, p) >> i, Load(from + i)));
    }
    CloseDeltas(lineup, in, Norm<kLayers - 1>(call.norms, tape), p, deltas, norm_gradients);
  }
}

}  // namespace
}  // namespace batch_rl
