// The library's entry points. It is built once for each instruction set.
#include "attention.h"
#include "coarse.h"
#include "linear.h"
#include "lora.h"
#include "rowwise.h"

namespace {

void each_row(void (*body)(const Op&, int64_t), const Op& op, int64_t rows, int64_t threads) {
  constexpr int64_t kRows = 16;
  Pool::run(threads, (rows + kRows - 1) / kRows, [&](int64_t part) {
    for (int64_t r = part * kRows; r < std::min(rows, (part + 1) * kRows); r++) body(op, r);
  });
}

template <class F>
void run(const Op& op, const Step& step) {
  const int64_t rows = step.rows * op.repeat;
  switch (op.kind) {
    case kLinear:
      return (step.coarse && op.u.base ? coarse_linear<F> : linear<F>)(op, rows, step.threads);
    case kEmbed: return embed<F>(op, rows);
    case kNorm: return each_row(norm<F>, op, rows, step.threads);
    case kSiluMul: return each_row(silu_mul<F>, op, rows, step.threads);
    case kRope: return each_row(rope<F>, op, rows, step.threads);
    case kAttend: return attend<F>(op, step);
    case kCopy: return each_row(copy<F>, op, rows, step.threads);
    case kPack: return repack<F>(op, true, step.threads);
    case kUnpack: return repack<F>(op, false, step.threads);
    case kLora: return lora<F>(op, rows, step.threads);
  }
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT int panel_width() { return kPanel; }

EXPORT int tile_rows() { return kTileRows; }

EXPORT int coarse_depth() { return kCoarseDepth; }

EXPORT void tune(int rows, int spare_rows, int lead, int order) {
  if (rows > 0 && spare_rows >= 0 && rows + spare_rows <= kTileRows)
    tunings[rows] = {spare_rows, lead, order};
}

EXPORT void run_ops(const Op* ops, int64_t count, const Step* step) {
  for (const Op* op = ops; op < ops + count; op++) {
    if (op->dtype == kBf16) run<Bf16>(*op, *step);
    else if (op->dtype == kFp16) run<Fp16>(*op, *step);
    else run<Fp32>(*op, *step);
  }
}
