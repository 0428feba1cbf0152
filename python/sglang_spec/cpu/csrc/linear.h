// Everything that reads a weight matrix w[n][k]. Its first `heads` rows are packed in panels.
#pragma once
#include "ops.h"
#include "panel.h"

constexpr int kGroup = 8 * kTileRows;  // enough rows to hide memory, few enough for L2

// How to run a given number of rows; `cpu/tuning.py` measures it. It cannot change a result.
struct Tuning {
  enum Order { kOneStream, kScattered, kInTurns };
  int spare_rows = 0, lead = 6144, order = kOneStream;
};
inline Tuning tunings[kTileRows + 1];

template <class F>
const Word* weight_row(const Op& op, int64_t row) {
  return reinterpret_cast<const Word*>(op.w.at<typename F::T>(row));
}

template <class F>
INLINE void write_outputs(const Op& op, int64_t row, int64_t column, Floats y) {
  using T = typename F::T;
  if (op.a.base) y += F::read(op.a.at<T>(0) + column, op.n - column);
  if (op.flag) store(op.y.at<float>(row) + column, y, op.n - column);
  else F::write(op.y.at<T>(row) + column, y, op.n - column);
}

// y = x w^T + a. With `flag`, y is fp32.
template <class F>
void linear(const Op& op, int64_t rows, int64_t threads) {
  using T = typename F::T;
  const int64_t words = op.k / F::kPer, panels = (op.n + kPanel - 1) / kPanel;
  const int64_t parts = std::min(panels, threads > 1 ? threads * 8 : 1);
  const Tiles groups(rows, kGroup);
  for (int g = 0; g < groups.count; g++) {
    const int64_t top = groups.begin(g), height = groups.height(g);
    const Tuning tuning = tunings[std::min<int64_t>(height, kTileRows)];
    const int64_t padded = height + tuning.spare_rows;
    const Staged<F> x(scratch<Word, struct Inputs>(Staged<F>::size(padded, op.k)), padded, op.k,
                      [&](int r) { return op.x.at<T>(top + r % height); });
    const int order = height <= kTileRows ? tuning.order : Tuning::kOneStream;
    const auto write = [&](int64_t column, const float* sums) {
      for (int64_t r = 0; r < height; r++) {
        for (int64_t c = 0; c < std::min<int64_t>(kPanel, op.n - column); c += kLanes)
          write_outputs<F>(op, top + r, column + c, load<Floats>(sums + r * kPanel + c));
      }
    };
    Pool::run(threads, parts, [&](int64_t part) {
      alignas(64) float sums[kGroup * kPanel];
      const int64_t begin = panels * part / parts, end = panels * (part + 1) / parts;
      const int64_t packed_panels = std::clamp(op.heads / kPanel, begin, end) - begin;
      const int64_t each = order == Tuning::kInTurns ? packed_panels / kStreams : 0;
      for (int64_t p = begin; p < begin + each; p++) {
        x.times_in_turns(weight_row<F>(op, p * kPanel), each * kPanel * words, sums, tuning.lead);
        for (int s = 0; s < kStreams; s++) write((p + s * each) * kPanel, sums + s * padded * kPanel);
      }
      for (int64_t p = begin + each * kStreams; p < end; p++) {
        const int64_t column = p * kPanel, width = std::min<int64_t>(kPanel, op.n - column);
        const Word* panel = weight_row<F>(op, column);
        if (column >= op.heads) {
          Word* packed = scratch<Word, struct Loose>(words * kPanel);
          pack_panel(packed, width, words, [&](int c) { return weight_row<F>(op, column + c); });
          panel = packed;
        }
        if (order == Tuning::kScattered) x.times_scattered(panel, sums);
        else x.times(panel, sums, kPanel, tuning.lead);
        write(column, sums);
      }
    });
  }
}

template <class F>
void read_weight_row(const Op& op, int64_t row, Word* to) {
  const int64_t words = op.k / F::kPer;
  if (row >= op.heads) {
    memcpy(to, weight_row<F>(op, row), words * sizeof(Word));
    return;
  }
  const Word* column = weight_row<F>(op, row - row % kPanel) + row % kPanel;
  for (int64_t k = 0; k < words; k++) to[k] = column[k * kPanel];
}

// y = w[x], for int64 x. A row that does not exist reads as zeroes.
template <class F>
void embed(const Op& op, int64_t rows) {
  for (int64_t r = 0; r < rows; r++) {
    const int64_t token = *op.x.at<int64_t>(r);
    auto* y = op.y.at<typename F::T>(r);
    if (token < 0 || token >= op.n) std::fill(y, y + op.k, 0);
    else read_weight_row<F>(op, token, reinterpret_cast<Word*>(y));
  }
}

// Packs or unpacks w in place.
template <class F>
void repack(const Op& op, bool pack, int64_t threads) {
  const int64_t words = op.k / F::kPer;
  Pool::run(threads, op.heads / kPanel, [&](int64_t p) {
    Word* copy = scratch<Word, struct Repacked>(words * kPanel);
    if (pack) {
      pack_panel(copy, kPanel, words, [&](int c) { return weight_row<F>(op, p * kPanel + c); });
    } else {
      for (int c = 0; c < kPanel; c++) read_weight_row<F>(op, p * kPanel + c, copy + c * words);
    }
    memcpy(op.w.at<typename F::T>(p * kPanel), copy, words * kPanel * sizeof(Word));
  });
}
