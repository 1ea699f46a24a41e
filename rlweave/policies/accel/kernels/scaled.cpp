// Products of bfloat16 by AVX-512's 16-bit integers, which take twice the terms that floats do.
//
// Each stretch of 256 numbers in a row of a, or a column of b, is counted in a unit of its own: a
// power of two that brings its Euclidean length under 2^15. So no sum can overflow, by Cauchy and
// Schwarz. A number moves by at most about 2^-15 of that length; if above 2^-6 of it, not at all.
#include "matrices.h"

typedef int32_t Whole __attribute__((vector_size(64)));

constexpr long PAIRS = 128, WIDE = 4;  // a panel of b then fills two thirds of the first cache

// Each lane of these vectors holds two neighbours along the depth.
static inline Vector low(Vector pairs) { return Vector(Bits(pairs) << 16); }
static inline Vector high(Vector pairs) { return Vector(Bits(pairs) & 0xFFFF0000); }

// Up to 16·VECTORS columns of a matrix, over up to 256 rows, as pairs of integers.
template <int VECTORS>
struct alignas(64) Panel {
  Vector pairs[PAIRS][VECTORS], unit[VECTORS];

  void fill(Strided<Half> from, long depth, long width) {
    const long count = (depth + 1) / 2;
    if (width < 16 * VECTORS) memset(pairs, 0, count * sizeof pairs[0]);
    pair_up(from, depth, width);
    find_units(count);
    Vector scale[VECTORS];
    UNROLLED(v, VECTORS) scale[v] = 1 / unit[v];
    FOR(k, count) UNROLLED(v, VECTORS) {
      // Adding 1.5 × 2²³ rounds to a whole number, and leaves it in the lowest bits.
      const Bits first = Bits(low(pairs[k][v]) * scale[v] + 0x1.8p23f);
      const Bits second = Bits(high(pairs[k][v]) * scale[v] + 0x1.8p23f);
      pairs[k][v] = Vector((first & 0xFFFF) | second << 16);
    }
  }

  void pair_up(Strided<Half> from, long depth, long width) {
    const Matrix to{(float *)pairs, 16 * VECTORS, 1};
    long k = 0;
    if (from.down == 1 && from.across % 2 == 0 && (uintptr_t)from.data % 4 == 0)
      copy(Matrix{(float *)from.data, 1, from.across / 2}, to, k = depth / 2, width);
    else if (from.across == 1 && width == 16 * VECTORS)
      for (; k < depth / 2; k++) UNROLLED(v, VECTORS)
        pairs[k][v] = Vector(Bits(load<Vector>(from.at(2 * k, 16 * v))) >> 16 |
                             Bits(load<Vector>(from.at(2 * k + 1, 16 * v))));
    for (; 2 * k < depth; k++) FOR(j, width) {
      const uint32_t second = 2 * k + 1 < depth ? from.at(2 * k + 1, j).bits : 0;
      to.at(k, j) = __builtin_bit_cast(float, from.at(2 * k, j).bits | second << 16);
    }
  }

  // A column whose length is not finite gets NaN, and so do its results.
  void find_units(long count) {
    Vector squares[2][VECTORS];  // their start keeps sums from being subnormal, and units from 0
    UNROLLED(v, VECTORS) squares[0][v] = squares[1][v] = Vector{} + 0x1p-120f;
    FOR(k, count) UNROLLED(v, VECTORS) {
      squares[0][v] += low(pairs[k][v]) * low(pairs[k][v]);
      squares[1][v] += high(pairs[k][v]) * high(pairs[k][v]);
    }
    UNROLLED(v, VECTORS) {
      const Vector length = _mm512_sqrt_ps(squares[0][v] + squares[1][v]) * 1.001f;
      unit[v] = Vector(Bits(length) & 0x7F800000) * 0x1p-14f + length * 0;
    }
  }
};

static inline Whole add_pairs(Whole sum, Vector a, Vector b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // g++ 12's intrinsic copies each sum
  return sum;
}

// Sets ROWS rows of `out`, from `row` on.
template <int ROWS>
static inline void tile(const Panel<1> &a, const Panel<WIDE> &b, long pairs, long row,
                        Vector (&out)[16][WIDE]) {
  Whole sums[ROWS][WIDE];
  UNROLLED(i, ROWS) UNROLLED(v, WIDE) sums[i][v] = Whole{};
  FOR(k, pairs) UNROLLED(i, ROWS) {
    const Vector x = _mm512_set1_ps(((const float *)a.pairs[k])[row + i]);
    UNROLLED(v, WIDE) sums[i][v] = add_pairs(sums[i][v], x, b.pairs[k][v]);
  }
  UNROLLED(i, ROWS) UNROLLED(v, WIDE)
    out[row + i][v] = _mm512_cvtepi32_ps(__m512i(sums[i][v])) * b.unit[v] * a.unit[0][row + i];
}

// Adds one stretch's `sums` to a part of a row. Until the last, the total is kept in `earlier`.
static inline void finish(Vector (&sums)[WIDE], float *earlier, bool is_first, Half *out,
                          long width) {
  if (!is_first) UNROLLED(v, WIDE) sums[v] += ((Vector *)earlier)[v];
  if (out)
    narrow((float *)sums, &out->bits, width);
  else
    memcpy(earlier, sums, sizeof sums);
}

static void some_rows(const Product<Half> &p, long first, long rows) {
  thread_local std::vector<Panel<1>> panels;
  thread_local std::vector<Line> room;
  const long count = (rows + 15) / 16, stride = p.columns + 16 * WIDE;
  const Matrix earlier{space(room, rows * stride), stride, 1};
  panels.resize(std::max<size_t>(panels.size(), count));
  Panel<1> *const a = panels.data();
  Panel<WIDE> b;
  for (long top = 0; top < p.depth; top += 2 * PAIRS) {
    const long depth = std::min(2 * PAIRS, p.depth - top), pairs = (depth + 1) / 2;
    FOR(n, count)
      a[n].fill(p.a.from(first + 16 * n, top).turned(), depth, std::min(16L, rows - 16 * n));
    for (long left = 0; left < p.columns; left += 16 * WIDE) {
      const long width = std::min(16 * WIDE, p.columns - left);
      b.fill(p.b.from(top, left), depth, width);
      FOR(n, count) {
        Vector sums[16][WIDE];
        tile<6>(a[n], b, pairs, 0, sums);
        tile<5>(a[n], b, pairs, 6, sums);
        tile<5>(a[n], b, pairs, 11, sums);
        for (long row = 16 * n; row < std::min(rows, 16 * n + 16); row++) {
          Half *const out = top + depth == p.depth ? &p.out.at(first + row, left) : nullptr;
          finish(sums[row % 16], &earlier.at(row, left), top == 0, out, width);
        }
      }
    }
  }
}

extern "C" void run(const Product<Half> &p) {
  share(p, p.rows, [&](long first, long rows) { some_rows(p, first, rows); });
}
