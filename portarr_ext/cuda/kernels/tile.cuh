// One block's tile of a sum of products. Offsets are the caller's, so a convolution's windows and
// a transposed matrix are read where they lie.

// A part of an operand, LINES by DEPTH, on its way through registers to shared memory. Neighbouring
// threads read DEEP, along the depth, or else along the lines; each reads RUN elements at once.
template <class F, int LINES, int DEPTH, int THREADS, bool DEEP, int RUN> struct Panel {
  static constexpr int PITCH = LINES + 4, SIZE = DEPTH * PITCH;
  static constexpr int ACROSS = (DEEP ? DEPTH : LINES) / RUN, APART = THREADS / ACROSS;
  static constexpr int TURNS = LINES * DEPTH / RUN / THREADS;
  static_assert(APART * ACROSS == THREADS && TURNS * THREADS * RUN == LINES * DEPTH);
  Pack<F, RUN> held[TURNS];

  __device__ static int fast() { return threadIdx.x % ACROSS * RUN; }
  __device__ static int slow(int turn) { return threadIdx.x / ACROSS + turn * APART; }

  // `at(line, depth)` is an element's address. Past the last line it reads that again.
  template <class At> __device__ void load(At at, unsigned first, unsigned lines, unsigned start, unsigned stop) {
    each_turn<TURNS>([&](int turn) {
      const unsigned line = smaller(first + (DEEP ? slow(turn) : fast()), lines - (DEEP ? 1 : RUN));
      const unsigned depth = start + (DEEP ? fast() : slow(turn));
      const auto from = at(line, smaller(depth, stop - (DEEP ? RUN : 1)));
      const auto found = pack_at<RUN>(from);
      each_turn<RUN>([&](int j) { held[turn].lane[j] = depth < stop ? F(widen(found.lane[j])) : F(0); });
    });
  }

  __device__ void store(F* shared) const {
    each_turn<TURNS>([&](int turn) {
      if constexpr (DEEP)
        each_turn<RUN>([&](int j) { shared[(fast() + j) * PITCH + slow(turn)] = held[turn].lane[j]; });
      else
        *reinterpret_cast<Pack<F, RUN>*>(shared + slow(turn) * PITCH + fast()) = held[turn];
    });
  }
};

// A thread sums HIGH by WIDE elements, as squares of four that are spread evenly over the tile.
// `finish(row, column, sum)` is called once for each element, by columns first.
template <class F, int ROWS, int COLUMNS, int DEPTH, int HIGH, int WIDE, bool A_DEEP, int A_RUN,
          bool B_DEEP, int B_RUN, class A, class B, class Finish>
__device__ inline void tile(A a_at, B b_at, unsigned top, unsigned rows, unsigned left,
                            unsigned columns, unsigned start, unsigned stop, Finish finish) {
  constexpr int DOWN = ROWS / HIGH, ALONG = COLUMNS / WIDE, THREADS = DOWN * ALONG;
  Panel<F, ROWS, DEPTH, THREADS, A_DEEP, A_RUN> a;
  Panel<F, COLUMNS, DEPTH, THREADS, B_DEEP, B_RUN> b;
  constexpr int A_PITCH = decltype(a)::PITCH, B_PITCH = decltype(b)::PITCH;
  constexpr int BOTH = decltype(a)::SIZE + decltype(b)::SIZE, BAND = 4 * DOWN * COLUMNS;
  __shared__ Pack<F, 4> memory[(2 * BOTH > BAND ? 2 * BOTH : BAND) / 4];
  F* const shared = reinterpret_cast<F*>(memory);
  const int y = threadIdx.x / ALONG * 4, x = threadIdx.x % ALONG * 4;

  F sums[HIGH][WIDE] = {};
  a.load(a_at, top, rows, start, stop), b.load(b_at, left, columns, start, stop);
  for (unsigned side = 0; start < stop; side ^= 1) {
    F* const a_panel = shared + side * BOTH;
    F* const b_panel = a_panel + decltype(a)::SIZE;
    a.store(a_panel), b.store(b_panel);
    __syncthreads();  // one is enough, since the next turn writes the other side
    if ((start += DEPTH) < stop)
      a.load(a_at, top, rows, start, stop), b.load(b_at, left, columns, start, stop);
    each_turn<DEPTH>([&](int k) {
      Pack<F, 4> of_a[HIGH / 4], of_b[WIDE / 4];
      each_turn<HIGH / 4>([&](int i) { of_a[i] = pack_at<4>(a_panel + k * A_PITCH + i * 4 * DOWN + y); });
      each_turn<WIDE / 4>([&](int j) { of_b[j] = pack_at<4>(b_panel + k * B_PITCH + j * 4 * ALONG + x); });
      each_turn<HIGH * WIDE>([&](int at) {
        const int i = at / WIDE, j = at % WIDE;
        sums[i][j] = fma(of_a[i / 4].lane[i % 4], of_b[j / 4].lane[j % 4], sums[i][j]);
      });
    });
  }

  // By way of shared memory, so that `finish` is written out a few times and not for each sum.
#pragma unroll 1
  for (int band = 0; band < HIGH / 4; ++band) {
    __syncthreads();
    each_turn<4 * WIDE>([&](int at) {
      const int i = at / WIDE, j = at % WIDE;
      shared[(y + i) * COLUMNS + j / 4 * 4 * ALONG + x + j % 4] = band ? sums[HIGH - 4 + i][j] : sums[i][j];
    });
    __syncthreads();
    static_assert(HIGH <= 8 && THREADS % COLUMNS == 0);
    const unsigned column = left + threadIdx.x % COLUMNS;
#pragma unroll 4
    for (int turn = 0; turn < BAND / THREADS; ++turn) {
      const unsigned row = top + band * 4 * DOWN + threadIdx.x / COLUMNS + turn * (THREADS / COLUMNS);
      if (row < rows && column < columns) finish(row, column, shared[turn * THREADS + threadIdx.x]);
    }
  }
}
