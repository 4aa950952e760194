"""Rotary position embeddings, with an optional RMS norm of each head before them."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_fused_bert._primitive import Arrays, Op
from jax_fused_bert.ops import checks, inputs
from jax_fused_bert.ops.layer_norm import normalize
from jax_fused_bert.ops.numerics import widen

# Angles are fixed-point numbers in which this is a whole turn, so uint32 wraps them exactly. In
# float32, the angle at position 32,768 would be off by up to 0.002.
_TURN = 2**32


def _angles(
    positions: jax.Array, head_size: int, theta: float, scaling: float, dtype: DTypeLike
) -> jax.Array:
    """`[..., 1, head_size / 2]`."""
    frequencies = theta ** (-np.arange(0, head_size, 2) / head_size) / scaling
    if dtype == jnp.float64:  # It has more bits than the fixed-point numbers.
        return positions[..., None, None] * jax.lax.broadcast(frequencies, (*positions.shape, 1))
    steps = np.rint(frequencies / math.tau % 1 * _TURN).astype(np.uint64).astype(np.uint32)
    places = jax.lax.bitcast_convert_type(positions, jnp.uint32)[..., None, None]
    phases = places * jax.lax.broadcast(steps, places.shape[:-1])
    return jax.lax.bitcast_convert_type(phases, jnp.int32).astype(dtype) * (math.tau / _TURN)


def _reference(
    operands: Arrays, *, theta: float, scaling: float, epsilon: float, rotated_heads: int
) -> Arrays:
    x = inputs.counted(operands, widen(operands["x"]))
    heads, rest = x[..., :rotated_heads, :], x[..., rotated_heads:, :]
    if "gamma" in operands:
        heads = normalize(heads, operands, epsilon, is_rms=True)
    angles = _angles(operands["positions"], x.shape[-1], theta, scaling, x.dtype)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    low, high = jnp.split(heads, 2, -1)
    heads = jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)
    return {"out": inputs.counted(operands, jnp.concatenate([heads, rest], -2))}


_rope = Op("rope", _reference, backward_handler=True, activations=["x"], linear_in="x")


def rope(
    x: ArrayLike,
    positions: ArrayLike,
    *,
    theta: float,
    scaling: float = 1.0,
    gamma: ArrayLike | None = None,
    epsilon: float = 1e-6,
    rotated_heads: int | None = None,
    token_count: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """Rotates elements `i` and `i + head_size / 2` of each head, as a pair, in float32.

    The angle is `position * theta ** (-2 * i / head_size) / scaling`. Under `fuse`, the rotation of
    a plain `linear`'s result becomes part of that product.

    Args:
      x: `[..., tokens, heads, head_size]`, with an even head size.
      positions: Integers, `[..., tokens]`. For packed sequences, `packed_positions` gives them.
      theta: The base of the frequencies.
      scaling: Divides the positions, as linear RoPE scaling does.
      gamma: The scale of an RMS norm that each rotated head passes through first: `[head_size]` or
        `[rotated_heads, head_size]`, in any floating-point dtype.
      epsilon: Added to that norm's mean square.
      rotated_heads: How many of the first heads are rotated; all by default. The others pass
        through, so one call can take queries, keys and values.
      token_count: As in `layer_norm`.
      out_dtype: The result's floating-point dtype; that of `x` by default.

    Returns:
      `[..., tokens, heads, head_size]`.

    Example:
      >>> query = fb.rope(query, jnp.arange(128), theta=10_000)
    """
    op = _rope.name
    x, positions = checks.floating(op, "x", x), checks.integers(op, "positions", positions)
    if x.ndim < 3 or x.shape[-1] % 2:
        raise ValueError(
            f"{op}: x must have shape [..., tokens, heads, head_size] with an even head size, got "
            f"{x.shape}."
        )
    tokens, heads = x.shape[-3:-1]
    if positions.shape[-1:] != (tokens,):
        raise ValueError(
            f"{op}: positions must have shape [..., tokens={tokens}], got {positions.shape}."
        )
    rotated = checks.count(op, "rotated_heads", heads if rotated_heads is None else rotated_heads)
    if rotated > heads:
        raise ValueError(f"{op}: rotated_heads must be at most the {heads} of x, got {rotated}.")
    gamma = checks.optional_floating(op, "gamma", gamma)
    gamma_axes = f"{rotated} head_size" if gamma is not None and gamma.ndim > 1 else "head_size"
    dtype = x.dtype if out_dtype is None else checks.float_dtype(op, "out_dtype", out_dtype)
    rows, count = inputs.rows(op, token_count, x.shape[:-2])
    if not count and positions.ndim == 1:
        # Shared positions would make each sequence a group, unlike the rows of a product.
        positions = jnp.broadcast_to(positions, x.shape[:-2])
    axes = f"{rows} heads head_size"
    return _rope(
        {"x": (x, axes), "positions": (positions, rows), "gamma": (gamma, gamma_axes), **count},
        {"out": (dtype, axes)},
        theta=checks.positive(op, "theta", theta),
        scaling=checks.positive(op, "scaling", scaling),
        epsilon=checks.number(op, "epsilon", epsilon, minimum=0),
        rotated_heads=rotated,
    )["out"]
