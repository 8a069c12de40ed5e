// Cuts frames into tiles, keeping each distinct tile once, and joins them again. ../tiles.py is the other
// side.
#include <algorithm>
#include <cstring>

#include "export.h"

namespace {

constexpr int64_t kSide = 12;    // bytes across a tile, and its most lines
constexpr int64_t kVector = 16;  // bytes that one move can copy

struct Tiling {
  int64_t height, width;  // of a frame, in lines and bytes
  int64_t tile_height;

  int64_t tile_bytes() const { return tile_height * kSide; }
  int64_t tiles() const { return (height + tile_height - 1) / tile_height * ((width + kSide - 1) / kSide); }

  // Calls visit(offset in the frame, lines, bytes up to the frame's right edge) for each tile. Those at the
  // edges may be cut off.
  template <typename Visit>
  __attribute__((always_inline)) void ForEachTile(const Visit& visit) const {
    for (int64_t y = 0; y < height; y += tile_height) {
      for (int64_t x = 0; x < width; x += kSide) {
        visit(y * width + x, std::min(tile_height, height - y), width - x);
      }
    }
  }
};

// The caller owns all of this memory.
struct Table {
  uint8_t* tiles;      // with room for every tile of the frames to come
  int32_t* slots;      // a hash table of 1 + a tile's number, or 0
  int64_t slot_count;  // a power of two, and more than the tiles
  int64_t count;       // of tiles so far
};

inline void CopyLines(uint8_t* to, int64_t to_stride, const uint8_t* from, int64_t from_stride, int64_t lines,
                      int64_t bytes) {
  if (lines == kSide && bytes == kSide) {  // With constant sizes, the copies become plain moves.
    for (int i = 0; i < kSide; ++i) std::memcpy(to + i * to_stride, from + i * from_stride, kSide);
  } else {
    for (int64_t i = 0; i < lines; ++i) std::memcpy(to + i * to_stride, from + i * from_stride, bytes);
  }
}

// Returns the number of the tile that lies just past the table's last, and keeps it there if it is new.
int32_t Intern(Table& table, int64_t tile_bytes) {
  const uint8_t* tile = table.tiles + table.count * tile_bytes;
  uint64_t hash = 0;
  for (int64_t i = 0; i < tile_bytes; i += kSide) {
    uint64_t head, tail;  // They overlap.
    std::memcpy(&head, tile + i, 8), std::memcpy(&tail, tile + i + kSide - 8, 8);
    hash = (hash ^ head ^ tail * 0x9e3779b97f4a7c15) * 0xff51afd7ed558ccd;
    hash ^= hash >> 32;
  }
  for (;; ++hash) {
    int32_t& slot = table.slots[hash & (table.slot_count - 1)];
    if (!slot) slot = ++table.count;
    if (!std::memcmp(table.tiles + (slot - 1) * tile_bytes, tile, tile_bytes)) return slot - 1;
  }
}

}  // namespace

// Writes the numbers of each frame's tiles. New tiles are numbered in the order in which they appear.
BATCH_RL_EXPORT int64_t cut_tiles(const Tiling* shape, Table* table, const uint8_t* frames, int64_t count,
                                  int32_t* numbers) {
  const Tiling tiling = *shape;
  const int64_t tile_bytes = tiling.tile_bytes(), per_frame = tiling.tiles();
  for (int64_t n = 0; n < count; ++n, frames += tiling.height * tiling.width) {
    tiling.ForEachTile([&](int64_t offset, int64_t lines, int64_t to_edge) {
      const int64_t bytes = std::min(kSide, to_edge);
      uint8_t* tile = table->tiles + table->count * tile_bytes;
      if (lines * bytes < tile_bytes) std::memset(tile, 0, tile_bytes);
      CopyLines(tile, kSide, frames + offset, tiling.width, lines, bytes);
      // Most tiles are the same as in the frame before, and need no search.
      const bool same = n && !std::memcmp(table->tiles + numbers[-per_frame] * tile_bytes, tile, tile_bytes);
      *numbers = same ? numbers[-per_frame] : Intern(*table, tile_bytes);
      ++numbers;
    });
  }
  return 0;
}

BATCH_RL_EXPORT int64_t join_tiles(const Tiling* shape, const uint8_t* tiles, const uint32_t* numbers,
                                   int64_t count, uint8_t* frames) {
  const Tiling tiling = *shape;
  const int64_t tile_bytes = tiling.tile_bytes(), per_frame = tiling.tiles();
  for (int64_t n = 0; n < count; ++n, frames += tiling.height * tiling.width) {
    const int64_t ahead = n + 1 < count ? per_frame : 0;
    const uint8_t* next_frame = frames + tiling.height * tiling.width;
    tiling.ForEachTile([&](int64_t offset, int64_t lines, int64_t to_edge) {
      // The tiles lie all over a large table, so the next frame's are requested early, as is its place.
      const uint8_t *tile = tiles + *numbers * tile_bytes, *next = tiles + numbers[ahead] * tile_bytes;
      for (const int64_t at : {int64_t{0}, tile_bytes / 2, tile_bytes - 1}) {
        __builtin_prefetch(next + at), __builtin_prefetch(next_frame + at, 1);
      }
      ++numbers, next_frame += tile_bytes;
      uint8_t* to = frames + offset;
      if (lines < kSide || to_edge < kVector) {
        return CopyLines(to, tiling.width, tile, kSide, lines, std::min(kSide, to_edge));
      }
      // The next tile overwrites the bytes that are too many. The last line has none to read after it.
      for (int i = 1; i < kSide; ++i, to += tiling.width, tile += kSide) std::memcpy(to, tile, kVector);
      std::memcpy(to, tile, kSide);
    });
  }
  return 0;
}
