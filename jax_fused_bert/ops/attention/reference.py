"""What the references of packed and of padded attention share."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_fused_bert._primitive import Arrays
from jax_fused_bert.ops.attention.options import INTERLEAVED
from jax_fused_bert.ops.interleaving import deinterleave, interleave
from jax_fused_bert.ops.numerics import widen
from jax_fused_bert.ops.output import finish


class Attention:
    """One call's operands and options.

    Attributes:
      query: As `split_qkv` gives it, as are `key` and `value`. int8 is widened, but not scaled.
      scale: That of the scores, with those of int8 queries and keys.
      value_scale: That of int8 values, or None for floating-point input.
    """

    def __init__(
        self,
        operands: Arrays,
        *,
        layout: str,
        scale: float,
        window_left: int,
        window_right: int,
        tf32: bool,
        key_heads: int = 0,
        dropout_rate: float = 0,
        **output: Any,
    ):
        self.operands, self.layout, self.output = operands, layout, output
        self.left, self.right, self.tf32 = window_left, window_right, tf32
        self.dropout_rate, self.seed = dropout_rate, operands.get("dropout_seed")
        self.scale = operands.get("traced_scale", scale)
        self.key_heads = key_heads
        qkv = split_qkv(operands, layout, key_heads)
        names = ["qkv"] * 3 if "qkv" in operands else ["query", "key", "value"]
        query_scale, key_scale, self.value_scale = (operands.get(f"{x}_scale") for x in names)
        if query_scale is not None:
            qkv, self.scale = tuple(map(widen, qkv)), self.scale * (query_scale * key_scale)
        self.query, self.key, self.value = qkv

    def in_window(self, distance: jax.Array) -> jax.Array:
        """Whether a query sees the key that lies `distance` tokens after it."""
        return (distance >= -self.left) & (distance <= self.right)

    def round(self, weights: jax.Array, keys: Any) -> jax.Array:
        """For int8 input, rounds weights, of which a row's largest is 1, to unsigned 8 bits.

        Past 65,793 keys there are under 255 levels, so that a kernel's int32 sums cannot overflow.
        """
        if self.value_scale is None:
            return weights
        steps = jnp.clip(2**24 // jnp.maximum(keys, 1), 1, 255).astype(weights.dtype)
        return jnp.round(weights * steps) / steps

    def results(self, out: jax.Array) -> Arrays:
        """Those for the unrounded output `[tokens, heads, head_size]`."""
        out = interleave(out, token_axis=0) if self.layout == INTERLEAVED else out
        return finish(out, self.operands, **self.output)


def split_qkv(operands: Arrays, layout: str, key_heads: int) -> tuple[jax.Array, ...]:
    """Queries, keys and values as `[tokens, heads, head_size]`, behind any batch axis."""
    if key_heads:
        heads = operands["qkv"].shape[-2] - 2 * key_heads
        return tuple(jnp.split(operands["qkv"], [heads, heads + key_heads], -2))

    def ordered(name: str) -> jax.Array:
        if layout == INTERLEAVED:
            return deinterleave(operands[name], token_axis=1)
        return jnp.transpose(operands[name], [layout.index(x) for x in "3BTNH" if x in layout])

    return tuple(ordered("qkv") if "3" in layout else map(ordered, ("query", "key", "value")))
