// Moves tiles into shared memory, for the kernels that run on every GPU.
#pragma once

#include <algorithm>
#include <cute/arch/copy_sm80.hpp>

#include "kernels/device/bytes.cuh"

namespace fb {

// Rows are padded by 16 bytes, which spreads eight of them over all banks.
template <class T>
FB_HOST_DEVICE constexpr int Pitch(int columns) {
  return columns + 16 / sizeof(T);
}

// The widest of 16, 4 and sizeof(T) bytes that divides a tile's address, stride and width.
template <class T>
FB_DEVICE int UnitBytes(const T* source, int64_t stride, int columns) {
  const unsigned bits = reinterpret_cast<uintptr_t>(source) | (stride | columns) * sizeof(T);
  return bits % 16 == 0 ? 16 : bits % 4 == 0 ? 4 : sizeof(T);
}

// Starts to copy a value to shared memory, or zeros unless `present`.
template <class Arch, class Unit>
FB_DEVICE void CopyUnit(Unit& to, const Unit& from, bool present) {
  if constexpr (Arch::kAmpere && sizeof(Unit) == 16) {
    cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Unit>::copy(from, to, present);
  } else if constexpr (Arch::kAmpere && sizeof(Unit) == 4) {
    cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<Unit>::copy(from, to, present);
  } else {
    to = present ? from : Unit{};
  }
}

// One of kThreads threads' part in copying rows of aligned 16-byte units to tiles in shared memory.
template <class Arch, int kThreads, int kColumns, class T>
class AlignedRows {
  static constexpr int kUnit = 16 / sizeof(T), kAcross = kColumns / kUnit,
                       kDown = kThreads / kAcross;

 public:
  // Columns from `columns` on become zeros. A tile's offsets must fit in an int.
  FB_DEVICE AlignedRows(const T* source, int stride, int columns)
      : stride_(stride / kUnit), has_column_(Column() < columns) {
    own_ = reinterpret_cast<const uint4*>(source) + (Row() * stride_ + Column() / kUnit);
  }

  // Starts to copy the rows from `first` on. Those for which `has_row` is false become zeros.
  template <int kRows, class HasRow>
  FB_DEVICE void Copy(T* tile, unsigned first, HasRow has_row) const {
    static_assert(kRows % kDown == 0);
    const uint4* from = own_ + uint64_t{first} * stride_;
#pragma unroll
    for (int down = 0; down < kRows; down += kDown, from += kDown * stride_) {
      auto& to = reinterpret_cast<uint4&>(tile[(Row() + down) * Pitch<T>(kColumns) + Column()]);
      CopyUnit<Arch>(to, *from, has_column_ & has_row(Row() + down));
    }
  }

 private:
  FB_DEVICE static int Row() { return threadIdx.x % kThreads / kAcross; }
  FB_DEVICE static int Column() { return threadIdx.x % kAcross * kUnit; }

  const uint4* own_;
  unsigned stride_;
  bool has_column_;
};

// Starts to copy a tile to shared memory, as one of kThreads threads. Rows for which `has_row` is
// false, and columns from `columns` on, become zeros and are not read. Each 32 columns
// start `slab_stride` after the last. With kAligned, every row is made of aligned 16-byte units,
// and offsets within the tile fit an int.
template <class Arch, bool kAligned, int kThreads, int kRows, int kColumns, class T, class HasRow>
FB_DEVICE void CopyTile(T* tile, const T* source, int64_t stride, int columns, HasRow has_row,
                        int64_t slab_stride = 32) {
  if constexpr (kAligned) {
    const AlignedRows<Arch, kThreads, kColumns, T> rows(source, stride, columns);
    return rows.template Copy<kRows>(tile, 0, has_row);
  }
  auto copy = [&]<class Unit>(Unit) {
    constexpr int kSize = sizeof(Unit) / sizeof(T), kUnits = kColumns / kSize;
    // If there are fewer threads than units in a row, each thread copies several.
    constexpr int kAcross = std::min(kUnits, kThreads), kDown = kThreads / kAcross;
    static_assert(kThreads % kAcross == 0 && kUnits % kAcross == 0 && kRows % kDown == 0);
#pragma unroll 1
    for (int first_unit = 0; first_unit < kUnits; first_unit += kAcross) {
      const int first_row = threadIdx.x % kThreads / kAcross;
      const int column = (first_unit + threadIdx.x % kAcross) * kSize;
      const T* from = source + (first_row * stride + column + column / 32 * (slab_stride - 32));
#pragma unroll(sizeof(Unit) == 16 ? 16 : 4)
      for (int row = first_row, i = 0; i < kRows / kDown; ++i) {
        const bool present = column < columns && has_row(row);
        Unit& to = reinterpret_cast<Unit&>(tile[row * Pitch<T>(kColumns) + column]);
        const Unit& unit = *reinterpret_cast<const Unit*>(from);
        CopyUnit<Arch>(to, unit, present);
        row += kDown, from += kDown * stride;
      }
    }
  };
  const int unit_bytes = UnitBytes(source, stride, min(columns, kColumns));
  if (unit_bytes == 16) return copy(uint4{});
  if (sizeof(T) == 4 || unit_bytes == 4) return copy(uint32_t{});
  if constexpr (sizeof(T) < 4) copy(std::conditional_t<Byte<T>, uint8_t, uint16_t>{});
}

// If `wanted`, starts to copy 16 bytes to shared memory, or zeros unless `present`. It has no
// branch.
FB_DEVICE void CopyUnitIf(bool wanted, uint4& to, const uint4* from, bool present) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.cg.shared.global.L2::128B [%1], [%2], 16, "
      "%3;}" ::"r"(int{wanted}),
      "r"(cute::cast_smem_ptr_to_uint(&to)), "l"(from), "r"(present ? 16 : 0)
      : "memory");
}

// Commits the preceding copies as one cp.async group.
template <class Arch>
FB_DEVICE void CommitCopies() {
  if constexpr (Arch::kAmpere) cute::cp_async_fence();
}

// Waits for the whole block's copies, except the last kPending cp.async groups.
template <class Arch, int kPending>
FB_DEVICE void AwaitCopies() {
  if constexpr (Arch::kAmpere) cute::cp_async_wait<kPending>();
  __syncthreads();
}

}  // namespace fb
