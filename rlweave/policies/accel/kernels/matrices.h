// What every product shares: views of matrices, copies between them, and threads.
// products.py builds one of the .cpp files here, with LANES as the floats in one of the processor's
// vectors, and SPARSE_ROWS as the number of rows that skip their zeros together.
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

// A vector of the first `count` numbers, which may be none or all. Its other lanes are zero.
template <class Number>
static inline Vector load_first(const Number *from, long count) {
#if LANES == 16 && defined __AVX512F__
  if constexpr (sizeof(Number) == 4)
    return _mm512_maskz_loadu_ps((1 << std::clamp(count, 0L, 16L)) - 1, from);
#endif
  if (count >= LANES) return load<Vector>(*from);
  Vector vector{};
  FOR(i, count) vector[i] = from[i];
  return vector;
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

template <class Number>
struct Strided {
  Number *data;
  long down, across;
  Number &at(long row, long column) const { return data[row * down + column * across]; }
  Strided from(long row, long column) const { return {&at(row, column), down, across}; }
  Strided turned() const { return {data, across, down}; }
};
using Matrix = Strided<float>;

struct alignas(64) Line {
  float numbers[16];
};

static float *space(std::vector<Line> &room, long floats) {
  room.resize(std::max<size_t>(room.size(), floats / 16 + 1));
  return room[0].numbers;
}

// out = a·b + bias, laid out as `bound_product` fills it. Rows of `out` are contiguous, and `bias`
// is a row or null.
template <class A, class B = A, class Out = A>
struct Product {
  Strided<A> a;
  Strided<B> b;
  Strided<Out> out;
  float *bias;
  long rows, depth, columns, threads;
};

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

// Calls `work(first, count)` for each thread's share of `all` rows or columns.
template <class P, class Work>
static void share(const P &p, long all, Work work) {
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
