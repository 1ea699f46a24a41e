// What every product shares: views of matrices, copies between them, and threads.
// products.py builds float32.cpp, with LANES as the floats in one of the processor's vectors,
// and SPARSE_ROWS as the number of rows that skip their zeros together.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <immintrin.h>
#include <numeric>
#include <omp.h>
#include <vector>

#define FOR(i, n) for (long i = 0; i < (n); i++)
#define UNROLLED(i, n) _Pragma("GCC unroll 16") FOR(i, n)

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));

template <class V>
static inline V load(const float &first) {
  V vector;
  memcpy(&vector, &first, sizeof vector);
  return vector;
}

// A vector of the first `count` numbers, which may be none or all. Its other lanes are zero.
static inline Vector load_first(const float *from, long count) {
#if LANES == 16 && defined __AVX512F__
  return _mm512_maskz_loadu_ps((1 << std::clamp(count, 0L, 16L)) - 1, from);
#else
  if (count >= LANES) return load<Vector>(*from);
  Vector vector{};
  FOR(i, count) vector[i] = from[i];
  return vector;
#endif
}

static inline void store_first(float *to, Vector vector, long count) {
#if LANES == 16 && defined __AVX512F__
  _mm512_mask_storeu_ps(to, (1 << std::clamp(count, 0L, 16L)) - 1, vector);
#else
  if (count >= LANES)
    *(Vector *)to = vector;
  else
    FOR(i, count) to[i] = vector[i];
#endif
}

struct Matrix {
  float *data;
  long down, across;
  float &at(long row, long column) const { return data[row * down + column * across]; }
  Matrix from(long row, long column) const { return {&at(row, column), down, across}; }
  Matrix turned() const { return {data, across, down}; }
};

struct alignas(64) Line {
  float numbers[16];
};

static float *space(std::vector<Line> &room, long floats) {
  room.resize(std::max<size_t>(room.size(), floats / 16 + 1));
  return room[0].numbers;
}

// out = a·b + bias, laid out as `bound_product` fills it. Rows of `out` are contiguous, and `bias`
// is a row or null.
struct Sums {
  Matrix a, b, out;
  float *bias;
  long rows, depth, columns, threads;
};

#ifdef __AVX512F__
// Copies a vector from each of 16 columns to rows, by interleaving the two halves four times.
static inline void turn_16(Matrix from, Matrix to) {
  const __m512i low = _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  __m512 x[5][16];
  UNROLLED(j, 16) x[0][j] = _mm512_loadu_ps(&from.at(0, j));
  UNROLLED(n, 4) UNROLLED(j, 16)
    x[n + 1][j] = _mm512_permutex2var_ps(x[n][j / 2], j % 2 ? high : low, x[n][j / 2 + 8]);
  UNROLLED(i, 16) _mm512_storeu_ps(&to.at(i, 0), x[4][i]);
}
#endif

// Into contiguous rows. A layer's weight lies by columns, and is turned a square at a time.
static void copy(Matrix from, Matrix to, long rows, long columns) {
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
  if (from.down == 1 && rows % 16 == 0)
    for (; turned + 16 <= columns; turned += 16)
      for (long i = 0; i < rows; i += 16) turn_16(from.from(i, turned), to.from(i, turned));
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

// Calls `work(first, count)` for each thread's share of `all` rows or columns.
template <class Work>
static void share(const Sums &p, long all, Work work) {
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
