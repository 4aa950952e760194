"""What `linear` and `gemm` compute."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused_bert._primitive import Arrays
from jax_fused_bert.ops import inputs, quantization
from jax_fused_bert.ops.layer_norm import normalize, per_row
from jax_fused_bert.ops.numerics import ACTIVATIONS, contract, widen
from jax_fused_bert.ops.output import finish


def _product(operands: Arrays, a: str, b: str, subscripts: str, tf32: bool) -> jax.Array:
    """The wide product of two operands. 8-bit ones both have the summed axis last."""
    if f"{a}_scale" not in operands:
        return contract(subscripts, operands[a], operands[b], tf32)
    # Any precision of a float32 product holds 8-bit values exactly.
    rows, columns = (operands[name].astype(jnp.float32) for name in (a, b))
    y = quantization.decode(contract("...k,nk->...n", rows, columns, True), operands[f"{a}_scale"])
    return y * jnp.broadcast_to(operands[f"{b}_scale"], y.shape)


def without_spare_rows(operands: Arrays) -> Arrays:
    """Those of `linear`, such that NaN past the token count reaches no gradient."""
    rows = [name for name in ("x", "residual") if name in operands]
    return operands | {name: inputs.counted(operands, operands[name]) for name in rows}


def with_whole_columns(operands: Arrays) -> Arrays:
    """Those of a gated `linear`, with the two halves of its columns as one axis again."""
    merged = {"weight": 0 if "weight_scale" in operands else 1, "weight_scale": 0, "bias": 0}
    return operands | {
        name: jax.lax.collapse(operands[name], axis, axis + 2)
        for name, axis in merged.items()
        if name in operands and operands[name].ndim
    }


def activate(y: jax.Array, activation: str) -> jax.Array:
    return y if activation == "none" else ACTIVATIONS[activation](y)


def linear(
    operands: Arrays,
    *,
    activation: str,
    epsilon: float,
    tf32: bool,
    gated: bool = False,
    is_rms: bool = False,
    **output: Any,
) -> Arrays:
    operands = without_spare_rows(with_whole_columns(operands) if gated else operands)
    y = _product(operands, "x", "weight", "...k,kn->...n", tf32)
    if "bias" in operands:
        y += per_row(operands["bias"], y)
    if gated:
        gate, up = jnp.split(y, 2, -1)
        y = activate(gate, activation) * up
    else:
        y = activate(y, activation)
    if "residual" in operands:
        y += widen(operands["residual"])
    out = normalize(y, operands, epsilon, is_rms) if "gamma" in operands else y
    out, y = inputs.counted(operands, out), inputs.counted(operands, y)
    return finish(out, operands, **output) | {"sum": y}


def gemm_subscripts(transpose_a: bool, transpose_b: bool) -> tuple[str, str, str]:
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


def gemm(
    operands: Arrays, *, transpose_a: bool, transpose_b: bool, tf32: bool, **output: Any
) -> Arrays:
    subscripts = "{},{}->{}".format(*gemm_subscripts(transpose_a, transpose_b))
    y = _scale_and_add(_product(operands, "a", "b", subscripts, tf32), operands)
    return finish(y, operands, **output)


def gemm_backward(operands: Arrays, cotangents: Arrays, *, tf32: bool, **transposes: Any) -> Any:
    """Plain products, which XLA has. Unlike in reverse mode, their operands stay in 16 bits."""
    a, b, out = gemm_subscripts(**transposes)
    y, d_out = _product(operands, "a", "b", f"{a},{b}->{out}", tf32), cotangents["out"]
    others = {name: x for name, x in operands.items() if name not in ("a", "b")}
    (found,) = jax.vjp(functools.partial(_scale_and_add, y), others)[1](d_out.astype(y.dtype))
    rounded = "alpha" not in operands and d_out.dtype == operands["a"].dtype
    for name, other, subscripts in [("a", "b", f"{b},{out}->{a}"), ("b", "a", f"{a},{out}->{b}")]:
        product = contract(subscripts, operands[other], d_out, tf32, rounded)
        found[name] = (operands.get("alpha", 1) * product).astype(operands[name].dtype)
    return found
