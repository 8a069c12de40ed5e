#include "plan.h"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

namespace batch_rl {
namespace {

// One axis of a convolution.
struct Axis {
  int inputs, outputs, window, stride, padding;

  int Source(int output, int tap) const {
    const int input = output * stride + tap - padding;
    return input < inputs ? input : -1;
  }
};

Axis Convolve(int inputs, int window, int stride, bool padded) {
  const int outputs = padded ? CeilDiv(inputs, stride) : (inputs - window) / stride + 1;
  return {inputs, outputs, window, stride, std::max((outputs - 1) * stride + window - inputs, 0) / 2};
}

Links Link(const Axis& y, const Axis& x, int groups = 1) {
  Links links;
  links.inputs = groups * y.inputs * x.inputs;
  links.outputs = y.outputs * x.outputs;
  links.width = x.outputs;
  links.taps = groups * y.window * x.window;
  const int words = CeilDiv(links.inputs, 64);
  links.target.assign(links.taps * links.inputs, -1);
  links.source.assign(links.outputs * links.taps, -1);
  links.linked.assign(links.taps * words, 0);
  for (int tap = 0; tap < links.taps; ++tap) {
    for (int output = 0; output < links.outputs; ++output) {
      const int group = tap / (y.window * x.window);
      const int row = y.Source(output / x.outputs, tap / x.window % y.window);
      const int column = x.Source(output % x.outputs, tap % x.window);
      if (row < 0 || column < 0) continue;
      const int input = (group * y.inputs + row) * x.inputs + column;
      links.target[tap * links.inputs + input] = output;
      links.source[output * links.taps + tap] = input;
      links.linked[tap * words + input / 64] |= Mask{1} << input % 64;
    }
  }
  return links;
}

Plan Build(const Layout& layout) {
  const auto [planes, height, width, padded, normalized] = layout;
  const Axis y0 = Convolve(height, 2 * kCell, kCell, padded), x0 = Convolve(width, 2 * kCell, kCell, padded);
  const Axis y1 = Convolve(y0.outputs, 4, 2, padded), x1 = Convolve(x0.outputs, 4, 2, padded);
  Plan plan{layout};
  plan.top = y0.padding;
  plan.left = x0.padding;
  plan.cell_rows = y0.outputs + 1;
  plan.cell_columns = x0.outputs + 1;
  plan.groups = CeilDiv(planes, kCell);
  plan.blank_line.assign(width, 0);
  plan.links[0] =
      Link({plan.cell_rows, y0.outputs, 2, 1, 0}, {plan.cell_columns, x0.outputs, 2, 1, 0}, plan.groups);
  plan.links[1] = Link(y1, x1);
  plan.links[2] = Link(Convolve(y1.outputs, 3, 1, padded), Convolve(x1.outputs, 3, 1, padded));
  for (int tap = 0; tap < plan.links[0].taps; ++tap) {
    for (int channel = 0; channel < kChannels[0]; ++channel) {
      const int plane = tap / 4 * kCell + channel / (kCell * kCell);
      const int y = tap / 2 % 2 * kCell + channel / kCell % kCell;
      const int x = tap % 2 * kCell + channel % kCell;
      plan.first_kernel_row.push_back(plane < planes ? (y * 2 * kCell + x) * planes + plane : -1);
    }
  }
  return plan;
}

}  // namespace

const Plan& PlanFor(const Layout& layout) {
  static auto* mutex = new std::mutex;
  static auto* plans = new std::map<std::array<int, 5>, Plan>;
  const std::array<int, 5> key = {layout.planes, layout.height, layout.width, layout.padded,
                                  layout.normalized};
  std::lock_guard<std::mutex> lock(*mutex);
  auto found = plans->find(key);
  if (found == plans->end()) found = plans->insert({key, Build(layout)}).first;
  return found->second;
}

}  // namespace batch_rl
