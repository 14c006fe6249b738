// One block's tile of a sum of products. Offsets are the caller's, so a convolution's windows and
// a transposed matrix are read where they lie.

// Some lines of an operand. `at(line, depth)` is an element's address. Neighbouring threads read
// DEEP, along the depth, or else along the lines; each reads RUN elements at once.
template <bool DEEP, int RUN, class At> struct Lines { At at; unsigned first, count; };

template <bool DEEP, int RUN, class At>
__device__ inline Lines<DEEP, RUN, At> lines(At at, unsigned first, unsigned count) {
  return {at, first, count};
}

// LINES by DEPTH of them, on their way through registers to shared memory. Past the last line it
// reads that again, and if the depth is RAGGED it gives zeros past its end.
template <int LINES, int DEPTH, int THREADS, bool RAGGED, class Of> struct Panel;
template <int LINES, int DEPTH, int THREADS, bool RAGGED, bool DEEP, int RUN, class At>
struct Panel<LINES, DEPTH, THREADS, RAGGED, Lines<DEEP, RUN, At>> {
  static constexpr int PITCH = LINES + 4, SIZE = DEPTH * PITCH;
  static constexpr int ACROSS = (DEEP ? DEPTH : LINES) / RUN, APART = THREADS / ACROSS;
  static constexpr int TURNS = LINES * DEPTH / RUN / THREADS;
  static_assert(APART * ACROSS == THREADS && TURNS * THREADS * RUN == LINES * DEPTH);
  const Lines<DEEP, RUN, At> of;
  decltype(pack_at<RUN>(of.at(0, 0))) held[TURNS];

  __device__ static unsigned place(bool fast, int turn) {
    return fast ? threadIdx.x % ACROSS * RUN : threadIdx.x / ACROSS + turn * APART;
  }

  // It only loads, so that nothing waits for memory until `store`.
  __device__ void load(unsigned start, unsigned stop) {
    each_turn<TURNS>([&](int turn) {
      const unsigned line = smaller(of.first + place(!DEEP, turn), of.count - (DEEP ? 1 : RUN));
      const unsigned depth = start + place(DEEP, turn), last = stop - (DEEP ? RUN : 1);
      held[turn] = pack_at<RUN>(of.at(line, RAGGED ? smaller(depth, last) : depth));
    });
  }

  template <class F> __device__ void store(F* shared, unsigned left) const {
    each_turn<TURNS>([&](int turn) {
      const unsigned depth = place(DEEP, turn);
      F* const to = shared + depth * PITCH + place(!DEEP, turn);
      Pack<F, RUN> own;
      each_turn<RUN>([&](int j) {
        own.lane[j] = RAGGED && depth >= left ? F(0) : F(widen(held[turn].lane[j]));
      });
      if constexpr (DEEP) each_turn<RUN>([&](int j) { to[j * PITCH] = own.lane[j]; });
      else *reinterpret_cast<Pack<F, RUN>*>(to) = own;
    });
  }
};

// A thread sums HIGH by WIDE elements, as squares of four that are spread evenly over the tile.
// `finish(row, column, sum)` is called once for each element, by columns first.
template <class F, int ROWS, int COLUMNS, int DEPTH, int HIGH, int WIDE, bool RAGGED, class A,
          class B, class Finish>
__device__ inline void tile(A rows, B columns, unsigned start, unsigned stop, Finish finish) {
  constexpr int DOWN = ROWS / HIGH, ALONG = COLUMNS / WIDE, THREADS = DOWN * ALONG;
  static_assert(HIGH <= 8 && THREADS % COLUMNS == 0);
  Panel<ROWS, DEPTH, THREADS, RAGGED, A> a{rows};
  Panel<COLUMNS, DEPTH, THREADS, RAGGED, B> b{columns};
  constexpr int A_PITCH = decltype(a)::PITCH, B_PITCH = decltype(b)::PITCH;
  constexpr int BOTH = decltype(a)::SIZE + decltype(b)::SIZE, BAND = 4 * DOWN * COLUMNS;
  __shared__ Pack<F, 4> memory[(2 * BOTH > BAND ? 2 * BOTH : BAND) / 4];
  F* const shared = reinterpret_cast<F*>(memory);
  const int y = threadIdx.x / ALONG * 4, x = threadIdx.x % ALONG * 4;

  F sums[HIGH][WIDE] = {};
  a.load(start, stop), b.load(start, stop);
#pragma unroll 1
  for (unsigned side = 0; start < stop; side ^= 1) {
    F* const a_panel = shared + side * BOTH;
    F* const b_panel = a_panel + decltype(a)::SIZE;
    a.store(a_panel, stop - start), b.store(b_panel, stop - start);
    __syncthreads();  // one is enough, since the next turn writes the other side
    if ((start += DEPTH) < stop) a.load(start, stop), b.load(start, stop);
    each_turn<DEPTH>([&](int k) {
      const F *const a_run = a_panel + k * A_PITCH + y, *const b_run = b_panel + k * B_PITCH + x;
      Pack<F, 4> of_a[HIGH / 4], of_b[WIDE / 4];
      each_turn<HIGH / 4>([&](int i) { of_a[i] = pack_at<4>(a_run + i * 4 * DOWN); });
      each_turn<WIDE / 4>([&](int j) { of_b[j] = pack_at<4>(b_run + j * 4 * ALONG); });
      each_turn<HIGH * WIDE>([&](int at) {
        const int i = at / WIDE, j = at % WIDE;
        sums[i][j] = fma(of_a[i / 4].lane[i % 4], of_b[j / 4].lane[j % 4], sums[i][j]);
      });
    });
  }

  // By way of shared memory, so that `finish` is written out a few times and not for each sum.
  const unsigned column = columns.first + threadIdx.x % COLUMNS;
#pragma unroll 1
  for (int band = 0; band < HIGH / 4; ++band) {
    __syncthreads();
    each_turn<WIDE>([&](int at) {
      const int i = at % 4, square = at / 4 * 4;
      Pack<F, 4> own;
      each_turn<4>([&](int j) {
        own.lane[j] = band ? sums[HIGH - 4 + i][square + j] : sums[i][square + j];
      });
      memory[((y + i) * COLUMNS + square * ALONG + x) / 4] = own;
    });
    __syncthreads();
    const unsigned top = rows.first + band * 4 * DOWN + threadIdx.x / COLUMNS;
#pragma unroll 4
    for (int turn = 0; turn < BAND / THREADS; ++turn) {
      const unsigned row = top + turn * (THREADS / COLUMNS);
      if (row < rows.count && column < columns.count)
        finish(row, column, shared[turn * THREADS + threadIdx.x]);
    }
  }
}
