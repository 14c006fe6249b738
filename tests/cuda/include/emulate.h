// Enough of CUDA to run portarr's kernels on one CPU thread.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>
#include <ucontext.h>

#include <bit>
#include <utility>

#undef __global__
#define __global__
#define __grid_constant__
#undef __launch_bounds__
#define __launch_bounds__(threads)
#define __shared__ static
#define __cvta_global_to_generic reinterpret_cast<void*>
#define __int_as_float std::bit_cast<float>
#define __longlong_as_double std::bit_cast<double>

namespace emulate {
enum Fault { NONE, ARGUMENTS, MISALIGNED, DIVERGED };
struct Index { unsigned x; };
struct Fiber { ucontext_t context; bool done; unsigned shuffles; char stack[1 << 14]; };
static Fiber fibers[1024];
static ucontext_t scheduler;
static int fault;
static bool fibered;
}  // namespace emulate

static emulate::Index threadIdx, blockIdx, blockDim;

static void __syncthreads() {
  if (!emulate::fibered) return void(emulate::fault = emulate::DIVERGED);
  swapcontext(&emulate::fibers[threadIdx.x].context, &emulate::scheduler);
}

template <class V> V __shfl_xor_sync(unsigned, V value, int step) {
  static V offered[2][1024];
  V* round = offered[emulate::fibers[threadIdx.x].shuffles++ % 2];
  round[threadIdx.x] = value;
  __syncthreads();
  return round[threadIdx.x ^ step];
}

// A CPU forgives a misaligned load and a GPU does not. -fsanitize=alignment reports one here.
extern "C" [[gnu::visibility("hidden")]] void __ubsan_handle_type_mismatch_v1(void*, void*) {
  emulate::fault = emulate::MISALIGNED;
}

namespace emulate {
// Runs each thread up to its next barrier in turn, the last first.
template <class Body> void together(Body& body) {
  static Body* current;
  current = &body;
  for (unsigned t = 0; t < blockDim.x; ++t) {
    Fiber& fiber = fibers[t];
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
    fiber.context.uc_link = &scheduler;
    fiber.done = false, fiber.shuffles = 0;
    makecontext(&fiber.context, +[] { (*current)(), fibers[threadIdx.x].done = true; }, 0);
  }
  unsigned done = 0;
  while (!done)
    for (threadIdx.x = blockDim.x; threadIdx.x--;) {
      swapcontext(&scheduler, &fibers[threadIdx.x].context);
      done += fibers[threadIdx.x].done;
    }
  if (done != blockDim.x) fault = DIVERGED;
}

struct Launch { long long first, blocks, threads, barriers, count, *sizes; void** args; };

template <class... A> int run(void (*kernel)(A...), const Launch& launch) {
  return [&]<size_t... N>(std::index_sequence<N...>) -> int {
    if (launch.count != sizeof...(A) || ((launch.sizes[N] != sizeof(A)) || ...)) return ARGUMENTS;
    auto body = [&] { kernel(*static_cast<A*>(launch.args[N])...); };
    fault = NONE, fibered = launch.barriers, blockDim.x = launch.threads;
    for (blockIdx.x = launch.blocks; blockIdx.x-- > launch.first;) {
      if (launch.barriers) together(body);
      else for (threadIdx.x = blockDim.x; threadIdx.x--;) body();
    }
    return fault;
  }(std::index_sequence_for<A...>());
}
}  // namespace emulate

#define ENTRY(name) \
  extern "C" int run_##name(const emulate::Launch* launch) { return emulate::run(name, *launch); }
