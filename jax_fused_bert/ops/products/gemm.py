"""The general product, with CUTLASS's arguments."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_fused_bert._primitive import Op
from jax_fused_bert.ops import checks, inputs
from jax_fused_bert.ops.numerics import allows_tf32, wide_dtype
from jax_fused_bert.ops.output import Output
from jax_fused_bert.ops.products import reference, routes
from jax_fused_bert.ops.quantization import Quantized

_gemm = Op(
    "gemm",
    reference.gemm,
    reference.gemm_backward,
    xla=routes.gemm,
    activations=["a", "a_scale", "c"],
)


def gemm(
    a: ArrayLike | Quantized,
    b: ArrayLike | Quantized,
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 0.0,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
) -> Any:
    """Computes `alpha * a @ b + beta * c`, with sums of 32 bits.

    Leading axes broadcast, and an operand that the whole batch shares is not copied.

    Args:
      a: `[..., m, k]`, or `[..., k, m]` with `transpose_a`. It may be `Quantized` along `k`. In
        float32 and fp8, the product follows `jax.default_matmul_precision`.
      b: `[..., k, n]`, or `[..., n, k]` with `transpose_b`, in the dtype of `a`.
      c: `[..., m, n]`, in the dtype of `a`, or any floating-point one if that has 8 bits. It is not
        read where `beta` is 0.
      alpha: A scalar, which may be traced, as may `beta`.
      beta: A scalar.
      transpose_a: Whether `a` is stored transposed.
      transpose_b: Whether `b` is stored transposed.
      out_dtype: As in `layer_norm`, as is `out_scale`.

    Returns:
      `[..., m, n]`.

    Example:
      >>> scores = fb.gemm(queries, keys, alpha=0.125, transpose_b=True)
    """
    op = _gemm.name
    a = inputs.checked(op, "a", a)
    b, c = inputs.matching(op, "b", b, "a", a), inputs.addend(op, "c", c, "a", a)
    for name, matrix in (("a", a), ("b", b), ("c", c)):
        if matrix is not None and matrix.ndim < 2:
            raise ValueError(f"{op}: {name} must have at least two axes, got {matrix.shape}.")
    m = a.shape[-1 if transpose_a else -2]
    if c is not None and c.shape[-2] != m:
        raise ValueError(f"{op}: c must have shape [..., m={m}, n], got {c.shape}.")
    if c is None and (known := checks.concrete(beta)) is not None and known.any():
        raise ValueError(f"{op}: beta must be 0 when there is no c, got {beta}.")
    output = Output.parse(op, a, out_dtype, out_scale)
    if isinstance(a, Quantized) and isinstance(b, Quantized):
        summed = -2 if transpose_a else -1, -1 if transpose_b else -2
        a, b = inputs.summed_axis_last(op, ("a", "b"), a, b, summed)
        transpose_a, transpose_b = False, True

    def scalar(name: str, value: ArrayLike) -> jax.Array:
        if jnp.issubdtype((dtype := checks.array(op, name, value).dtype), jnp.complexfloating):
            raise TypeError(f"{op}: {name} must be real, got {dtype}.")
        return jnp.asarray(value, wide_dtype(a.dtype))

    # With one b for all, the rows of a make a single tall matrix and can be sharded.
    tall = not transpose_a and b.ndim == 2 and (c is None or c.shape[:-2] == a.shape[:-2])
    rows = "..." if tall else "* m"
    results = output.call(
        _gemm,
        {
            **inputs.by_row("a", a, "* k m" if transpose_a else f"{rows} k"),
            **inputs.by_row("b", b, "* n k" if transpose_b else "* k n"),
            "c": (c, f"{rows} n"),
            "alpha": (None if type(alpha) is float and alpha == 1 else scalar("alpha", alpha), ""),
            "beta": (None if c is None else scalar("beta", beta), ""),
        },
        f"{rows} n",
        transpose_a=bool(transpose_a),
        transpose_b=bool(transpose_b),
        tf32=allows_tf32(),
    )
    return output.wrap(results)
