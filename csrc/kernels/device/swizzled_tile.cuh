// A shared-memory tile without bank conflicts or padding, as TMA writes it and wgmma reads it.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <numeric>

#include "kernels/device/bytes.cuh"

namespace fb {

// Chunks of columns come one after another, with the 16-byte units of each row swizzled. A chunk's
// row is as wide as possible, up to kMostRowBytes.
template <int kItemBytes, int kRowCount, int kColumnCount, int kMostRowBytes = 128>
struct alignas(1024) SwizzledTile {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kRowBytes = std::gcd(kColumns * kItemBytes, kMostRowBytes);
  static constexpr int kChunkColumns = kRowBytes / kItemBytes, kChunkBytes = kRows * kRowBytes;
  static constexpr int kBytes = kRows * kColumns * kItemBytes;
  static_assert(kRowBytes >= 32);

  uint8_t bytes[kBytes];

  FB_DEVICE static constexpr int Offset(int row, int column) {
    return column / kChunkColumns * kChunkBytes + row * kRowBytes +
           column % kChunkColumns * kItemBytes;
  }

  // Where a TMA box starts: at a multiple of 8 rows, and at the first column of a chunk.
  FB_DEVICE void* Box(int row, int column) { return bytes + Offset(row, column); }

  FB_DEVICE static int SwizzledOffset(int row, int column) {
    const int swizzle = unsigned(row) / (128 / kRowBytes) % (kRowBytes / 16);
    return Offset(row, column) ^ swizzle << 4;
  }

  // The values that start at (row, column). They must lie within one 16-byte unit.
  template <class Values>
  FB_DEVICE Values& At(int row, int column) {
    return reinterpret_cast<Values&>(bytes[SwizzledOffset(row, column)]);
  }

  // The unit so many rows and columns after the one at a SwizzledOffset, in one instruction. `rows`
  // is a multiple of 8, and `columns` has no bit in common with the first unit's column.
  FB_DEVICE uint4& UnitAfter(int origin, int rows, int columns) {
    const int offset = Offset(rows, columns), in_row = offset % kRowBytes;
    return reinterpret_cast<uint4&>(bytes[(origin ^ in_row) + (offset - in_row)]);
  }

  // The 16-byte unit that starts at (row, column).
  FB_DEVICE cute::uint128_t& Unit(int row, int column) { return At<cute::uint128_t>(row, column); }

  // The wgmma descriptor of the operand that starts here, whether it is K-major or MN-major.
  FB_DEVICE uint64_t Descriptor(int row, int column) const {
    constexpr uint64_t kSwizzle = kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : 3;
    constexpr uint64_t kHigh = kSwizzle << 62 | uint64_t{8 * kRowBytes / 16} << 32;
    const uint32_t start = cute::cast_smem_ptr_to_uint(bytes) % (1 << 18) / 16;
    return kHigh | (start + (kChunkBytes / 16 << 16) + Offset(row, column) / 16);
  }

  // A lane's ldmatrix address in a 16 x 16 block. In this form, all chunks reuse one base address.
  FB_DEVICE cute::uint128_t& LaneUnit(int row, int column) {
    auto* const first = &Unit(row + Lane() % 16, column % kChunkColumns + Lane() / 16 * 8);
    return first[column / kChunkColumns * kChunkBytes / 16];
  }

  // These move a warp's accumulator fragment of 16 rows by 16 columns, starting at `column`.
  template <class T>
  FB_DEVICE void StoreFragment(int column, const float* c) {
    static_assert(sizeof(T) == kItemBytes);
    if constexpr (Byte<T>) {
      // In this form, the compiler reuses one base address for all chunks and both rows.
      auto* pairs = reinterpret_cast<uint16_t*>(&Unit(StripRow(0), column % kChunkColumns));
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        const int offset =
            Offset(8 * RowHalf(i), column / kChunkColumns * kChunkColumns + i / 4 * 8);
        pairs[Lane() % 4 + offset / 2] = PackBytes<T>(c[i], c[i + 1]);
      }
    } else if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 8; i += 2) FloatPair(0, column, i) = {c[i], c[i + 1]};
    } else {
      auto pair = [&](int i) { return Pack<T>(c[i], c[i + 1]); };
      StoreFragment(column, {pair(0), pair(2), pair(4), pair(6)});
    }
  }

  FB_DEVICE void StoreFragment(int column, const uint4& halves) {
    cute::SM90_U32x4_STSM_N::copy(halves.x, halves.y, halves.z, halves.w, LaneUnit(0, column));
  }

  template <class T>
  FB_DEVICE Vector<T, 8> LoadFragment(int column, int row = 0) {
    Vector<T, 8> v;
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        const float2 pair = FloatPair(row, column, i);
        v.items[i] = pair.x, v.items[i + 1] = pair.y;
      }
    } else {
      cute::SM75_U32x4_LDSM_N::copy(LaneUnit(row, column), v.items[0], v.items[1], v.items[2],
                                    v.items[3]);
    }
    return v;
  }

  // A lane's values i and i + 1 in the float32 fragment at (row, column).
  FB_DEVICE float2& FloatPair(int row, int column, int i) {
    const int origin = SwizzledOffset(StripRow(0), StripColumn(0));
    return reinterpret_cast<float2&>(UnitAfter(origin, row + 8 * RowHalf(i), column + i / 4 * 8));
  }
};

}  // namespace fb
