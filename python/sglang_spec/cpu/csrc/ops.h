// What Python hands to the kernels. `cpu/native.py` mirrors these layouts.
#pragma once
#include <cstdint>

enum Kind : int64_t {
  kLinear, kEmbed, kNorm, kSiluMul, kRope, kAttend, kCopy, kPack, kUnpack, kLora
};
enum Dtype : int64_t { kBf16, kFp16, kFp32 };

// A matrix whose rows are `stride` elements apart.
struct Rows {
  void* base;
  int64_t stride;

  template <class T>
  T* at(int64_t row) const {
    return static_cast<T*>(base) + row * stride;
  }
};

struct Op {
  int64_t kind, dtype;
  int64_t repeat;  // rows of this op per token of the step
  Rows x, y, a, b, w, u;
  int64_t n, k, heads, kv_heads, flag, window;
  double scale, cap;
};

// One request's part of a step. Its keys are slots[0 : prefix + earlier + count], the last `count`
// new. Every token sees the prefix; the mask is over the rest.
struct Span {
  int64_t table_row, prefix, earlier, count;
  int64_t mask;  // the first row of its mask, or -1 for a causal one
};

struct Step {
  int64_t rows, threads;
  int64_t coarse;  // use 8-bit weights where there are any
  const Span* spans;
  int64_t span_count;
  Rows table;  // int32 KV slots by request and position
  Rows masks;  // a byte for each key after the prefix
};
