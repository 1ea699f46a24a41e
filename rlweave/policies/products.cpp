// out = a·b + bias, for the sizes of a policy's layers. products.py builds it, with LANES as the
// floats in one of the processor's vectors, and BFLOAT16 as 1 for that format or 0 for float32.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <omp.h>
#include <vector>
#include <xmmintrin.h>
#if BFLOAT16
#include <immintrin.h>
#endif

#define FOR(i, n) for (long i = 0; i < (n); i++)
#define UNROLLED(i, n) _Pragma("GCC unroll 16") FOR(i, n)

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));

struct Matrix {
  float *data;
  long down, across;  // strides
  float &at(long row, long column) const { return data[row * down + column * across]; }
  Matrix from(long row, long column) const { return {&at(row, column), down, across}; }
  Matrix turned() const { return {data, across, down}; }
};

// Laid out as `bound_product` fills it. Rows of `out` are contiguous; `bias` is a row or null.
struct Product {
  Matrix a, b, out;
  float *bias;
  long rows, depth, columns, threads;
};

// In bfloat16, each "float" of a and b holds two neighbours along the depth. Sums are float32.
static inline void add_term(Vector &sum, float a, Vector b) {
#if BFLOAT16
  sum = _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_ps(a), (__m512bh)b);
#else
  sum += a * b;
#endif
}

// Into contiguous rows. A layer's weight lies by columns, and is turned 4 × 4 numbers at a time.
static void copy(Matrix from, Matrix to, long rows, long columns) {
  long turned = 0;
  if (from.down == 1 && rows % 4 == 0)
    for (; turned + 4 <= columns; turned += 4)
      for (long i = 0; i < rows; i += 4) {
        __m128 x[4];
        UNROLLED(j, 4) x[j] = _mm_loadu_ps(&from.at(i, turned + j));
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
    const Matrix from = p.b.from(top, left);
    if (width < WIDTH) memset(b, 0, depth * sizeof b[0]);
    if (from.across == 1 && width == WIDTH)
      FOR(k, depth) UNROLLED(v, VECTORS) b[k][v] = ((Vector *)&from.at(k, 0))[v];
    else
      copy(from, {(float *)b, WIDTH, 1}, depth, width);
    memset(bias, 0, sizeof bias);
    if (p.bias && top + depth == p.depth) memcpy(bias, p.bias + left, 4 * width);
  }

  // Calls `add` on the running sums of some rows, which stay in registers meanwhile.
  template <int ROWS, class Add>
  void update(Matrix out, Add add) const {
    float edge[ROWS][WIDTH];  // stands in for rows that end before the block does
    const Matrix whole = width == WIDTH ? out : Matrix{edge[0], WIDTH, 1};
    if (width < WIDTH && !is_first)
      FOR(i, ROWS) FOR(j, WIDTH) edge[i][j] = j < width ? out.at(i, j) : 0;
    Vector sums[ROWS][VECTORS];
    UNROLLED(i, ROWS) UNROLLED(v, VECTORS)
      sums[i][v] = is_first ? Vector{} : ((Vector *)&whole.at(i, 0))[v];
    add(sums);
    UNROLLED(i, ROWS) UNROLLED(v, VECTORS) ((Vector *)&whole.at(i, 0))[v] = sums[i][v] + bias[v];
    if (width < WIDTH) FOR(i, ROWS) memcpy(&out.at(i, 0), edge[i], 4 * width);
  }
};

// Twelve sums, or eight, keep the multipliers busy and fit into AVX2's sixteen registers.
constexpr int DENSE_VECTORS = BFLOAT16 ? 4 : 2, DENSE_DEPTH = 512 / DENSE_VECTORS;
using DenseBlock = Block<DENSE_VECTORS, DENSE_DEPTH>;
using SparseBlock = Block<8, 64>;

template <int ROWS>
static void dense_rows(const DenseBlock &block, Matrix a, Matrix out, long rows) {
  for (; rows >= ROWS; rows -= ROWS, a = a.from(ROWS, 0), out = out.from(ROWS, 0))
    block.update<ROWS>(out, [&](auto &sums) {
      FOR(k, block.depth)
        UNROLLED(i, ROWS) UNROLLED(v, DENSE_VECTORS) add_term(sums[i][v], a.at(i, k), block.b[k][v]);
    });
  if constexpr (ROWS > 1) dense_rows<ROWS == 6 ? 4 : ROWS / 2>(block, a, out, rows);
}

static void dense(const Product &p) {
  for (long top = 0; top < p.depth; top += DENSE_DEPTH)
    for (long left = 0; left < p.columns; left += DenseBlock::WIDTH)
      dense_rows<6>(DenseBlock(p, top, left), p.a.from(0, top), p.out.from(0, left), p.rows);
}

// Bit k of marks[i] says that a[i, k] is not zero. A NaN is not zero.
static void mark(Matrix a, long rows, long depth, uint64_t *__restrict marks) {
  FOR(i, rows) marks[i] = 0;
  if (a.down == 1)
    FOR(k, depth) FOR(i, rows) marks[i] |= uint64_t(a.data[k * a.across + i] != 0) << k;
  else if (a.across == 1 && depth == 64)
    FOR(i, rows) UNROLLED(v, 8) {
      const auto flags = Eight(*(Eight *)&a.at(i, 8 * v) != 0);
      marks[i] |= uint64_t(__builtin_ia32_movmskps256(flags)) << 8 * v;
    }
  else
    FOR(i, rows) FOR(k, depth) marks[i] |= uint64_t(a.at(i, k) != 0) << k;
}

// The same sums in the same order as `dense`, less the terms that are zero.
static void sparse(const Product &p) {
  std::vector<uint64_t> marks(p.rows);
  for (long top = 0; top < p.depth; top += 64) {
    const Matrix a = p.a.from(0, top);
    mark(a, p.rows, std::min(64L, p.depth - top), marks.data());
    for (long left = 0; left < p.columns; left += SparseBlock::WIDTH) {
      const SparseBlock block(p, top, left);
      FOR(i, p.rows) block.update<1>(p.out.from(i, left), [&](auto &sums) {
        for (uint64_t todo = marks[i]; todo; todo &= todo - 1) {
          const long k = __builtin_ctzll(todo);
          UNROLLED(v, 8) add_term(sums[0][v], a.at(i, k), block.b[k][v]);
        }
      });
    }
  }
}

// Judged by a sample. Below a quarter, skipping them costs more than it saves.
static bool has_many_zeros(const Product &p) {
  long zeros = 0;
  FOR(n, 128) zeros += p.a.at(n * p.rows / 128, n * 61 % p.depth) == 0;
  return zeros > 128 / 4;
}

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

#if BFLOAT16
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
    _mm256_mask_storeu_epi16(out + i, (1 << std::min<long>(count - i, LANES)) - 1, (__m256i)rounded);
  }
}
#endif

// Calls `work(first, rows)` for each thread's share of the rows.
template <class Work>
static void share(const Product &p, Work work) {
  // torch's count may have been lowered since, as it must be after a fork.
  const long wanted = std::min<long>(p.threads, omp_get_max_threads());
  if (wanted == 1) return work(0, p.rows);
#pragma omp parallel num_threads(wanted)
  {
    const long thread = omp_get_thread_num(), threads = omp_get_num_threads();
    const long first = p.rows * thread / threads;
    work(first, p.rows * (thread + 1) / threads - first);
  }
}

extern "C" void run(const Product &p) {
#if BFLOAT16
  share(p, [&](long first, long rows) { reduced(p, first, rows); });
#else
  auto method = dense;
  if (std::min(p.rows, p.columns) <= 8 && p.depth >= 32 && p.a.across == 1 && p.b.down == 1)
    method = dots;
  else if (std::min({p.rows, p.depth, p.columns}) >= 64 && has_many_zeros(p))
    method = sparse;
  share(p, [&](long first, long rows) {
    method({p.a.from(first, 0), p.b, p.out.from(first, 0), p.bias, rows, p.depth, p.columns});
  });
#endif
}
