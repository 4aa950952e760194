"""Matrix products with fused epilogues: `linear` for layers, and the general `gemm`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_fused_bert import quantization
from jax_fused_bert._primitive import Arrays, Op, Site
from jax_fused_bert.ops import checks, inputs
from jax_fused_bert.ops.layer_norm import normalize, per_row
from jax_fused_bert.ops.numerics import allows_tf32, contract, wide_dtype, widen
from jax_fused_bert.ops.output import Output, finish
from jax_fused_bert.ops.products import Product
from jax_fused_bert.quantization import Quantized

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


def _product(
    operands: Arrays, a: str, b: str, subscripts: str, tf32: bool, rounded: bool = False
) -> jax.Array:
    """The wide product of two operands. 8-bit ones both have the summed axis last."""
    if f"{a}_scale" not in operands:
        return widen(contract(subscripts, operands[a], operands[b], tf32, rounded))
    # Any precision of a float32 product holds 8-bit values exactly.
    rows, columns = (operands[name].astype(jnp.float32) for name in (a, b))
    y = quantization.decode(contract("...k,nk->...n", rows, columns, True), operands[f"{a}_scale"])
    return y * jnp.broadcast_to(operands[f"{b}_scale"], y.shape)


def _linear_reference(
    operands: Arrays, *, activation: str, epsilon: float, tf32: bool, xla: str = "", **output: Any
) -> Arrays:
    """`xla` is set on a GPU: the product is "wide", "rounded", or "biased" within cuBLAS."""
    if xla == "biased":
        x = operands["x"]
        # XLA folds the bias into a product only if that has two axes, and the same dtype.
        y = contract("mk,kn->mn", x.reshape(-1, x.shape[-1]), operands["weight"], tf32, True)
        return {"out": (y + per_row(operands["bias"], y)).reshape(*x.shape[:-1], -1)}
    y = _product(operands, "x", "weight", "...k,kn->...n", tf32, rounded=xla == "rounded")
    saved = {"activated": y}
    if "bias" in operands:
        y += per_row(operands["bias"], y)
    if activation != "none":
        if xla:
            saved["slopes"] = jax.jvp(ACTIVATIONS[activation], [y], [jnp.ones_like(y)])[1]
        y = saved["activated"] = ACTIVATIONS[activation](y)
    if "residual" in operands:
        # XLA would fold an addition into cuBLAS's call, which then needs a widened copy.
        y -= -widen(operands["residual"])
    if "gamma" in operands:
        y = normalize(y, operands["gamma"], operands["beta"], epsilon)
    return finish(y, operands, **output) | (saved if xla else {})


def _gemm_subscripts(transpose_a: bool, transpose_b: bool) -> tuple[str, str, str]:
    a, out = ("km", "mn") if transpose_a else ("...k", "...n")
    return a, "nk" if transpose_b else "kn", out


def _scale_and_add(y: jax.Array, operands: Arrays) -> jax.Array:
    if "alpha" in operands:
        y *= operands["alpha"]
    if "c" in operands:
        c, beta = widen(operands["c"]), operands["beta"]
        # Finite entries stay, so that beta has its derivative at 0 too.
        y += beta * jnp.where((beta == 0) & ~jnp.isfinite(c), 0, c)
    return y


def _gemm_reference(
    operands: Arrays,
    *,
    transpose_a: bool,
    transpose_b: bool,
    tf32: bool,
    rounded: bool = False,
    **output: Any,
) -> Arrays:
    subscripts = "{},{}->{}".format(*_gemm_subscripts(transpose_a, transpose_b))
    y = _scale_and_add(_product(operands, "a", "b", subscripts, tf32, rounded), operands)
    return finish(y, operands, **output)


def _gemm_backward(operands: Arrays, cotangents: Arrays, *, tf32: bool, **transposes: Any) -> Any:
    """Plain products, which XLA has. Unlike in reverse mode, their operands stay in 16 bits."""
    a, b, out = _gemm_subscripts(**transposes)
    y, d_out = _product(operands, "a", "b", f"{a},{b}->{out}", tf32), cotangents["out"]
    others = {name: x for name, x in operands.items() if name not in ("a", "b")}
    (found,) = jax.vjp(functools.partial(_scale_and_add, y), others)[1](d_out.astype(y.dtype))
    rounded = "alpha" not in operands and d_out.dtype == operands["a"].dtype
    for name, other, subscripts in [("a", "b", f"{b},{out}->{a}"), ("b", "a", f"{a},{out}->{b}")]:
        product = contract(subscripts, operands[other], d_out, tf32, rounded)
        found[name] = (operands.get("alpha", 1) * product).astype(operands[name].dtype)
    return found


def _sizes(site: Site, a: str, depth_axis: int = -1) -> Product:
    *rows, width = site.out.shape
    operand = site.operands[a]
    return Product(math.prod(rows), operand.shape[depth_axis], width, operand.dtype)


def _linear_for_xla(site: Site, *, activation: str, **_: Any) -> dict[str, Any] | None:
    product, training = _sizes(site, "x"), site.saves or site.is_backward
    is_plain = activation == "none" and not {"residual", "gamma"} & site.operands.keys()
    # A gradient's products have the operands' dtype, whatever that of the result.
    dtype = product.dtype if site.is_backward else site.out.dtype
    if not product.suits_xla(dtype, is_plain=is_plain, training=training):
        return None
    if dtype != product.dtype or not (is_plain or training):
        return {"xla": "wide"}
    return {"xla": "biased" if "bias" in site.operands and not training else "rounded"}


def _gemm_for_xla(site: Site, *, transpose_a: bool, **_: Any) -> dict[str, Any] | None:
    product = _sizes(site, "a", -2 if transpose_a else -1)
    is_plain = not {"alpha", "c"} & site.operands.keys()
    matrices = math.prod(site.out.shape[:-2])
    is_paired = matrices != 1 and all(
        math.prod(site.operands[x].shape[:-2]) == matrices for x in "ab"
    )
    if not product.suits_xla(site.out.dtype, is_plain=is_plain, awkward=transpose_a or is_paired):
        return None
    return {"rounded": is_plain and site.out.dtype == product.dtype}


_linear = Op("linear", _linear_reference, backward_handler=True, for_xla=_linear_for_xla)
_gemm = Op("gemm", _gemm_reference, _gemm_backward, for_xla=_gemm_for_xla)


def _summed_axis_last(
    op: str, names: tuple[str, str], a: Quantized, b: Quantized, axes: tuple[int, int]
) -> tuple[Quantized, Quantized]:
    """Two 8-bit operands as tensor cores take them. `axes` are those that are summed over."""
    if a.rotated != b.rotated:
        raise ValueError(f"{op}: {names[0]} and {names[1]} must both be rotated, or neither.")
    return (
        inputs.with_axis_last(op, names[0], a, axes[0]),
        inputs.with_axis_last(op, names[1], b, axes[1]),
    )


def _addend(op: str, name: str, value: Any, input_name: str, x: inputs.Input) -> Any:
    """What is added to a product: in the dtype of its input, or in any if that has 8 bits."""
    if value is None or isinstance(x, Quantized):
        return checks.optional_floating(op, name, value)
    return inputs.matching(op, name, checks.array(op, name, value), input_name, x)


def linear(
    x: ArrayLike | Quantized,
    weight: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    residual: ArrayLike | None = None,
    norm: tuple[ArrayLike, ArrayLike] | None = None,
    epsilon: float = 1e-12,
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    rotate: bool = False,
    return_unquantized: bool = False,
) -> Any:
    """Computes `norm(activation(x @ weight + bias) + residual)`, with sums of 32 bits.

    Args:
      x: `[..., in]`, which may be `Quantized`. In float32 and fp8, the product follows
        `jax.default_matmul_precision`.
      weight: `[in, out]`, in the dtype of `x`. In 8 bits, quantise it with `axis=0`.
      bias: `[out]`, in any floating-point dtype.
      activation: "gelu" (the exact form), "gelu_tanh", "relu", "silu", "tanh" or None.
      residual: `[..., out]`, in the dtype of `x`, or any floating-point one if that has 8 bits.
      norm: The layer norm's `(gamma, beta)`, each `[out]`, in any floating-point dtype.
      epsilon: Added to the norm's variance.
      out_dtype: As in `layer_norm`, as are `out_scale`, `rotate` and `return_unquantized`.

    Returns:
      `[..., out]`.

    Example:
      >>> h = fb.linear(x, up, up_bias, activation="gelu")
      >>> y = fb.linear(h, down, down_bias, residual=x, norm=(gamma, beta))
    """
    op = _linear.name
    x = inputs.checked(op, "x", x)
    weight, weight_axes = inputs.matching(op, "weight", weight, "x", x), "in out"
    if isinstance(x, Quantized) and isinstance(weight, Quantized):
        if weight.ndim != 2 or weight.shape[0] != x.shape[-1]:
            raise ValueError(
                f"{op}: weight must have shape [in={x.shape[-1]}, out], got {weight.shape}."
            )
        x, weight = _summed_axis_last(op, ("x", "weight"), x, weight, (-1, -2))
        weight_axes = "out in"
    checks.choice(op, "activation", activation, [None, *ACTIVATIONS])
    output = Output.parse(op, x, out_dtype, out_scale, rotate, return_unquantized)
    gamma = beta = None
    if norm is not None:
        if not isinstance(norm, list | tuple) or len(norm) != 2:
            raise TypeError(f"{op}: norm must be a pair (gamma, beta), got {norm!r}.")
        gamma, beta = checks.floating(op, "gamma", norm[0]), checks.floating(op, "beta", norm[1])
    units = {}
    # A norm would count the padding, and a plain product is left to XLA, which pads for itself.
    is_fused = activation or residual is not None or isinstance(x, Quantized) or output.eight_bits
    if is_fused and norm is None and x.ndim and weight.ndim:
        product = Product(math.prod(x.shape[:-1]), x.shape[-1], weight.shape[-1], x.dtype)
        units = product.units(output, "in", "out")
    results = _linear(
        {
            **inputs.by_row("x", x, "... in"),
            **inputs.by_row("weight", weight, weight_axes),
            "bias": (checks.optional_floating(op, "bias", bias), "out"),
            "residual": (_addend(op, "residual", residual, "x", x), "... out"),
            "gamma": (gamma, "out"),
            "beta": (beta, "out"),
            **output.operands,
        },
        output.results("... out"),
        saves={
            "slopes": (x.dtype if activation else None, "... out"),
            "activated": (x.dtype if norm else None, "... out"),
        },
        units=units,
        activation=activation or "none",
        epsilon=checks.number(op, "epsilon", epsilon, minimum=0),
        tf32=allows_tf32(),
        **output.options,
    )
    return output.wrap(results)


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
    b, c = inputs.matching(op, "b", b, "a", a), _addend(op, "c", c, "a", a)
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
        a, b = _summed_axis_last(op, ("a", "b"), a, b, summed)
        transpose_a, transpose_b = False, True

    def scalar(name: str, value: ArrayLike) -> jax.Array:
        if jnp.issubdtype((dtype := checks.array(op, name, value).dtype), jnp.complexfloating):
            raise TypeError(f"{op}: {name} must be real, got {dtype}.")
        return jnp.asarray(value, wide_dtype(a.dtype))

    # With one b for all, the rows of a make a single tall matrix and can be sharded.
    tall = not transpose_a and b.ndim == 2 and (c is None or c.shape[:-2] == a.shape[:-2])
    rows = "..." if tall else "* m"
    results = _gemm(
        {
            **inputs.by_row("a", a, "* k m" if transpose_a else f"{rows} k"),
            **inputs.by_row("b", b, "* n k" if transpose_b else "* k n"),
            "c": (c, f"{rows} n"),
            "alpha": (None if type(alpha) is float and alpha == 1 else scalar("alpha", alpha), ""),
            "beta": (None if c is None else scalar("beta", beta), ""),
            **output.operands,
        },
        output.results(f"{rows} n"),
        transpose_a=bool(transpose_a),
        transpose_b=bool(transpose_b),
        tf32=allows_tf32(),
        **output.options,
    )
    return output.wrap(results)
