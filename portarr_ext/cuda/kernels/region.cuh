// What the kernels of a lowered program share.

// An operand lies so many bytes past the address in a slot of a table, or past 0 if it has no slot.
// A graph of such kernels serves any arrays: only the table changes.
struct Operand { const i64* slot; i64 offset; };

template <int N> struct Operands {
  Operand each[N];
  __device__ void* operator[](int i) const {
    return in_global((each[i].slot ? *each[i].slot : 0) + each[i].offset);
  }
};

// Calls body(row) for N rows of this thread. With no test between them, their loads go together.
template <int N, int THREADS, class U, class Body> __device__ inline void each_row(U rows, Body body) {
  const U first = U(blockIdx.x) * (N * THREADS) + threadIdx.x;
  if (N > 1 && first + (N - 1) * THREADS < rows) {
    each_turn<N>([&](int j) { body(first + j * THREADS); });
  } else {
#pragma unroll 1
    for (int j = 0; j < N; ++j)
      if (first + j * THREADS < rows) body(first + j * THREADS);
  }
}

// Calls body(at) for this thread's share of a row, which TEAM threads go through together.
template <int TEAM, int UNROLL, i64 LENGTH, class U, class Body>
__device__ inline void each_share(U lane, Body body) {
#pragma unroll UNROLL
  for (U turn = 0; turn < U(LENGTH / TEAM); ++turn) body(turn * TEAM + lane);
  if (lane + 1 <= U(LENGTH % TEAM)) body(U(LENGTH - LENGTH % TEAM) + lane);
}

// One array for each type. One for each reduction would soon be more than a block may have.
template <class V, int N> __device__ inline V* shared_by_reductions() {
  __shared__ V parts[N];
  return parts;
}

// The reduction over a team, whose threads lie APART. Every thread of the block must call this.
template <int TEAM, int APART, int THREADS, class V, class Op>
__device__ inline V over_team(V value, Op op) {
  constexpr int SPAN = TEAM * APART, STEP = APART > 32 ? APART : 32;
#pragma unroll
  for (int step = APART; step < (SPAN < 32 ? SPAN : 32); step *= 2)
    value = op(value, __shfl_xor_sync(~0u, value, step));
  if constexpr (SPAN > STEP) {
    V* const parts = shared_by_reductions<V, THREADS>();
    __syncthreads();  // an earlier call may still be reading
    parts[threadIdx.x] = value;
    __syncthreads();
    const int first = threadIdx.x / SPAN * SPAN + threadIdx.x % APART;
    value = parts[first];
    for (int at = STEP; at < SPAN; at += STEP) value = op(value, parts[first + at]);
  }
  return value;
}

// Of a table whose rows start at the blocks in `firsts`, the row that this block has a piece of.
template <int ROWS> __device__ inline int row_of_block(const Operand* firsts) {
  int low = 0, high = ROWS;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (firsts[middle].offset <= blockIdx.x) low = middle; else high = middle;
  }
  return low;
}

// A table's rows are read so many elements at a time, if all of their operands are aligned.
constexpr int LANES = 4;

template <int N> struct Width { static constexpr int value = N; };

template <class T> __device__ inline bool is_aligned(const T* first) {
  return reinterpret_cast<u64>(first) % alignof(Pack<T, LANES>) == 0;
}

// Calls body(Width<N>, first) for this thread's share of one piece of a row of so many elements.
template <int PIECE, int THREADS, class Body>
__device__ inline void each_pack(i64 piece, i64 size, bool aligned, Body body) {
  const i64 start = piece * PIECE, stop = smaller(start + PIECE, size);
  const i64 tail = aligned ? stop - stop % LANES : start;
  for (i64 i = start + threadIdx.x * LANES; i < tail; i += THREADS * LANES) body(Width<LANES>(), i);
  for (i64 i = tail + threadIdx.x; i < stop; i += THREADS) body(Width<1>(), i);
}
