// Average pooling, with one thread for each element written. Needs window.cuh, T, and F, in which
// T is summed.

// It never counts what ceil_mode adds beyond the padding.
__device__ inline F divisor(const Geometry& g, const I* o, bool count_padding) {
  F product = 1;
#pragma unroll
  for (int a = 0; a < RANK; ++a) {
    Axis axis = g.axes[a];
    if (count_padding) axis.length += axis.before + axis.after, axis.before = 0;
    product *= larger(taps(axis, o[a]).count, I(1));
  }
  return product;
}

extern "C" __global__ void average(
    const __grid_constant__ Geometry g, const T* x, T* y, i64 count_padding) {
  Place p;
  if (!locate<true>(g, thread_index(), p)) return;
  F total = 0;
  over_taps(g, p, [&](I index) { total += widen(x[index]); });
  y[thread_index()] = T(total / divisor(g, p.at, count_padding));
}

extern "C" __global__ void average_grad(
    const __grid_constant__ Geometry g, const T* dy, T* dx, i64 count_padding) {
  Place p;
  if (!locate<false>(g, thread_index(), p)) return;
  F total = 0;
  over_windows(g, p, [&](I index, const I* o) {
    total += widen(dy[index]) / divisor(g, o, count_padding);
  });
  dx[thread_index()] = T(total);
}
