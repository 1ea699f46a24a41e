// Products of bfloat16, made float32 as it is read.
#include "matrices.h"

using Number = Half;
static inline void add_term(Vector &sum, float a, Vector b) { sum += a * b; }

#include "sparse.h"

static void some_rows(const Product<Half> &p, long first, long rows) {
  thread_local std::vector<Line> rooms[2];
  const Operand a = p.a.from(first, 0);
  const Matrix sums{space(rooms[0], rows * p.columns), p.columns, 1};
  Sums wide{{}, p.b, sums, nullptr, rows, p.depth, p.columns};
  const auto finish = [&](long row, long left, long width) {
    narrow(&sums.at(row, left), (uint16_t *)p.out.data + (first + row) * p.columns + left, width);
  };
  if (suits_sparse(wide, a)) return sparse(wide, a, finish);
  wide.a = {space(rooms[1], rows * p.depth), p.depth, 1};
  copy(a, wide.a, rows, p.depth);
  dense(wide);
  finish(0, 0, rows * p.columns);
}

extern "C" void run(const Product<Half> &p) {
  share(p, p.rows, [&](long first, long rows) { some_rows(p, first, rows); });
}
