// One launch over many arrays. Needs F, ROWS, SLOTS, SCALARS, LANES and CHUNK.

// Passed by value, so that a launch copies nothing to the device and never waits for it.
struct Table {
  i64 rows;
  F* known;     // by row, then reduction
  F* partials;  // by block, then reduction
  F scalars[SCALARS];
  i64 first[ROWS];     // each row's first block
  i64 size[ROWS];
  i64 vectored[ROWS];  // how many of its leading elements can be moved LANES at a time
  i64 address[SLOTS][ROWS];
};

template <int N> struct Width { static constexpr int value = N; };

template <class T, int N> __device__ inline Pack<T, N>& pack_in(i64 address, i64 i) {
  return *reinterpret_cast<Pack<T, N>*>(static_cast<T*>(in_global(address)) + i);
}

__device__ inline int row_of_block(const Table& table) {
  int low = 0, high = table.rows;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (table.first[middle] <= blockIdx.x) low = middle; else high = middle;
  }
  return low;
}

// Calls body(Width<N>, i) for this thread's share of the block's elements.
template <class Body> __device__ inline void each_pack(const Table& table, int row, Body body) {
  const i64 start = (blockIdx.x - table.first[row]) * CHUNK;
  const i64 stop = smaller(start + CHUNK, table.size[row]);
  const i64 tail = larger(start, smaller(stop, table.vectored[row]));
  for (i64 i = start + threadIdx.x * LANES; i < tail; i += blockDim.x * LANES)
    body(Width<LANES>(), i);
  for (i64 i = tail + threadIdx.x; i < stop; i += blockDim.x) body(Width<1>(), i);
}

template <class Op>
__device__ inline void leave_partial(const Table& table, int which, int count, F value, Op op) {
  value = over_block(value, op);
  if (threadIdx.x == 0) table.partials[(i64)blockIdx.x * count + which] = value;
}

// Run with one block for each row.
template <class Op>
__device__ inline void join_partials(const Table& table, int which, int count, F value, Op op) {
  const i64 first = table.first[blockIdx.x];
  for (i64 block = threadIdx.x; block * CHUNK < table.size[blockIdx.x]; block += blockDim.x)
    value = op(value, table.partials[(first + block) * count + which]);
  value = over_block(value, op);
  if (threadIdx.x == 0) table.known[blockIdx.x * count + which] = value;
}
