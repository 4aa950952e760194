// Reads the buffers and options of an op's dropout.
#pragma once

#include "ffi/call.h"
#include "kernels/params/dropout.h"

namespace fb {

// `numbers` is the shape of the rows that each have a number, and `mask` that of a given mask.
inline Dropout ReadDropout(const Call& call, const Dimensions& numbers,
                           const Dimensions& mask = {}) {
  if (!call.Has("dropout_seed") && !call.Has("dropout_mask")) return {};
  Dropout dropout = Dropout::WithRate(call.Double("dropout_rate"));
  dropout.mask = call.Optional("dropout_mask", mask, {DType::kBool});
  dropout.seed = call.Optional("dropout_seed", {2}, {DType::kUInt32});
  dropout.numbers = call.Optional("number", numbers, {DType::kUInt32});
  if (dropout.seed) dropout.period = std::max<uint32_t>(call.Int("numbers"), 1);
  return dropout;
}

}  // namespace fb
