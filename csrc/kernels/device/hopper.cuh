// What the Hopper kernels are built from: swizzled tiles, wgmma, and rings of mbarriers.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <numeric>
#include <utility>

#include "kernels/device/fragments.cuh"
#include "kernels/runtime/launch.cuh"
#include "kernels/runtime/tensor_map.h"

namespace fb {

inline constexpr int kWarpgroup = 128;  // Threads.
inline constexpr auto kNormalCaching = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
inline constexpr auto kLastUse = uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST);

// Values in shared memory, as TMA writes and wgmma reads them: chunks of columns one after another,
// with the 16-byte units of each row swizzled. A chunk's rows are as long as they can be, up to
// kMostRowBytes.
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

  // The values from a column, which must lie within one unit.
  template <class Values>
  FB_DEVICE Values& At(int row, int column) {
    const int swizzle = unsigned(row) / (128 / kRowBytes) % (kRowBytes / 16);
    return reinterpret_cast<Values&>(bytes[Offset(row, column) ^ swizzle << 4]);
  }

  // The 16 bytes from a column at which such a unit starts.
  FB_DEVICE cute::uint128_t& Unit(int row, int column) { return At<cute::uint128_t>(row, column); }

  // The wgmma operand that starts here, whichever of its axes the product sums over.
  FB_DEVICE uint64_t Descriptor(int row, int column) const {
    constexpr uint64_t kSwizzle = kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : 3;
    constexpr uint64_t kHigh = kSwizzle << 62 | uint64_t{8 * kRowBytes / 16} << 32;
    const uint32_t start = cute::cast_smem_ptr_to_uint(bytes) % (1 << 18) / 16;
    return kHigh | (start + (kChunkBytes / 16 << 16) + Offset(row, column) / 16);
  }

  // A lane's unit of 16 x 16 halves. Written so that all chunks visibly share their addresses.
  FB_DEVICE cute::uint128_t& LaneUnit(int row, int column) {
    auto* const first = &Unit(row + Lane() % 16, column % kChunkColumns + Lane() / 16 * 8);
    return first[column / kChunkColumns * kChunkBytes / 16];
  }

  // A warp's results for 16 rows and the 16 columns from `column`, to and from the tile.
  template <class T>
  FB_DEVICE void StoreResults(int column, const float* c) {
    static_assert(sizeof(T) == kItemBytes);
    if constexpr (Byte<T>) {
      // Written so that all chunks, and both of a lane's rows, visibly share their addresses.
      auto* pairs = reinterpret_cast<uint16_t*>(&Unit(StripRow(0), column % kChunkColumns));
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        const int offset =
            Offset(8 * RowHalf(i), column / kChunkColumns * kChunkColumns + i / 4 * 8);
        pairs[Lane() % 4 + offset / 2] = PackBytes<T>(c[i], c[i + 1]);
      }
    } else {
      auto pair = [&](int i) { return Pack<T>(c[i], c[i + 1]); };
      StoreResults(column, {pair(0), pair(2), pair(4), pair(6)});
    }
  }

  FB_DEVICE void StoreResults(int column, const uint4& halves) {
    cute::SM90_U32x4_STSM_N::copy(halves.x, halves.y, halves.z, halves.w, LaneUnit(0, column));
  }

  template <class T>
  FB_DEVICE Vector<T, 8> LoadResults(int column, int row = 0) {
    Vector<T, 8> v;
    cute::SM75_U32x4_LDSM_N::copy(LaneUnit(row, column), v.items[0], v.items[1], v.items[2],
                                  v.items[3]);
    return v;
  }
};

// c = a * b, or c += a * b: 64 rows by kN columns by kDepth. An operand is transposed if the axis
// that is summed over runs along its tile's rows, which only 16-bit ones may be.
template <class T, int kN, bool kTransposedA = false, bool kTransposedB = false>
class Wgmma {
 public:
  static constexpr int kDepth = 32 / sizeof(T);

 private:
  static constexpr bool kInteger = std::is_same_v<T, int8_t>;
  using Element = std::conditional_t<
      Byte<T>, std::conditional_t<kInteger, int8_t, cutlass::float_e4m3_t>,
      std::conditional_t<std::is_same_v<T, Half>, cutlass::half_t, cutlass::bfloat16_t>>;
  using Result = std::conditional_t<kInteger, int32_t, float>;
  using Shape = cute::Shape<cute::_64, cute::Int<kN>, cute::Int<kDepth>>;
  using Major = cute::SM90::GMMA::Major;
  static constexpr Major kA = kTransposedA ? Major::MN : Major::K;
  static constexpr Major kB = kTransposedB ? Major::MN : Major::K;

  template <class Atom, size_t... kIndex, class... Operands>
  FB_DEVICE static void Issue(Atom, std::index_sequence<kIndex...>, Sum<T> (&c)[kN / 2],
                              bool accumulate, const Operands&... operands) {
    Atom::fma(operands..., c[kIndex]..., cute::SM90::GMMA::ScaleOut(accumulate));
  }

 public:
  FB_DEVICE static void Multiply(uint64_t a, uint64_t b, Sum<T> (&c)[kN / 2], bool accumulate) {
    Issue(cute::SM90::GMMA::ss_op_selector<Element, Element, Result, Shape, kA, kB>(),
          std::make_index_sequence<kN / 2>(), c, accumulate, a, b);
  }

  // With A in four registers, as PackWeights leaves them. In integers it is unsigned.
  FB_DEVICE static void Multiply(const uint32_t* a, uint64_t b, Sum<T> (&c)[kN / 2],
                                 bool accumulate) {
    using A = std::conditional_t<kInteger, uint8_t, Element>;
    Issue(cute::SM90::GMMA::rs_op_selector<A, Element, Result, Shape, kA, kB>(),
          std::make_index_sequence<kN / 2>(), c, accumulate, a[0], a[1], a[2], a[3], b);
  }
};

// Keeps the compiler from moving uses of these registers across an asynchronous wgmma.
template <class Register, int N>
FB_DEVICE void Pin(Register (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (std::is_array_v<Register>) {
      Pin(registers[i]);
    } else {
      cute::warpgroup_fence_operand(registers[i]);
    }
  }
}

using Barrier = cutlass::arch::ClusterTransactionBarrier;

FB_DEVICE uint64_t* Address(Barrier& barrier) { return reinterpret_cast<uint64_t*>(&barrier); }

// A place in a ring of kStages buffers.
template <int kStages>
struct RingPosition {
  int stage = 0, phase = 0;

  FB_DEVICE static RingPosition After(unsigned steps) {
    return {int(steps % kStages), int(steps / kStages % 2)};
  }
  FB_DEVICE void Advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }
};

// The barriers of such a ring. `full` says that a buffer is written, and `empty` that it is read.
// One lane arrives for a warp where only TMA and wgmma touch the buffer, and every lane where lanes
// do so themselves.
template <int kStages>
struct Ring {
  using Position = RingPosition<kStages>;
  Barrier full[kStages], empty[kStages];

  FB_DEVICE void Init(int full_arrivals, int empty_arrivals) {
    for (int i = 0; i < kStages; ++i) full[i].init(full_arrivals), empty[i].init(empty_arrivals);
  }

  FB_DEVICE void AwaitEmpty(Position at) { empty[at.stage].wait(at.phase ^ 1); }

  // Returns the barrier on which the buffer's copies must complete.
  FB_DEVICE uint64_t* Expect(Position at, int bytes) {
    full[at.stage].arrive_and_expect_tx(bytes);
    return Address(full[at.stage]);
  }

  FB_DEVICE void AwaitFull(Position at) { full[at.stage].wait(at.phase); }

  FB_DEVICE void ReleaseByLane(Position at) { empty[at.stage].arrive(); }

  FB_DEVICE void Release(Position at) {
    if (Lane() == 0) ReleaseByLane(at);
  }
};

// The dynamic shared memory, which starts on 1024 bytes as a kernel here has no other.
template <class Storage>
FB_DEVICE Storage& SharedStorage() {
  static_assert(sizeof(Storage) <= kSm90SharedBytes);
  extern __shared__ __align__(1024) uint8_t hopper_shared[];
  return *reinterpret_cast<Storage*>(hopper_shared);
}

// For a whole warp: the same storage, at an address that the compiler keeps in a register instead
// of deriving it from a special one at each use.
template <class Storage>
FB_DEVICE Storage& Held(Storage& shared) {
  const uint32_t address = __shfl_sync(kAllLanes, cute::cast_smem_ptr_to_uint(&shared), 0);
  return *static_cast<Storage*>(__cvta_shared_to_generic(address));
}

// Writes four floats to the same place in another block of the cluster, and counts their bytes on
// that block's `barrier`.
FB_DEVICE void SendToBlock(int rank, float4& to, const float* values, Barrier& barrier) {
  auto there = [&](void* here) {
    return cute::set_block_rank(cute::cast_smem_ptr_to_uint(here), rank);
  };
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(there(&to)),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(there(&barrier))
      : "memory");
}

// True in one lane of a converged warp, always the same. TMA operands are uniform registers, which
// the compiler can fill directly only behind this test.
FB_DEVICE bool Elect() { return cute::elect_one_sync(); }

// Named barriers; `id` counts from 0 and leaves __syncthreads alone.
FB_DEVICE void Sync(int id, int threads) { cutlass::arch::NamedBarrier::sync(threads, id); }
FB_DEVICE void Arrive(int id, int threads) { cutlass::arch::NamedBarrier::arrive(threads, id); }

}  // namespace fb
