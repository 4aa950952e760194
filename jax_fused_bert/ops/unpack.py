"""Moves whole rows: packed ones to their places in a padded batch, or the other way."""

import jax
import jax.numpy as jnp

from jax_fused_bert._primitive import Arrays, Op


def take_rows(x: jax.Array, rows: jax.Array) -> jax.Array:
    """`x[rows]` in any dtype. A negative row gives zeros, and one past the end NaN or its like."""
    if x.shape[0] == 0:  # A gather needs a row to read, so it is given one that is missing.
        x = jnp.zeros((1, *x.shape[1:]), x.dtype).at[jnp.ones(1, jnp.int32)].get(mode="fill")
    found = x.at[rows].get(mode="fill", wrap_negative_indices=False)
    return jnp.where(jnp.expand_dims(rows >= 0, range(1, x.ndim)), found, jnp.zeros((), x.dtype))


def _reference(operands: Arrays) -> Arrays:
    return {"out": take_rows(operands["packed"], operands["rows"])}


def _backward(operands: Arrays, cotangents: Arrays) -> Arrays:
    rows, nowhere = operands["rows"], jnp.full(operands["packed"].shape[0], -1, jnp.int32)
    cells = jnp.arange(rows.shape[0], dtype=jnp.int32)
    inverse = nowhere.at[rows].set(cells, mode="drop", wrap_negative_indices=False)
    return {"packed": unpack_rows(cotangents["out"], inverse)}


_unpack = Op("unpack", _reference, _backward, activations=["packed"])


def unpack_rows(packed: jax.Array, rows: jax.Array) -> jax.Array:
    """`take_rows` in a kernel.

    Args:
      packed: `[..., tokens, width]`, in a floating-point dtype.
      rows: int32 `[..., cells]`, which names no row twice.

    Returns:
      `[..., cells, width]`.
    """
    return _unpack(
        {"packed": (packed, "* tokens width"), "rows": (rows, "* cells")},
        {"out": (packed.dtype, "* cells width")},
    )["out"]
