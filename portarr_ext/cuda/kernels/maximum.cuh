// Max pooling, with one thread for each element written. Needs window.cuh, T, LOWEST, and F, in
// which T is compared and summed.

// As in torch, it chooses the first of equal maxima, or the last NaN. Either output may be null.
extern "C" __global__ void maximum(
    const __grid_constant__ Geometry g, const T* x, T* y, I* chosen) {
  Place p;
  if (!locate<true>(g, thread_index(), p)) return;
  F best = LOWEST;
  I found = -1;
  over_taps(g, p, [&](I index) {
    const F value = widen(x[index]);
    if (found < 0 || value > best || value != value) best = value, found = index;
  });
  if (y) y[thread_index()] = T(best);
  if (chosen) chosen[thread_index()] = found;
}

extern "C" __global__ void maximum_grad(
    const __grid_constant__ Geometry g, const T* dy, T* dx, const I* chosen) {
  Place p;
  const I here = thread_index();
  if (!locate<false>(g, here, p)) return;
  F total = 0;
  over_windows(g, p, [&](I index, const I*) {
    if (chosen[index] == here) total += widen(dy[index]);
  });
  dx[here] = T(total);
}
