// Runs the Hopper kernels on head sizes that TMA cannot load, such as TinyBERT's 26: inputs are
// copied to scratch with each head zero-padded, and results are copied back. On an H100 that saves
// up to half of the portable kernels' forward time, and two thirds of their backward time.
#pragma once

#include <utility>

#include "kernels/attention/copy_heads.h"
#include "kernels/attention_backward/attention_backward.h"

namespace fb {

class PaddedHeads {
 public:
  // Turns `params` into those of the padded call.
  template <class Params>
  PaddedHeads(Params& params, Context& context) : context_(context) {
    AttentionParams& p = Forward(params);
    // If the kernel leaves spare rows unwritten, they are not copied either.
    const Array count = p.zero_spare_rows ? Array{} : p.cu_seqlens.Offset(p.sequences);
    const int size = CeilDiv(p.head_size, 16) * 16;
    inputs_ = {p.groups, p.head_size, size, count};
    results_ = {p.groups, size, p.head_size, count};
    Pad(params);
    p.head_size = size;
  }

  void CopyInputs() const { CopyHeads(inputs_, context_); }
  void CopyResults() const { CopyHeads(results_, context_); }

  template <class Params>
  static auto& Forward(Params& params) {
    if constexpr (requires { params.forward; }) {
      return params.forward;
    } else {
      return params;
    }
  }

 private:
  void Pad(AttentionParams& p) {
    Input(p.query, p.tokens, p.heads);
    for (Heads* x : {&p.key, &p.value}) Input(*x, p.key_tokens, p.key_heads);
    Result(p.out, p.tokens, p.copies * p.heads);
  }
  void Pad(AttentionBackwardParams& b) {
    AttentionParams& p = b.forward;
    for (Heads* x : {&p.query, &p.out, &b.d_out}) Input(*x, p.tokens, p.heads);
    for (Heads* x : {&p.key, &p.value}) Input(*x, p.key_tokens, p.key_heads);
    Result(b.d_query, p.tokens, p.heads);
    for (Heads* x : {&b.d_key, &b.d_value}) Result(*x, p.key_tokens, p.key_heads);
  }

  // Input and Result redirect `x` to a padded array in scratch, and record the copy.
  void Input(Heads& x, int tokens, int heads) {
    const Heads original = Replace(x, tokens, heads);
    inputs_.copies[inputs_.count++] = {original, x, tokens, heads};
  }
  void Result(Heads& x, int tokens, int heads) {
    if (!x) return;
    const Heads original = Replace(x, tokens, heads);
    results_.copies[results_.count++] = {x, original, tokens, heads};
  }

  Heads Replace(Heads& x, int tokens, int heads) {
    const int64_t size = inputs_.to_size, width = heads * size;
    Array array =
        context_.ScratchArray(x.group_stride ? inputs_.groups : 1, tokens * width, x.dtype);
    if (!x.group_stride) array.group_stride = 0;
    return std::exchange(x, {array, width, size});
  }

  Context& context_;
  CopyHeadsParams inputs_, results_;
};

// Hopper's registry rows, followed by one for the calls that they accept only after padding.
// It is called once for each Params.
template <class Params>
Table<Params> WithPaddedRow(Table<Params> table, const char* name) {
  static const Table<Params> rows = table;
  auto launch = [](const Params& original, Context& context) {
    Params params = original;
    const PaddedHeads padded(params, context);
    padded.CopyInputs();
    Preferred(rows, params, context.gpu())->launch(params, context);
    padded.CopyResults();
  };
  auto accepts = [](const Params& original, const Gpu& gpu) {
    if (Preferred(rows, original, gpu)) return false;
    Params params = original;
    Context planning(Context::Mode::kPlan, gpu);
    const PaddedHeads padded(params, planning);
    return Preferred(rows, params, gpu) != nullptr;
  };
  // Below this size, the two extra launches cost more than the faster kernel saves.
  auto prefers = [](const Params& params, const Gpu&) {
    const AttentionParams& p = PaddedHeads::Forward(params);
    return int64_t{p.groups} * p.tokens * p.heads >= 8192;
  };
  table.push_back({{name, kHalfDTypes, 90, 90}, launch, accepts, prefers});
  return table;
}

}  // namespace fb
