// Looks many steps up at once: in the tables of shards for sampling/steps.py, and in an online run's for
// sampling/packed.py. Those say what each field is. storage/shard.py has checked that a shard's tables fit
// together.
#include <algorithm>
#include <cstring>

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

enum Ending { kGoesOn, kTerminal, kTruncated };

struct Planner {
  const Step* table;
  int64_t first_number, emulators;
  const uint32_t* ids;
  int64_t id_rows, stack, horizon;
  const double* powers;
};

}  // namespace

// Does what `plan_transitions` and `pack` do, for the `count` transitions that begin at these `numbers`.
BATCH_RL_EXPORT int64_t plan_packed(const Planner* planner, const int64_t* numbers, int64_t count,
                                    uint32_t* packed) {
  const auto [table, first_number, emulators, ids, id_rows, stack, horizon, powers] = *planner;
  for (int64_t i = 0; i < count; ++i) {  // A window is larger than the caches.
    __builtin_prefetch(table + numbers[i] - first_number);
    __builtin_prefetch(ids + numbers[i] % id_rows * (stack + 1));
  }
  for (int64_t i = 0; i < count; ++i) {
    const Step *first = table + numbers[i] - first_number, *last = first;
    double reward = first->reward;
    int64_t steps = 1;
    for (; steps < horizon && last->ending == kGoesOn; ++steps) {
      last += emulators;
      reward += last->reward * powers[steps];
    }
    const float fields[] = {float(first->action),
                            float(horizon > 1 ? reward + 0.0 : reward),
                            float(powers[steps]),
                            float(last->ending == kTerminal),
                            float(last->ending == kTruncated),
                            1};
    uint32_t* out = packed + i;
    for (const float field : fields) std::memcpy(out, &field, sizeof field), out += count;
    const uint32_t* state = ids + numbers[i] % id_rows * (stack + 1);
    const uint32_t* later = ids + (numbers[i] + (last - first)) % id_rows * (stack + 1);
    for (int64_t k = 0; k < stack; ++k, out += count) *out = state[k];
    for (int64_t k = horizon > 1 ? 1 : stack; k <= stack; ++k, out += count) *out = later[k];
  }
  return 0;
}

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
