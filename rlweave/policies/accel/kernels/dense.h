// Products that take every term.
#pragma once
#include "matrices.h"

// A part of b, copied so that it is contiguous, padded, and small enough for the first cache.
template <int VECTORS, int DEPTH>
struct Block {
  static constexpr long WIDTH = VECTORS * LANES;
  alignas(64) Vector b[DEPTH][VECTORS], bias[VECTORS];
  long depth, width;
  bool is_first;

  Block(const Sums &p, long top, long left)
      : depth(std::min<long>(DEPTH, p.depth - top)),
        width(std::min(WIDTH, p.columns - left)),
        is_first(top == 0) {
    const Matrix from = p.b.from(top, left);
    if (from.across == 1 && width == WIDTH) {
      FOR(k, depth) UNROLLED(v, VECTORS) b[k][v] = load<Vector>(from.at(k, v * LANES));
    } else if (from.across == 1) {
      FOR(k, depth) UNROLLED(v, VECTORS)
        b[k][v] = load_first(&from.at(k, v * LANES), width - v * LANES);
    } else {
      if (width < WIDTH) memset(b, 0, depth * sizeof b[0]);
      copy(from, {(float *)b, WIDTH, 1}, depth, width);
    }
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
      FOR(i, ROWS) FOR(v, VECTORS) whole[i][v] = load_first(out(i) + v * LANES, width - v * LANES);
    Vector sums[ROWS][VECTORS];
    UNROLLED(i, ROWS) UNROLLED(v, VECTORS) sums[i][v] = is_first ? Vector{} : whole[i][v];
    add(sums);
    UNROLLED(i, ROWS) UNROLLED(v, VECTORS) whole[i][v] = sums[i][v] + bias[v];
    if (width < WIDTH)
      FOR(i, ROWS) FOR(v, VECTORS) store_first(out(i) + v * LANES, whole[i][v], width - v * LANES);
  }
};

template <int VECTORS>
using DenseBlock = Block<VECTORS, 512 / VECTORS>;

template <int ROWS, int VECTORS>
static void dense_rows(const DenseBlock<VECTORS> &block, Matrix a, Matrix out, long rows) {
  for (; rows >= ROWS; rows -= ROWS, a = a.from(ROWS, 0), out = out.from(ROWS, 0))
    block.template update<ROWS>([&](long i) { return &out.at(i, 0); }, [&](auto &sums) {
      FOR(k, block.depth) UNROLLED(i, ROWS) UNROLLED(v, VECTORS)
        sums[i][v] += a.at(i, k) * block.b[k][v];
    });
  if constexpr (ROWS > 1) dense_rows<ROWS == 6 ? 4 : ROWS / 2, VECTORS>(block, a, out, rows);
}

// Enough sums to keep the multipliers busy, in AVX2's sixteen registers or AVX-512's thirty-two.
template <int VECTORS = LANES / 4>
static void dense(const Sums &p) {
  if constexpr (VECTORS > 1)
    if (p.columns <= VECTORS / 2 * LANES) return dense<VECTORS / 2>(p);
  for (long top = 0; top < p.depth; top += 512 / VECTORS)
    for (long left = 0; left < p.columns; left += VECTORS * LANES)
      dense_rows<6, VECTORS>({p, top, left}, p.a.from(0, top), p.out.from(0, left), p.rows);
}
