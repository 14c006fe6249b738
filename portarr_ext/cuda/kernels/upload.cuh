// Puts a few words in device memory, in the stream's order and with no wait. Needs WORDS.

struct Words { int each[WORDS]; };

extern "C" __global__ void upload(const __grid_constant__ Words words, int* to, i64 count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = words.each[i];
}
