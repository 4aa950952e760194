// The kernel that runs the teams of attention's gradient on Hopper.
#pragma once

#include "kernels/attention_backward/hopper_steps.cuh"

namespace fb::attention_backward {

// A persistent block is Team::kTeams teams that share nothing, since only a whole block can move
// registers from producers to consumers. Each has a producer warp and Team::kConsumers warpgroups.
// One warpgroup's exponentials overlap with the others' products.
template <class Team>
inline constexpr int kHopperThreads = (Team::kTeams * Team::kConsumers + 1) * kWarpgroup;

template <class Team>
__global__ void __launch_bounds__(kHopperThreads<Team>, 1)
    HopperKernel(const __grid_constant__ typename Team::Arguments args) {
  constexpr int kConsumers = Team::kTeams * Team::kConsumers;
  auto& storage = SharedStorage<typename Team::Storage[Team::kTeams]>();
  const int warp = Warp();
  if (args.IsNeedless()) return;
  if (threadIdx.x < Team::kTeams) {
    storage[threadIdx.x].Init();
    cutlass::arch::fence_barrier_init();
  } else if (threadIdx.x == 32) {
    for (const auto& each : args.maps) cute::prefetch_tma_descriptor(&each.map);
  }
  __syncthreads();

  // Consumers touch global memory only for items that a producer sent after its wait.
  if (warp >= 4 * kConsumers) {
    cutlass::arch::warpgroup_reg_dealloc<kConsumers == 3 ? 32 : 40>();
    if (const int team = warp % 4; team < Team::kTeams) {
      Team{args, storage[team]}.Produce(team * gridDim.x + blockIdx.x, Team::kTeams * gridDim.x);
      cute::cp_async_wait<0>();
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumers == 3 ? 160 : 232>();
    constexpr int kTeamWarps = 4 * Team::kConsumers;
    Team{args, storage[warp / kTeamWarps]}.Consume(warp % kTeamWarps, warp / 4);
  }
}

}  // namespace fb::attention_backward
