// Reads the buffers that go with 8-bit operands and results.
#pragma once

#include "ffi/call.h"
#include "kernels/params/quantized.h"

namespace fb {

// The optional scale of the buffer `of`: one, or one for each of its rows.
inline Scales ReadScales(const Call& call, const std::string& of, int rows = 1) {
  const std::string name = of + "_scale";
  if (!call.Has(name)) return {};
  const bool by_row = call.Rank(name) == 1;
  return {call.Get(name, by_row ? Dimensions{rows} : Dimensions{}, {DType::kFloat32}), by_row};
}

struct Results {
  Array floats;  // It has a dtype even if it is absent.
  QuantizedOut quantized;
};

inline Results ReadResults(const Call& call, const Dimensions& shape) {
  const Array out = call.Get(call.OutName(), shape, kFloatDTypes | kByteDTypes);
  if (SizeOf(out.dtype) > 1) return {out};
  Require(out.dtype == call.DTypeOption("out_dtype"), "out has the wrong dtype");
  const DType dtype = call.DTypeOption("float_dtype");
  return {call.Has("unquantized") ? call.Get("unquantized", shape, {dtype}) : Array{nullptr, dtype},
          {out, ReadScales(call, "out"), call.Optional("row_scales", {shape[0]}, {DType::kFloat32}),
           call.Int("hadamard") != 0}};
}

}  // namespace fb
