// out = a·b + bias, for the sizes of a policy's layers. products.py builds it, with LANES as the
// floats in one of the processor's vectors, FORMAT as one of the three below, and SPARSE_ROWS as
// the number of rows that skip their zeros together.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <immintrin.h>
#include <numeric>
#include <omp.h>
#include <vector>

#define FLOAT32 0
#define PAIRED 1   // bfloat16, on a processor that multiplies it
#define WIDENED 2  // bfloat16, made float32 as it is read

#define FOR(i, n) for (long i = 0; i < (n); i++)
#define UNROLLED(i, n) _Pragma("GCC unroll 16") FOR(i, n)

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(64)));

// A bfloat16 is the upper half of a float.
struct Half {
  uint16_t bits;
  operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

template <class V>
static inline V load(const float &first) {
  V vector;
  memcpy(&vector, &first, sizeof vector);
  return vector;
}

template <class V>
static inline V load(const Half &first) {
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64)
    return V(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((__m256i *)&first)), 16));
#endif
  V vector;
  UNROLLED(i, long(sizeof vector / 4)) vector[i] = (&first)[i];
  return vector;
}

template <class Number>
struct Strided {
  Number *data;
  long down, across;
  Number &at(long row, long column) const { return data[row * down + column * across]; }
  Strided from(long row, long column) const { return {&at(row, column), down, across}; }
  Strided turned() const { return {data, across, down}; }
};
using Matrix = Strided<float>;
using Operand = Strided<std::conditional_t<FORMAT == WIDENED, Half, float>>;

struct alignas(64) Line {
  float numbers[16];
};

static float *space(std::vector<Line> &room, long floats) {
  room.resize(std::max<size_t>(room.size(), floats / 16 + 1));
  return room[0].numbers;
}

// Laid out as `bound_product` fills it. Rows of `out` are contiguous; `bias` is a row or null.
struct Product {
  Matrix a;
  Operand b;
  Matrix out;
  float *bias;
  long rows, depth, columns, threads;
};

// When PAIRED, each "float" of a and b holds two neighbours along the depth. Sums are float32.
static inline void add_term(Vector &sum, float a, Vector b) {
#if FORMAT == PAIRED
  sum = _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_ps(a), (__m512bh)b);
#else
  sum += a * b;
#endif
}

#ifdef __AVX512F__
// Copies a vector from each of 16 columns to rows, by interleaving the two halves four times.
// A vector of bfloat16 makes 32 rows: they are turned in pairs, and widened afterwards.
template <class Number>
static inline void turn_16(Strided<Number> from, Matrix to) {
  const __m512i low = _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  __m512 x[5][16];
  UNROLLED(j, 16) x[0][j] = _mm512_loadu_ps(&from.at(0, j));
  UNROLLED(n, 4) UNROLLED(j, 16)
    x[n + 1][j] = _mm512_permutex2var_ps(x[n][j / 2], j % 2 ? high : low, x[n][j / 2 + 8]);
  UNROLLED(i, 16) if (sizeof(Number) == 4) {
    _mm512_storeu_ps(&to.at(i, 0), x[4][i]);
  } else {
    _mm512_storeu_ps(&to.at(2 * i, 0), __m512(Bits(x[4][i]) << 16));
    _mm512_storeu_ps(&to.at(2 * i + 1, 0), __m512(Bits(x[4][i]) & 0xFFFF0000));
  }
}
#endif

// Into contiguous rows. A layer's weight lies by columns, and is turned a square at a time.
template <class From>
static void copy(From from, Matrix to, long rows, long columns) {
  if (from.across == 1) {
    FOR(i, rows) {
      long j = 0;
      for (; j + LANES <= columns; j += LANES)
        *(Vector *)&to.at(i, j) = load<Vector>(from.at(i, j));
      for (; j < columns; j++) to.at(i, j) = from.at(i, j);
    }
    return;
  }
  long turned = 0;
#ifdef __AVX512F__
  constexpr long TALL = 64 / sizeof *from.data;
  if (from.down == 1 && rows % TALL == 0)
    for (; turned + 16 <= columns; turned += 16)
      for (long i = 0; i < rows; i += TALL) turn_16(from.from(i, turned), to.from(i, turned));
#endif
  if (from.down == 1 && rows % 4 == 0)
    for (; turned + 4 <= columns; turned += 4)
      for (long i = 0; i < rows; i += 4) {
        __m128 x[4];
        UNROLLED(j, 4) x[j] = load<__m128>(from.at(i, turned + j));
        _MM_TRANSPOSE4_PS(x[0], x[1], x[2], x[3]);
        UNROLLED(j, 4) _mm_storeu_ps(&to.at(i + j, turned), x[j]);
      }
  for (long j = turned; j < columns; j++) FOR(i, rows) to.at(i, j) = from.at(i, j);
}

// A part of b, copied so that it is contiguous, padded, and small enough for the first cache.
template <int VECTORS, int DEPTH>
struct Block {
  static constexpr long WIDTH = VECTORS * LANES;
  alignas(64) Vector b[DEPTH][VECTORS], bias[VECTORS];
  long depth, width;
  bool is_first;

  Block(const Product &p, long top, long left)
      : depth(std::min<long>(DEPTH, p.depth - top)),
        width(std::min(WIDTH, p.columns - left)),
        is_first(top == 0) {
    const Operand from = p.b.from(top, left);
    if (width < WIDTH) memset(b, 0, depth * sizeof b[0]);
    if (from.across == 1 && width == WIDTH)
      FOR(k, depth) UNROLLED(v, VECTORS) b[k][v] = load<Vector>(from.at(k, v * LANES));
    else
      copy(from, {(float *)b, WIDTH, 1}, depth, width);
    memset(bias, 0, sizeof bias);
    if (p.bias && top + depth == p.depth) memcpy(bias, p.bias + left, 4 * width);
  }

  // Calls `add` on the running sums of some rows, which stay in registers meanwhile.
  template <int ROWS, class Row, class Add>
  void update(Row out, Add add) const {
    float edge[ROWS][WIDTH];  // stands in for rows that end before the block does
    Vector *whole[ROWS];
    UNROLLED(i, ROWS) whole[i] = (Vector *)(width == WIDTH ? out(i) : edge[i]);
    if (width < WIDTH && !is_first)
      FOR(i, ROWS) FOR(j, WIDTH) edge[i][j] = j < width ? out(i)[j] : 0;
    Vector sums[ROWS][VECTORS];
    UNROLLED(i, ROWS) UNROLLED(v, VECTORS) sums[i][v] = is_first ? Vector{} : whole[i][v];
    add(sums);
    UNROLLED(i, ROWS) UNROLLED(v, VECTORS) whole[i][v] = sums[i][v] + bias[v];
    if (width < WIDTH) FOR(i, ROWS) memcpy(out(i), edge[i], 4 * width);
  }
};

template <int VECTORS>
using DenseBlock = Block<VECTORS, 512 / VECTORS>;
using SparseBlock = Block<8, 64>;

template <int ROWS, int VECTORS>
static void dense_rows(const DenseBlock<VECTORS> &block, Matrix a, Matrix out, long rows) {
  for (; rows >= ROWS; rows -= ROWS, a = a.from(ROWS, 0), out = out.from(ROWS, 0))
    block.template update<ROWS>([&](long i) { return &out.at(i, 0); }, [&](auto &sums) {
      FOR(k, block.depth) UNROLLED(i, ROWS) UNROLLED(v, VECTORS)
        add_term(sums[i][v], a.at(i, k), block.b[k][v]);
    });
  if constexpr (ROWS > 1) dense_rows<ROWS == 6 ? 4 : ROWS / 2, VECTORS>(block, a, out, rows);
}

// Enough sums to keep the multipliers busy, in AVX2's sixteen registers or AVX-512's thirty-two.
template <int VECTORS = LANES / 4>
static void dense(const Product &p) {
  if (VECTORS > 2 && p.columns <= 2 * LANES) return dense<2>(p);
  for (long top = 0; top < p.depth; top += 512 / VECTORS)
    for (long left = 0; left < p.columns; left += VECTORS * LANES)
      dense_rows<6, VECTORS>({p, top, left}, p.a.from(0, top), p.out.from(0, left), p.rows);
}

// Bit k says that x[k] is not zero. A NaN is not zero.
static uint64_t mark(const float *x, long depth) {
  uint64_t marks = 0;
  if (depth < 64)
    FOR(k, depth) marks |= uint64_t(x[k] != 0) << k;
  else
#ifdef __AVX512F__
    UNROLLED(v, 4)
      marks |= uint64_t(_mm512_cmpneq_ps_mask(_mm512_loadu_ps(&x[16 * v]), __m512{})) << 16 * v;
#else
    UNROLLED(v, 8)
      marks |= uint64_t(_mm256_movemask_ps(__m256(*(Eight *)&x[8 * v] != 0))) << 8 * v;
#endif
  return marks;
}

// Follows each group's first row with the rows whose marks are most like its own, of the next 128.
// Units are correlated, so their later marks mostly agree too.
static void bring_alike_together(std::vector<uint64_t> marks, std::vector<long> &order) {
  const long rows = marks.size();
  FOR(n, rows) if (n % SPARSE_ROWS) {
    const uint64_t first = marks[n - n % SPARSE_ROWS], *others = &marks[n];
    uint64_t best = UINT64_MAX;  // the distance, then the place
    FOR(i, std::min(128L, rows - n))
      best = std::min(best, uint64_t(__builtin_popcountll(first ^ others[i])) << 8 | i);
    std::swap(marks[n], marks[n + best % 256]), std::swap(order[n], order[n + best % 256]);
  }
}

// Asks the second cache for four of the 512 lines in a SparseBlock's part of b.
static inline void fetch(Operand b, long n) {
  UNROLLED(i, 4) {
    const auto *line = b.down == 1 ? &b.at(16 * i, n) : &b.at(n / 2, 64 * (n % 2) + 16 * i);
    asm volatile("prefetcht1 (%0)" ::"r"(line));  // g++ drops the builtin here
  }
}

// The same sums in the same order as `dense`, less the terms that are zero in all of ROWS rows.
// Reads `given` in place of p.a, and calls `finish(row, left, width)` on each part that is done.
template <class From, class Finish>
static void sparse(const Product &p, From given, Finish finish) {
  constexpr int ROWS = SPARSE_ROWS;
  std::vector<uint64_t> marks(p.rows);
  std::vector<long> order(p.rows);
  std::iota(order.begin(), order.end(), 0);
  thread_local std::vector<Line> room;
  for (long top = 0; top < p.depth; top += 64) {
    const long depth = std::min(64L, p.depth - top);
    Matrix a{(float *)&given.at(0, top), given.down, 1};
    if (given.across != 1 || !std::is_same_v<From, Matrix>) {
      a = {space(room, 64 * p.rows), 64, 1};
      copy(given.from(0, top), a, p.rows, depth);
    }
    FOR(i, p.rows) marks[i] = mark(&a.at(i, 0), depth);
    if (ROWS > 1 && top == 0) bring_alike_together(marks, order);
    for (long left = 0; left < p.columns; left += SparseBlock::WIDTH) {
      const SparseBlock block(p, top, left);
      const long right = left + SparseBlock::WIDTH;
      const Operand next = right < p.columns ? p.b.from(top, right) : p.b.from(top + 64, 0);
      for (long n = 0; n < p.rows; n += ROWS) {
        if (ROWS > 1 && n + ROWS <= 128) UNROLLED(r, ROWS) fetch(next, n + r);
        long rows[ROWS];
        const float *x[ROWS];
        uint64_t todo = 0;
        UNROLLED(r, ROWS) {
          rows[r] = order[std::min(n + r, p.rows - 1)];  // the last may be repeated
          x[r] = &a.at(rows[r], 0), todo |= marks[rows[r]];
        }
        block.update<ROWS>([&](long r) { return &p.out.at(rows[r], left); }, [&](auto &sums) {
          for (; todo; todo &= todo - 1) {
            const long k = __builtin_ctzll(todo);
            UNROLLED(v, 8) UNROLLED(r, ROWS) add_term(sums[r][v], x[r][k], block.b[k][v]);
          }
        });
        if (top + depth == p.depth) UNROLLED(r, ROWS) finish(rows[r], left, block.width);
      }
    }
  }
}

// Judged by a sample. Below a quarter of zeros, skipping them costs more than it saves.
template <class From>
static bool suits_sparse(const Product &p, From a) {
  if (std::min({p.rows, p.depth, p.columns}) < 64) return false;
  long zeros = 0;
  FOR(n, 128) zeros += a.at(n * p.rows / 128, n * 61 % p.depth) == 0;
  return zeros > 128 / 4;
}

#if FORMAT == FLOAT32
// The dot products of the run `x` with four runs `y`.
static inline __m128 four_dots(const float *x, const float *const y[4], long depth) {
  Eight sums[4] = {};
  long k = 0;
  for (; k + 8 <= depth; k += 8) UNROLLED(j, 4) sums[j] += *(Eight *)&x[k] * *(Eight *)&y[j][k];
  __m128 s[4];
  UNROLLED(j, 4) {
    const Eight v = sums[j];
    s[j] = __m128{v[0], v[1], v[2], v[3]} + __m128{v[4], v[5], v[6], v[7]};
  }
  _MM_TRANSPOSE4_PS(s[0], s[1], s[2], s[3]);
  __m128 total = (s[0] + s[1]) + (s[2] + s[3]);
  for (; k < depth; k++) total += x[k] * __m128{y[0][k], y[1][k], y[2][k], y[3][k]};
  return total;
}

// For few rows or few columns, where a's rows and b's columns are contiguous. Nothing is copied.
static void dots(const Product &p) {
  Matrix few = p.a, many = p.b.turned(), out = p.out, bias = {p.bias, 0, 1};
  long fewer = p.rows, more = p.columns;
  if (fewer > more) {
    std::swap(few, many), std::swap(fewer, more);
    out = out.turned(), bias = bias.turned();
  }
  for (long first = 0; first < more; first += 4) {
    const float *runs[4];
    UNROLLED(j, 4) runs[j] = &many.at(std::min(first + j, more - 1), 0);
    FOR(i, fewer) {
      const __m128 sums = four_dots(&few.at(i, 0), runs, p.depth);
      UNROLLED(j, 4) if (first + j < more)
        out.at(i, first + j) = p.bias ? sums[j] + bias.at(i, first + j) : sums[j];
    }
  }
}

// After 0.7 ms without wide multiplications, an Intel core throttles the next ones for about as
// long. So acting between updates does a few. Acting alone does not, as they lower the clock.
static void keep_multipliers_awake(long rows) {
  thread_local double last_update = -INFINITY;
  const double now = omp_get_wtime();
  if (rows >= 16) last_update = now;
  if (rows >= 16 || now - last_update > 2e-3) return;
  Vector sums[12] = {};
  FOR(k, 64) UNROLLED(i, 12) {
    asm volatile("" : "+v"(sums[i]));  // or the compiler would drop them
    sums[i] += sums[i] * sums[i];
  }
}

#elif FORMAT == PAIRED
// Rows `first` to `first + rows` of a bfloat16 matrix as pairs: in place, or else put into `room`.
static Matrix paired(Matrix x, long first, long rows, long depth, std::vector<uint32_t> &room) {
  const uint16_t *from = (uint16_t *)x.data + first * x.down;
  if (x.across == 1 && depth % 2 == 0 && x.down % 2 == 0 && (uintptr_t)from % 4 == 0)
    return {(float *)from, x.down / 2, 1};
  const long stride = rows + LANES;  // a power of two would crowd a few sets of the cache
  room.resize(std::max<size_t>(room.size(), (depth + 1) / 2 * stride));
  for (long k = 0; k < depth; k += 2) {
    const bool is_whole = k + 1 < depth;
    const uint16_t *low = from + k * x.across, *high = low + is_whole * x.across;
    uint32_t *to = &room[k / 2 * stride];
    FOR(i, rows) to[i] = low[i * x.down] | uint32_t(high[i * x.down] * is_whole) << 16;
  }
  return {(float *)room.data(), 1, stride};
}

static void reduced(const Product &p, long first, long rows) {
  thread_local std::vector<uint32_t> rooms[2];
  thread_local std::vector<float> sums;
  const long count = rows * p.columns;
  sums.resize(std::max<size_t>(sums.size(), count + LANES));
  const Matrix a = paired(p.a, first, rows, p.depth, rooms[0]);
  const Matrix b = paired(p.b.turned(), 0, p.columns, p.depth, rooms[1]).turned();
  dense({a, b, {sums.data(), p.columns, 1}, nullptr, rows, (p.depth + 1) / 2, p.columns});
  uint16_t *out = (uint16_t *)p.out.data + first * p.columns;
  for (long i = 0; i < count; i += LANES) {
    const __m256bh rounded = _mm512_cvtneps_pbh(_mm512_loadu_ps(&sums[i]));
    const __mmask16 wanted = (1 << std::min<long>(count - i, LANES)) - 1;
    _mm256_mask_storeu_epi16(out + i, wanted, (__m256i)rounded);
  }
}

#else
// To the nearest bfloat16, and ties to even.
static inline void narrow(const float *from, uint16_t *to, long count) {
  long i = 0;
#ifdef __AVX512F__  // g++ would take half-width vectors
  for (; i + 16 <= count; i += 16) {
    const __m512 x = _mm512_loadu_ps(from + i);
    const Bits rounded = x != x ? 0x7FC0 : (Bits(x) + 0x7FFF + (Bits(x) >> 16 & 1)) >> 16;
    _mm256_storeu_si256((__m256i *)(to + i), _mm512_cvtepi32_epi16(__m512i(rounded)));
  }
#endif
  for (; i < count; i++) {
    const uint32_t bits = __builtin_bit_cast(uint32_t, from[i]);
    to[i] = from[i] != from[i] ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
}

static void reduced(const Product &p, long first, long rows) {
  thread_local std::vector<Line> rooms[2];
  const Operand a = Operand{(Half *)p.a.data, p.a.down, p.a.across}.from(first, 0);
  const Matrix sums{space(rooms[0], rows * p.columns), p.columns, 1};
  Product wide{{}, p.b, sums, nullptr, rows, p.depth, p.columns};
  const auto finish = [&](long row, long left, long width) {
    narrow(&sums.at(row, left), (uint16_t *)p.out.data + (first + row) * p.columns + left, width);
  };
  if (suits_sparse(wide, a)) return sparse(wide, a, finish);
  wide.a = {space(rooms[1], rows * p.depth), p.depth, 1};
  copy(a, wide.a, rows, p.depth);
  dense(wide);
  finish(0, 0, rows * p.columns);
}
#endif

// Calls `work(first, count)` for each thread's share of `all` rows or columns.
template <class Work>
static void share(const Product &p, long all, Work work) {
  // torch's count may have been lowered since, as it must be after a fork.
  const long wanted = std::min<long>(p.threads, omp_get_max_threads());
  if (wanted == 1) return work(0, all);
#pragma omp parallel num_threads(wanted)
  {
    const long thread = omp_get_thread_num(), threads = omp_get_num_threads();
    const long first = all * thread / threads;
    work(first, all * (thread + 1) / threads - first);
  }
}

extern "C" void run(const Product &p) {
#if FORMAT != FLOAT32
  share(p, p.rows, [&](long first, long rows) { reduced(p, first, rows); });
#else
  void (*method)(const Product &) = dense;
  if (std::min(p.rows, p.columns) <= 8 && p.depth >= 32 && p.a.across == 1 && p.b.down == 1)
    method = dots;
  else if (suits_sparse(p, p.a))
    method = [](const Product &p) { sparse(p, p.a, [](long, long, long) {}); };
  if (p.rows < 16)
    return share(p, p.columns, [&](long first, long columns) {
      if (LANES == 16) keep_multipliers_awake(p.rows);
      float *bias = p.bias ? p.bias + first : nullptr;
      method({p.a, p.b.from(0, first), p.out.from(0, first), bias, p.rows, p.depth, columns});
    });
  share(p, p.rows, [&](long first, long rows) {
    if (LANES == 16) keep_multipliers_awake(p.rows);
    method({p.a.from(first, 0), p.b, p.out.from(first, 0), p.bias, rows, p.depth, p.columns});
  });
#endif
}
