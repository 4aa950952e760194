"""Rounds an array to 8 bits: in the row norm's kernel where that is faster, and else in XLA."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_fused_bert._primitive import Arrays, Op, Reference, Site, refuse_derivative
from jax_fused_bert.ops import checks
from jax_fused_bert.ops.output import Output, finish
from jax_fused_bert.ops.quantization import Quantized, checked_scale, eight_bit_dtype, encode

# XLA reads rows twice to find their scales. So does the kernel, if they are odd and very long.
_LEAST_KERNEL_WIDTH, _VECTOR, _MOST_ODD_WIDTH = 64, 8, 1024


def _reference(operands: Arrays, **output: Any) -> Arrays:
    return finish(operands["x"], operands, **output)


def _xla(site: Site, **_: Any) -> tuple[str, Reference] | None:
    x = site.operands["x"]
    if not isinstance(width := x.shape[-1], int) or x.dtype.itemsize > 4:
        return "no kernel takes such rows", _reference
    if width < _LEAST_KERNEL_WIDTH or (width % _VECTOR and width > _MOST_ODD_WIDTH):
        return "its rows are short, or long and odd", _reference
    return None


_quantize_rows = Op("quantize", _reference, xla=_xla, activations=["x"])


def quantize(
    x: ArrayLike,
    dtype: DTypeLike,
    *,
    axis: int | None = -1,
    scale: ArrayLike | None = None,
    rotate: bool = False,
) -> Quantized:
    """Rounds `x / scale` to 8 bits: to nearest even, saturating at 127 or 448 in magnitude.

    Args:
      x: A floating-point array.
      dtype: `jnp.int8` or `jnp.float8_e4m3fn`, or "int8" or "fp8".
      axis: The axis whose values share a scale, or None for the whole array. For an operand of a
        product it is the one that is summed over: -1 for an input, and 0 for a weight.
      scale: A positive scalar, or the shape of `x` without `axis`. It may be traced. By default,
        the largest magnitude just fits.
      rotate: Whether to mix `axis` by a small Hadamard transform first, which spreads outliers. It
        cancels in a product of two rotated operands.

    Example:
      >>> y = fb.linear(fb.quantize(x, jnp.int8), fb.quantize(weight, jnp.int8, axis=0))
    """
    op = _quantize_rows.name
    x, dtype = checks.floating(op, "x", x), eight_bit_dtype(op, "dtype", dtype)
    if not isinstance(axis, int | np.integer | None) or not -x.ndim <= (axis or 0) < x.ndim:
        raise ValueError(f"{op}: axis must be None or an axis of x, of {x.shape}, got {axis!r}.")
    last = -1 if axis is None else int(axis) % x.ndim - x.ndim
    if scale is None and axis is not None and last == -1:
        output = Output(x.dtype, dtype, hadamard=bool(rotate))
        return output.wrap(output.call(_quantize_rows, {"x": (x, "... width")}, "... width"))
    static = None
    if scale is not None:
        static = checked_scale(op, "scale", scale)
        before, after = x.shape[:last], x.shape[last:][1:]
        shapes = [(), (*before, *after), (*before, 1, *after)][: 1 if axis is None else 3]
        if static.shape not in shapes:
            raise ValueError(f"{op}: scale must have a shape among {shapes}, got {static.shape}.")
        static = static.squeeze(last) if static.ndim == x.ndim else static
    values, found = _quantize(x, static, dtype, last, axis is None, bool(rotate))
    return Quantized(values, found, x.dtype, last, bool(rotate))


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _quantize(
    x: jax.Array, scale: jax.Array | None, dtype: np.dtype, last: int, whole: bool, hadamard: bool
) -> tuple[jax.Array, jax.Array]:
    x, scale = _without_derivative((x, scale))
    return encode(jnp.moveaxis(x, last, -1), dtype, scale, hadamard, axis=None if whole else -1)


# Rounding's own derivative is zero, which would train nothing and say nothing.
_without_derivative = jax.custom_jvp(lambda arrays: arrays)
_without_derivative.defjvp(lambda *_: refuse_derivative("quantize"))
