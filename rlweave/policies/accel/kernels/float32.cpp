// Products of float32.
#include "sparse.h"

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
static void dots(const Sums &p) {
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

extern "C" void run(const Sums &p) {
  void (*method)(const Sums &) = dense;
  if (std::min(p.rows, p.columns) <= 8 && p.depth >= 32 && p.a.across == 1 && p.b.down == 1)
    method = dots;
  else if (suits_sparse(p))
    method = sparse;
  if (p.rows < 16)
    return share(p, p.columns, [&](long first, long columns) {
      float *bias = p.bias ? p.bias + first : nullptr;
      method({p.a, p.b.from(0, first), p.out.from(0, first), bias, p.rows, p.depth, columns});
    });
  share(p, p.rows, [&](long first, long rows) {
    method({p.a.from(first, 0), p.b, p.out.from(first, 0), p.bias, rows, p.depth, p.columns});
  });
}
