"""Makes each op's primitives. Only this and `_fusion` use JAX's extension interfaces."""

from jax_fused_bert._primitive.op import Op, forced_kernels, numbering, refuse_derivative
from jax_fused_bert._primitive.reference import Arrays, Reference
from jax_fused_bert._primitive.route import Site
from jax_fused_bert._primitive.signature import NUMBER
from jax_fused_bert._primitive.typing_rules import require_unsharded

__all__ = [
    "NUMBER",
    "Arrays",
    "Op",
    "Reference",
    "Site",
    "forced_kernels",
    "numbering",
    "refuse_derivative",
    "require_unsharded",
]
