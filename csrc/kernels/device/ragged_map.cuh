// TMA copies that stop at the end of a sequence, so that the next one's rows are never touched.
//
// TMA clips a box only at the end of an axis, so tokens get three axes. On the first, of length
// kWrap, the box starts `rows` before the end. The second selects the token at which those rows
// end. The third, always at kWrap, cancels the first's offset by wrapping the address round 2^64.
// (Moving the base pointer back would save that axis, but faults if the memory there is unmapped.)
// Groups, heads and the slabs of interleaved heads share one axis.
#pragma once

#include "kernels/device/hopper.cuh"
#include "kernels/params/parts.h"

namespace fb {

inline constexpr int kWrap = 1 << 30;

// kWrap steps of this many elements are 2^64 bytes.
inline int64_t WrappingStride(const Heads& x) { return (int64_t{1} << 34) / SizeOf(x.dtype); }

// The stride of the axis that heads, groups and slabs share.
inline int64_t SharedStride(const Heads& x) {
  return x.IsInterleaved() ? x.slab_stride : x.head_stride;
}

inline bool HasRaggedMap(const Heads& x, int groups) {
  const int64_t stride = SharedStride(x);
  return x.IsAligned() && x.token_stride < WrappingStride(x) && x.group_stride % stride == 0 &&
         x.group_stride / stride * groups <= kMaxExtent;
}

// If kInterleaved, heads are as wide as tiles, whose chunks are their slabs.
template <bool kInterleaved>
struct RaggedMap {
  CUtensorMap map;
  int per_group;

  template <class Tile>
  static RaggedMap Make(const Heads& x, int groups, int tokens, int heads, int head_size) {
    const int per_group = x.group_stride / SharedStride(x),
              slabs = kInterleaved ? head_size / 32 : 1;
    return {MakeTensorMap(x, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                          {{head_size / slabs, 1, Tile::kChunkColumns},
                           {kWrap, x.token_stride, Tile::kRows},
                           {tokens + 1, x.token_stride},
                           {kWrap + 1, WrappingStride(x) - x.token_stride},
                           {(groups - 1) * per_group + heads * slabs, SharedStride(x)}}),
            per_group};
  }

  // The rest of the tile is filled with zeros.
  template <class Tile>
  FB_DEVICE void Load(Tile& tile, uint64_t* barrier, int group, int token, int rows, int head,
                      int first_column = 0) const {
    ForEachBox(tile, group, head, [&](void* box, int column, int outer) {
      cute::SM90_TMA_LOAD_5D::copy(&map, barrier, kEvictNormal, box, first_column + column,
                                   kWrap - rows, token + rows, int{kWrap}, outer);
    });
  }

  template <class Tile>
  FB_DEVICE void Store(Tile& tile, int group, int token, int rows, int head) const {
    ForEachBox(tile, group, head, [&](void* box, int column, int outer) {
      cute::SM90_TMA_STORE_5D::copy(&map, box, column, kWrap - rows, token + rows, int{kWrap},
                                    outer);
    });
    cute::tma_store_arrive();
  }

  template <class Tile, class F>
  FB_DEVICE void ForEachBox(Tile& tile, int group, int head, F f) const {
#pragma unroll
    for (int column = 0; column < Tile::kColumns; column += Tile::kChunkColumns) {
      const int in_group = kInterleaved ? head * (Tile::kColumns / 32) + column / 32 : head;
      f(tile.Box(0, column), kInterleaved ? 0 : column, group * per_group + in_group);
    }
  }
};

}  // namespace fb
