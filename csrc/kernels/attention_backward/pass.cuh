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

// A pass owns tiles of two arrays, and streams two others past them.
struct Pass {
  AttentionParams p;
  Heads own[2], streamed[2];
  Heads results[2];  // The gradients of those it owns; none for d_out.
  Array own_mask;    // The key mask, where the pass owns the keys.
  int sharers;       // How many heads stream past each that it owns.
  int shared;        // How many that it owns have the same streamed one.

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
  FB_DEVICE bool Counts(const WorkItem& item, int row) const {
    if (row >= item.queries) return false;
    const int key = item.first + row;
    return !own_mask || own_mask.Group<const uint32_t>(item.group)[key / 32] >> key % 32 & 1;
  }

  // Leaves a tile of hidden keys nothing to meet. All lanes of a warp call this together.
  FB_DEVICE void SkipIfHidden(WorkItem& item) const {
    if (!own_mask) return;
    bool counts = false;
    for (int row = Lane(); row < item.queries; row += 32) counts |= Counts(item, row);
    if (!__any_sync(kAllLanes, counts)) item.keys = 0;
  }

  // Calls `f(meeting, streamed head)`, where `meeting` is the item with the queries' head.
  template <class F>
  FB_DEVICE void ForEachHead(const WorkItem& item, F f) const {
    WorkItem meeting = item;
    meeting.head *= sharers;
#pragma unroll 1
    for (int i = 0; i < sharers; ++i, ++meeting.head) {
      f(meeting, shared == 1 ? meeting.head : meeting.head / shared);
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
