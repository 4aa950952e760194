#include "kernels/runtime/tensor_map.h"

#include <cudaTypedefs.h>

#include "kernels/runtime/context.h"

namespace fb {
namespace {

// Looked up through the runtime, so that the extension loads on machines with no driver.
PFN_cuTensorMapEncodeTiled_v12000 FindEncoder() {
  void* function = nullptr;
  Check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault),
        "cudaGetDriverEntryPointByVersion");
  if (!function) throw std::runtime_error("the driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

CUtensorMap MakeTensorMap(const Array& array, CUtensorMapL2promotion fetch,
                          std::initializer_list<TensorAxis> axes, bool to_tf32) {
  static const auto encode = FindEncoder();
  const int item_bytes = SizeOf(array.dtype);
  cuuint64_t sizes[5], byte_strides[5];
  cuuint32_t boxes[5], steps[5] = {1, 1, 1, 1, 1}, rank = 0;
  for (const TensorAxis& axis : axes) {
    sizes[rank] = axis.size;
    byte_strides[rank] = axis.size == 1 ? 16 : axis.stride * item_bytes;
    boxes[rank++] = axis.box;
  }

  const auto type = item_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : item_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                    : to_tf32         ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                      : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  const int row_bytes = boxes[0] * item_bytes;
  const auto swizzle = row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                         : CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, rank, array.data, sizes, byte_strides + 1, boxes, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, fetch, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with code " + std::to_string(status));
  }
  return map;
}

}  // namespace fb
