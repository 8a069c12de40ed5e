// The library's entry points: XLA's FFI handlers, and a few plain functions for ctypes.
// calls.py checks the shapes of the parameters.
#include <new>

#include "torso.h"
#include "xla/ffi/api/ffi.h"

#define BATCH_RL_EXPORT extern "C" __attribute__((visibility("default")))

namespace batch_rl {
namespace {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;

// More threads than this would mostly spin: the loops are short, and memory sets the pace.
constexpr int kMostThreads = 8;

std::atomic<const Kernels*> selected{&kPortable};

// The variants that this CPU can run, best first.
std::vector<const Kernels*> Supported() {
  std::vector<const Kernels*> variants;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      variants.push_back(&kAvx512);
    }
    variants.push_back(&kAvx2);
  }
#endif
  variants.push_back(&kPortable);
  return variants;
}

// True now and then. Weights stay at one address for a whole run, so that is often enough for a
// system call. The period is prime, so that every call of a training loop gets its turn.
bool Occasionally(std::atomic<unsigned>& calls) { return ++calls % 31 == 0; }

// Returns false if memory ran out.
template <typename Call>
bool RunOn(int threads, void (*pass)(const Call&, Team&), const Call& call) try {
  Team team(std::min(threads, kMostThreads));
  pass(call, team);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

// The size of XLA's pool is the number of cores that the process was given.
template <typename Call>
ffi::Error Run(void (*pass)(const Call&, Team&), const Call& call, ffi::ThreadPool& pool, int threads) {
  if (RunOn(std::min(int(pool.num_threads()), threads), pass, call)) return ffi::Error::Success();
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "No memory for the sparse kernels' scratch space");
}

// A torso with no dense layer passes an empty kernel for it.
const float* NullIfEmpty(Floats array) { return array.element_count() ? array.typed_data() : nullptr; }

// `parameters` are the four kernels, then the four biases, then the normalisations' if there are any.
// Only the planes from `first_plane` on are read, and of those as many as the first kernel takes.
ForwardCall Describe(bool padded, int first_plane, ffi::BufferR4<ffi::U8> images,
                     ffi::RemainingArgs parameters, ffi::Result<Floats> features) {
  constexpr size_t kNorms = 2 * (kLayers + 1);
  const auto shape = images.dimensions();
  const int planes = parameters.get<Floats>(0)->dimensions()[2];
  const Layout layout{planes, int(shape[2]), int(shape[3]), padded, parameters.size() > kNorms};
  const size_t plane = shape[2] * shape[3];
  ForwardCall call{PlanFor(layout), int(shape[0]), images.typed_data() + first_plane * plane,
                   shape[1] * plane};
  if (layout.normalized) call.norms = parameters.get<Floats>(kNorms)->typed_data();
  for (int i = 0; i <= kLayers; ++i) {
    call.kernels[i] = NullIfEmpty(*parameters.get<Floats>(i));
    call.biases[i] = parameters.get<Floats>(kLayers + 1 + i)->typed_data();
  }
  call.features = features->typed_data();
  static std::atomic<unsigned> calls;
  if (Occasionally(calls))
    PreferHugePages(call.kernels[kLayers], parameters.get<Floats>(kLayers)->size_bytes());
  return call;
}

// An empty tape means "keep none".
ffi::Error Forward(ffi::ThreadPool pool, int32_t threads, bool padded, int32_t first_plane,
                   ffi::BufferR4<ffi::U8> images, ffi::RemainingArgs parameters, ffi::Result<Floats> features,
                   ffi::ResultBuffer<ffi::U8> tape) {
  ForwardCall call = Describe(padded, first_plane, images, parameters, features);
  call.tape = tape->element_count() ? tape->typed_data() : nullptr;
  return Run(selected.load()->forward, call, pool, threads);
}

// The memo must be aliased.
ffi::Error Act(ffi::ThreadPool pool, int32_t threads, bool padded, int32_t first_plane, ffi::Buffer<ffi::U8>,
               ffi::BufferR0<ffi::PRED> fresh, ffi::BufferR4<ffi::U8> images, ffi::RemainingArgs parameters,
               ffi::Result<Floats> features, ffi::ResultBuffer<ffi::U8> memo) {
  const ActCall call{Describe(padded, first_plane, images, parameters, features), memo->typed_data(),
                     *fresh.typed_data()};
  return Run(selected.load()->act, call, pool, threads);
}

// `inputs` are the four kernels; `results` are the gradients of those, and then of the four biases. `norms`
// may be empty.
ffi::Error Backward(ffi::ThreadPool pool, int32_t planes, int32_t height, int32_t width, bool padded,
                    int32_t threads, ffi::Buffer<ffi::U8> tape, Floats features, Floats cotangent,
                    Floats norms, ffi::RemainingArgs inputs, ffi::Result<Floats> norm_gradients,
                    ffi::RemainingRets results) {
  const Layout layout{planes, height, width, padded, norms.element_count() > 0};
  BackwardCall call{PlanFor(layout), int(features.dimensions()[0]), tape.typed_data(), features.typed_data(),
                    cotangent.typed_data()};
  for (int i = 0; i <= kLayers; ++i) {
    call.kernels[i] = NullIfEmpty(*inputs.get<Floats>(i));
    call.kernel_results[i] = (*results.get<Floats>(i))->typed_data();
    call.bias_gradients[i] = (*results.get<Floats>(kLayers + 1 + i))->typed_data();
  }
  call.norms = NullIfEmpty(norms), call.norm_gradients = norm_gradients->typed_data();
  call.rule = Rule::kGradient;
  return Run(selected.load()->backward, call, pool, threads);
}

size_t DenseBytes(const Plan& plan) {
  return sizeof(float) * plan.positions(kLayers) * kChannels[kLayers] * kFeatures;
}

// A torso that is being trained, as `Descent` in ../descent.py describes it.
struct Descent {
  void* tape;
  const float *features, *cotangent, *norms;
  const Settings* settings;
  int64_t threads, rule, batch, planes, height, width, padded, normalized;
  const float* kernels[kLayers + 1];
  float *kernel_results[kLayers + 1], *bias_gradients[kLayers + 1], *norm_gradients, *v, *m;
  uint8_t* idle;
};

// A torso and a linear layer, as `DirectNetwork` in ../direct.py describes them.
struct Network {
  int64_t threads, batch, planes, height, width, padded, outputs;
  void* memo;
  float *features, *results;
  const float *kernels[kLayers + 1], *biases[kLayers + 1], *head_kernel, *head_bias;
};

XLA_FFI_DEFINE_HANDLER(kForward, Forward,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Attr<int32_t>("threads")
                           .Attr<bool>("padded")
                           .Attr<int32_t>("first_plane")
                           .Arg<ffi::BufferR4<ffi::U8>>()
                           .RemainingArgs()
                           .Ret<Floats>()
                           .Ret<ffi::Buffer<ffi::U8>>());

XLA_FFI_DEFINE_HANDLER(kAct, Act,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Attr<int32_t>("threads")
                           .Attr<bool>("padded")
                           .Attr<int32_t>("first_plane")
                           .Arg<ffi::Buffer<ffi::U8>>()
                           .Arg<ffi::BufferR0<ffi::PRED>>()
                           .Arg<ffi::BufferR4<ffi::U8>>()
                           .RemainingArgs()
                           .Ret<Floats>()
                           .Ret<ffi::Buffer<ffi::U8>>());

XLA_FFI_DEFINE_HANDLER(kBackward, Backward,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Attr<int32_t>("planes")
                           .Attr<int32_t>("height")
                           .Attr<int32_t>("width")
                           .Attr<bool>("padded")
                           .Attr<int32_t>("threads")
                           .Arg<ffi::Buffer<ffi::U8>>()
                           .Arg<Floats>()
                           .Arg<Floats>()
                           .Arg<Floats>()
                           .RemainingArgs()
                           .Ret<Floats>()
                           .RemainingRets());

}  // namespace

BATCH_RL_EXPORT XLA_FFI_Error* batch_rl_forward(XLA_FFI_CallFrame* frame) { return kForward(frame); }
BATCH_RL_EXPORT XLA_FFI_Error* batch_rl_act(XLA_FFI_CallFrame* frame) { return kAct(frame); }
BATCH_RL_EXPORT XLA_FFI_Error* batch_rl_backward(XLA_FFI_CallFrame* frame) { return kBackward(frame); }

// Acts with no JAX in between. Returns false if memory ran out.
BATCH_RL_EXPORT bool batch_rl_act_directly(const Network* network, const uint8_t* images, bool fresh) {
  const Network& n = *network;
  const Plan& plan = PlanFor({int(n.planes), int(n.height), int(n.width), bool(n.padded), false});
  ActCall call{{plan, int(n.batch), images, size_t(n.planes * n.height * n.width)}, n.memo, fresh};
  std::copy_n(n.kernels, kLayers + 1, call.kernels);
  std::copy_n(n.biases, kLayers + 1, call.biases);
  call.features = n.features;
  static std::atomic<unsigned> calls;
  if (fresh && Occasionally(calls)) PreferHugePages(n.kernels[kLayers], DenseBytes(plan));
  if (!RunOn(n.threads, selected.load()->act, call)) return false;
  for (int64_t row = 0; row < n.batch; ++row) {
    for (int64_t out = 0; out < n.outputs; ++out) {
      double sum = n.head_bias[out];
      for (int i = 0; i < kFeatures; ++i)
        sum += double(n.features[row * kFeatures + i]) * n.head_kernel[i * n.outputs + out];
      n.results[row * n.outputs + out] = sum;
    }
  }
  return true;
}

// The backward pass, which also steps the dense kernel. Returns false if memory ran out.
BATCH_RL_EXPORT bool batch_rl_backward_directly(const Descent* descent) {
  const Descent& d = *descent;
  const Plan& plan =
      PlanFor({int(d.planes), int(d.height), int(d.width), bool(d.padded), bool(d.normalized)});
  BackwardCall call{plan, int(d.batch), d.tape, d.features, d.cotangent};
  std::copy_n(d.kernels, kLayers + 1, call.kernels);
  std::copy_n(d.kernel_results, kLayers + 1, call.kernel_results);
  std::copy_n(d.bias_gradients, kLayers + 1, call.bias_gradients);
  if (d.normalized) call.norms = d.norms, call.norm_gradients = d.norm_gradients;
  call.rule = Rule(d.rule), call.settings = *d.settings;
  call.m = d.m, call.v = d.v, call.idle = d.idle;
  static std::atomic<unsigned> calls;
  if (Occasionally(calls)) {
    for (float* moment : {d.m, d.v}) PreferHugePages(moment, DenseBytes(plan));
  }
  return RunOn(d.threads, selected.load()->backward, call);
}

// Steps the other parameters. Returns false if memory ran out.
BATCH_RL_EXPORT bool batch_rl_step(const Descent* descent, const Parameter* parameters, int count) {
  const StepCall call{Rule(descent->rule), *descent->settings, parameters, count};
  return RunOn(descent->threads, selected.load()->step, call);
}

BATCH_RL_EXPORT void batch_rl_catch_up(float* moment, float decay, const uint8_t* idle, size_t rows) {
  FlushDenormals flush;
  selected.load()->catch_up(moment, decay, idle, rows);
}

BATCH_RL_EXPORT void batch_rl_help(const std::atomic<bool>* done) { Team::Volunteer(*done); }

BATCH_RL_EXPORT size_t batch_rl_tape_bytes(int batch, int planes, int height, int width, bool padded,
                                           bool normalized) {
  Arena arena;
  Tape{arena, PlanFor({planes, height, width, padded, normalized}), batch};
  return arena.bytes();
}

BATCH_RL_EXPORT size_t batch_rl_memo_bytes(int batch, int planes, int height, int width, bool padded,
                                           bool normalized) {
  Arena arena;
  Memo{arena, PlanFor({planes, height, width, padded, normalized}), batch};
  return arena.bytes();
}

// The name of the index-th best instruction set of this CPU, or null after the last.
BATCH_RL_EXPORT const char* batch_rl_instruction_set(int index) {
  const auto variants = Supported();
  return size_t(index) < variants.size() ? variants[index]->name : nullptr;
}

BATCH_RL_EXPORT void batch_rl_select(int index) { selected = Supported().at(index); }

}  // namespace batch_rl
