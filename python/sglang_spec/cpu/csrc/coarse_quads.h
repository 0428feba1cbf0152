// The 8-bit weights' inner product with AVX-512 VNNI, which multiplies four bytes in each lane.
//
// Inputs become bytes too. Each block of them has a step of its own, so that an outlier flattens
// only its neighbours.
#pragma once
#include "panel.h"

constexpr int kCoarseDepth = 4, kCoarseRows = 12, kCoarseBlock = 64;

struct CoarseBlock {
  int32_t quads[kCoarseBlock / 4];
  float unit;
  int32_t start;  // of a sum: the instruction wants the weights unsigned, so they get 128 added
};

inline int64_t coarse_words(int64_t k) {
  return (k + kCoarseBlock - 1) / kCoarseBlock * sizeof(CoarseBlock) / sizeof(Word);
}

// Writes row `r` of a tile, whose rows take turns block by block.
template <class F>
void stage_coarse(Word* tile, int r, int height, const typename F::T* row, int64_t k) {
  constexpr int kVectors = kCoarseBlock / kLanes;
  for (auto* block = reinterpret_cast<CoarseBlock*>(tile) + r; k > 0; block += height) {
    Floats values[kVectors], tops = splat(1e-20f);
    UNROLL for (int i = 0; i < kVectors; i++, row += kLanes, k -= kLanes) {
      values[i] = k > 0 ? F::read(row, k) : Floats{};
      tops = _mm512_max_ps(magnitude(values[i]), tops);
    }
    block->unit = _mm512_reduce_max_ps(tops) / 127;
    Ints total{};
    UNROLL for (int i = 0; i < kVectors; i++) {
      const __m512i rounded = _mm512_cvtps_epi32(values[i] * (1 / block->unit));
      store(block->quads + i * kLanes / 4, _mm512_cvtsepi32_epi8(rounded));
      total += Ints(rounded);
    }
    block->start = -128u * _mm512_reduce_add_epi32(__m512i(total));
  }
}

// With the intrinsic, GCC keeps two copies of each sum, and runs out of registers.
INLINE Ints add_products(Ints sum, Words weights, Ints quad) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(quad));
  return sum;
}

template <int kRows>
__attribute__((noinline)) void multiply_coarse(Floats* sums, const Word* x, const int8_t* panel,
                                               int64_t k) {
  std::fill_n(sums, 2 * kRows, Floats{});
  for (auto* block = reinterpret_cast<const CoarseBlock*>(x); k > 0; block += kRows, k -= kCoarseBlock) {
    Ints left[kRows], right[kRows];
    UNROLL for (int r = 0; r < kRows; r++) left[r] = right[r] = block[r].start - Ints{};
    const int quads = std::min<int64_t>(k, kCoarseBlock) / 4;
    for (int i = 0; i < quads; i++, panel += 4 * kPanel) {
      __builtin_prefetch(panel + 12288, 0, 1);
      __builtin_prefetch(panel + 12288 + 64, 0, 1);
      const Words a = load<Words>(panel) ^ 0x80808080u, b = load<Words>(panel + 64) ^ 0x80808080u;
      UNROLL for (int r = 0; r < kRows; r++) {
        const Ints quad = block[r].quads[i] - Ints{};
        left[r] = add_products(left[r], a, quad);
        right[r] = add_products(right[r], b, quad);
      }
    }
    UNROLL for (int r = 0; r < kRows; r++) {
      const Floats unit = splat(block[r].unit);
      sums[2 * r] = fmadd(__builtin_convertvector(left[r], Floats), unit, sums[2 * r]);
      sums[2 * r + 1] = fmadd(__builtin_convertvector(right[r], Floats), unit, sums[2 * r + 1]);
    }
  }
}
