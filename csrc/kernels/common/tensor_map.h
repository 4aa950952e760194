// Descriptors for Hopper's tensor memory accelerator (TMA).
#pragma once

#include <cuda.h>

#include <initializer_list>

#include "kernels/common/types.h"

namespace fb {

struct TensorAxis {
  int64_t size;
  int64_t stride;
  int box = 1;  // How much of the axis one copy moves.
};

// Maps a 16-bit array. `axes` go from the contiguous one outward, and the array's groups follow as
// the last; see GroupCoordinate. The first box, of 32 or 64 elements, sets the swizzle. Loads read
// zeros outside the sizes, and stores write nothing there.
CUtensorMap MakeTensorMap(const Array& array, int groups, std::initializer_list<TensorAxis> axes);

FB_HOST_DEVICE int GroupCoordinate(const Array& array, int group) {
  return array.group_stride == 0 ? 0 : group;
}

}  // namespace fb
