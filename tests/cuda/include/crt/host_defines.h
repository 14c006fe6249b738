// What CUDA's half-precision headers expect of the toolkit's file of this name.
#define __host__
#define __device__
#define __device_builtin__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define __forceinline__ inline
#define __CUDA_RUNTIME_API_H__  // none of the runtime is needed
