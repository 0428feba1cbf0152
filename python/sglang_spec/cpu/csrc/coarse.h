// A linear layer on an 8-bit copy of its weights, for drafts only: they are hints, and a draft
// step is bound by the bytes that it reads.
//
// u holds int8 weights in the panels of `panel.h`, kCoarseDepth to a column, and b a scale for
// each column.
#pragma once
#include "linear.h"
#if defined(__AVX512VNNI__)
#include "coarse_quads.h"
#else
#include "coarse_pairs.h"
#endif

template <class F>
void coarse_linear(const Op& op, int64_t rows, int64_t threads) {
  const int64_t stride = coarse_words(op.k);
  Word* x = scratch<Word, struct Rounded>(rows * stride);
  const Tiles tiles(rows, kCoarseRows);
  for (int t = 0; t < tiles.count; t++) {
    const int top = tiles.begin(t), height = tiles.height(t);
    for (int r = 0; r < height; r++)
      stage_coarse<F>(x + top * stride, r, height, op.x.at<typename F::T>(top + r), op.k);
  }
  // A drafter's matrices are small, and each part starts with nothing fetched.
  const int64_t panels = op.n / kPanel, parts = std::min(panels, threads);
  Pool::run(threads, parts, [&](int64_t part) {
    for (int64_t p = panels * part / parts; p < panels * (part + 1) / parts; p++) {
      for (int t = 0; t < tiles.count; t++) {
        Floats sums[2 * kCoarseRows];
        with_rows<kCoarseRows>(tiles.height(t), [&](auto height) {
          multiply_coarse<height>(sums, x + tiles.begin(t) * stride, op.u.at<int8_t>(p), op.k);
        });
        for (int i = 0; i < 2 * tiles.height(t); i++) {
          const int64_t row = tiles.begin(t) + i / 2, column = p * kPanel + i % 2 * kLanes;
          write_outputs<F>(op, row, column, sums[i] * load<Floats>(op.b.at<float>(0) + column));
        }
      }
    }
  });
}
