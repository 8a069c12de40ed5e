// The torso's geometry: which position feeds which, through which tap.
#pragma once

#include <cstdint>
#include <vector>

namespace batch_rl {

// A set of up to 64 channels, or one word of a set of positions.
using Mask = uint64_t;

// Level 0 is the image cut into cells of 4 planes x 4 x 4 pixels, which turns the first layer
// (8x8, stride 4) into a 2x2 convolution of stride 1. Level n + 1 is the output of convolution n.
constexpr int kCell = 4;
constexpr int kLayers = 3;
constexpr int kChannels[kLayers + 1] = {64, 32, 64, 64};
constexpr int kFeatures = 512;

constexpr int CeilDiv(int a, int b) { return (a + b - 1) / b; }

struct Links {
  int inputs, outputs;  // positions
  int width;            // of the output
  int taps;
  std::vector<int> target;   // [tap][input]: the output that it feeds, or -1
  std::vector<int> source;   // [output][tap]: the input that it reads, or -1 for padding
  std::vector<Mask> linked;  // [tap]: the set of inputs that have a target
};

// Mirrors `Layout` in calls.py, less the batch.
struct Layout {
  int planes, height, width;  // of the image
  bool padded;                // the convolutions are SAME, and otherwise VALID
  bool normalized;            // layer normalisation comes before each ReLU
};

struct Plan : Layout {
  int top, left;  // pixels of padding
  int cell_rows, cell_columns;
  int groups;  // of 4 planes; a position of level 0 is (group, cell row, cell column)
  Links links[kLayers];
  std::vector<int> first_kernel_row;  // [tap][channel of a cell]: its row in Conv_0's kernel, or -1
  std::vector<uint8_t> blank_line;    // stands in for lines of padding

  int positions(int level) const { return level ? links[level - 1].outputs : links[0].inputs; }
};

// Built on first use, and valid for the life of the process.
const Plan& PlanFor(const Layout& layout);

}  // namespace batch_rl
