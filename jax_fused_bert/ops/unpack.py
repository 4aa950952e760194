"""Puts packed rows of hidden states in their places in a padded batch."""

import jax
import jax.numpy as jnp

from jax_fused_bert._primitive import Arrays, Op


def _reference(operands: Arrays) -> Arrays:
    rows = operands["packed"].at[operands["rows"]]
    return {"out": rows.get(mode="fill", fill_value=0, wrap_negative_indices=False)}


def _backward(operands: Arrays, cotangents: Arrays) -> Arrays:
    rows, nowhere = operands["rows"], jnp.full(operands["packed"].shape[0], -1, jnp.int32)
    cells = jnp.arange(rows.shape[0], dtype=jnp.int32)
    inverse = nowhere.at[rows].set(cells, mode="drop", wrap_negative_indices=False)
    return {"packed": unpack_rows(cotangents["out"], inverse)}


_unpack = Op("unpack", _reference, _backward)


def unpack_rows(packed: jax.Array, rows: jax.Array) -> jax.Array:
    """Computes `packed[rows]`, with zeros wherever `rows` is not a row of `packed`.

    Args:
      packed: `[..., tokens, width]`, in a floating-point dtype.
      rows: int32 `[..., cells]`, which names no row twice.

    Returns:
      `[..., cells, width]`.
    """
    if packed.shape[-2] == 0:  # A gather needs a row to read.
        packed = jnp.pad(packed, [(0, 0)] * (packed.ndim - 2) + [(0, 1), (0, 0)])
    return _unpack(
        {"packed": (packed, "* tokens width"), "rows": (rows, "* cells")},
        {"out": (packed.dtype, "* cells width")},
    )["out"]
