// The geometry of portarr.ops.window, for arrays laid out as (outer, *space, inner).
// Needs RANK, and I, a signed type that holds every index.

// A GPU has no instruction that divides. In 32 bits, a / b is a * factor >> shift.
struct Inverse { I factor, shift; };
struct Axis {
  I length, out, size, stride, dilation, before, after, uneven;
  Inverse of_length, of_out, of_stride;
};
struct Geometry { I outer, inner; Inverse of_inner; Axis axes[RANK]; };

struct Run { I first, count; };
struct Place { I outer, inner, at[RANK]; };

// For a >= 0, as is the next.
__device__ inline I quotient(I a, I b, Inverse inverse) {
  return sizeof(I) == 4 ? I((u64)(unsigned)a * (unsigned)inverse.factor >> inverse.shift) : a / b;
}

// For dilations, which are mostly 1.
__device__ inline I ceil_div(I a, I b) { return b == 1 ? a : (a + b - 1) / b; }

// The relation between elements and uneven windows is symmetric, so this gives both directions.
__device__ inline Run share(I i, I of, I among) {
  const I first = (i64)i * among / of;
  return {first, I((((i64)i + 1) * among + of - 1) / of) - first};
}

// The elements of window o that are not padding.
__device__ inline Run taps(const Axis& a, I o) {
  if (a.uneven) return share(o, a.out, a.length);
  const I start = o * a.stride - a.before;
  const I skipped = start < 0 ? ceil_div(-start, a.dilation) : 0;
  const I stop = start < a.length ? smaller(a.size, ceil_div(a.length - start, a.dilation)) : 0;
  return {start + skipped * a.dilation, larger(stop - skipped, I(0))};
}

// The windows that span element i. With dilation, some of them step over it.
__device__ inline Run windows(const Axis& a, I i) {
  if (a.uneven) return share(i, a.length, a.out);
  const I lowest = i + a.before - (a.size - 1) * a.dilation;
  const I first = quotient(larger(lowest, I(0)) + a.stride - 1, a.stride, a.of_stride);
  return {first, smaller(a.out, quotient(i + a.before, a.stride, a.of_stride) + 1) - first};
}

__device__ inline bool touches(const Axis& a, I o, I i) {
  return a.dilation == 1 || (i + a.before - o * a.stride) % a.dilation == 0;
}

// Splits an index into an array of inputs or of outputs. False if it lies past the end.
template <bool OUTPUT> __device__ inline bool locate(const Geometry& g, I index, Place& p) {
  const auto next = [&](I extent, Inverse inverse) {
    const I whole = index;
    index = quotient(whole, extent, inverse);
    return whole - index * extent;
  };
  p.inner = next(g.inner, g.of_inner);
#pragma unroll
  for (int a = RANK - 1; a >= 0; --a) {
    const Axis& axis = g.axes[a];
    p.at[a] = OUTPUT ? next(axis.out, axis.of_out) : next(axis.length, axis.of_length);
  }
  p.outer = index;
  return index < g.outer;
}

__device__ inline I thread_index() { return (I)blockIdx.x * (I)blockDim.x + (I)threadIdx.x; }

// Calls body(index) for each element of a window, in row-major order.
template <int A = 0, class Body>
__device__ inline void each_tap(const Geometry& g, const Run* runs, I index, I inner, Body body) {
  if constexpr (A == RANK) {
    body(index * g.inner + inner);
  } else {
    const I first = index * g.axes[A].length + runs[A].first;
    for (I k = 0; k < runs[A].count; ++k)
      each_tap<A + 1>(g, runs, first + k * g.axes[A].dilation, inner, body);
  }
}

// Calls body(index, o) for each window that holds the element at p; o is its place on each axis.
// Gradients gather in this way, so they need no atomics and repeat from run to run.
template <int A = 0, class Body>
__device__ inline void each_window(
    const Geometry& g, const Place& p, const Run* runs, I* o, I index, Body body) {
  if constexpr (A == RANK) {
    body(index * g.inner + p.inner, o);
  } else {
    for (o[A] = runs[A].first; o[A] < runs[A].first + runs[A].count; ++o[A])
      if (touches(g.axes[A], o[A], p.at[A]))
        each_window<A + 1>(g, p, runs, o, index * g.axes[A].out + o[A], body);
  }
}

template <class Body>
__device__ inline void over_taps(const Geometry& g, const Place& p, Body body) {
  Run runs[RANK];
#pragma unroll
  for (int a = 0; a < RANK; ++a) runs[a] = taps(g.axes[a], p.at[a]);
  each_tap(g, runs, p.outer, p.inner, body);
}

template <class Body>
__device__ inline void over_windows(const Geometry& g, const Place& p, Body body) {
  Run runs[RANK];
  I o[RANK];
#pragma unroll
  for (int a = 0; a < RANK; ++a) runs[a] = windows(g.axes[a], p.at[a]);
  each_window(g, p, runs, o, p.outer, body);
}
