// Between an array (batch, channels, *space) and its columns (channels, *window, batch, *out), on
// which a convolution is one matrix product. Needs window.cuh, T, and F, in which T is summed.
// For both kernels, g.outer counts the planes of the columns.

extern "C" __global__ void unfold(
    const __grid_constant__ Geometry g, const T* x, T* columns, i64 batch, i64 channels) {
  Place p;
  if (!locate<true>(g, thread_index(), p)) return;
  I rest = p.outer / (I)batch, offset = 0, plane = 1;
  bool inside = true;
#pragma unroll
  for (int a = RANK - 1; a >= 0; --a) {
    const Axis& axis = g.axes[a];
    const I i = p.at[a] * axis.stride + rest % axis.size * axis.dilation - axis.before;
    inside = inside && i >= 0 && i < axis.length;
    if (inside) offset += i * plane;
    plane *= axis.length, rest /= axis.size;
  }
  const I example = p.outer % (I)batch;
  columns[thread_index()] = inside ? x[(example * (I)channels + rest) * plane + offset] : T(F(0));
}

// The transpose of unfold.
extern "C" __global__ void fold(
    const __grid_constant__ Geometry g, const F* columns, F* dx, i64 batch, i64 channels) {
  Place p;
  if (!locate<false>(g, thread_index(), p) || p.outer >= batch * channels) return;
  const I example = p.outer / (I)channels, channel = p.outer % (I)channels;
  F total = 0;
  over_windows(g, p, [&](I, const I* o) {
    I index = channel;
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      const Axis& axis = g.axes[a];
      const I reach = p.at[a] + axis.before - o[a] * axis.stride;
      index = index * axis.size + ceil_div(reach, axis.dilation);
    }
    index = index * (I)batch + example;
#pragma unroll
    for (int a = 0; a < RANK; ++a) index = index * g.axes[a].out + o[a];
    total += columns[index];
  });
  dx[thread_index()] = total;
}
