"""Turns inputs that may be `Quantized` into an op's operands, and back in its reference.

An 8-bit input `x` is two operands: `x`, with its quantised axis last, and `x_scale`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused_bert._primitive import Arrays
from jax_fused_bert.ops import checks, quantization
from jax_fused_bert.ops.numerics import widen
from jax_fused_bert.ops.quantization import Quantized

Input = jax.Array | Quantized
Operands = dict[str, tuple[Any, str]]


def checked(op: str, name: str, value: Any) -> Input:
    if isinstance(value, Quantized):
        return quantization.checked(op, name, value)
    return checks.floating(op, name, value)


def matching(op: str, name: str, value: Any, other_name: str, other: Input) -> Input:
    """`value`, which must have the dtype of `other`, and be quantised if that is."""
    if isinstance(value, Quantized) != isinstance(other, Quantized):
        plain = other_name if isinstance(value, Quantized) else name
        raise TypeError(
            f"{op}: {other_name} and {name} must both be Quantized or neither, but {plain} is not. "
            "Use fb.quantize."
        )
    value = (checked if isinstance(value, Quantized) else checks.array)(op, name, value)
    if value.dtype != other.dtype:
        raise TypeError(
            f"{op}: {name} must have the dtype of {other_name}, {other.dtype}, got {value.dtype}."
        )
    return value


def float_dtype(x: Input) -> np.dtype:
    return np.dtype(x.float_dtype if isinstance(x, Quantized) else x.dtype)


def with_axis_last(op: str, name: str, x: Quantized, axis: int) -> Quantized:
    """`x`, stored with `axis`, -1 or -2, last. That is a copy unless it was quantised so."""
    if x.axis == axis:
        return x
    if {x.axis, axis} != {-1, -2} or x.rotated or x.scale.ndim > x.ndim - 2:
        raise ValueError(
            f"{op}: {name}, of {x.shape}, must be quantised with axis={x.ndim + axis}, got "
            f"axis={x.ndim + x.axis}."
        )
    return dataclasses.replace(x, values=jnp.swapaxes(x.values, -1, -2), axis=axis)


def summed_axis_last(
    op: str, names: tuple[str, str], a: Quantized, b: Quantized, axes: tuple[int, int]
) -> tuple[Quantized, Quantized]:
    """Two 8-bit operands as tensor cores take them. `axes` are those that are summed over."""
    if a.rotated != b.rotated:
        raise ValueError(f"{op}: {names[0]} and {names[1]} must both be rotated, or neither.")
    return (
        with_axis_last(op, names[0], a, axes[0]),
        with_axis_last(op, names[1], b, axes[1]),
    )


def addend(op: str, name: str, value: Any, input_name: str, x: Input) -> Any:
    """What is added to a product: in the dtype of its input, or in any if that has 8 bits."""
    if value is None or isinstance(x, Quantized):
        return checks.optional_floating(op, name, value)
    return matching(op, name, checks.array(op, name, value), input_name, x)


def unrotated(op: str, name: str, x: Input) -> Input:
    """`x` for an op that needs its values in their own order."""
    if not isinstance(x, Quantized):
        return x
    if x.rotated:
        raise ValueError(f"{op}: {name} must not be rotated, which only suits a product.")
    return with_axis_last(op, name, x, -1)


def by_row(name: str, x: Input, axes: str) -> Operands:
    """The operands of an input whose rows may each have a scale."""
    if not isinstance(x, Quantized):
        return {name: (x, axes)}
    scale = x.scale, ""
    if x.scale.ndim:
        scale = quantization.row_scales(x.values, x.scale), axes.rpartition(" ")[0]
    return {name: (x.values, axes), f"{name}_scale": scale}


def by_group(op: str, name: str, x: Input, axes: str) -> Operands:
    """The operands of an input whose scale may vary only along its leading axes, `*`."""
    if not isinstance(x := unrotated(op, name, x), Quantized):
        return {name: (x, axes)}
    groups = max(x.ndim - len(axes.split()[1:]), 0)
    if x.scale.ndim > groups:
        raise ValueError(
            f"{op}: {name} must have one scale, got {x.scale.shape}. Quantize it with axis=None."
        )
    return {name: (x.values, axes), f"{name}_scale": (quantization.aligned(x.scale, groups), "*")}


def real(operands: Arrays, name: str) -> jax.Array:
    """In a reference, the wide values that an input stands for."""
    if (scale := operands.get(f"{name}_scale")) is None:
        return widen(operands[name])
    return quantization.decode(operands[name], scale)


def rows(op: str, token_count: Any, shape: tuple[int, ...]) -> tuple[str, Operands]:
    """The axes of rows that have this shape, and the operand that counts the real ones."""
    if token_count is None:
        return "...", {}
    if shape and isinstance(shape[-1], int):
        token_count = checks.indices(op, "token_count", token_count, shape[-1] + 1)
    return "* tokens", {"token_count": (checks.integers(op, "token_count", token_count), "*")}


def counted(operands: Arrays, x: jax.Array) -> jax.Array:
    """In a reference, `[tokens, ...]` with zeros past the token count, if there is one."""
    if "token_count" not in operands:
        return x
    is_real = jax.lax.broadcasted_iota(jnp.int32, x.shape, 0) < operands["token_count"]
    return jnp.where(is_real, x, 0)
