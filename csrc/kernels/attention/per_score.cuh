// Reads a bias or a mask for a warp's strip of scores. Indices are clamped to the array.
#pragma once

#include "kernels/attention/work.cuh"

namespace fb {

template <class T>
FB_DEVICE const T* HeadOf(const PerScore& array, const WorkItem& item) {
  return array.Group<const T>(item.group) + item.head * array.head_stride;
}

// Calls `f(i, entry)` for each of the N scores from position `query` and `key`, in any array.
template <class T, int N, class F>
FB_DEVICE void Gather(const PerScore& array, const AttentionParams& p, const WorkItem& item,
                      int query, int key, F f) {
  const T* const head = HeadOf<T>(array, item);
  const T* rows[2] = {head + min(query + StripRow(0), p.tokens - 1) * array.query_stride,
                      head + min(query + StripRow(1), p.tokens - 1) * array.query_stride};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    f(i, rows[RowHalf(i)][min(key + StripColumn(i), p.key_tokens - 1) * array.key_stride]);
  }
}

// Holds the bias or mask of N scores in registers, for a `paired` array. Pairs halve the loads and
// take so few registers that loading can start long before the scores are ready. With kTransposed,
// pairs run down the strip's columns, and movmatrix transposes them.
template <int N, bool kTransposed>
class RegisterBias {
 public:
  FB_DEVICE void Load(const PerScore& array, const AttentionParams& p, const WorkItem& item,
                      int query, int key) {
    if (array.dtype == DType::kBool) return LoadAs<uint8_t, uint16_t>(array, p, item, query, key);
    LoadAs<uint16_t, uint32_t>(array, p, item, query, key);
  }

  FB_DEVICE void AddTo(float (&scores)[N], DType dtype) const {
    VisitHalf(dtype, [&]<class T>(T) {
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        const float2 pair = Unpack<T>(MaybeTranspose(words_[i / 2]));
        scores[i] += pair.x, scores[i + 1] += pair.y;
      }
    });
  }

  FB_DEVICE void Hide(float (&scores)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      constexpr int kBits = kTransposed ? 16 : 8;
      const uint32_t word = words_[i / 2];
      const uint32_t pair = kTransposed ? MaybeTranspose(__byte_perm(word, 0, 0x4140)) : word;
      scores[i] = pair & 0xff << i % 2 * kBits ? scores[i] : -INFINITY;
    }
  }

 private:
  template <class T, class Pair>
  FB_DEVICE void LoadAs(const PerScore& array, const AttentionParams& p, const WorkItem& item,
                        int query, int key) {
    const T* const head = HeadOf<T>(array, item);
    const int line = Lane() / 4, pair = Lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const int row = query + i % 2 * 8, column = key + i / 2 * 8;
      const T* const at = kTransposed
                              ? head + min(column + line, p.key_tokens - 1) * array.key_stride +
                                    min(row + pair, p.tokens - 2)
                              : head + min(row + line, p.tokens - 1) * array.query_stride +
                                    min(column + pair, p.key_tokens - 2);
      words_[i] = __ldg(reinterpret_cast<const Pair*>(at));
    }
  }

  FB_DEVICE static uint32_t MaybeTranspose(uint32_t word) {
    if constexpr (kTransposed) {
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
    }
    return word;
  }

  uint32_t words_[N / 2];
};

}  // namespace fb
