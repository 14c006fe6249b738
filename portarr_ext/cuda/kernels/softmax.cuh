// Softmax along contiguous rows, with one block for each. Needs T, and F, in which it is summed.

template <class Score> __device__ inline F row_maximum(i64 width, Score score) {
  F top = -INF;
  for (i64 j = threadIdx.x; j < width; j += blockDim.x) top = larger(top, score(j));
  return over_block(top, Max());
}

template <class Score> __device__ inline F row_total(i64 width, F top, Score score) {
  F total = 0;
  for (i64 j = threadIdx.x; j < width; j += blockDim.x) total += exp(score(j) - top);
  return over_block(total, Sum());
}

extern "C" __global__ void softmax(const T* x, T* y, i64 width, i64 logarithm) {
  x += blockIdx.x * width, y += blockIdx.x * width;
  const auto score = [&](i64 j) { return widen(x[j]); };
  const F top = row_maximum(width, score), total = row_total(width, top, score);
  const F shift = log(total);
  for (i64 j = threadIdx.x; j < width; j += blockDim.x)
    y[j] = T(logarithm ? score(j) - top - shift : exp(score(j) - top) / total);
}

// The scores are (batch, heads, queries, keys), for the queries from `first` on.
struct Scores { i64 heads, queries, keys, first, causal, mask_strides[4]; };

// At most one of `allowed` and `added` is not null. A query that sees no key gets zeros.
extern "C" __global__ void attend(
    const __grid_constant__ Scores s, const F* scores, T* weights, const bool* allowed,
    const T* added) {
  const i64 row = blockIdx.x, query = s.first + row % s.queries, head = row / s.queries;
  const i64* strides = s.mask_strides;
  const i64 mask = head / s.heads * strides[0] + head % s.heads * strides[1] + query * strides[2];
  scores += row * s.keys, weights += row * s.keys;
  const auto score = [&](i64 j) -> F {
    const i64 at = mask + j * strides[3];
    if ((s.causal && j > query) || (allowed && !allowed[at])) return -INF;
    return added ? scores[j] + widen(added[at]) : scores[j];
  };
  const F top = row_maximum(s.keys, score), total = row_total(s.keys, top, score);
  for (i64 j = threadIdx.x; j < s.keys; j += blockDim.x)
    weights[j] = T(top == -INF ? F(0) : exp(score(j) - top) / total);
}
