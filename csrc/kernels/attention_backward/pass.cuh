// What all kernels of attention's gradient share: a pass's arguments, and its score gradients.
#pragma once

#include "kernels/attention/dropout.cuh"
#include "kernels/attention/masking.cuh"
#include "kernels/attention_backward/attention_backward.h"

namespace fb::attention_backward {

// A float32 for each row of each head: dense [groups, heads, tokens].
struct RowValues {
  float* data;
  int heads, tokens;

  static RowValues Reserve(const AttentionParams& p, Context& context) {
    const Array array =
        context.ScratchArray(p.groups, int64_t{p.heads} * p.tokens, DType::kFloat32);
    return {static_cast<float*>(array.data), p.heads, p.tokens};
  }

  FB_DEVICE float* At(int group, int token, int head) const {
    return data + (int64_t{group} * heads + head) * tokens + token;
  }
};

// A pass keeps tiles of two arrays resident ("owns" them), and streams tiles of the other two.
struct Pass {
  AttentionParams p;
  Heads own[2], streamed[2];
  Heads results[2];    // The gradients of the owned arrays; d_out has none.
  Array own_mask;      // The key mask, where the pass owns the keys.
  int streamed_heads;  // Streamed heads per owned head (grouped queries, in the key pass).
  int owned_heads;     // Owned heads per streamed head (grouped queries, in the query pass).

  static Pass OfQueries(const AttentionBackwardParams& b) {
    const AttentionParams& p = b.forward;
    return {p, {p.query, b.d_out}, {p.key, p.value}, {b.d_query}, {}, 1, p.heads / p.key_heads};
  }

  static Pass OfKeys(const AttentionBackwardParams& b) {
    const AttentionParams& p = b.forward;
    return {Transposed(p),
            {p.key, p.value},
            {p.query, b.d_out},
            {b.d_key, b.d_value},
            p.key_mask,
            p.heads / p.key_heads,
            1};
  }

  bool IsWanted() const { return results[0] || results[1]; }

  // Whether a row of an item's tile is real, and not a hidden key.
  FB_DEVICE bool IsValid(const WorkItem& item, int row) const {
    if (row >= item.queries) return false;
    const int key = item.first + row;
    return !own_mask || own_mask.Group<const uint32_t>(item.group)[key / 32] >> key % 32 & 1;
  }

  // If all of a tile's keys are masked, makes the item stream nothing. A whole warp must call it.
  FB_DEVICE void SkipIfHidden(WorkItem& item) const {
    if (!own_mask) return;
    bool is_valid = false;
    for (int row = Lane(); row < item.queries; row += 32) is_valid |= IsValid(item, row);
    if (!__any_sync(kAllLanes, is_valid)) item.keys = 0;
  }

  // Calls `f(head_item, streamed head)`, where `head_item` is the item with the query head's index.
  template <class F>
  FB_DEVICE void ForEachHead(const WorkItem& item, F f) const {
    WorkItem head_item = item;
    head_item.head *= streamed_heads;
#pragma unroll 1
    for (int i = 0; i < streamed_heads; ++i, ++head_item.head) {
      f(head_item, owned_heads == 1 ? head_item.head : head_item.head / owned_heads);
    }
  }
};

// Turns a strip's `d_weights`, d_out @ value^T, into dS.
template <int N, class Delta>
FB_DEVICE void ScoreGradients(const float (&weights)[N], float (&d_weights)[N], Delta delta) {
#pragma unroll
  for (int i = 0; i < N; ++i) d_weights[i] = weights[i] * (d_weights[i] - delta(i));
}

// The same, with dropout if it `drops`. That also drops the `weights`, without scaling them.
template <int N, class Delta>
FB_DEVICE void ScoreGradients(float (&weights)[N], float (&d_weights)[N], Delta delta,
                              const AttentionParams& p, bool drops, const ScoreDropout& dropout,
                              int row, int column, bool rows_are_keys) {
  if (!drops) return ScoreGradients(weights, d_weights, delta);
  auto drop = [&](int i, bool kept) {
    d_weights[i] = weights[i] * fmaf(kept ? d_weights[i] : 0, p.dropout.scale, -delta(i));
    weights[i] = kept ? weights[i] : 0;
  };
  dropout.ForEach<N>(row, column, drop, rows_are_keys);
}

}  // namespace fb::attention_backward
