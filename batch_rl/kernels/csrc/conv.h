// A convolution, any normalisation and its ReLU, forward and backward, on a reference and the differences
// from it.
#pragma once

#include "norm.h"
#include "products.h"

namespace batch_rl {
namespace {

// Loops run over taps outermost, so that one tap's [kIn][kOut] weights stay in L1.
template <int kLayer>
class Conv {
 public:
  static constexpr int kIn = kChannels[kLayer], kOut = kChannels[kLayer + 1], kTapSize = kIn * kOut;

  Conv(const Plan& plan, const Tape& tape, const float* norms = nullptr)
      : links_(plan.links[kLayer]),
        in_(tape.levels[kLayer]),
        out_(tape.levels[kLayer + 1]),
        norm_(norms, tape) {}

  int taps() const { return links_.taps; }

  // For a row whose values are activations: computes its active outputs in a range. Their
  // sums go to `sums` [position][kOut], which may be the row itself.
  void ForwardWhole(int row, Range range, const float* kernel, const float* bias, float* sums) const {
    for (int first = range.begin; first < range.end; first += 64) {
      Mask wanted = 0;
      for (int i = 0; i < std::min(64, range.end - first); ++i)
        wanted |= Mask{out_.IsActive(row, first + i)} << i;
      ForEachMember(wanted, [&](int i) { Copy<kOut>(sums + (first + i) * kOut, bias); });
      for (int tap = 0; tap < taps(); ++tap) {
        Products<kOut> products(kernel + tap * kTapSize);
        for (Mask left = wanted; left;) {
          const int p = first + Pop(left), q = links_.source[p * taps() + tap];
          if (q >= 0) products.Push(sums + p * kOut, in_.values(row, q), in_.nonzero(row, q));
        }
        products.Flush();
      }
      for (Mask left = wanted; left;) {
        const int p = first + Pop(left);
        float* values = out_.values(row, p);
        const float* results = norm_.Forward(row, p, sums + p * kOut, values);
        for (int i = 0; i < kOut; i += kLanes) Store(values + i, Relu(Load(results + i)));
        out_.nonzero(row, p) = out_.firing(row, p) = Nonzero<kOut>(values);
      }
    }
  }

  // Makes active the outputs that a row's active inputs feed.
  void Spread(int row) const {
    out_.DeactivateAll(row);
    ForEachActive(in_, row, [&](int q) {
      for (int tap = 0; tap < taps(); ++tap) {
        if (const int p = links_.target[tap * links_.inputs + q]; p >= 0) out_.Activate(row, p);
      }
    });
  }

  // By linearity, a sample's sums are the reference's plus the convolution of its differences.
  void ForwardSample(int row, const float* kernel, const float* reference_sums) const {
    ForEachLed(out_, row, [&](int p) { Copy<kOut>(out_.values(row, p), reference_sums + p * kOut); });
    for (int tap = 0; tap < taps(); ++tap) {
      Products<kOut> products(kernel + tap * kTapSize);
      ForEachLink(row, tap, [&](int q, int p) {
        const int leader = in_.Leader(row, q);
        products.Push(out_.values(row, p), in_.values(leader, q), in_.nonzero(leader, q));
      });
      products.Flush();
    }
    ForEachLed(out_, row, [&](int p) {
      float* values = out_.values(row, p);
      const float* base = out_.values(kReference, p);
      Mask firing = 0, nonzero = 0;
      norm_.Forward(row, p, values, values);
      for (int i = 0; i < kOut; i += kLanes) {
        Vec v = Relu(Load(values + i));
        firing |= NonzeroLanes(v) << i;
        if (kLayer + 1 < kLayers) v -= Load(base + i);
        nonzero |= NonzeroLanes(v) << i;
        Store(values + i, v);
      }
      out_.firing(row, p) = firing;
      out_.nonzero(row, p) = nonzero;
    });
  }

  // In the functions below, `deltas` are gradients of the sums. A leader holds the sum
  // of its twins' and its own, and the reference's row holds their total over the whole batch.

  void KernelGradient(int tap, const Level& deltas, float* gradient) const {
    float* matrix = gradient + tap * kTapSize;
    std::fill_n(matrix, kTapSize, 0.0f);
    OuterProducts<kIn, kOut> products(matrix);
    for (int row = 0; row < in_.rows; ++row) {
      ForEachLink(row, tap, [&](int q, int p) {
        const int leader = in_.Leader(row, q);
        products.Push(in_.values(leader, q), in_.nonzero(leader, q), deltas.values(row, p));
      });
    }
    products.Flush();
  }

  void BiasGradient(const Level& deltas, float* gradient) const {
    Zero<kOut>(gradient);
    for (int p = 0; p < links_.outputs; ++p) Add<kOut>(gradient, deltas.values(kReference, p));
  }

  void Transpose(const float* kernel, float* transposed) const {
    for (int start = 0; start < taps() * kTapSize; start += kTapSize) {
      for (int o = 0; o < kOut; ++o) {
        for (int i = 0; i < kIn; ++i) transposed[start + o * kIn + i] = kernel[start + i * kOut + o];
      }
    }
  }

  // The gradient of one row's inputs. An active input feeds only active outputs.
  void InputGradient(int row, const float* transposed, const Level& deltas, const Level& below) const {
    ForEachActive(in_, row, [&](int q) { Zero<kIn>(below.values(row, q)); });
    for (int tap = 0; tap < taps(); ++tap) {
      Products<kIn> products(transposed + tap * kTapSize);
      ForEachLink(row, tap, [&](int q, int p) {
        products.Push(below.values(row, q), deltas.values(row, p), deltas.nonzero(row, p));
      });
      products.Flush();
    }
  }

  // Turns input gradients into the deltas of the layer below. The inactive samples share the
  // reference's ReLU, so their sum is enough: the batch's total less the active samples.
  void GateInputGradients(Range range, const Level& below, const Norm<kLayer - 1>& norm,
                          float* norm_gradients) const {
    for (int q = range.begin; q < range.end; ++q) {
      float* total = below.values(kReference, q);
      Vec inactive[kIn / kLanes], active[kIn / kLanes] = {};
      for (int i = 0; i < kIn; i += kLanes) inactive[i / kLanes] = Load(total + i);
      for (int row = in_.rows - 1; row >= 1; --row) {  // Twins come before their leader.
        if (!in_.IsActive(row, q)) continue;
        float* values = below.values(row, q);
        if (!in_.Leads(row, q)) {
          Add<kIn>(below.values(in_.Leader(row, q), q), values);
          continue;
        }
        const Mask firing = in_.firing(row, q);
        for (int i = 0; i < kIn; i += kLanes) {
          const Vec gradient = Load(values + i);
          inactive[i / kLanes] -= gradient;
          Store(values + i, Select(firing >> i, gradient));
        }
        norm.Backward(row, q, values, norm_gradients);
        below.nonzero(row, q) = norm ? Nonzero<kIn>(values) : firing;
        for (int i = 0; i < kIn; i += kLanes) active[i / kLanes] += Load(values + i);
      }
      for (int i = 0; i < kIn; i += kLanes)
        Store(total + i, Select(in_.firing(kReference, q) >> i, inactive[i / kLanes]));
      norm.Backward(kReference, q, total, norm_gradients);
      AddVecs<kIn / kLanes>(total, active);
      below.nonzero(kReference, q) = Nonzero<kIn>(total);
    }
  }

 private:
  // Calls visit(input, output) for each active input of a row that a tap reads for an output that the row
  // leads.
  template <typename Visit>
  BATCH_RL_INLINE void ForEachLink(int row, int tap, const Visit& visit) const {
    const int* target = &links_.target[tap * links_.inputs];
    ForEach(
        in_.active(row), &links_.linked[tap * in_.words], in_.words,
        [&](int q) { return out_.Leads(row, target[q]); }, [&](int q) { visit(q, target[q]); });
  }

  const Links& links_;
  const Level in_, out_;
  const Norm<kLayer> norm_;
};

}  // namespace
}  // namespace batch_rl
