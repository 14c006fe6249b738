// What every kernel shares. Bare NVRTC has no math.h, and so no INFINITY.

#define INF __int_as_float(0x7f800000)

typedef long long i64;
typedef unsigned long long u64;

template <class T> __device__ inline T widen(T x) { return x; }
#ifdef __CUDA_FP16_H__
__device__ inline float widen(__half x) { return __half2float(x); }
#endif
#ifdef __CUDA_BF16_H__
__device__ inline float widen(__nv_bfloat16 x) { return __bfloat162float(x); }
#endif

// A plain cast would leave each load to find out which kind of memory it is in.
__device__ inline void* in_global(i64 address) { return __cvta_global_to_generic(address); }

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T lane[N];
};

template <int N, class T> __device__ inline Pack<T, N> pack_at(const T* first) {
  return *reinterpret_cast<const Pack<T, N>*>(first);
}

// Unlike fmax and fmin, these propagate NaN.
template <class V> __device__ inline V larger(V a, V b) { return a > b || a != a ? a : b; }
template <class V> __device__ inline V smaller(V a, V b) { return a < b || a != a ? a : b; }

// Python's remainder, which has the sign of b. C's has that of a.
template <class V> __device__ inline V modulo(V a, V b) {
  const V rest = fmod(a, b);
  return rest == 0 ? copysign(V(0), b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

// Python's floor division, which goes with that remainder.
template <class V> __device__ inline V floor_quotient(V a, V b) {
  const V rest = fmod(a, b), ratio = a / b;
  const V near = (a - rest) / b - V(rest != 0 && (rest < 0) != (b < 0)), below = floor(near);
  return b == 0 ? ratio : copysign(near - below > V(0.5) ? below + 1 : below, ratio);
}

// Of integers. Over 0 both give 0, and the least one over -1 wraps.
template <class V> __device__ inline V whole_modulo(V a, V b) {
  const V rest = b == 0 || (b < 0 && b == V(-1)) ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
template <class V> __device__ inline V whole_quotient(V a, V b) {
  if (b == 0 || (b < 0 && b == V(-1))) return u64(a) * u64(b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// A negative power is rounded towards zero, as CuPy's and torch's are.
template <class V> __device__ inline V whole_power(V x, V power) {
  if (power < 0) return x == 1 || x == V(-1) ? (power & 1 ? x : 1) : 0;
  u64 result = 1;
  for (u64 square = x; power; power >>= 1, square *= square) result *= power & 1 ? square : 1;
  return result;
}

// Generated code is never the body of a loop itself. NVRTC would take a time that is exponential in
// the length of integer arithmetic on the loop's counter, and a random draw would never compile.
template <int N, class Body> __device__ inline void each_turn(Body body) {
#pragma unroll
  for (int j = 0; j < N; ++j) body(j);
}

struct Sum {
  template <class V> __device__ V operator()(V a, V b) const { return a + b; }
};
struct Max {
  template <class V> __device__ V operator()(V a, V b) const { return larger(a, b); }
};

// Every thread of a block of whole warps must call this, and each gets the result. The order is
// fixed, so results repeat from run to run, as they would not with atomics.
template <class V, class Op> __device__ inline V over_block(V value, Op op) {
  __shared__ V warps[32];
  for (int step = 16; step; step /= 2) value = op(value, __shfl_xor_sync(~0u, value, step));
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = warps[0];
  for (unsigned warp = 1; warp < blockDim.x / 32; ++warp) value = op(value, warps[warp]);
  return value;
}
