// Adds each row's LoRA adapter to a layer's output.
#pragma once
#include "linear.h"

// Row r of `a` has the slot, the rank and the scaling of row r's adapter, in fp32. The rank is 0
// where there is none. A slot's matrices begin `heads` elements apart in w, and `kv_heads` in u.
// The output has `window` parts, such as queries, keys and values, whose int32 offsets are in b.
// For each, y += scaling * u (w x). With `flag`, x is w x already. With `n`, y is fp32.
template <class F>
void lora(const Op& op, int64_t rows, int64_t threads) {
  using T = typename F::T;
  for (int64_t top = 0, height; top < rows; top += height) {
    const float* adapter = op.a.at<float>(top);
    for (height = 1; top + height < rows && *op.a.at<float>(top + height) == *adapter;) height++;
    const int64_t slot = adapter[0], rank = adapter[1], even = rank + rank % 2;
    for (int64_t part = 0; rank && part < op.window; part++) {
      const int64_t start = op.b.at<int32_t>(0)[part], width = op.b.at<int32_t>(0)[part + 1] - start;
      Op down{}, up{};
      down.x = {op.x.at<T>(top), op.x.stride};
      down.w = {op.w.at<T>(part * rank) + slot * op.heads, op.w.stride};
      down.y = up.x = {scratch<T, struct Low>(height * even), even};
      down.n = rank, down.k = op.k;
      std::fill_n(down.y.at<T>(0), height * even, 0);  // the kernel takes its inputs in pairs
      if (!op.flag) linear<F>(down, height, threads);
      for (int64_t r = 0; op.flag && r < height; r++)
        std::copy_n(down.x.at<T>(r), rank, down.y.at<T>(r));
      up.w = {op.u.at<T>(start) + slot * op.kv_heads, op.u.stride};
      up.y = {scratch<float, struct Change>(height * width), width};
      up.n = width, up.k = even, up.flag = true;
      linear<F>(up, height, threads);
      for (int64_t r = 0; r < height; r++) {
        for (int64_t c = 0; c < width; c += kLanes) {
          const Floats change = load<Floats>(up.y.at<float>(r) + c, width - c) * adapter[2];
          if (op.n) {
            float* y = op.y.at<float>(top + r) + start + c;
            store(y, load<Floats>(y, width - c) + change, width - c);
          } else {
            T* y = op.y.at<T>(top + r) + start + c;
            F::write(y, F::read(y, width - c) + change, width - c);
          }
        }
      }
    }
  }
}
