// Gathers transitions from shards. sampling/stored_gather.py is the other side, and sampling/gather.py says
// what a transition is. A shard's tables come from files, so every index is checked.
#include <algorithm>
#include <cstring>

#include "blocks.h"
#include "export.h"

namespace batch_rl {
namespace {

// A numpy array of one dimension.
struct Column {
  const void* data;
  int64_t size, type;  // numpy's letter for the kind, times 256, plus the bytes of a value

  template <typename T>
  bool Get(int64_t i, T& value) const {
    if (i < 0 || i >= size) return false;
    switch (type) {
      case 'b' * 256 + 1:
      case 'u' * 256 + 1:
        return value = static_cast<const uint8_t*>(data)[i], true;
      case 'u' * 256 + 2:
        return value = static_cast<const uint16_t*>(data)[i], true;
      case 'u' * 256 + 4:
        return value = static_cast<const uint32_t*>(data)[i], true;
      case 'i' * 256 + 1:
        return value = static_cast<const int8_t*>(data)[i], true;
      case 'i' * 256 + 4:
        return value = static_cast<const int32_t*>(data)[i], true;
      case 'u' * 256 + 8:
      case 'i' * 256 + 8:
        return value = static_cast<const int64_t*>(data)[i], true;
      case 'f' * 256 + 4:
        return value = static_cast<const float*>(data)[i], true;
    }
    return false;
  }
};

struct Shard {
  const char* path;
  const uint8_t* memory;
  uint16_t* seals;                        // one per offset
  Column offsets;                         // per member
  Column first_block, first_row, length;  // per episode
  Column action, reward;                  // per row
};

struct Job {
  int64_t block_rows, stack, frame_bytes, horizon;
  const double* powers;        // of gamma, from 0
  const Shard* const* shards;  // null for those that are not loaded
  const int64_t* picks;        // [transition][shard, episode, step]
  uint8_t* frames;
  int32_t* action;
  float* reward;
};

// Copies `count` of an episode's rows from `row` on. The episode has `rows` in its blocks.
bool CopyRows(const Job& job, const Shard& shard, int64_t first_block, int64_t rows, int64_t row,
              int64_t count, int64_t at, File& file) {
  const int64_t size = job.frame_bytes;
  for (int64_t take; count; row += take, count -= take, at += take * size) {
    const int64_t skip = row % job.block_rows, member = first_block + row / job.block_rows;
    take = std::min(count, job.block_rows - skip);
    Read read{shard.path,  shard.memory, 0, 0, nullptr, std::min(job.block_rows, rows - (row - skip)) * size,
              skip * size, take * size,  at};
    if (!shard.offsets.Get(member, read.start) || !shard.offsets.Get(member + 1, read.stop)) return false;
    read.seal = shard.seals + member;
    if (!Carry(read, nullptr, file, job.frames)) return false;
  }
  return true;
}

bool Gather(const Job& job, int64_t i, File& file) {
  const Shard* shard = job.shards[job.picks[3 * i]];
  const int64_t episode = job.picks[3 * i + 1], step = job.picks[3 * i + 2], stack = job.stack;
  int64_t first_block, first_row, length;
  if (!shard || !shard->first_block.Get(episode, first_block) || !shard->first_row.Get(episode, first_row) ||
      !shard->length.Get(episode, length) || step < 0 || step + job.horizon >= length) {
    return false;
  }
  double total = 0, reward;
  for (int64_t k = 0; k < job.horizon; ++k) {
    if (!shard->reward.Get(first_row + step + k, reward)) return false;
    total += reward * job.powers[k];
  }
  job.reward[i] = job.horizon == 1 ? reward : total;  // A sum would lose the sign of -0.
  const auto copy = [&](int64_t row, int64_t count, int64_t frame) {
    return CopyRows(job, *shard, first_block, length + stack - 1, row, count, frame * job.frame_bytes, file);
  };
  return shard->action.Get(first_row + step, job.action[i]) &&
         (job.horizon == 1
              ? copy(step, stack + 1, i * (stack + 1))
              : copy(step, stack, 2 * i * stack) && copy(step + job.horizon, stack, (2 * i + 1) * stack));
}

}  // namespace

// Gathers the transitions with these numbers. Those that reach their episode's end, or whose shard is not
// loaded or is damaged, are left: it moves their numbers to the front, and returns how many they are.
BATCH_RL_EXPORT int64_t gather_stored(const Job* job, int64_t* numbers, int64_t count) {
  File file;
  return std::remove_if(numbers, numbers + count, [&](int64_t i) { return Gather(*job, i, file); }) - numbers;
}

}  // namespace batch_rl
