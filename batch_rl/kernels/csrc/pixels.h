// From images to level 0: the reference image, and each sample's differences from it.
#pragma once

#include "simd.h"

namespace batch_rl {
namespace {

// AVX-512 would gain little: a line of an Atari frame has only 84 bytes.
constexpr int kBytes = std::min(4 * kLanes, 32);
typedef uint8_t Bytes __attribute__((vector_size(kBytes)));

BATCH_RL_INLINE Bytes LoadBytes(const uint8_t* from) {
  Bytes bytes;
  std::memcpy(&bytes, from, kBytes);
  return bytes;
}

// Boyer and Moore's vote: finds each pixel's majority value if it has one. Any other outcome costs
// only time, so the vote stops at the 255 images that a byte can count.
inline void Vote(const uint8_t* images, int batch, int size, uint8_t* winner) {
  std::memcpy(winner, images, size);
  constexpr int kBlock = 32;  // vectors whose counts stay in L1 while the images stream past
  for (int start = 0; start + kBytes <= size; start += kBlock * kBytes) {
    const int count = std::min(kBlock, (size - start) / kBytes);
    Bytes leads[kBlock] = {};
    for (int n = 0; n < std::min(batch, 255); ++n) {
      for (int i = 0; i < count; ++i) {
        uint8_t* leader = winner + start + i * kBytes;
        const Bytes pixels = LoadBytes(images + size_t(n) * size + start + i * kBytes);
        const Bytes best = leads[i] == 0 ? pixels : LoadBytes(leader);
        leads[i] += Bytes(best != pixels) | 1;  // +1 or -1
        std::memcpy(leader, &best, kBytes);
      }
    }
  }
}

// Four planes' worth of one row of cells, zero-padded: 16 lines of `kSpan` cells.
struct Strip {
  static constexpr int kSpan = 24, kLines = kCell * kCell;
  alignas(64) uint8_t lines[kLines][kSpan * kCell];

  void Read(const Plan& plan, const uint8_t* image, int group, int cell_row, int first_cell) {
    const int offset = first_cell * kCell - plan.left;
    const int begin = std::max(offset, 0), count = std::min(offset + kSpan * kCell, plan.width) - begin;
    std::memset(lines, 0, sizeof lines);
    for (int i = 0; i < kLines && count > 0; ++i) {
      const int plane = group * kCell + i / kCell, y = cell_row * kCell + i % kCell - plan.top;
      if (plane >= plan.planes || y < 0 || y >= plan.height) continue;
      std::memcpy(lines[i] + begin - offset, image + (plane * plan.height + y) * plan.width + begin, count);
    }
  }

  // The set of cells that hold a different pixel.
  Mask Differences(const Strip& other) const {
    uint32_t cells[kSpan];
    for (int x = 0; x < kSpan * kCell; x += kBytes) {
      Bytes any = {};
      for (int i = 0; i < kLines; ++i) any |= LoadBytes(lines[i] + x) ^ LoadBytes(other.lines[i] + x);
      std::memcpy(cells + x / kCell, &any, kBytes);
    }
    Mask set = 0;
    for (int i = 0; i < kSpan; ++i) set |= Mask{cells[i] != 0} << i;
    return set;
  }

  void ReadCell(int cell, float* out) const {
    uint8_t pixels[kChannels[0]];
    BATCH_RL_UNROLL
    for (int i = 0; i < kLines; ++i) std::memcpy(pixels + i * kCell, lines[i] + cell * kCell, kCell);
    for (int i = 0; i < kChannels[0]; ++i) out[i] = pixels[i];
  }
};

inline int CountStrips(const Plan& plan) {
  return plan.groups * plan.cell_rows * CeilDiv(plan.cell_columns, Strip::kSpan);
}

// Calls visit(strip, its index, its first position, its number of cells) for each strip of an image.
template <typename Visit>
BATCH_RL_INLINE void ForEachStrip(const Plan& plan, const uint8_t* image, const Visit& visit) {
  Strip strip;
  for (int row = 0, index = 0; row < plan.groups * plan.cell_rows; ++row) {
    for (int column = 0; column < plan.cell_columns; column += Strip::kSpan) {
      strip.Read(plan, image, row / plan.cell_rows, row % plan.cell_rows, column);
      const int cells = plan.cell_columns - column;
      visit(strip, index++, row * plan.cell_columns + column, std::min(cells, Strip::kSpan));
    }
  }
}

inline void ReadReference(const Plan& plan, const uint8_t* image, Strip* strips, const Level& level) {
  level.ActivateAll(kReference);
  ForEachStrip(plan, image, [&](const Strip& strip, int index, int first, int cells) {
    strips[index] = strip;
    for (int cell = 0; cell < cells; ++cell) {
      float* values = level.values(kReference, first + cell);
      strip.ReadCell(cell, values);
      level.nonzero(kReference, first + cell) = Nonzero<kChannels[0]>(values);
    }
  });
}

inline void ReadSample(const Plan& plan, const uint8_t* image, const Strip* reference, const Level& level,
                       int row) {
  level.DeactivateAll(row);
  ForEachStrip(plan, image, [&](const Strip& strip, int index, int first, int) {
    for (Mask cells = strip.Differences(reference[index]); cells;) {
      const int cell = Pop(cells), position = first + cell;
      float* values = level.values(row, position);
      const float* base = level.values(kReference, position);
      strip.ReadCell(cell, values);
      for (int i = 0; i < kChannels[0]; i += kLanes) Store(values + i, Load(values + i) - Load(base + i));
      level.nonzero(row, position) = Nonzero<kChannels[0]>(values);
      level.Activate(row, position);
    }
  });
}

}  // namespace
}  // namespace batch_rl
