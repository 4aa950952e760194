"""Which large products are faster some other way than straight through our kernels.

Our fastest kernels take 8 or 16 bits, and rows that are whole units of 16 bytes. Small products
stay with the portable ones, which fuse everything into one launch.
"""

import math
from typing import Any

import jax.numpy as jnp

from jax_fused_bert._primitive import forced_kernels
from jax_fused_bert.ops.output import Output

_UNIT_BYTES, _NARROWEST_TILE = 16, 64
# In multiplications. On an H100, XLA's own product is faster from about there.
_LARGE = 1 << 28
# Our kernels split a product's depth at most four ways, and XLA's as often as it takes.
_DEEP = 4096


def _are_known(sizes: tuple[Any, ...]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _is_large(*sizes: Any) -> bool:
    return _are_known(sizes) and math.prod(sizes) >= _LARGE


def leaves_to_xla(a: Any, depth: int, out: Any, transposed: bool = False) -> bool:
    """Whether XLA's product, followed by its fusion of the rest, is the faster way to `out`."""
    if a.dtype.itemsize == 1 or out.dtype.itemsize == 1:
        return False
    if not _is_large(depth, *out.shape):
        return False
    return jnp.float32 in (a.dtype, out.dtype) or (transposed and depth >= _DEEP)


def is_composed(x: Any) -> bool:
    """Whether layers on the tokens `x` run op by op, so that XLA gets their products."""
    return x.dtype == jnp.float32 and not forced_kernels.value and _is_large(*x.shape, x.shape[-1])


def units(a: Any, b: Any, out: Output, depth: int, axes: tuple[str, ...]) -> dict[str, int]:
    """What to pad the `axes` of a product to, if it is large enough to pay for the copies.

    The last is that of the result's columns. Those of an 8-bit result stay as they are.
    """
    sizes = *a.shape, *b.shape[-2:]
    if a.dtype.itemsize > 2 or forced_kernels.value or not _are_known(sizes) or not depth:
        return {}
    width = math.prod(b.shape[-2:]) // depth
    if not _is_large(*a.shape, max(width, _NARROWEST_TILE)):
        return {}
    columns = {} if out.eight_bits else {axes[-1]: _UNIT_BYTES // 2}
    return dict.fromkeys(axes[:-1], _UNIT_BYTES // a.dtype.itemsize) | columns
