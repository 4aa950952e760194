#include "kernels/embedding/embedding.h"

#include "ffi/ops.h"

namespace fb {
namespace {

std::string Indexed(std::string name, int i) {
  return name.append("[").append(std::to_string(i)).append("]");
}

EmbeddingParams ReadEmbedding(const Call& call) {
  EmbeddingParams p{.norm = ReadRowNorm(call),
                    .tables = call.Int("tables"),
                    .combine = call.Choice<Combine>("combine", {"add", "add_gelu", "multiply"})};
  if (p.tables > EmbeddingParams::kMaxTables) {
    throw NoKernel("there are " + std::to_string(p.tables) + " tables, and kernels take at most " +
                   std::to_string(EmbeddingParams::kMaxTables));
  }
  for (int i = 0; i < p.tables; ++i) {
    const int height = call.Shape(Indexed("tables", i), 2)[0];
    p.lookups[i] = {call.Get(Indexed("tables", i), {height, p.norm.width},
                             i == 0 ? kFloatDTypes : DTypeSet{p.dtype()}),
                    call.Get(Indexed("ids", i), {p.norm.rows}, {DType::kInt32}), height};
  }
  return p;
}

}  // namespace

void EmbeddingOp(const Call& call, Context& context) {
  Run(EmbeddingKernels(), ReadEmbedding(call), context);
}

void EmbeddingBackwardOp(const Call& call, Context& context) {
  const EmbeddingParams p = ReadEmbedding(call);
  TableGradients d_tables;
  for (int i = 0; i < p.tables; ++i) {
    d_tables[i] = call.Gradient(Indexed("tables", i), {p.lookups[i].height, p.norm.width});
  }
  EmbeddingBackward({{p, ReadRowNormGradients(call, p.norm)}}, d_tables, context);
}

}  // namespace fb
