// Looks steps up in the tables of many shards at once. sampling/steps.py is the other side, and says what
// each field is. storage/shard.py has checked that the tables fit together.
#include <algorithm>

#include "column.h"
#include "export.h"

namespace batch_rl {
namespace {

struct StepTable {
  int64_t episodes;
  const int64_t *first_steps, *first_rows;
  const int8_t* endings;
  Column<int8_t, int32_t> actions;
  Column<int8_t, float> rewards;
};

struct __attribute__((packed)) Step {
  int32_t action;
  float reward;
  int8_t ending;
};

}  // namespace

// Does what `StepTable.read` does, for `count` places. `places` holds their episodes and then their steps,
// and is rewritten. `out` has `width` zeroed steps for each.
BATCH_RL_EXPORT int64_t read_steps(const StepTable* const* tables, int64_t* places, int64_t count,
                                   int64_t width, Step* out) {
  for (int64_t i = 0; i < count; ++i, out += width) {
    const StepTable& table = *tables[i];
    const int64_t* firsts = table.first_steps;
    int64_t &episode = places[i], &step = places[count + i];
    const int64_t in_shard = firsts[episode] + step;
    if (in_shard >= firsts[episode + 1]) {
      episode = std::upper_bound(firsts, firsts + table.episodes, in_shard) - firsts - 1;
      step = in_shard - firsts[episode];
    }
    const int64_t row = table.first_rows[episode] + step, left = firsts[episode + 1] - in_shard;
    for (int64_t k = 0; k < std::min(width, left); ++k) {
      out[k].action = table.actions[row + k];
      out[k].reward = table.rewards[row + k];
    }
    if (left <= width) out[left - 1].ending = table.endings[episode];
  }
  return 0;
}

}  // namespace batch_rl
