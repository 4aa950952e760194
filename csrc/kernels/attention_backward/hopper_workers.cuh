// The entry point of Hopper's attention backward kernels, which assigns the warps their roles.
#pragma once

#include "kernels/attention_backward/hopper_tile_ops.cuh"

namespace fb::attention_backward {

// A persistent block holds kWorkers independent workers, each a producer warp and kConsumers
// warpgroups. They share a block only because setmaxnreg moves registers within one. One
// warpgroup's exponentials overlap with the others' wgmmas.
template <class Worker>
inline constexpr int kHopperThreads = (Worker::kWorkers * Worker::kConsumers + 1) * kWarpgroup;

template <class Worker>
__global__ void __launch_bounds__(kHopperThreads<Worker>, 1)
    HopperKernel(const __grid_constant__ typename Worker::Arguments args) {
  constexpr int kConsumers = Worker::kWorkers * Worker::kConsumers;
  auto& storage = SharedStorage<typename Worker::Storage[Worker::kWorkers]>();
  const int warp = Warp();
  if (args.HasNoWork()) return;
  if (threadIdx.x < Worker::kWorkers) {
    storage[threadIdx.x].Init();
    cutlass::arch::fence_barrier_init();
  } else if (threadIdx.x == 32) {
    for (const auto& each : args.maps) cute::prefetch_tma_descriptor(&each.map);
  }
  __syncthreads();

  // Consumers need no WaitForPreviousKernel: a producer calls it before it sends any item.
  if (warp >= 4 * kConsumers) {
    cutlass::arch::warpgroup_reg_dealloc<kConsumers == 3 ? 32 : 40>();
    if (const int worker = warp % 4; worker < Worker::kWorkers) {
      Worker{args, storage[worker]}.Produce(worker * gridDim.x + blockIdx.x,
                                            Worker::kWorkers * gridDim.x);
      cute::cp_async_wait<0>();
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumers == 3 ? 160 : 232>();
    constexpr int kWorkerWarps = 4 * Worker::kConsumers;
    Worker{args, storage[warp / kWorkerWarps]}.Consume(warp % kWorkerWarps, warp / 4);
  }
}

}  // namespace fb::attention_backward
