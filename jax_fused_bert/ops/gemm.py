"""Matrix products with fused epilogues: `linear` for layers, and the general `gemm`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_fused_bert._primitive import Arrays, Op
from jax_fused_bert.ops import checks
from jax_fused_bert.ops.layer_norm import normalize, per_row
from jax_fused_bert.ops.numerics import allows_tf32, contract, wide_dtype, widen

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


def _linear_reference(operands: Arrays, *, activation: str, epsilon: float, tf32: bool) -> Arrays:
    y = contract("...k,kn->...n", operands["x"], operands["weight"], tf32)
    if "bias" in operands:
        y += per_row(operands["bias"], y)
    if activation != "none":
        y = ACTIVATIONS[activation](y)
    if "residual" in operands:
        y += widen(operands["residual"])
    if "gamma" in operands:
        y = normalize(y, operands["gamma"], operands["beta"], epsilon)
    return {"out": y}


def _gemm_reference(
    operands: Arrays, *, transpose_a: bool, transpose_b: bool, tf32: bool
) -> Arrays:
    a, out = ("km", "mn") if transpose_a else ("...k", "...n")
    y = contract(f"{a},{'nk' if transpose_b else 'kn'}->{out}", operands["a"], operands["b"], tf32)
    if "alpha" in operands:
        y *= operands["alpha"]
    if "c" in operands:
        c, beta = widen(operands["c"]), operands["beta"]
        # Finite entries stay, so that beta has its derivative at 0 too.
        y += beta * jnp.where((beta == 0) & ~jnp.isfinite(c), 0, c)
    return {"out": y}


_linear = Op("linear", _linear_reference)
_gemm = Op("gemm", _gemm_reference)


def linear(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    residual: ArrayLike | None = None,
    norm: tuple[ArrayLike, ArrayLike] | None = None,
    epsilon: float = 1e-12,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """Computes `norm(activation(x @ weight + bias) + residual)`, accumulating in float32.

    Args:
      x: `[..., in]`. In float32, the product follows `jax.default_matmul_precision`.
      weight: `[in, out]`, in the dtype of `x`.
      bias: `[out]`, in any floating-point dtype.
      activation: "gelu" (the exact form), "gelu_tanh", "relu", "silu", "tanh" or None.
      residual: `[..., out]`, in the dtype of `x`.
      norm: The layer norm's `(gamma, beta)`, each `[out]`, in any floating-point dtype.
      epsilon: Added to the norm's variance.
      out_dtype: The result's dtype; that of `x` by default.

    Returns:
      `[..., out]`.

    Example:
      >>> h = fb.linear(x, up, up_bias, activation="gelu")
      >>> y = fb.linear(h, down, down_bias, residual=x, norm=(gamma, beta))
    """
    op = _linear.name
    x = checks.floating(op, "x", x)
    checks.choice(op, "activation", activation, [None, *ACTIVATIONS])
    if residual is not None:
        residual = checks.matching(op, "residual", residual, "x", x)
    gamma = beta = None
    if norm is not None:
        if not isinstance(norm, list | tuple) or len(norm) != 2:
            raise TypeError(f"{op}: norm must be a pair (gamma, beta), got {norm!r}.")
        gamma, beta = checks.floating(op, "gamma", norm[0]), checks.floating(op, "beta", norm[1])
    return _linear(
        {
            "x": (x, "... in"),
            "weight": (checks.matching(op, "weight", weight, "x", x), "in out"),
            "bias": (checks.optional_floating(op, "bias", bias), "out"),
            "residual": (residual, "... out"),
            "gamma": (gamma, "out"),
            "beta": (beta, "out"),
        },
        {"out": (checks.out_dtype(op, out_dtype, x), "... out")},
        activation=activation or "none",
        epsilon=checks.number(op, "epsilon", epsilon, minimum=0),
        tf32=allows_tf32(),
    )["out"]


def gemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 0.0,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """Computes `alpha * a @ b + beta * c`, accumulating in float32.

    Leading axes broadcast, and an operand that the whole batch shares is not copied.

    Args:
      a: `[..., m, k]`, or `[..., k, m]` with `transpose_a`. In float32, the product follows
        `jax.default_matmul_precision`.
      b: `[..., k, n]`, or `[..., n, k]` with `transpose_b`, in the dtype of `a`.
      c: `[..., m, n]`, in the dtype of `a`. It is not read where `beta` is 0.
      alpha: A scalar, which may be traced, as may `beta`.
      beta: A scalar.
      transpose_a: Whether `a` is stored transposed.
      transpose_b: Whether `b` is stored transposed.
      out_dtype: The result's dtype; that of `a` by default.

    Returns:
      `[..., m, n]`.

    Example:
      >>> scores = fb.gemm(queries, keys, alpha=0.125, transpose_b=True)
    """
    op = _gemm.name
    a = checks.floating(op, "a", a)
    b = checks.matching(op, "b", b, "a", a)
    if c is not None:
        c = checks.matching(op, "c", c, "a", a)
    for name, matrix in (("a", a), ("b", b), ("c", c)):
        if matrix is not None and matrix.ndim < 2:
            raise ValueError(f"{op}: {name} must have at least two axes, got {matrix.shape}.")
    m = a.shape[-1 if transpose_a else -2]
    if c is not None and c.shape[-2] != m:
        raise ValueError(f"{op}: c must have shape [..., m={m}, n], got {c.shape}.")
    if c is None and (known := checks.concrete(beta)) is not None and known.any():
        raise ValueError(f"{op}: beta must be 0 when there is no c, got {beta}.")

    def scalar(name: str, value: ArrayLike) -> jax.Array:
        if jnp.issubdtype((dtype := checks.array(op, name, value).dtype), jnp.complexfloating):
            raise TypeError(f"{op}: {name} must be real, got {dtype}.")
        return jnp.asarray(value, wide_dtype(a.dtype))

    # With one b for all, the rows of a make a single tall matrix and can be sharded.
    tall = not transpose_a and b.ndim == 2 and (c is None or c.shape[:-2] == a.shape[:-2])
    rows = "..." if tall else "* m"
    return _gemm(
        {
            "a": (a, "* k m" if transpose_a else f"{rows} k"),
            "b": (b, "* n k" if transpose_b else "* k n"),
            "c": (c, f"{rows} n"),
            "alpha": (None if type(alpha) is float and alpha == 1 else scalar("alpha", alpha), ""),
            "beta": (None if c is None else scalar("beta", beta), ""),
        },
        {"out": (checks.out_dtype(op, out_dtype, a), f"{rows} n")},
        transpose_a=bool(transpose_a),
        transpose_b=bool(transpose_b),
        tf32=allows_tf32(),
    )["out"]
