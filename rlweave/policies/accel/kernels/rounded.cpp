// Products of bfloat16 by AVX2's 16-bit integers, which take twice the terms that floats do.
//
// Each stretch of 128 numbers in a row of a, or a column of b, is scaled to a Euclidean length just
// under 2^15. Terms are divided by 2^15 and rounded, so by Cauchy and Schwarz their sum fits 16
// bits too. Those that are zero in a are skipped. A stretch of 256 would be 4% quicker, but would
// add over three times the error.
#include "halves.h"

constexpr long STRETCH = 128, VECTORS = 8, WIDTH = 16 * VECTORS;
constexpr float LENGTH = 32600;     // leaves room for every number and term to be rounded up
constexpr float LEAST = 0x1p-120f;  // keeps sums of squares from being subnormal, and units from 0

struct Squares {
  Eight even = Eight{} + LEAST, odd = even;

  void add(Pairs halves) {
    const Sixteen x = spread(halves);
    even += x.even * x.even, odd += x.odd * x.odd;
  }

  float total() const {
    Eight sum = even + odd;
    sum += _mm256_permute2f128_ps(sum, sum, 1);
    sum += _mm256_permute_ps(sum, 0x4E);
    return sum[0] + sum[1];
  }
};

// What the integer 1 stands for, or NaN if the length is not finite.
static inline Eight unit_of(Eight squares) {
  const Eight length = _mm256_sqrt_ps(squares);
  return length * (1 / LENGTH) + length * 0;
}

// Bit k says that number k of these 32 is not zero.
static inline uint32_t mark(const Pairs *x) {
  const __m256i bytes = _mm256_packs_epi16(__m256i(x[0]), __m256i(x[1]));
  return ~_mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_permute4x64_epi64(bytes, 0xD8), __m256i{}));
}

// A stretch of up to 16 rows of a.
struct alignas(64) Rows {
  Pairs numbers[16][STRETCH / 16];
  uint64_t marks[16][2];
  float units[16];

  void fill(Strided<Half> from, long count, long depth) {
    gather(from, numbers, count, depth);
    FOR(i, count) {
      Squares squares;
      UNROLLED(v, STRETCH / 16) squares.add(numbers[i][v]);
      units[i] = squares.total();
    }
    UNROLLED(v, 2) ((Eight *)units)[v] = unit_of(((Eight *)units)[v]);
    FOR(i, count) {
      const Eight scale = _mm256_set1_ps(1 / units[i]);
      Pairs *const x = numbers[i];
      UNROLLED(v, STRETCH / 16) x[v] = as_integers(x[v], {scale, scale});
      UNROLLED(h, 2) marks[i][h] = mark(x + 4 * h) | uint64_t(mark(x + 4 * h + 2)) << 32;
    }
  }
};

// A stretch of up to WIDTH columns of b.
struct alignas(64) Columns {
  Pairs numbers[STRETCH][VECTORS];
  Sixteen units[VECTORS];

  void fill(Strided<Half> from, long depth, long width) {
    gather(from, numbers, depth, width);
    for (long at = 0; at < VECTORS; at += 4) {  // as many as the registers hold
      Squares squares[4];
      Sixteen scales[4];
      FOR(k, depth) UNROLLED(v, 4) squares[v].add(numbers[k][at + v]);
      UNROLLED(v, 4) {
        const Eight even = unit_of(squares[v].even), odd = unit_of(squares[v].odd);
        scales[v] = {1 / even, 1 / odd};
        units[at + v] = {even / 2, odd / 2};  // terms shrink by 2^15, and `spread` gives back 2^16
      }
      FOR(k, depth) UNROLLED(v, 4) numbers[k][at + v] = as_integers(numbers[k][at + v], scales[v]);
    }
  }
};

// A part of a row of the product: over this stretch, and over those before it.
struct alignas(64) Sums {
  __m256i integers[VECTORS];
  Sixteen earlier[VECTORS];

  // Half of the stretch at a time, because all of `Columns` would fill the first cache.
  void add(const Rows &a, long row, const Columns &b, long half) {
    const int16_t *x = (const int16_t *)a.numbers[row] + 64 * half;
    const auto *y = b.numbers + 64 * half;
    asm("" : "+r"(x), "+r"(y));  // or g++ adds up their parts again for each term
    __m256i sums[VECTORS];
    UNROLLED(v, VECTORS) sums[v] = half ? integers[v] : __m256i{};
    for (uint64_t todo = a.marks[row][half]; todo; todo &= todo - 1) {
      const long k = _tzcnt_u64(todo);
      const __m256i factor = _mm256_set1_epi16(x[k]);
      UNROLLED(v, VECTORS)
        sums[v] = _mm256_add_epi16(sums[v], _mm256_mulhrs_epi16(factor, __m256i(y[k][v])));
    }
    UNROLLED(v, VECTORS) integers[v] = sums[v];
  }

  void end_stretch(float unit, const Columns &b, bool is_first) {
    UNROLLED(v, VECTORS) {
      const Sixteen x = spread(Pairs(integers[v])), before = is_first ? Sixteen{} : earlier[v];
      earlier[v] = {_mm256_cvtepi32_ps(__m256i(x.even)) * b.units[v].even * unit + before.even,
                    _mm256_cvtepi32_ps(__m256i(x.odd)) * b.units[v].odd * unit + before.odd};
    }
  }

  void write(Half *out, long width) const {
    Pairs edge[VECTORS], *const to = width == WIDTH ? (Pairs *)out : edge;
    UNROLLED(v, VECTORS) to[v] = as_halves(earlier[v]);
    if (width < WIDTH) memcpy(out, edge, 2 * width);
  }
};

static void some_rows(const Product<Half> &p, long first, long rows) {
  thread_local std::vector<Rows> row_room;
  thread_local std::vector<Sums> sum_room;
  const long groups = (rows + 15) / 16, stretches = (p.depth + STRETCH - 1) / STRETCH;
  row_room.resize(std::max<size_t>(row_room.size(), stretches * groups));
  sum_room.resize(std::max<size_t>(sum_room.size(), rows));
  Sums *const sums = sum_room.data();
  Columns b;
  for (long left = 0; left < p.columns; left += WIDTH)
    for (long top = 0; top < p.depth; top += STRETCH) {
      const long depth = std::min(STRETCH, p.depth - top);
      const long width = std::min(WIDTH, p.columns - left);
      Rows *const a = row_room.data() + top / STRETCH * groups;
      if (left == 0) FOR(n, groups)
        a[n].fill(p.a.from(first + 16 * n, top), std::min(16L, rows - 16 * n), depth);
      b.fill(p.b.from(top, left), depth, width);
      FOR(i, rows) sums[i].add(a[i / 16], i % 16, b, 0);
      FOR(i, rows) {
        sums[i].add(a[i / 16], i % 16, b, 1);
        sums[i].end_stretch(a[i / 16].units[i % 16], b, top == 0);
        if (top + depth == p.depth) sums[i].write(&p.out.at(first + i, left), width);
      }
    }
}

extern "C" void run(const Product<Half> &p) {
  share(p, p.rows, [&](long first, long rows) { some_rows(p, first, rows); });
}
