// Products that skip the zeros in a, as after a ReLU.
#pragma once
#include "dense.h"

using SparseBlock = Block<8, 64>;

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
static inline void fetch(Matrix b, long n) {
  UNROLLED(i, 4) {
    const auto *line = b.down == 1 ? &b.at(16 * i, n) : &b.at(n / 2, 64 * (n % 2) + 16 * i);
    asm volatile("prefetcht1 (%0)" ::"r"(line));  // g++ drops the builtin here
  }
}

// Zero times an infinity or a NaN is a NaN, so beside one of those no term may be skipped.
static bool is_finite(const SparseBlock &block) {
  decltype(Vector{} != 0) odd{};
  FOR(k, block.depth) UNROLLED(v, 8) odd |= block.b[k][v] * 0 != 0;
  FOR(i, LANES) if (odd[i]) return false;
  return true;
}

// The same sums in the same order as `dense`, less the terms that are zero in all of ROWS rows.
static void sparse(const Sums &p) {
  constexpr int ROWS = SPARSE_ROWS;
  std::vector<uint64_t> marks(p.rows);
  std::vector<long> order(p.rows);
  std::iota(order.begin(), order.end(), 0);
  thread_local std::vector<Line> room;
  for (long top = 0; top < p.depth; top += 64) {
    const long depth = std::min(64L, p.depth - top);
    Matrix a{&p.a.at(0, top), p.a.down, 1};
    if (p.a.across != 1) {
      a = {space(room, 64 * p.rows), 64, 1};
      copy(p.a.from(0, top), a, p.rows, depth);
    }
    FOR(i, p.rows) marks[i] = mark(&a.at(i, 0), depth);
    if (ROWS > 1 && top == 0) bring_alike_together(marks, order);
    for (long left = 0; left < p.columns; left += SparseBlock::WIDTH) {
      const SparseBlock block(p, top, left);
      const uint64_t always = is_finite(block) ? 0 : UINT64_MAX >> (64 - depth);
      const long right = left + SparseBlock::WIDTH;
      const Matrix next = right < p.columns ? p.b.from(top, right) : p.b.from(top + 64, 0);
      for (long n = 0; n < p.rows; n += ROWS) {
        if (ROWS > 1 && n + ROWS <= 128) UNROLLED(r, ROWS) fetch(next, n + r);
        long rows[ROWS];
        const float *x[ROWS];
        uint64_t todo = always;
        UNROLLED(r, ROWS) {
          rows[r] = order[std::min(n + r, p.rows - 1)];  // the last may be repeated
          x[r] = &a.at(rows[r], 0), todo |= marks[rows[r]];
        }
        block.update<ROWS>([&](long r) { return &p.out.at(rows[r], left); }, [&](auto &sums) {
          for (; todo; todo &= todo - 1) {
            const long k = __builtin_ctzll(todo);
            UNROLLED(v, 8) UNROLLED(r, ROWS) sums[r][v] += x[r][k] * block.b[k][v];
          }
        });
      }
    }
  }
}

// Judged by a sample. Below a quarter of zeros, skipping them costs more than it saves.
static bool suits_sparse(const Sums &p) {
  if (std::min({p.rows, p.depth, p.columns}) < 64) return false;
  long zeros = 0;
  FOR(n, 128) zeros += p.a.at(n * p.rows / 128, n * 61 % p.depth) == 0;
  return zeros > 128 / 4;
}
