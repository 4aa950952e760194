#include "kernels/attention/attention.h"

#include "ffi/ops.h"
#include "ffi/quantized.h"

namespace fb {
namespace {

// A dense buffer whose axes are named by letters: B batch, T tokens, 3, N heads and H head size.
// In the interleaved layout a head is C slabs, and H is 32.
struct Lettered {
  std::string layout;
  Dimensions shape;
  Array array;

  Lettered(const Call& call, const std::string& name, const std::string& letters, DTypeSet dtypes)
      : layout(letters),
        shape(call.Shape(name, letters.size())),
        array(call.Get(name, shape, dtypes)) {
    Require(layout.ends_with('H'), "the head size must be the last axis");
    Require(layout.find('C') == std::string::npos || Size('H') == 32, "slabs must be 32 wide");
  }

  int Size(char letter) const {
    const size_t axis = layout.find(letter);
    return axis == std::string::npos ? 1 : shape[axis];
  }

  int64_t Stride(char letter) const {
    int64_t stride = 1;
    for (size_t axis = layout.size(); axis-- > 0; stride *= shape[axis]) {
      if (layout[axis] == letter) return stride;
    }
    return 0;
  }

  // Queries, keys or values, for `part` 0, 1 or 2.
  Heads Part(int part) const {
    return {array.Offset(part * Stride('3')), Stride('T'), Stride('N'),
            Size('C') > 1 ? Stride('C') : 32};
  }
};

struct Buffers {
  Lettered query, key, value, out;
};

Buffers ReadBuffers(const Call& call, const std::string& out_layout) {
  const std::string& layout = call.String("layout");
  const bool fused = call.Has("qkv");
  const Lettered query(
      call, fused ? "qkv" : "query", layout,
      layout.find('C') == std::string::npos ? kFloatDTypes | kInt8DType : kInt8DType);
  const DTypeSet same{query.array.dtype};
  const Buffers b{query, fused ? query : Lettered(call, "key", layout, same),
                  fused ? query : Lettered(call, "value", layout, same),
                  Lettered(call, "out", out_layout, kFloatDTypes | kByteDTypes)};
  Require(query.Size('3') == (fused ? 3 : 1), "qkv must hold three parts");
  Require(b.key.shape == b.value.shape && b.key.Size('H') == query.Size('H') &&
              b.key.Size('B') == query.Size('B') && b.key.Size('N') > 0 &&
              query.Size('N') % b.key.Size('N') == 0,
          "key and value do not suit query");
  for (char letter : {'B', 'T', 'N', 'C', 'H'}) {
    Require(b.out.Size(letter) == query.Size(letter), "out has the wrong shape");
  }
  return b;
}

AttentionParams ReadCommon(const Call& call, const Buffers& b, Context& context) {
  auto scale_of = [&](const char* name) {
    return ReadScales(call, call.Has("qkv") ? "qkv" : name);
  };
  AttentionParams p{.groups = call.groups(),
                    .tokens = b.query.Size('T'),
                    .key_tokens = b.key.Size('T'),
                    .heads = b.query.Size('N'),
                    .key_heads = b.key.Size('N'),
                    .head_size = b.query.Size('C') * b.query.Size('H'),
                    .query = b.query.Part(0),
                    .key = b.key.Part(1),
                    .value = b.value.Part(2),
                    .out = b.out.Part(0),
                    .query_scale = scale_of("query"),
                    .key_scale = scale_of("key"),
                    .value_scale = scale_of("value"),
                    .out_scale = ReadScales(call, "out"),
                    .scale = call.Float("scale"),
                    .tf32 = call.Int("tf32") != 0,
                    .window_left = std::clamp(call.Int("window_left"), 0, kUnlimited),
                    .window_right = std::clamp(call.Int("window_right"), 0, kUnlimited)};
  ReserveScratch(p, context);
  return p;
}

PerScore ReadPerScore(const Call& call, const char* name, const AttentionParams& p,
                      DTypeSet dtypes) {
  if (!call.Has(name)) return {};
  const Dimensions own = call.Shape(name, 3);
  const Dimensions shape{own[0] == 1 ? 1 : p.heads, own[1] == 1 ? 1 : p.tokens,
                         own[2] == 1 ? 1 : p.key_tokens};
  return {call.Get(name, shape, dtypes), shape[0] == 1 ? 0 : shape[1] * shape[2],
          shape[1] == 1 ? 0 : shape[2], shape[2] == 1 ? 0 : 1};
}

// The batch axis inside a sequence-major layout takes the place of the groups, one at a time.
void RunSequenceMajor(const Call& call, const Buffers& b, Context& context) {
  const int batch = b.query.Size('B'), words = CeilDiv(b.key.Size('T'), 32);
  for (int group = 0; group < call.groups(); ++group) {
    auto regroup = [&](Array& array, int64_t batch_stride) {
      if (array) array = {array.Offset(group * array.group_stride).data, array.dtype, batch_stride};
    };
    AttentionParams p = ReadCommon(call, b, context);
    p.groups = batch;
    p.key_mask = call.Optional("key_mask", {batch, words}, {DType::kUInt32});
    regroup(p.key_mask, words);
    for (Heads* input : {&p.query, &p.key, &p.value}) regroup(*input, b.query.Stride('B'));
    regroup(p.out, b.out.Stride('B'));
    for (Scales* x : {&p.query_scale, &p.key_scale, &p.value_scale, &p.out_scale}) regroup(*x, 0);
    Attention(p, context);
  }
}

}  // namespace

void PackedAttentionOp(const Call& call, Context& context) {
  const bool interleaved = call.String("layout") == "3NCTH";
  AttentionParams p = ReadCommon(call, ReadBuffers(call, interleaved ? "NCTH" : "TNH"), context);
  p.sequences = call.Shape("cu_seqlens", 1)[0] - 1;
  Require(p.sequences >= 0 && p.key_tokens == p.tokens, "the offsets or keys have the wrong shape");
  p.cu_seqlens = call.Get("cu_seqlens", {p.sequences + 1}, {DType::kInt32});
  p.max_seqlen = call.Int("max_seqlen");
  if (call.Has("relative_bias")) {
    p.reach = call.Shape("relative_bias", 2)[1] / 2;
    p.relative_bias = call.Get("relative_bias", {p.heads, 2 * p.reach + 1});
  }
  Attention(p, context);
}

void PaddedAttentionOp(const Call& call, Context& context) {
  std::string out_layout = call.String("layout");
  std::erase(out_layout, '3');
  const Buffers b = ReadBuffers(call, out_layout);
  if (out_layout.find('B') != std::string::npos) return RunSequenceMajor(call, b, context);
  AttentionParams p = ReadCommon(call, b, context);
  p.lse = call.Optional("lse", {p.tokens, p.heads}, {DType::kFloat32});
  p.traced_scale = call.Optional("traced_scale", {}, {DType::kFloat32});
  p.query_length = call.Optional("query_seq_lengths", {}, {DType::kInt32});
  p.key_length = call.Optional("key_value_seq_lengths", {}, {DType::kInt32});
  p.key_mask = call.Optional("key_mask", {CeilDiv(p.key_tokens, 32)}, {DType::kUInt32});
  p.bias = ReadPerScore(call, "bias", p, kFloatDTypes);
  p.mask = ReadPerScore(call, "mask", p, {DType::kBool});
  Attention(p, context);
}

}  // namespace fb
