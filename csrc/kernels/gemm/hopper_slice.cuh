// How the Hopper GEMM moves its operands: TMA's maps of them, and their slices in shared memory.
#pragma once

#include "kernels/gemm/hopper_schedule.cuh"

namespace fb::hopper_gemm {

// Maps a matrix of each group. One that the groups share is at coordinate 0 for them all.
template <class Tile>
CUtensorMap MapMatrix(const GemmParams& p, const Matrix& matrix, int rows, int columns,
                      int box_rows = Tile::kRows) {
  // On an H100, wider fetches make BERT-base 2% faster at 4,096 tokens, and 3% slower at 128.
  const auto fetch =
      p.m >= 2048 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  return MakeTensorMap(matrix, fetch,
                       {{columns, 1, Tile::kChunkColumns},
                        {rows, matrix.stride, box_rows},
                        {matrix.group_stride == 0 ? 1 : p.groups, matrix.group_stride}});
}

FB_DEVICE int GroupCoordinate(const Matrix& matrix, int group) {
  return matrix.group_stride == 0 ? 0 : group;
}

// A slice of a or b, which is kExtent rows or columns of the result wide.
template <int kItemBytes, int kExtent, bool kDepthIsRows, int kDepth = kSliceBytes / kItemBytes>
struct Slice : std::conditional_t<kDepthIsRows, SwizzledTile<kItemBytes, kDepth, kExtent>,
                                  SwizzledTile<kItemBytes, kExtent, kDepth>> {
  static constexpr bool kTransposed = kDepthIsRows;

  static CUtensorMap Map(const GemmParams& p, const Matrix& matrix, int extent, int box_rows) {
    return MapMatrix<Slice>(p, matrix, kTransposed ? p.k : extent, kTransposed ? extent : p.k,
                            box_rows);
  }

  // Calls `f(box, x, y)` for this block's share of the slice at `position` and depth `k`.
  template <class F>
  FB_DEVICE void ForEachBox(int position, int k, int sharers, int rank, F f) {
    const int row = sharers == 2 ? rank * (Slice::kRows / 2) : 0;
#pragma unroll
    for (int column = 0; column < Slice::kColumns; column += Slice::kChunkColumns) {
      f(this->Box(row, column), (kTransposed ? position : k) + column,
        (kTransposed ? k : position) + row);
    }
  }

  FB_DEVICE void Load(const CUtensorMap& map, int group, int position, int k, int sharers, int rank,
                      uint64_t* barrier) {
    ForEachBox(position, k, sharers, rank, [&](void* box, int x, int y) {
      if (sharers == 2) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, barrier, 3, kNormalCaching, box, x, y, group);
      } else {
        cute::SM90_TMA_LOAD_3D::copy(&map, barrier, kNormalCaching, box, x, y, group);
      }
    });
  }

  FB_DEVICE void Prefetch(const CUtensorMap& map, int group, int position, int k) {
    ForEachBox(position, k, 1, 0, [&](void*, int x, int y) {
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map, x, y, group);
    });
  }

  FB_DEVICE uint64_t Operand(int position, int k) const {
    return kTransposed ? this->Descriptor(k, position) : this->Descriptor(position, k);
  }
};

}  // namespace fb::hopper_gemm
