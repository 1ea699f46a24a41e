// Sixteen 16-bit numbers in one of AVX2's vectors: to floats and back, and copies of them.
#pragma once
#include "matrices.h"

typedef uint32_t Pairs __attribute__((vector_size(32), aligned(2), may_alias));

// Taking the even and the odd numbers apart needs no shuffles.
struct Sixteen {
  Eight even, odd;
};

// Each number as the upper bits of a lane, which makes a bfloat16 a float.
static inline Sixteen spread(Pairs x) { return {Eight(x << 16), Eight(x & 0xFFFF0000)}; }

// The lower bits of `even`'s lanes, and the upper bits of `odd`'s.
static inline Pairs blend(Pairs even, Pairs odd) {
  return Pairs(_mm256_blend_epi16(__m256i(even), __m256i(odd), 0xAA));
}

// To the nearest bfloat16, and ties to even. A NaN stays one if its lower bits are zero, as they
// are in those that come from bfloat16 or from arithmetic.
static inline Pairs as_halves(Sixteen x) {
  const auto rounded = [](Pairs bits) { return bits + 0x7FFF + (bits >> 16 & 1); };
  return blend(rounded(Pairs(x.even)) >> 16, rounded(Pairs(x.odd)));
}

// Adding 1.5 × 2²³ rounds to a whole number, and leaves it in the lowest bits.
static inline Pairs as_integers(Pairs halves, Sixteen scale) {
  const Sixteen x = spread(halves);
  return blend(Pairs(x.even * scale.even + 0x1.8p23f), Pairs(x.odd * scale.odd + 0x1.8p23f) << 16);
}

// Eight numbers from each of 16 columns, to rows, by interleaving three times.
static inline void turn_8(Strided<Half> from, Strided<Half> to) {
  __m256i x[4][8];
  UNROLLED(j, 8)
    x[0][j] = _mm256_loadu2_m128i((__m128i *)&from.at(0, j + 8), (__m128i *)&from.at(0, j));
  UNROLLED(n, 3) UNROLLED(j, 4) {
    x[n + 1][2 * j] = _mm256_unpacklo_epi16(x[n][j], x[n][j + 4]);
    x[n + 1][2 * j + 1] = _mm256_unpackhi_epi16(x[n][j], x[n][j + 4]);
  }
  UNROLLED(i, 8) *(Pairs *)&to.at(i, 0) = Pairs(x[3][i]);
}

// Into contiguous rows, padded with zeros.
template <long VECTORS>
static void gather(Strided<Half> from, Pairs (*rows)[VECTORS], long height, long width) {
  const Strided<Half> to{(Half *)rows, 16 * VECTORS, 1};
  if (width < 16 * VECTORS) memset(rows, 0, height * sizeof *rows);
  long done = 0;
  if (from.across == 1) {
    done = width / 16 * 16;
    FOR(i, height) UNROLLED(v, VECTORS) if (16 * v < done)
      rows[i][v] = *(Pairs *)&from.at(i, 16 * v);
  } else if (from.down == 1 && height % 8 == 0) {
    for (; done + 16 <= width; done += 16)
      for (long i = 0; i < height; i += 8) turn_8(from.from(i, done), to.from(i, done));
  }
  for (long j = done; j < width; j++) FOR(i, height) to.at(i, j) = from.at(i, j);
}
