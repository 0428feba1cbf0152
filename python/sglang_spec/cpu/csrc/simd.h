// Vectors as wide as the build's instruction set, and the three weight formats.
//
// Every kernel gives an output element one fixed sequence of operations, whatever else is in the
// batch. So there are no scalar tails, and the build forbids the compiler to fuse or reorder.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileRows = 12;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 6;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileRows = 12;
#else
constexpr int kLanes = 4, kTileRows = 4;
#endif

using Word = uint32_t;
typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef Word Words __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));

// Loads `count` elements and zeroes the other lanes.
template <class V, class T>
INLINE V load(const T* from, int64_t count = sizeof(V) / sizeof(T)) {
  if (count >= int64_t(sizeof(V) / sizeof(T))) {
    V whole;
    memcpy(&whole, from, sizeof(V));
    return whole;
  }
  V part{};
  memcpy(&part, from, count * sizeof(T));
  return part;
}

template <class V, class T>
INLINE void store(T* to, V value, int64_t count = sizeof(V) / sizeof(T)) {
  if (count >= int64_t(sizeof(V) / sizeof(T))) {
    memcpy(to, &value, sizeof(V));
  } else {
    V part = value;
    memcpy(to, &part, count * sizeof(T));
  }
}

INLINE Floats splat(float value) { return value - Floats{}; }

INLINE Floats magnitude(Floats v) { return Floats(Words(v) & 0x7fffffffu); }

INLINE Floats fmadd(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

INLINE float sum_lanes(Floats v) {
  float sum = 0;
  for (int i = 0; i < kLanes; i++) sum += v[i];
  return sum;
}

// Exactly 0 below -87, so that a masked key adds nothing and no subnormal slows a sum.
INLINE Floats exp_lanes(Floats x) {
  const Floats low = splat(-87.f), high = splat(88.f), rounder = splat(0x1.8p23f);
  Floats t = x < low ? low : x;
  t = t > high ? high : t;
  Floats shifted = fmadd(t, splat(1.44269504f), rounder), n = shifted - rounder;
  Floats r = fmadd(n, splat(2.12194440e-4f), fmadd(n, splat(-0.693359375f), t));
  Floats series = splat(1.f / 720);
  for (float c : {1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f}) series = fmadd(series, r, splat(c));
  return x < low ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

template <int kFrom, size_t... I>
INLINE Words zip(Words a, Words b, std::index_sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFrom + I / 2 + I % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Words{Word(kFrom + I / 2 + I % 2 * kLanes)...});
#endif
}

INLINE void transpose(Words (&rows)[kLanes]) {
  constexpr auto lanes = std::make_index_sequence<kLanes>();
  UNROLL for (int pass = 1; pass < kLanes; pass *= 2) {
    Words next[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; i++) {
      next[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], lanes);
      next[2 * i + 1] = zip<kLanes / 2>(rows[i], rows[i + kLanes / 2], lanes);
    }
    UNROLL for (int i = 0; i < kLanes; i++) rows[i] = next[i];
  }
}

// A format says how many elements a word holds, how to widen element `part` of each word, and
// whether the CPU multiplies whole words.
struct Fp32 {
  using T = float;
  static constexpr int kPer = 1;
  static constexpr bool kNative = false;
  static INLINE Floats part(Words w, int) { return Floats(w); }
  static INLINE Floats read(const T* from, int64_t count) { return load<Floats>(from, count); }
  static INLINE void write(T* to, Floats v, int64_t count) { store(to, v, count); }
};

template <class Format>
struct SixteenBit {
  using T = uint16_t;
  static constexpr int kPer = 2;
  static INLINE Floats read(const T* from, int64_t count) {
    return Format::part(__builtin_convertvector(load<Halves>(from, count), Words), 0);
  }
  static INLINE void write(T* to, Floats v, int64_t count) {
    store(to, __builtin_convertvector(Format::narrow(v), Halves), count);
  }
};

struct Bf16 : SixteenBit<Bf16> {
#if defined(__AVX512BF16__)
  static constexpr bool kNative = true;
#else
  static constexpr bool kNative = false;
#endif
  static INLINE Floats part(Words w, int i) { return Floats(i ? w & 0xffff0000u : w << 16); }
  static INLINE Words narrow(Floats v) {
    Words bits = Words(v);
    return v == v ? (bits + 0x7fffu + (bits >> 16 & 1)) >> 16 : Words{} + 0x7fc0u;
  }
};

struct Fp16 : SixteenBit<Fp16> {
  static constexpr bool kNative = false;
  static INLINE Floats part(Words w, int i) {
    w = i ? w >> 16 : w & 0xffffu;
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(__m256i(__builtin_convertvector(w, Halves)));
#elif defined(__AVX2__)
    __m256i both = __m256i(w);
    return _mm256_cvtph_ps(
        _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
    Words size = Words(Floats((w & 0x7fffu) << 13) * 0x1p112f);
    return Floats(((w & 0x7c00u) == 0x7c00u ? size | 0x7f800000u : size) | (w & 0x8000u) << 16);
#endif
  }
  static INLINE Words narrow(Floats v) {
    Words bits = Words(v) & 0x7fffffffu;
    // Adding 0.5 leaves a subnormal half's digits, rounded, at the bottom of the mantissa.
    Words tiny = Words(Floats(bits) + .5f) - 0x3f000000u;
    Words normal = (bits - 0x38000000u + 0xfffu + (bits >> 13 & 1)) >> 13;
    Words half = bits < 0x38800000u ? tiny : normal;
    half = bits >= 0x47800000u ? Words{} + 0x7c00u : half;
    half = bits > 0x7f800000u ? Words{} + 0x7e00u : half;
    return half | (Words(v) >> 16 & 0x8000u);
  }
};

// Calls `body` with `rows`, from 1 to kMost, as a constant, so that a tile stays in registers.
template <int kMost, class Body>
INLINE void with_rows(int rows, Body body) {
  if constexpr (kMost > 1) {
    if (rows < kMost) return with_rows<kMost - 1>(rows, body);
  }
  body(std::integral_constant<int, kMost>());
}

// Rows split into tiles of nearly equal height.
struct Tiles {
  int rows, count;
  Tiles(int rows, int most) : rows(rows), count((rows + most - 1) / most) {}
  int begin(int tile) const { return tile * rows / count; }
  int height(int tile) const { return begin(tile + 1) - begin(tile); }
};
