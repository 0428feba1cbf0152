// The inner product kernel: a few rows times a panel of columns.
//
// A panel is stored word by word along K, with its columns side by side, so one lane sums one
// output in the order of K, and reading the panel is one stream through memory.
#pragma once
#include "simd.h"
#include "threads.h"

constexpr int kPanel = 2 * kLanes;
// Some CPUs read memory faster in several streams than in one.
constexpr int kStreams = 4;

// `source(column)` points at that column's `words` words. Missing columns become zeroes.
template <class Source>
INLINE void pack_panel(Word* panel, int64_t columns, int64_t words, Source source) {
  for (int half = 0; half < kPanel; half += kLanes) {
    for (int64_t k = 0; k < words; k += kLanes) {
      Words block[kLanes];
      if (columns >= kPanel && k + kLanes <= words) {
        UNROLL for (int i = 0; i < kLanes; i++) block[i] = load<Words>(source(half + i) + k);
      } else {
        for (int i = 0; i < kLanes; i++)
          block[i] = half + i < columns ? load<Words>(source(half + i) + k, words - k) : Words{};
      }
      transpose(block);
      UNROLL for (int i = 0; i < kLanes; i++) {
        if (k + i < words) store(panel + (k + i) * kPanel + half, block[i]);
      }
    }
  }
}

// A staged row holds floats, or pairs of elements where the CPU multiplies those.
template <class F>
constexpr int kStaged = F::kNative ? 1 : F::kPer;

// Writes one row into a tile of `height` rows, which are interleaved along K.
template <class F>
INLINE void stage_row(Word* to, int height, const typename F::T* row, int64_t k) {
  const int64_t count = k / F::kPer * kStaged<F>;
  for (int64_t i = 0; i < count; i += kLanes) {
    Words v = F::kNative ? load<Words>(reinterpret_cast<const Word*>(row) + i, count - i)
                         : Words(F::read(row + i, count - i));
    for (int j = 0; j < std::min<int64_t>(kLanes, count - i); j++) to[(i + j) * height] = v[j];
  }
}

// Reorders each window of memory, so that a rising address goes through it in several streams.
INLINE const char* scattered(const char* address) {
  constexpr uintptr_t kWindow = 65536, kStep = kPanel * sizeof(Word);
  const uintptr_t at = uintptr_t(address), step = at % kWindow / kStep;
  const uintptr_t offset = step % kStreams * (kWindow / kStreams) + step / kStreams * kStep;
  return reinterpret_cast<const char*>(at - at % kWindow + kWindow + offset);
}

// sums[row][column] (+)= tile . panel, while fetching `pace` bytes a word from `ahead`.
template <class F, int kRows, bool kScatter = false>
__attribute__((noinline)) void multiply(float* sums, int64_t stride, bool first, const Word* tile,
                                        const Word* panel, int64_t words, const char* ahead,
                                        int pace) {
  Floats left[kRows], right[kRows];
  UNROLL for (int r = 0; r < kRows; r++) {
    left[r] = first ? Floats{} : load<Floats>(sums + r * stride);
    right[r] = first ? Floats{} : load<Floats>(sums + r * stride + kLanes);
  }
  for (const Word* end = panel + words * kPanel; panel < end; panel += kPanel, ahead += pace) {
    const char* fetched = kScatter ? scattered(ahead) : ahead;
    __builtin_prefetch(fetched, 0, 1);
    if (kPanel * sizeof(Word) > 64) __builtin_prefetch(fetched + 64, 0, 1);
    if constexpr (F::kNative) {
#if defined(__AVX512BF16__)
      __m512bh a = __m512bh(load<Words>(panel)), b = __m512bh(load<Words>(panel + kLanes));
      UNROLL for (int r = 0; r < kRows; r++) {
        __m512bh x = __m512bh(_mm512_set1_epi32(*tile++));
        left[r] = _mm512_dpbf16_ps(left[r], a, x);
        right[r] = _mm512_dpbf16_ps(right[r], b, x);
      }
#endif
    } else {
      UNROLL for (int i = 0; i < F::kPer; i++) {
        // Reading the words again costs less than the two registers that would keep them.
        asm("" : "+r"(panel));
        Floats a = F::part(load<Words>(panel), i), b = F::part(load<Words>(panel + kLanes), i);
        UNROLL for (int r = 0; r < kRows; r++) {
          Floats x = splat(*reinterpret_cast<const float*>(tile++));
          left[r] = fmadd(a, x, left[r]);
          right[r] = fmadd(b, x, right[r]);
#if defined(__AVX2__)
          // Left alone, GCC sums into the register of x, and then has to spill a full tile.
          asm("" : "+v"(left[r]), "+v"(right[r]) : "v"(x));
#endif
        }
      }
    }
  }
  UNROLL for (int r = 0; r < kRows; r++) {
    store(sums + r * stride, left[r]);
    store(sums + r * stride + kLanes, right[r]);
  }
}

// Rows laid out for `multiply`.
template <class F>
struct Staged {
  Word* data;
  Tiles tiles;
  int64_t words;

  static int64_t size(int64_t rows, int64_t k) { return rows * (k / F::kPer) * kStaged<F>; }

  template <class Source>
  Staged(Word* data, int rows, int64_t k, Source source)
      : data(data), tiles(rows, kTileRows), words(k / F::kPer) {
    for (int t = 0; t < tiles.count; t++) {
      for (int r = 0; r < tiles.height(t); r++)
        stage_row<F>(tile(t, 0) + r, tiles.height(t), source(tiles.begin(t) + r), k);
    }
  }

  Word* tile(int t, int64_t word) const {
    return data + (tiles.begin(t) * words + word * tiles.height(t)) * kStaged<F>;
  }

  // K goes in blocks that stay in L1 for all tiles. The tiles share the fetching of what comes
  // next, `lead` bytes on, so memory keeps streaming while they compute.
  void times(const Word* panel, float* sums, int64_t stride, int64_t lead = 0) const {
    constexpr int64_t kBlock = 16384 / (kPanel * sizeof(Word));
    const int64_t block = tiles.count == 1 ? words : kBlock;
    const int pace = (kPanel * sizeof(Word) + tiles.count - 1) / tiles.count;
    for (int64_t k = 0; k < words; k += block) {
      const int64_t count = std::min(block, words - k);
      const Word* part = panel + k * kPanel;
      const Word* next = tiles.count == 1 ? part : part + count * kPanel;
      const char* ahead = reinterpret_cast<const char*>(next) + lead;
      for (int t = 0; t < tiles.count; t++, ahead += pace * count) {
        with_rows<kTileRows>(tiles.height(t), [&](auto rows) {
          multiply<F, rows>(sums + tiles.begin(t) * stride, stride, k == 0, tile(t, k), part, count,
                            ahead, pace);
        });
      }
    }
  }

  // For one tile. Only the fetching goes in several streams.
  void times_scattered(const Word* panel, float* sums) const {
    with_rows<kTileRows>(tiles.rows, [&](auto rows) {
      multiply<F, rows, true>(sums, kPanel, true, data, panel, words,
                              reinterpret_cast<const char*>(panel), kPanel * sizeof(Word));
    });
  }

  // For one tile, and kStreams panels that are `gap` words apart. Their sums follow each other.
  // Turns are short, so that the CPU overlaps them: the sums of a single row wait for each other.
  void times_in_turns(const Word* panel, int64_t gap, float* sums, int64_t lead) const {
    constexpr int64_t kTurn = 16;
    with_rows<kTileRows>(tiles.rows, [&](auto rows) {
      for (int64_t k = 0; k < words; k += kTurn) {
        for (int s = 0; s < kStreams; s++) {
          const Word* part = panel + s * gap + k * kPanel;
          multiply<F, rows>(sums + s * rows * kPanel, kPanel, k == 0, tile(0, k), part,
                            std::min(kTurn, words - k), reinterpret_cast<const char*>(part) + lead,
                            kPanel * sizeof(Word));
        }
      }
    });
  }
};
