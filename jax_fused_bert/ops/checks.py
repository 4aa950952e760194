"""Checks of dtypes and values that several ops share. The primitive factory checks shapes."""

import math
import operator
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

_FLOATS = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))
_INT32_MAX = np.iinfo(np.int32).max

# Positions are int32, and the sum of two must fit.
LONGEST_AXIS = 2**30


def extent(op: str, name: str, size: Any) -> None:
    """Refuses a length that no axis may have. A symbolic one passes."""
    if isinstance(size, int) and size > LONGEST_AXIS:
        raise ValueError(f"{op}: {name} must be at most 2**30, got {size}.")


def _extents(op: str, name: str, value: Any) -> None:
    """Comes before any conversion, which would copy a NumPy view in full."""
    for size in getattr(value, "shape", ()):
        if isinstance(size, int) and size > LONGEST_AXIS:
            extent(op, f"each axis of {name}", size)


def cells(op: str, name: str, batch: Any) -> None:
    """Refuses a `[..., batch, length]` that is too large to be packed into one axis."""
    extent(op, f"batch * length of {name}", math.prod(getattr(batch, "shape", ())[-2:]))


def array(op: str, name: str, value: Any) -> jax.Array:
    """`value` as a JAX array."""
    _extents(op, name, value)
    if isinstance(value, jax.Array):
        return value  # Converting it anyway would be half the cost of an eager call.
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{op}: {name} must be an array, got {type(value).__name__}.") from error


def float_dtype(op: str, name: str, dtype: DTypeLike, or_else: str = "") -> np.dtype:
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    if dtype not in _FLOATS:
        choices = "float16, bfloat16, float32 or float64" + (or_else and f", or {or_else}")
        raise TypeError(f"{op}: {name} must be {choices}, got {dtype}.")
    return dtype


def floating(op: str, name: str, value: Any) -> jax.Array:
    """`value` as an array of any floating-point dtype."""
    value = array(op, name, value)
    float_dtype(op, name, value.dtype)
    return value


def optional_floating(op: str, name: str, value: Any) -> jax.Array | None:
    return None if value is None else floating(op, name, value)


def concrete(value: Any) -> np.ndarray | None:
    """The values of an array, or None if they are traced or lie in other processes."""
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True):
            return None
    return np.asarray(value)


def integers(op: str, name: str, value: Any) -> jax.Array:
    """`value` as int32. Values that do not fit saturate, so they stay out of any range."""
    if not isinstance(value, jax.Array) and (known := concrete(value)) is not None:
        _extents(op, name, known)
        value = known  # JAX would wrap 64-bit values round, before they could saturate.
    else:
        value = array(op, name, value)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{op}: {name} must be integers, got {value.dtype}.")
    limits = jnp.iinfo(value.dtype)
    if limits.max > _INT32_MAX:
        value = value.clip(max(limits.min, -_INT32_MAX), _INT32_MAX)
    return jnp.asarray(value.astype(np.int32))


def indices(op: str, name: str, value: Any, limit: int) -> jax.Array:
    """`value` as int32. If it is concrete, every entry must lie in `range(limit)`."""
    result = integers(op, name, value)
    if (known := concrete(value)) is not None:
        in_range(op, name, known, limit)
    return result


def in_range(op: str, name: str, values: np.ndarray, limit: int) -> None:
    if (outside := values[(values < 0) | (values >= limit)]).size:
        raise ValueError(f"{op}: {name} must be between 0 and {limit - 1}, got {outside.flat[0]}.")


def offsets(op: str, cu_seqlens: Any, tokens: Any) -> jax.Array:
    """`cu_seqlens` as int32. If it is concrete, it must rise from 0 to at most `tokens`."""
    result = integers(op, "cu_seqlens", cu_seqlens)
    if result.ndim == 0 or result.shape[-1] == 0:
        raise ValueError(
            f"{op}: cu_seqlens must have shape [..., sequences + 1], got {result.shape}."
        )
    if (known := concrete(cu_seqlens)) is not None:
        if known[..., 0].any() or (known[..., 1:] < known[..., :-1]).any():
            raise ValueError(f"{op}: cu_seqlens must start at 0 and never fall, got {known}.")
        if isinstance(tokens, int) and (known[..., -1] > tokens).any():
            raise ValueError(
                f"{op}: cu_seqlens must end within the {tokens} tokens, got {known[..., -1].max()}."
            )
    return result


def number(op: str, name: str, value: Any, minimum: float = -math.inf) -> float:
    """`value` as a static, finite float."""
    known = concrete(value)
    if known is None or known.shape or not jnp.issubdtype(known.dtype, jnp.number):
        raise TypeError(f"{op}: {name} must be a number that is not traced, got {value!r}.")
    if not (math.isfinite(known) and known >= minimum):
        bound = f" and at least {minimum}" if math.isfinite(minimum) else ""
        raise ValueError(f"{op}: {name} must be finite{bound}, got {value}.")
    return float(known)


def positive(op: str, name: str, value: Any) -> float:
    if (result := number(op, name, value)) <= 0:
        raise ValueError(f"{op}: {name} must be positive, got {value}.")
    return result


def probability(op: str, name: str, value: Any) -> float:
    result = number(op, name, value)
    if not 0 <= result <= 1:
        raise ValueError(f"{op}: {name} must be between 0 and 1, got {value}.")
    return result


def count(op: str, name: str, value: Any) -> int:
    """`value` as a static int that is not negative."""
    try:
        result = operator.index(value)
    except TypeError:
        raise TypeError(f"{op}: {name} must be an int that is not traced, got {value!r}.") from None
    if result < 0:
        raise ValueError(f"{op}: {name} must not be negative, got {value}.")
    return result


def choice(op: str, name: str, value: Any, choices: Collection[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{op}: {name} must be one of {list(choices)}, got {value!r}.")
