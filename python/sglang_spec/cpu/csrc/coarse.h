// A linear layer on an 8-bit copy of its weights, for drafts only: they are hints, and a draft
// step is bound by the bytes that it reads.
//
// u holds int8 weights in the panels of `panel.h`, two to a column, and b a scale for each column.
// Inputs become 16-bit integers, which keeps their outliers without flattening the rest.
#pragma once
#include "linear.h"

typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));
typedef int8_t Bytes __attribute__((vector_size(kLanes * 2)));

INLINE Ints widen(const int8_t* from) {
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepi8_epi16(__m256i(load<Bytes>(from))));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi16(__m128i(load<Bytes>(from))));
#else
  return Ints(__builtin_convertvector(load<Bytes>(from), Shorts));
#endif
}

// Each lane holds two 16-bit integers. Returns the sum of their products.
INLINE Ints pair_products(Ints a, Ints b) {
#if defined(__AVX512F__)
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
  return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

template <int kRows>
__attribute__((noinline)) void multiply_coarse(Ints* sums, const int32_t* x, const int8_t* panel,
                                               int64_t pairs) {
  Ints left[kRows] = {}, right[kRows] = {};
  for (int64_t k = 0; k < pairs; k++, panel += 2 * kPanel) {
    __builtin_prefetch(panel + 12288, 0, 1);
    const Ints a = widen(panel), b = widen(panel + kPanel);
    UNROLL for (int r = 0; r < kRows; r++) {
      const Ints pair = x[r * pairs + k] - Ints{};
      left[r] += pair_products(a, pair);
      right[r] += pair_products(b, pair);
    }
  }
  UNROLL for (int r = 0; r < kRows; r++) {
    sums[2 * r] = left[r];
    sums[2 * r + 1] = right[r];
  }
}

// Returns the value of one step. The scale also keeps any sum with int8 weights within 32 bits.
template <class F>
float round_row(int16_t* to, const typename F::T* row, int64_t k) {
  Floats tops{}, totals{};
  for (int64_t i = 0; i < k; i += kLanes) {
    const Floats size = Floats(Words(F::read(row + i, k - i)) & 0x7fffffffu);
    tops = size > tops ? size : tops;
    totals += size;
  }
  float unit = std::max(1e-20f, sum_lanes(totals) / 1.6e7f);
  for (int i = 0; i < kLanes; i++) unit = std::max(unit, tops[i] / 32000);
  for (int64_t i = 0; i < k; i += kLanes) {
    // Adding this constant leaves the rounded integer in the low bits.
    const Floats shifted = F::read(row + i, k - i) * (1 / unit) + 0x1.8p23f;
    store(to + i, __builtin_convertvector(Words(shifted), Halves), k - i);
  }
  return unit;
}

template <class F>
void coarse_linear(const Op& op, int64_t rows, int64_t threads) {
  using T = typename F::T;
  constexpr int kMost = kTileRows > 6 ? 10 : 4;  // the products need registers of their own
  int16_t* x = scratch<int16_t, struct Rounded>(rows * op.k);
  float* units = scratch<float, struct Units>(rows);
  for (int64_t r = 0; r < rows; r++) units[r] = round_row<F>(x + r * op.k, op.x.at<T>(r), op.k);
  const Tiles tiles(rows, kMost);
  // A drafter's matrices are small, and each part starts with nothing fetched.
  const int64_t panels = op.n / kPanel, parts = std::min(panels, threads);
  Pool::run(threads, parts, [&](int64_t part) {
    for (int64_t p = panels * part / parts; p < panels * (part + 1) / parts; p++) {
      for (int t = 0; t < tiles.count; t++) {
        Ints sums[2 * kTileRows];
        with_rows<kMost>(tiles.height(t), [&](auto height) {
          multiply_coarse<height>(sums, reinterpret_cast<int32_t*>(x + tiles.begin(t) * op.k),
                                  op.u.at<int8_t>(p), op.k / 2);
        });
        for (int i = 0; i < 2 * tiles.height(t); i++) {
          const int64_t row = tiles.begin(t) + i / 2, column = p * kPanel + i % 2 * kLanes;
          const Floats scale = load<Floats>(op.b.at<float>(0) + column) * units[row];
          write_outputs<F>(op, row, column, __builtin_convertvector(sums[i], Floats) * scale);
        }
      }
    }
  });
}
