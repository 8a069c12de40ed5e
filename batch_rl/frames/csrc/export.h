// Marks a function that ../native.py calls. Its arguments and its result are all 64 bits wide.
#pragma once

#include <cstdint>

static_assert(sizeof(void*) == sizeof(int64_t) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

#define BATCH_RL_EXPORT extern "C" __attribute__((visibility("default")))
