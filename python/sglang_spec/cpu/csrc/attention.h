// Attention over a paged KV pool, with a length and a mask of its own for each request.
//
// A query's result depends only on the keys that it sees, in order: not on whether it is a
// prompt token, a decoded one or a node of a tree, nor on the keys that are masked between them.
//
// x: queries, a and b: new keys and values, w and u: the pool's keys and values, k: head size.
#pragma once
#include "ops.h"
#include "panel.h"

constexpr int kValueRows = kTileRows > 6 ? 8 : kTileRows - 1;

// sums[row][:] += weights[row][key] * values[key][:], key by key, for one vector of words.
template <class F, int kRows>
__attribute__((noinline)) void weigh(float* sums, int64_t sum_stride, const float* weights,
                                     int64_t stride, const Words* values, int keys) {
  Floats acc[kRows][F::kPer];
  UNROLL for (int r = 0; r < kRows; r++) {
    UNROLL for (int i = 0; i < F::kPer; i++) acc[r][i] = load<Floats>(sums + r * sum_stride + i * kLanes);
  }
  for (int j = 0; j < keys; j++) {
    UNROLL for (int r = 0; r < kRows; r++) {
      Floats weight = splat(weights[r * stride + j]);
      UNROLL for (int i = 0; i < F::kPer; i++) acc[r][i] = fmadd(F::part(values[j], i), weight, acc[r][i]);
    }
  }
  UNROLL for (int r = 0; r < kRows; r++) {
    UNROLL for (int i = 0; i < F::kPer; i++) store(sums + r * sum_stride + i * kLanes, acc[r][i]);
  }
}

// Some tokens of one request, for some KV heads. A "row" is one query head of one token.
template <class F>
class Block {
  using T = typename F::T;

 public:
  Block(const Op& op, const Step& step, const Span& span, int64_t span_top, int64_t first,
        int64_t tokens, int64_t first_head, int64_t heads)
      : op_(op), span_(span), slots_(step.table.at<int32_t>(span.table_row)),
        mask_(span.mask < 0 ? nullptr : step.masks.at<uint8_t>(span.mask + first)),
        mask_stride_(step.masks.stride), top_(span_top + first),
        first_(span.earlier + first), first_head_(first_head), heads_(heads), group_(op.heads / op.kv_heads),
        rows_(tokens * group_), words_(op.k / F::kPer), keys_(span.prefix + first_ + tokens),
        stride_((keys_ + kPanel - 1) / kPanel * kPanel + kLanes),
        scores_(scratch<float, struct Scores>(heads * rows_ * (stride_ + 1))),
        totals_(scores_ + heads * rows_ * stride_) {}

  void run() {
    score();
    for (int64_t i = 0; i < heads_ * rows_; i++)
      totals_[i] = soften(scores_ + i * stride_, first_ + i % rows_ / group_);
    mix();
  }

 private:
  T* query(const Rows& matrix, int64_t head, int64_t row) const {
    return matrix.at<T>(top_ + row / group_) + ((first_head_ + head) * group_ + row % group_) * op_.k;
  }

  const Word* cached(const Rows& pool, int64_t key, int64_t head) const {
    return reinterpret_cast<const Word*>(pool.at<T>(slots_[key]) + (first_head_ + head) * op_.k);
  }

  // Whether a mask hides the whole panel at `key` from every token, as PARSE's mostly does.
  bool is_hidden(int64_t key) const {
    if (!mask_ || key < span_.prefix) return false;
    const uint8_t* sees = mask_ + key - span_.prefix;
    for (int64_t t = 0; t < rows_ / group_; t++, sees += mask_stride_) {
      if (memchr(sees, 1, std::min<int64_t>(kPanel, keys_ - key))) return false;
    }
    return true;
  }

  // The stretches after the prefix that `token` sees, each as its start and its length.
  const auto& stretches(int64_t token) const {
    thread_local std::vector<std::pair<int64_t, int64_t>> found;
    found.clear();
    if (!mask_) {
      found.emplace_back(0, token + 1);
      return found;
    }
    const uint8_t* sees = mask_ + (token - first_) * mask_stride_;
    auto next = [&](int value, int64_t from) -> int64_t {
      const void* at = memchr(sees + from, value, token + 1 - from);
      return at ? static_cast<const uint8_t*>(at) - sees : token + 1;
    };
    for (int64_t begin, end = 0; (begin = next(1, end)) <= token;) {
      end = next(0, begin);
      found.emplace_back(begin, end - begin);
    }
    return found;
  }

  // Slots lie far apart, so the hardware cannot guess the next panel's. Each head fetches a
  // share of them, whole, which reads memory in longer runs than fetching its own part would.
  void fetch(const Rows& pool, int64_t key, int64_t head) const {
    const int64_t end = std::min(keys_, key + kPanel * (head + 1) / heads_);
    for (int64_t j = key + kPanel * head / heads_; j < end; j++) {
      const Word* words = cached(pool, j, 0);
      for (int64_t i = 0; i < words_ * heads_; i += 16) __builtin_prefetch(words + i, 0, 2);
    }
  }

  void score() {
    const int64_t size = Staged<F>::size(rows_, op_.k);
    Word* panel = scratch<Word, struct Keys>(words_ * kPanel + heads_ * size);
    std::vector<Staged<F>> queries;
    for (int64_t h = 0; h < heads_; h++) {
      queries.emplace_back(panel + words_ * kPanel + h * size, rows_, op_.k,
                           [&](int r) { return query(op_.x, h, r); });
    }
    for (int64_t key = 0; key < keys_; key += kPanel) {
      if (is_hidden(key)) continue;
      for (int64_t h = 0; h < heads_; h++) {
        fetch(op_.w, key + kPanel, h);
        pack_panel(panel, keys_ - key, words_, [&](int j) { return cached(op_.w, key + j, h); });
        queries[h].times(panel, scores_ + h * rows_ * stride_ + key, stride_);
      }
    }
  }

  // Turns one row's scores into weights, with 0 for what `token` does not see. Returns their sum.
  // The visible scores are moved together first, so that each falls in the lane that it would
  // have in plain decoding.
  float soften(float* scores, int64_t token) const {
    const auto& visible = stretches(token);
    float* tail = scores + span_.prefix;
    int64_t seen = 0;
    for (auto [start, length] : visible) {
      if (start != seen) memmove(tail + seen, tail + start, length * sizeof(float));
      seen += length;
    }
    const int64_t end = span_.prefix + seen;
    const int64_t begin = op_.window < 0 ? 0 : std::max<int64_t>(0, end - op_.window - 1);
    const float total = exponentiate(scores + begin, end - begin);
    std::fill(scores, scores + begin, 0.f);
    float* done = scores + keys_;
    for (int64_t i = visible.size(); i--;) {
      auto [start, length] = visible[i];
      seen -= length;
      if (start != seen) memmove(tail + start, tail + seen, length * sizeof(float));
      std::fill(tail + start + length, done, 0.f);
      done = tail + start;
    }
    std::fill(tail, done, 0.f);
    return total;
  }

  float exponentiate(float* scores, int64_t count) const {
    float scale = op_.scale;
    if (op_.cap > 0) {
      for (int64_t j = 0; j < count; j++) scores[j] = std::tanh(scores[j] * float(op_.scale / op_.cap));
      scale = op_.cap;
    }
    store(scores + count, splat(-INFINITY));
    Floats tops = splat(-INFINITY), totals{};
    for (int64_t j = 0; j < count; j += kLanes) {
      Floats v = load<Floats>(scores + j);
      tops = v > tops ? v : tops;
    }
    float top = tops[0];
    for (int i = 1; i < kLanes; i++) top = std::max(top, tops[i]);
    for (int64_t j = 0; j < count; j += kLanes) {
      Floats v = exp_lanes((load<Floats>(scores + j) - top) * scale);
      store(scores + j, v);
      totals += v;
    }
    return sum_lanes(totals);
  }

  void mix() {
    const int64_t width = (words_ + kLanes - 1) / kLanes * kLanes * F::kPer;
    float* sums = scratch<float, struct Sums>((heads_ * rows_ + 1) * width);
    std::fill_n(sums, heads_ * rows_ * width, 0.f);
    const Tiles tiles(rows_, kValueRows);
    for (int64_t key = 0; key < keys_; key += kPanel) {
      if (is_hidden(key)) continue;
      const int count = std::min<int64_t>(kPanel, keys_ - key);
      for (int64_t h = 0; h < heads_; h++) {
        fetch(op_.u, key + kPanel, h);
        for (int64_t w = 0; w < words_; w += kLanes) {
          Words values[kPanel];
          for (int j = 0; j < count; j++) values[j] = load<Words>(cached(op_.u, key + j, h) + w, words_ - w);
          for (int t = 0; t < tiles.count; t++) {
            const int64_t row = h * rows_ + tiles.begin(t);
            with_rows<kValueRows>(tiles.height(t), [&](auto rows) {
              weigh<F, rows>(sums + row * width + w * F::kPer, width, scores_ + row * stride_ + key,
                             stride_, values, count);
            });
          }
        }
      }
    }
    float* ordered = sums + heads_ * rows_ * width;
    for (int64_t i = 0; i < heads_ * rows_; i++) {
      // `weigh` keeps the first elements of a vector's words apart from the second ones.
      for (int64_t d = 0; d < width; d += kLanes * F::kPer) {
        UNROLL for (int e = 0; e < kLanes * F::kPer; e++)
          ordered[d + e] = sums[i * width + d + e % F::kPer * kLanes + e / F::kPer];
      }
      T* y = query(op_.y, i / rows_, i % rows_);
      for (int64_t d = 0; d < op_.k; d += kLanes)
        F::write(y + d, load<Floats>(ordered + d) / totals_[i], op_.k - d);
    }
  }

  const Op& op_;
  const Span& span_;
  const int32_t* slots_;
  const uint8_t* mask_;
  const int64_t mask_stride_, top_, first_, first_head_, heads_, group_, rows_, words_, keys_, stride_;
  float *scores_, *totals_;
};

template <class F>
void attend(const Op& op, const Step& step) {
  using T = typename F::T;
  constexpr int64_t kMostRows = 48, kMostScores = 1 << 17;  // so that scores stay in L2
  struct Item {
    const Span* span;
    int64_t top, first, tokens, first_head, heads;
  };
  std::vector<Item> items;
  const int64_t group = op.heads / op.kv_heads, width = op.kv_heads * op.k;
  int64_t top = 0;
  for (const Span* span = step.spans; span < step.spans + step.span_count; top += span++->count) {
    const int32_t* slots = step.table.at<int32_t>(span->table_row) + span->prefix + span->earlier;
    for (int64_t i = 0; op.a.base && i < span->count; i++) {
      std::copy_n(op.a.at<T>(top + i), width, op.w.at<T>(slots[i]));
      std::copy_n(op.b.at<T>(top + i), width, op.u.at<T>(slots[i]));
    }
    const Tiles tokens(span->count, std::max<int64_t>(1, kMostRows / group));
    for (int t = 0; t < tokens.count; t++) {
      const int64_t scores = tokens.height(t) * group * (span->prefix + tokens.begin(t + 1));
      const int64_t share = (op.kv_heads + step.threads - 1) / step.threads;
      const Tiles heads(op.kv_heads, std::clamp<int64_t>(kMostScores / scores, 1, share));
      for (int h = 0; h < heads.count; h++)
        items.push_back({span, top, tokens.begin(t), tokens.height(t), heads.begin(h), heads.height(h)});
    }
  }
  Pool::run(step.threads, items.size(), [&](int64_t i) {
    const Item& item = items[i];
    Block<F>(op, step, *item.span, item.top, item.first, item.tokens, item.first_head, item.heads).run();
  });
}
