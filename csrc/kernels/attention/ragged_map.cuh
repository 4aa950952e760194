// Moves tiles that end with their sequence, so that no neighbour's row is read or written.
//
// TMA clips a box only at the end of an axis. So tokens get three axes: one on which the box starts
// `rows` before the end, one that says where those rows end, and one whose single step of kFar
// undoes the first axis's length, as addresses wrap round at 2^64. (Moving the array's start back
// would save that axis, but faults if the memory before it is unmapped.) Groups share the heads'
// axis.
#pragma once

#include "kernels/attention/attention.h"
#include "kernels/common/hopper.cuh"

namespace fb {

inline constexpr int kFar = 1 << 30;
inline constexpr int64_t kWrappingStride = int64_t{1} << 33;  // kFar of them are 2^64 bytes.

inline bool HasRaggedMap(const Heads& x, int groups) {
  return x.IsAligned() && x.token_stride < kWrappingStride && x.group_stride % x.head_stride == 0 &&
         x.group_stride / x.head_stride * groups <= kMaxExtent;
}

template <class Tile>
struct RaggedMap {
  CUtensorMap map;
  int heads_per_group;

  static RaggedMap Make(const Heads& x, int groups, int tokens, int heads, int head_size) {
    const int heads_per_group = x.group_stride / x.head_stride;
    return {MakeTensorMap(x.data, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                          {{head_size, 1, Tile::kChunkColumns},
                           {kFar, x.token_stride, Tile::kRows},
                           {tokens + 1, x.token_stride},
                           {kFar + 1, kWrappingStride - x.token_stride},
                           {(groups - 1) * heads_per_group + heads, x.head_stride}}),
            heads_per_group};
  }

  // The rest of the tile is filled with zeros.
  FB_DEVICE void Load(Tile& tile, uint64_t* barrier, int group, int token, int rows,
                      int head) const {
#pragma unroll
    for (int column = 0; column < Tile::kColumns; column += Tile::kChunkColumns) {
      cute::SM90_TMA_LOAD_5D::copy(&map, barrier, kNormalCaching, tile.Box(0, column), column,
                                   kFar - rows, token + rows, int{kFar},
                                   group * heads_per_group + head);
    }
  }

  FB_DEVICE void Store(Tile& tile, int group, int token, int rows, int head) const {
#pragma unroll
    for (int column = 0; column < Tile::kColumns; column += Tile::kChunkColumns) {
      cute::SM90_TMA_STORE_5D::copy(&map, tile.Box(0, column), column, kFar - rows, token + rows,
                                    int{kFar}, group * heads_per_group + head);
    }
    cute::tma_store_arrive();
  }
};

}  // namespace fb
