// Dropout on a warp's strip of probabilities.
//
// One Philox draw covers the 8 elements that a lane holds of a 16 x 16 block of scores. When rows
// are keys (in the backward pass), lanes make the same draws and the warp transposes the bits.
#pragma once

#include "kernels/attention/work.cuh"
#include "kernels/device/dropout.cuh"

namespace fb {

class ScoreDropout {
 public:
  FB_DEVICE ScoreDropout(const AttentionParams& p, const WorkItem& item)
      : philox_(p.dropout, item.group),
        number_(p.dropout ? philox_.Number(item.group) : 0),
        item_(item) {}

  // Calls `f(i, kept)` for N values of the strip at positions that are multiples of 16.
  template <int N, class F>
  FB_DEVICE void ForEach(int row, int column, F f, bool rows_are_keys = false) const {
#pragma unroll
    for (int first = 0; first < N; first += 8, column += 16) {
      const unsigned query = rows_are_keys ? column : row, key = rows_are_keys ? row : column;
      uint32_t words[4] = {key / 4 + Lane() % 4, item_.origin + query + Lane() / 4,
                           unsigned(item_.head), number_};
      philox_.Draw(words);
      if (rows_are_keys) {
        const uint32_t drawn[4] = {words[0], words[2], words[1], words[3]};
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                       : "=r"(words[w])
                       : "r"(drawn[w]));
        }
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) f(first + i, philox_.Keeps(words[i / 2], i % 2));
    }
  }

  template <int N>
  FB_DEVICE void Apply(float (&weights)[N], int query, int key) const {
    ForEach<N>(query, key, [&](int i, bool kept) { weights[i] = kept ? weights[i] : 0; });
  }

 private:
  const Philox philox_;
  const uint32_t number_;
  const WorkItem& item_;
};

}  // namespace fb
