// The kernels for any CPU, in 128-bit vectors: SSE2 on x86-64, NEON on arm64.
#include "torso.h"

#define BATCH_RL_LANES 4
#include "acting.h"
#include "passes.h"

const batch_rl::Kernels batch_rl::kPortable = {"portable", Forward, Act, Backward, StepParameters, CatchUp};
