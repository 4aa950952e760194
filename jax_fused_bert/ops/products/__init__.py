"""Matrix products with fused epilogues: `linear` and `mlp` for layers, and the general `gemm`."""

from jax_fused_bert.ops.products.gemm import gemm
from jax_fused_bert.ops.products.linear import linear
from jax_fused_bert.ops.products.mlp import mlp

__all__ = ["gemm", "linear", "mlp"]
