// Launching a kernel, and its side of programmatic dependent launch.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/context.h"

namespace fb {

// The most dynamic shared memory that a block may have, on the smallest GPU of each generation.
inline constexpr int kSm75SharedBytes = 64 << 10;
inline constexpr int kSm80SharedBytes = 99 << 10;  // sm_86, sm_89 and sm_120
inline constexpr int kSm90SharedBytes = 227 << 10;

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  // The most that any launch of the kernel has. The limit belongs to the kernel, so lowering it
  // would fail another thread's launch.
  int most_shared_bytes = shared_bytes;
};

// Every kernel launched through this must call WaitForPreviousKernel in some thread before it
// ends, and in each thread before that writes global memory or reads what the call has written.
template <class... Args>
void Launch(Context& context, void (*kernel)(Args...), const Grid& grid,
            const std::type_identity_t<Args>&... args) {
  if (grid.blocks == 0 || context.planning()) return;
  if (grid.blocks > INT32_MAX) throw std::invalid_argument("the call needs too many blocks");
  if (grid.shared_bytes > 48 << 10) {
    // The limit is per device, and setting it again costs less than a cache that knows this.
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               grid.most_shared_bytes),
          "cudaFuncSetAttribute");
  }
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{dim3(grid.blocks), dim3(grid.threads), size_t(grid.shared_bytes),
                            context.stream(),  attributes,         0};
  if (context.NextLaunchOverlaps()) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {unsigned(grid.cluster), 1, 1};
  }
  Check(cudaLaunchKernelEx(&config, kernel, args...), "A kernel launch");
  context.CountLaunch();
}

// Lets the call's next kernel start its set-up, once every block of this one has got here.
FB_DEVICE void ReleaseNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

FB_DEVICE void WaitForPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A count of rows that lives on the device, or `capacity` if there is none.
FB_DEVICE int RowCount(const Array& count, int group, int capacity) {
  return count ? min(max(*count.Group<const int>(group), 0), capacity) : capacity;
}

// Zeroes a region, as one of `threads` threads.
FB_DEVICE void Clear(const Region& region, int thread, int threads) {
  for (int64_t i = thread; i < region.size; i += threads) region.data[i] = {};
}

}  // namespace fb
