"""What the references do differently for int8 input: they round the softmax's weights too."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fused_bert._primitive import Arrays


class Scales(NamedTuple):
    """The factors that dequantise the int8 QK and PV products."""

    scores: jax.Array
    out: jax.Array

    @classmethod
    def of(cls, operands: Arrays) -> "Scales | None":
        """None for floating-point input."""
        names = ["qkv"] * 3 if "qkv" in operands else ["query", "key", "value"]
        if f"{names[0]}_scale" not in operands:
            return None
        query, key, value = (operands[f"{name}_scale"] for name in names)
        return cls(query * key, value)


def round_weights(weights: jax.Array, keys: Any) -> jax.Array:
    """Rounds weights, of which a row's largest is 1, to unsigned 8 bits.

    Past 65,793 keys there are under 255 levels, so that a kernel's int32 sums cannot overflow.
    """
    steps = jnp.clip(2**24 // jnp.maximum(keys, 1), 1, 255).astype(weights.dtype)
    return jnp.round(weights * steps) / steps
