"""Bias, residual and layer norm in one pass."""

from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jax_fused_bert._primitive import Arrays, Op
from jax_fused_bert.ops import checks
from jax_fused_bert.ops.numerics import widen


def normalize(z: jax.Array, gamma: jax.Array, beta: jax.Array, epsilon: float) -> jax.Array:
    """The layer norm of wide rows, which every reference shares."""
    centred = z - z.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + epsilon) * per_row(gamma, z) + per_row(beta, z)


def per_row(vector: jax.Array, like: jax.Array) -> jax.Array:
    """A parameter for every row of `like`. Widened first, so that its gradient is a wide sum."""
    return jax.lax.broadcast(vector.astype(like.dtype), like.shape[:-1])


def _reference(operands: Arrays, *, epsilon: float) -> Arrays:
    z = widen(operands["x"])
    if "bias" in operands:
        z += per_row(operands["bias"], z)
    if "residual" in operands:
        z += widen(operands["residual"])
    return {"out": normalize(z, operands["gamma"], operands["beta"], epsilon), "sum": z}


_layer_norm = Op("layer_norm", _reference)


def layer_norm(
    x: ArrayLike,
    gamma: ArrayLike,
    beta: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    epsilon: float = 1e-12,
    return_sum: bool = False,
    out_dtype: DTypeLike | None = None,
) -> Any:
    """Computes `norm(x + bias + residual)` over the last axis, in float32.

    Args:
      x: `[..., width]`.
      gamma: The scale, `[width]`, in any floating-point dtype, as are `beta` and `bias`.
      beta: The shift, `[width]`.
      bias: `[width]`.
      residual: `[..., width]`, in the dtype of `x`.
      epsilon: Added to the variance.
      return_sum: Whether to return what was normalised too, in the dtype of `x`.
      out_dtype: The result's dtype; that of `x` by default.

    Returns:
      `[..., width]`, or that and the sum.

    Example:
      >>> y = fb.layer_norm(x, gamma, beta, residual=skip)
    """
    op = _layer_norm.name
    x = checks.floating(op, "x", x)
    if residual is not None:
        residual = checks.matching(op, "residual", residual, "x", x)
    results = _layer_norm(
        {
            "x": (x, "... width"),
            "gamma": (checks.floating(op, "gamma", gamma), "width"),
            "beta": (checks.floating(op, "beta", beta), "width"),
            "bias": (checks.optional_floating(op, "bias", bias), "width"),
            "residual": (residual, "... width"),
        },
        {
            "out": (checks.out_dtype(op, out_dtype, x), "... width"),
            "sum": (x.dtype if return_sum else None, "... width"),
        },
        epsilon=checks.number(op, "epsilon", epsilon, minimum=0),
    )
    return (results["out"], results["sum"]) if return_sum else results["out"]
