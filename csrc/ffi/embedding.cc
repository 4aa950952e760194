#include "kernels/embedding/embedding.h"

#include "ffi/ops.h"

namespace fb {

void EmbeddingOp(const Call& call, Context& context) {
  EmbeddingParams p{.norm = ReadRowNorm(call), .tables = call.Int("tables")};
  if (p.tables > EmbeddingParams::kMaxTables) {
    throw NoKernel("there are " + std::to_string(p.tables) + " tables, and kernels take at most " +
                   std::to_string(EmbeddingParams::kMaxTables));
  }
  for (int i = 0; i < p.tables; ++i) {
    const std::string index = std::string("[").append(std::to_string(i)).append("]");
    const int height = call.Shape("tables" + index, 2)[0];
    p.lookups[i] = {call.Get("tables" + index, {height, p.norm.width},
                             i == 0 ? kFloatDTypes : DTypeSet{p.dtype()}),
                    call.Get("ids" + index, {p.norm.rows}, {DType::kInt32}), height};
  }
  Embedding(p, context);
}

}  // namespace fb
