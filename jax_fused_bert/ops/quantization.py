"""8-bit arrays with their scales, and the arithmetic that makes them."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_fused_bert.ops import checks

INT8, FP8 = np.dtype(jnp.int8), np.dtype(jnp.float8_e4m3fn)
_LARGEST = {INT8: 127, FP8: 448}

# A row of zeros gets the scale of this magnitude, so that no scale is 0.
_LEAST_MAGNITUDE = 1e-30

# An orthonormal Hadamard transform of each 64 columns. It mixes the 16 that one thread holds of an
# MMA's accumulator, and makes them adjacent.
_H2 = np.array([[1, 1], [1, -1]])
_MIXING = np.kron(np.kron(np.kron(_H2, _H2), _H2), np.kron(np.eye(4), _H2)) / 4
_HADAMARD = _MIXING[:, np.arange(64).reshape(4, 2, 4, 2).transpose(2, 1, 0, 3).ravel()]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """An array in 8 bits, which stands for `values * scale`. It is a pytree of those two.

    `quantize` and the ops make them. To wrap int8 data that you have, give values and a scale.

    Attributes:
      values: int8 or float8_e4m3fn.
      scale: float32, with the first axes of `values`: none for one scale, or all but the last for
        one a row. `vmap` and `scan` cannot map over one scale, so quantise inside them.
      float_dtype: The dtype that it stands for, which results have by default. Hopper's kernels
        give results of 8 and 16 bits only.
      axis: Which axis of the array `values` has last. It is negative.
      rotated: Whether that axis had the Hadamard transform before rounding.

    Example:
      >>> qkv = fb.Quantized(int8_values, 0.05, jnp.float16)
    """

    values: jax.Array
    scale: jax.Array
    float_dtype: DTypeLike = dataclasses.field(
        default=np.dtype(np.float32), metadata={"static": True}
    )
    axis: int = dataclasses.field(default=-1, metadata={"static": True})
    rotated: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that it stands for."""
        *others, last = self.values.shape
        others.insert(self.ndim + self.axis, last)
        return tuple(others)

    def reshape(self, *shape: Any) -> "Quantized":
        """Like an array's. It must keep either the rows whole, or the axes that have scales."""
        values, scale = self.values.reshape(*shape), self.scale
        keeps_rows = values.shape[-1:] == self.values.shape[-1:]
        keeps_scale = values.shape[:-1][: jnp.ndim(scale)] == jnp.shape(scale)
        if self.axis != -1 or not (keeps_rows or (keeps_scale and not self.rotated)):
            raise ValueError(
                f"Quantized.reshape: the quantised axis, {self.axis} of {self.shape}, must be last "
                f"and stay whole, got {values.shape}."
            )
        if not keeps_scale:
            scale = row_scales(self.values, scale).reshape(values.shape[:-1])
        return dataclasses.replace(self, values=values, scale=scale)


def dequantize(x: Quantized | ArrayLike, dtype: DTypeLike | None = None) -> jax.Array:
    """The array that `x` stands for, in `dtype` or else `x.float_dtype`. Floats are only cast."""
    op = "dequantize"
    if dtype is not None:
        dtype = checks.float_dtype(op, "dtype", dtype)
    if not isinstance(x, Quantized):
        return jnp.asarray(checks.floating(op, "x", x), dtype)
    x = checked(op, "x", x)
    return _dequantize(x, x.float_dtype if dtype is None else dtype)


@functools.partial(jax.jit, static_argnames="dtype")
def _dequantize(x: Quantized, dtype: np.dtype) -> jax.Array:
    real = decode(x.values, x.scale)
    return jnp.moveaxis(
        _apply_hadamard(real, _HADAMARD.T) if x.rotated else real, -1, x.axis
    ).astype(dtype)


def encode(
    x: jax.Array, dtype: np.dtype, scale: jax.Array | None, hadamard: bool, axis: int | None = -1
) -> tuple[jax.Array, jax.Array]:
    """The values and the scale of rows in 8 bits. Every reference rounds through this."""
    x, largest = x.astype(jnp.float32), _LARGEST[dtype]
    if hadamard:
        x = _apply_hadamard(x, _HADAMARD)
    if scale is None:
        # int8 has no NaN, so the scale carries it. XLA's maximum may ignore NaN, hence the test.
        magnitude = jnp.abs(x).max(axis, initial=_LEAST_MAGNITUDE)
        scale = jnp.where(jnp.isnan(x).any(axis), jnp.nan, magnitude / largest)
    x = (x / aligned(scale, x.ndim)).clip(-largest, largest)
    return (jnp.nan_to_num(x.round()) if dtype == INT8 else x).astype(dtype), scale


def decode(values: jax.Array, scale: jax.Array) -> jax.Array:
    return values.astype(jnp.float32) * aligned(scale, values.ndim)


def _apply_hadamard(x: jax.Array, matrix: np.ndarray) -> jax.Array:
    """Transforms whole blocks of 64 columns, or none unless 8 divides the width, as kernels do."""
    *rows, width = x.shape
    blocks = 0 if width % 8 else width // 64
    mixed = x[..., : 64 * blocks].reshape(*rows, blocks, 64)
    mixed = jnp.dot(mixed, matrix.astype(x.dtype), precision="highest")
    return jnp.concatenate([mixed.reshape(*rows, 64 * blocks), x[..., 64 * blocks :]], -1)


def aligned(scale: jax.Array, rank: int) -> jax.Array:
    """A scale with axes of size 1 appended, so that it broadcasts with that many axes."""
    return jnp.expand_dims(scale, range(jnp.ndim(scale), rank))


def row_scales(values: jax.Array, scale: jax.Array) -> jax.Array:
    return jnp.broadcast_to(aligned(scale, values.ndim - 1), values.shape[:-1])


def as_eight_bits(dtype: Any) -> np.dtype | None:
    """`dtype` if it is one of the two 8-bit dtypes."""
    try:
        dtype = FP8 if isinstance(dtype, str) and dtype == "fp8" else np.dtype(dtype)
    except TypeError:
        return None
    return dtype if dtype in _LARGEST else None


def eight_bit_dtype(op: str, name: str, dtype: Any) -> np.dtype:
    if (found := as_eight_bits(dtype)) is None:
        raise TypeError(f"{op}: {name} must be int8 or float8_e4m3fn ('fp8'), got {dtype!r}.")
    return found


def checked_scale(op: str, name: str, scale: Any) -> jax.Array:
    """A static scale as float32. If it is concrete, it must be positive."""
    result = checks.array(op, name, scale)
    if not jnp.isdtype(result.dtype, ("real floating", "integral")):
        raise TypeError(f"{op}: {name} must be real numbers, got {result.dtype}.")
    if (known := checks.concrete(scale)) is not None:
        limits, known = np.finfo(np.float32), known.astype(np.float64)
        wrong = known[~((limits.tiny <= known) & (known <= limits.max))]
        if wrong.size:
            raise ValueError(f"{op}: {name} must be positive and finite, got {wrong.flat[0]}.")
    return jnp.asarray(result, jnp.float32)


def checked(op: str, name: str, x: Quantized) -> Quantized:
    """`x` with its parts as arrays that fit each other. Users may have put it together."""
    values, scale = checks.array(op, f"{name}.values", x.values), x.scale
    eight_bit_dtype(op, f"{name}.values", values.dtype)
    # Reading a scale that is on the device would make every eager call wait for it.
    if not isinstance(scale, jax.Array):
        scale = checked_scale(op, f"{name}.scale", scale)
    if x.axis not in range(-values.ndim, 0):
        raise ValueError(
            f"{op}: {name}.axis must say, counting from the end, which axis {name}.values, of "
            f"{values.shape}, has last, got {x.axis}."
        )
    if scale.ndim >= values.ndim or scale.shape != values.shape[: scale.ndim]:
        raise ValueError(
            f"{op}: {name}.scale must have the first axes of {name}.values, {values.shape}, and "
            f"not the last, got {scale.shape}."
        )
    float_dtype = checks.float_dtype(op, f"{name}.float_dtype", x.float_dtype)
    return Quantized(values, scale.astype(jnp.float32), float_dtype, x.axis, x.rotated)
