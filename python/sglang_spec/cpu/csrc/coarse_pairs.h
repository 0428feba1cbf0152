// The 8-bit weights' inner product for any CPU. Inputs become 16-bit integers, which keeps their
// outliers without flattening the rest. A staged row is those, and then the value of one step.
#pragma once
#include "panel.h"

constexpr int kCoarseDepth = 2;
constexpr int kCoarseRows = kTileRows > 6 ? 10 : 4;  // the products need registers of their own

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

inline int64_t coarse_words(int64_t k) { return k / 2 + 1; }

// Writes row `r` of a tile. Its step also keeps any sum with int8 weights within 32 bits.
template <class F>
void stage_coarse(Word* tile, int r, int, const typename F::T* row, int64_t k) {
  Word* to = tile + r * coarse_words(k);
  Floats tops{}, totals{};
  for (int64_t i = 0; i < k; i += kLanes) {
    const Floats size = magnitude(F::read(row + i, k - i));
    tops = size > tops ? size : tops;
    totals += size;
  }
  float unit = std::max(1e-20f, sum_lanes(totals) / 1.6e7f);
  for (int i = 0; i < kLanes; i++) unit = std::max(unit, tops[i] / 32000);
  for (int64_t i = 0; i < k; i += kLanes) {
    // Adding this constant leaves the rounded integer in the low bits.
    const Floats shifted = F::read(row + i, k - i) * (1 / unit) + 0x1.8p23f;
    store(reinterpret_cast<int16_t*>(to) + i, __builtin_convertvector(Words(shifted), Halves), k - i);
  }
  store(to + k / 2, unit);
}

template <int kRows>
__attribute__((noinline)) void multiply_coarse(Floats* sums, const Word* x, const int8_t* panel,
                                               int64_t k) {
  const int64_t pairs = k / 2, stride = coarse_words(k);
  Ints left[kRows] = {}, right[kRows] = {};
  for (int64_t i = 0; i < pairs; i++, panel += 2 * kPanel) {
    __builtin_prefetch(panel + 12288, 0, 1);
    const Ints a = widen(panel), b = widen(panel + kPanel);
    UNROLL for (int r = 0; r < kRows; r++) {
      const Ints pair = int32_t(x[r * stride + i]) - Ints{};
      left[r] += pair_products(a, pair);
      right[r] += pair_products(b, pair);
    }
  }
  UNROLL for (int r = 0; r < kRows; r++) {
    const float unit = load<float>(x + r * stride + pairs);
    sums[2 * r] = __builtin_convertvector(left[r], Floats) * unit;
    sums[2 * r + 1] = __builtin_convertvector(right[r], Floats) * unit;
  }
}
