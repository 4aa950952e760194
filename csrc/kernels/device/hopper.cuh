// Building blocks of the Hopper kernels: wgmma and mbarrier pipelines.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "kernels/device/fragments.cuh"
#include "kernels/device/swizzled_tile.cuh"
#include "kernels/runtime/launch.cuh"
#include "kernels/runtime/tensor_map.h"

namespace fb {

inline constexpr int kWarpgroup = 128;  // Threads.
inline constexpr auto kEvictNormal = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
inline constexpr auto kEvictFirst = uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST);

// c = a * b, or c += a * b, of shape M = 64, N = kN, K = kDepth. A transposed operand is MN-major
// (K indexes its tile's rows), which only 16-bit types support.
template <class T, int kN, bool kTransposedA = false, bool kTransposedB = false>
class Wgmma {
 public:
  static constexpr int kDepth = 32 / sizeof(T);

 private:
  static constexpr bool kInteger = std::is_same_v<T, int8_t>;
  using Element = std::conditional_t<
      Byte<T>, std::conditional_t<kInteger, int8_t, cutlass::float_e4m3_t>,
      std::conditional_t<
          sizeof(T) == 4, cutlass::tfloat32_t,
          std::conditional_t<std::is_same_v<T, Half>, cutlass::half_t, cutlass::bfloat16_t>>>;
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

  // With A in four registers, as PackOperandA leaves them. In integers it is unsigned.
  FB_DEVICE static void Multiply(const uint32_t* a, uint64_t b, Sum<T> (&c)[kN / 2],
                                 bool accumulate) {
    using A = std::conditional_t<kInteger, uint8_t, Element>;
    Issue(cute::SM90::GMMA::rs_op_selector<A, Element, Result, Shape, kA, kB>(),
          std::make_index_sequence<kN / 2>(), c, accumulate, a[0], a[1], a[2], a[3], b);
  }
};

// Keeps the compiler from moving uses of these registers across an asynchronous wgmma.
template <class Register, int N>
FB_DEVICE void FenceOperands(Register (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (std::is_array_v<Register>) {
      FenceOperands(registers[i]);
    } else {
      cute::warpgroup_fence_operand(registers[i]);
    }
  }
}

// Returns `a` if kFirst and else `b`, which may have different types.
template <bool kFirst, class A, class B>
FB_DEVICE auto& Pick(A& a, B& b) {
  if constexpr (kFirst) {
    return a;
  } else {
    return b;
  }
}

using Barrier = cutlass::arch::ClusterTransactionBarrier;

FB_DEVICE uint64_t* Address(Barrier& barrier) { return reinterpret_cast<uint64_t*>(&barrier); }

// The current stage and phase in a pipeline of kStages buffers.
template <int kStages>
struct PipelineState {
  int stage = 0, phase = 0;

  FB_DEVICE static PipelineState After(unsigned steps) {
    return {int(steps % kStages), int(steps / kStages % 2)};
  }
  FB_DEVICE void Advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }
};

// A pipeline's mbarriers: `full` signals that a stage is written, and `empty` that it is consumed.
// If only TMA and wgmma access the buffer, one lane arrives for its warp (Release). If threads
// access it directly, every lane arrives (ReleaseByLane).
template <int kStages>
struct Pipeline {
  using State = PipelineState<kStages>;
  Barrier full[kStages], empty[kStages];

  FB_DEVICE void Init(int full_arrivals, int empty_arrivals) {
    for (int i = 0; i < kStages; ++i) full[i].init(full_arrivals), empty[i].init(empty_arrivals);
  }

  FB_DEVICE void AwaitEmpty(State state) { empty[state.stage].wait(state.phase ^ 1); }

  // Returns the barrier on which the buffer's copies must complete.
  FB_DEVICE uint64_t* Expect(State state, int bytes) {
    full[state.stage].arrive_and_expect_tx(bytes);
    return Address(full[state.stage]);
  }

  FB_DEVICE void AwaitFull(State state) { full[state.stage].wait(state.phase); }

  FB_DEVICE void ReleaseByLane(State state) { empty[state.stage].arrive(); }

  FB_DEVICE void Release(State state) {
    if (Lane() == 0) ReleaseByLane(state);
  }
};

// The dynamic shared memory. It is 1024-byte aligned because these kernels have no static one.
template <class Storage>
FB_DEVICE Storage& SharedStorage() {
  static_assert(sizeof(Storage) <= kSm90SharedBytes);
  extern __shared__ __align__(1024) uint8_t hopper_shared[];
  return *reinterpret_cast<Storage*>(hopper_shared);
}

// Returns the same storage, through an address that the compiler keeps in a register instead of
// recomputing it from a special register at each use. A whole warp must call it.
template <class Storage>
FB_DEVICE Storage& WithCachedAddress(Storage& shared) {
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

// True in one lane of a converged warp, always the same. TMA takes its operands in uniform
// registers, which the compiler fills directly only under this predicate.
FB_DEVICE bool Elect() { return cute::elect_one_sync(); }

// Named barriers. `id` counts from 0, and never collides with the barrier of __syncthreads.
FB_DEVICE void Sync(int id, int threads) { cutlass::arch::NamedBarrier::sync(threads, id); }
FB_DEVICE void Arrive(int id, int threads) { cutlass::arch::NamedBarrier::arrive(threads, id); }

}  // namespace fb
