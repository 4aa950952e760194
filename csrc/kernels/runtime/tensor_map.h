// Descriptors for Hopper's tensor memory accelerator (TMA).
#pragma once

#include <cuda.h>

#include <initializer_list>

#include "kernels/params/types.h"

namespace fb {

struct TensorAxis {
  int64_t size;
  int64_t stride;
  int box = 1;  // How much of the axis one copy moves.
};

// Maps an 8- or 16-bit array, with `axes` from the contiguous one outward. The first box, of 32, 64
// or 128 bytes, sets the swizzle. Loads read zeros outside the sizes, and stores write nothing
// there. The array must start in mapped memory, even if no copy covers it. `fetch` is how much L2
// reads at once.
// With `to_tf32`, loads round float32 to TF32, which wgmma would truncate.
CUtensorMap MakeTensorMap(const Array& array, CUtensorMapL2promotion fetch,
                          std::initializer_list<TensorAxis> axes, bool to_tf32 = false);

}  // namespace fb
