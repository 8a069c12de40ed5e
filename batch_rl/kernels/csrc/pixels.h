// From images to level 0: the reference image, and each sample's differences from it.
#pragma once

#include "simd.h"

namespace batch_rl {
namespace {

// Boyer and Moore's vote: finds each pixel's majority value if it has one. Any other outcome costs
// only time, and a few images are enough to find the background.
inline void Vote(const uint8_t* images, int batch, int size, size_t stride, uint8_t* winner) {
  constexpr int kVoters = 15;
  std::memcpy(winner, images, size);
  constexpr int kBlock = 32;  // vectors whose counts stay in L1 while the images stream past
  for (int start = 0; start + kBytes <= size; start += kBlock * kBytes) {
    const int count = std::min(kBlock, (size - start) / kBytes);
    Bytes leads[kBlock] = {};
    for (int n = 0; n < std::min(batch, kVoters); ++n) {
      for (int i = 0; i < count; ++i) {
        uint8_t* leader = winner + start + i * kBytes;
        const Bytes pixels = LoadBytes(images + n * stride + start + i * kBytes);
        const Bytes best = leads[i] == 0 ? pixels : LoadBytes(leader);
        leads[i] += Bytes(best != pixels) | 1;  // +1 or -1
        std::memcpy(leader, &best, kBytes);
      }
    }
  }
}

// The 16 lines of an image that a row of cells covers: 4 lines of 4 planes.
class CellRow {
 public:
  static constexpr int kLines = kCell * kCell;

  // `index` counts rows of cells through all the groups of planes.
  CellRow(const Plan& plan, const uint8_t* image, int index) : plan_(plan) {
    for (int i = 0; i < kLines; ++i) {
      const int plane = index / plan.cell_rows * kCell + i / kCell;
      const int y = index % plan.cell_rows * kCell + i % kCell - plan.top;
      const bool inside = plane < plan.planes && y >= 0 && y < plan.height;
      lines_[i] = inside ? image + (plane * plan.height + y) * plan.width : plan.blank_line.data();
    }
  }

  // Calls visit(column) for each cell that differs from the other's.
  template <typename Visit>
  BATCH_RL_INLINE void ForEachDifference(const CellRow& other, const Visit& visit) const {
    if (plan_.width < kBytes) {
      for (int column = 0; column < plan_.cell_columns; ++column) visit(column);
      return;
    }
    for (int start = 0, next = 0; start < plan_.width; start += kBytes) {
      const int x = std::min(start, plan_.width - kBytes);
      Bytes any = {};
      for (int i = 0; i < kLines; ++i) any |= LoadBytes(lines_[i] + x) ^ LoadBytes(other.lines_[i] + x);
      for (Mask pixels = NonzeroBytes(any); pixels;) {
        const int column = (x + Pop(pixels) + plan_.left) / kCell;
        // Without padding, the last few pixels may lie outside every cell.
        if (column >= next && column < plan_.cell_columns) visit(column), next = column + 1;
        pixels &= ~Mask{0} << std::min((column + 1) * kCell - plan_.left - x, 63);
      }
    }
  }

  BATCH_RL_INLINE void ReadCell(int column, Vec* out) const {
    const int x = column * kCell - plan_.left;
    if (x >= 0 && x + kCell <= plan_.width) {
      for (int i = 0; i < kChannels[0] / kLanes; ++i) out[i] = ReadQuads(lines_ + i * kLanes / kCell, x);
      return;
    }
    float pixels[kLines][kCell] = {};
    for (int dx = std::max(-x, 0); dx < kCell && x + dx < plan_.width; ++dx) {
      for (int i = 0; i < kLines; ++i) pixels[i][dx] = lines_[i][x + dx];
    }
    std::memcpy(out, pixels, sizeof pixels);
  }

 private:
  // Four pixels from each of kLanes / 4 lines.
  static BATCH_RL_INLINE Vec ReadQuads(const uint8_t* const* lines, int x) {
    int32_t quads[4] = {};
    for (int i = 0; i < kLanes / kCell; ++i) std::memcpy(&quads[i], lines[i] + x, kCell);
#if BATCH_RL_LANES == 16
    const __m128i bytes = _mm_setr_epi32(quads[0], quads[1], quads[2], quads[3]);
    return __builtin_convertvector(Ints(_mm512_maskz_cvtepu8_epi32(0xffff, bytes)), Vec);
#elif BATCH_RL_LANES == 8
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_setr_epi32(quads[0], quads[1], 0, 0)));
#else
    const uint8_t* bytes = reinterpret_cast<const uint8_t*>(quads);
    return __builtin_convertvector((Ints{bytes[0], bytes[1], bytes[2], bytes[3]}), Vec);
#endif
  }

  const Plan& plan_;
  const uint8_t* lines_[kLines];
};

// Reads the cells of an image that differ from those of `previous`, or all of them if that is null.
inline void ReadWhole(const Plan& plan, const uint8_t* image, const uint8_t* previous, const Level& level,
                      int row) {
  level.DeactivateAll(row);
  for (int index = 0; index < plan.groups * plan.cell_rows; ++index) {
    const CellRow cells(plan, image, index);
    const auto read = [&](int column) {
      const int position = index * plan.cell_columns + column;
      Vec pixels[kChannels[0] / kLanes];
      cells.ReadCell(column, pixels);
      float* values = level.values(row, position);
      for (int i = 0; i < kChannels[0]; i += kLanes) Store(values + i, pixels[i / kLanes]);
      level.nonzero(row, position) = Nonzero<kChannels[0]>(values);
      level.Activate(row, position);
    };
    if (previous) cells.ForEachDifference(CellRow(plan, previous, index), read);
    for (int column = 0; !previous && column < plan.cell_columns; ++column) read(column);
  }
}

inline void ReadSample(const Plan& plan, const uint8_t* image, const uint8_t* reference, const Level& level,
                       int row) {
  level.DeactivateAll(row);
  for (int index = 0; index < plan.groups * plan.cell_rows; ++index) {
    const CellRow cells(plan, image, index);
    cells.ForEachDifference(CellRow(plan, reference, index), [&](int column) {
      const int position = index * plan.cell_columns + column;
      Vec pixels[kChannels[0] / kLanes];
      cells.ReadCell(column, pixels);
      float* values = level.values(row, position);
      const float* base = level.values(kReference, position);
      for (int i = 0; i < kChannels[0]; i += kLanes) Store(values + i, pixels[i / kLanes] - Load(base + i));
      level.nonzero(row, position) = Nonzero<kChannels[0]>(values);
      level.Activate(row, position);
    });
  }
}

}  // namespace
}  // namespace batch_rl
