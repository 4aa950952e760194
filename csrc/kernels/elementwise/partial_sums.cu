// Each thread adds every `slices`-th row of its columns, and the block then adds the slices.
#include <algorithm>
#include <span>

#include "kernels/device/numeric.cuh"
#include "kernels/elementwise/partial_sums.h"
#include "kernels/runtime/launch.cuh"

namespace fb {
namespace {

constexpr int kThreads = 256, kJobs = 4;

struct Job {
  PartialSums sums;
  int slices;
  unsigned group_blocks, first_block;
};

struct Jobs {
  Job jobs[kJobs];
};

template <int kSize>
__global__ void __launch_bounds__(kThreads) Kernel(const __grid_constant__ Jobs all) {
  struct alignas(4 * kSize) Floats {
    float x[kSize];

    FB_DEVICE void Add(const Floats other) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) x[i] += other.x[i];
    }
  };
  __shared__ Floats by_thread[kThreads];
  int index = 0;
  while (index < kJobs - 1 && blockIdx.x >= all.jobs[index + 1].first_block) ++index;
  const Job& job = all.jobs[index];
  const PartialSums& p = job.sums;
  const unsigned block = blockIdx.x - job.first_block, group = block / job.group_blocks;
  const int lanes = kThreads / job.slices, slice = threadIdx.x / lanes;
  const int64_t column = (int64_t{block % job.group_blocks} * lanes + threadIdx.x % lanes) * kSize;
  WaitForPreviousKernel();

  Floats sum = {};
  if (column < p.size) {
    const float* const parts = p.parts + group * p.rows * p.size + column;
#pragma unroll 8
    for (int64_t row = slice; row < p.rows; row += job.slices) {
      sum.Add(*reinterpret_cast<const Floats*>(parts + row * p.size));
    }
  }
  for (int half = job.slices / 2; half > 0; half /= 2) {
    if (half <= slice && slice < 2 * half) by_thread[threadIdx.x] = sum;
    __syncthreads();
    if (slice < half) sum.Add(by_thread[threadIdx.x + half * lanes]);
  }
  if (slice == 0 && column < p.size) {
    VisitFloat(p.out.dtype, [&]<class T>(T) {
      using Out = Vector<T, kSize>;
      *reinterpret_cast<Out*>(p.out.Group<T>(group) + column) = Out::From(sum.x);
    });
  }
}

void LaunchJobs(std::span<const PartialSums> sums, Context& context) {
  bool vectorizes = true;
  for (const PartialSums& p : sums) {
    vectorizes &= p.out.IsAligned(p.size, 4 * SizeOf(p.out.dtype)) && Array{p.parts}.IsAligned();
  }
  Jobs all;
  for (Job& job : all.jobs) job.first_block = UINT32_MAX;
  Job* job = all.jobs;
  int64_t blocks = 0;
  for (PartialSums p : sums) {
    if (p.out.group_stride == 0) p.rows *= p.groups, p.groups = 1;
    const int64_t vectors = p.size / (vectorizes ? 4 : 1);
    // Enough threads stay along a row to read whole memory sectors, if it is that wide.
    int slices = 1;
    while (8 * slices < p.rows && kThreads / slices > std::min<int64_t>(vectors, 4)) slices *= 2;
    const int64_t group_blocks = CeilDiv(vectors, kThreads / slices);
    *job++ = {p, slices, unsigned(group_blocks), unsigned(blocks)};
    blocks += p.groups * group_blocks;
  }
  Launch(context, vectorizes ? Kernel<4> : Kernel<1>, {blocks, kThreads}, all);
}

}  // namespace

void AddUp(std::vector<PartialSums> sums, Context& context) {
  std::erase_if(sums, [](const PartialSums& p) { return !p.out; });
  for (size_t first = 0; first < sums.size(); first += kJobs) {
    LaunchJobs({&sums[first], std::min<size_t>(sums.size() - first, kJobs)}, context);
  }
}

}  // namespace fb
