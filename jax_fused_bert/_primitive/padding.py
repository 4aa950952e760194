"""Runs an op on operands that are padded along some of their named axes."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jax_fused_bert._primitive.reference import Arrays, Function
from jax_fused_bert._primitive.signature import Signature


def in_whole_units(
    op: Function, signature: Signature, operands: Arrays, units: Mapping[str, int]
) -> Arrays:
    """Pads each axis in `units` with zeros to a multiple of its unit, and cuts the results back."""

    def padded(name: str, x: jax.Array) -> jax.Array:
        axes = signature.operands[name]
        leading, sizes = axes.split(x.shape)
        ends = [-size % units.get(axis, 1) for axis, size in zip(axes.named, sizes, strict=True)]
        return jnp.pad(x, [(0, end) for end in [0] * len(leading) + ends]) if any(ends) else x

    shapes = signature.result_shapes(operands)
    results = op({name: padded(name, x) for name, x in operands.items()})
    return {name: jax.lax.slice(x, [0] * x.ndim, shapes[name]) for name, x in results.items()}
