// Products of bfloat16, on a processor that multiplies it.
#include "matrices.h"

// Each "float" of a and b holds two neighbours along the depth. Sums are float32.
using Number = float;
static inline void add_term(Vector &sum, float a, Vector b) {
  sum = _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_ps(a), (__m512bh)b);
}

#include "dense.h"

// Rows `first` to `first + rows` of a bfloat16 matrix as pairs: in place, or else put into `room`.
static Matrix paired(Strided<Half> x, long first, long rows, long depth,
                     std::vector<uint32_t> &room) {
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

static void some_rows(const Product<Half> &p, long first, long rows) {
  thread_local std::vector<uint32_t> rooms[2];
  thread_local std::vector<Line> room;
  const long count = rows * p.columns;
  float *const sums = space(room, count);
  const Matrix a = paired(p.a, first, rows, p.depth, rooms[0]);
  const Matrix b = paired(p.b.turned(), 0, p.columns, p.depth, rooms[1]).turned();
  dense({a, b, {sums, p.columns, 1}, nullptr, rows, (p.depth + 1) / 2, p.columns});
  uint16_t *out = (uint16_t *)p.out.data + first * p.columns;
  for (long i = 0; i < count; i += LANES) {
    const __m256bh rounded = _mm512_cvtneps_pbh(_mm512_loadu_ps(&sums[i]));
    const __mmask16 wanted = (1 << std::min<long>(count - i, LANES)) - 1;
    _mm256_mask_storeu_epi16(out + i, wanted, (__m256i)rounded);
  }
}

extern "C" void run(const Product<Half> &p) {
  share(p, p.rows, [&](long first, long rows) { some_rows(p, first, rows); });
}
