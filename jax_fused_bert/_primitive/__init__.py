"""Makes every primitive. Nothing else in the package uses JAX's extension interfaces."""

from jax_fused_bert._primitive.inspection import planned_kernels
from jax_fused_bert._primitive.op import Op, Site, forced_kernels, numbering, refuse_derivative
from jax_fused_bert._primitive.reference import Arrays
from jax_fused_bert._primitive.signature import NUMBER

__all__ = [
    "NUMBER",
    "Arrays",
    "Op",
    "Site",
    "forced_kernels",
    "numbering",
    "planned_kernels",
    "refuse_derivative",
]
