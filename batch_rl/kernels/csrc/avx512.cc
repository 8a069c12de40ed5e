// The kernels for AVX-512.
#include "torso.h"

#if defined(__x86_64__)
// A pragma after the includes, not a compiler flag: inline functions that this file shares with the
// other variants must stay runnable on any CPU.
#if defined(__clang__)
#pragma clang attribute push(                                                               \
    __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,bmi,bmi2,popcnt"))), \
    apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,bmi,bmi2,popcnt")
#endif

#define BATCH_RL_LANES 16
#include "acting.h"
#include "passes.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const batch_rl::Kernels batch_rl::kAvx512 = {"avx512", Forward, Act, Backward, StepParameters, CatchUp};
#endif
