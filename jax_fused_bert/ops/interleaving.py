"""Converts to and from TensorRT's interleaved layout, in which each 32 channels hold all tokens."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fused_bert.ops import checks, quantization
from jax_fused_bert.ops.quantization import Quantized

SLAB = 32  # Channels.


def interleave(x: Quantized | ArrayLike, *, token_axis: int = -2) -> Any:
    """Turns `[..., tokens, *inner, channels]` into `[..., *inner, channels / 32, tokens, 32]`.

    Args:
      x: An array, or a `Quantized` whose tokens share a scale.
      token_axis: Where `x` has its tokens.

    Example:
      >>> fb.interleave(qkv, token_axis=0)  # [3, heads, head_size / 32, tokens, 32]
    """
    op = "interleave"

    def convert(x: jax.Array) -> jax.Array:
        if x.shape[-1] % SLAB:
            raise ValueError(f"{op}: the last axis must be a multiple of {SLAB}, got {x.shape}.")
        slabs = x.reshape(*x.shape[:-1], x.shape[-1] // SLAB, SLAB)
        return jnp.moveaxis(slabs, token_axis % x.ndim, -2)

    return _convert(op, x, token_axis, 0, convert)


def deinterleave(x: Quantized | ArrayLike, *, token_axis: int = -2) -> Any:
    """Undoes `interleave`. `token_axis` is where the result has its tokens."""
    op = "deinterleave"

    def convert(x: jax.Array) -> jax.Array:
        if x.shape[-1] != SLAB:
            raise ValueError(f"{op}: x must have shape [..., tokens, {SLAB}], got {x.shape}.")
        slabs = jnp.moveaxis(x, -2, token_axis % (x.ndim - 1))
        return slabs.reshape(*slabs.shape[:-2], slabs.shape[-2] * SLAB)

    return _convert(op, x, token_axis, 1, convert)


def _convert(
    op: str, x: Any, token_axis: int, slab_axes: int, convert: Callable[[jax.Array], jax.Array]
) -> Quantized | jax.Array:
    x = quantization.checked(op, "x", x) if isinstance(x, Quantized) else checks.array(op, "x", x)
    rank = x.ndim - slab_axes
    if token_axis not in (*range(-rank, -1), *range(rank - 1)):
        raise ValueError(
            f"{op}: token_axis must precede the channels of x, of {x.shape}, got {token_axis!r}."
        )
    if not isinstance(x, Quantized):
        return convert(x)
    if x.axis != -1 or x.rotated or x.scale.ndim > token_axis % rank:
        raise ValueError(f"{op}: x must be quantised with axis=None, and not rotated.")
    return dataclasses.replace(x, values=convert(x.values))
