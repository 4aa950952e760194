"""The arithmetic that all references share: activations, wide sums and products."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}

# Settings of jax_default_matmul_precision that TF32's 10-bit mantissa satisfies.
_TF32_SETTINGS = {
    None,
    "default",
    "high",
    "bfloat16",
    "tensorfloat32",
    "BF16_BF16_F32",
    "F16_F16_F32",
    "TF32_TF32_F32",
}


def allows_tf32() -> bool:
    """Whether JAX's matmul precision setting lets products be as coarse as TF32."""
    return jax.default_matmul_precision.value in _TF32_SETTINGS


def wide_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The dtype that sums of `dtype` are kept in."""
    return jnp.dtype(jnp.float64 if jnp.dtype(dtype).itemsize == 8 else jnp.float32)


def widen(x: jax.Array) -> jax.Array:
    return x.astype(wide_dtype(x.dtype))


def contract(
    subscripts: str, a: jax.Array, b: jax.Array, tf32: bool, rounded: bool = False
) -> jax.Array:
    """An einsum with wide sums. Its result is wide too, unless it is `rounded` like `a`."""
    dtype = a.dtype if rounded else wide_dtype(a.dtype)
    precision = "default" if tf32 or a.dtype.itemsize < 4 else "highest"
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=dtype)
