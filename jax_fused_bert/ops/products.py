"""Which products are faster some other way than straight through our kernels.

Our fastest kernels take 8 or 16 bits, and rows that are whole units of 16 bytes. The limits here
come from `benchmarks.corners` on an H100.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_fused_bert._primitive import forced_kernels
from jax_fused_bert.ops.output import Output

# TMA is slower where rows start within a sector, and fastest where they start a cache line.
_UNIT_BYTES, _SECTOR_BYTES, _LINE_BYTES = 16, 32, 128
# In multiplications. Below the first, a launch is all that any way costs.
_SIZEABLE, _LARGE = 1 << 21, 1 << 30
# A tile has at least so many rows and columns, however few the product has.
_LEAST_EXTENT = 16
# cuBLAS gains 5 to 25% on large products from this depth, or up to so many results, since it has
# wider tiles and more of them to choose from.
_DEEP, _FEW_RESULTS = 1024, 1 << 24
# Such a weight takes longer to move than to multiply by few rows, and cuBLAS moves it faster.
_HEAVY_WEIGHT, _FEW_ROWS, _FEW_ROWS_TO_TRAIN = 1 << 22, 16, 512
# Up to so many rows, XLA's gradient of any plain product is the faster.
_FEW_PLAIN_ROWS_TO_TRAIN = 1024
_LEAST_COMPOSED_WIDTH = 256


class Product(NamedTuple):
    """The sizes of `[rows, depth] @ [depth, width]`, and the dtype of its operands."""

    rows: Any
    depth: Any
    width: Any
    dtype: Any

    def _has(self, multiplications: int) -> bool:
        sizes = self.rows, self.depth, self.width
        if not all(isinstance(size, int) and size for size in sizes):
            return False
        return math.prod(max(size, _LEAST_EXTENT) for size in sizes) >= multiplications

    def suits_xla(
        self, out_dtype: Any, *, is_plain: bool, awkward: bool = False, training: bool = False
    ) -> bool:
        """Whether XLA's product, and its fusion of the rest, is the faster way.

        One that `is_plain` has nothing to fuse but a bias. One that is `awkward` has a transposed
        left operand, or a right one for each left one.
        """
        if 1 in (self.dtype.itemsize, out_dtype.itemsize) or not self._has(_SIZEABLE):
            return False
        unit = _SECTOR_BYTES if is_plain and not training else _UNIT_BYTES
        is_odd = any(size * 2 % unit for size in (self.depth, self.width))
        if is_odd or jnp.float32 in (self.dtype, out_dtype):
            return True
        is_heavy = self.depth * self.width >= _HEAVY_WEIGHT
        if not is_plain:
            return training and is_heavy and self.rows <= _FEW_ROWS_TO_TRAIN
        if training:
            return self.rows <= _FEW_PLAIN_ROWS_TO_TRAIN
        if awkward or (is_heavy and self.rows <= _FEW_ROWS):
            return True
        return self._has(_LARGE) and (self.depth >= _DEEP or self.rows * self.width <= _FEW_RESULTS)

    def units(self, out: Output, depth_axis: str, width_axis: str) -> dict[str, int]:
        """What to pad its axes to, so that our kernels can fuse its epilogue.

        The columns of an 8-bit result stay as they are.
        """
        if self.dtype.itemsize > 2 or forced_kernels.value or not self._has(_SIZEABLE):
            return {}
        axes = {depth_axis: (self.depth, self.dtype.itemsize)}
        axes |= {} if out.eight_bits else {width_axis: (self.width, 2)}
        return {
            # Short rows would grow too much in whole lines.
            axis: (_LINE_BYTES if size * item >= 4 * _LINE_BYTES else _UNIT_BYTES) // item
            for axis, (size, item) in axes.items()
            if size * item % _UNIT_BYTES
        }


def is_composed(x: Any) -> bool:
    """Whether layers on the tokens `x` run op by op, so that XLA gets their products."""
    is_wide = x.shape[-1] >= _LEAST_COMPOSED_WIDTH
    return x.dtype == jnp.float32 and is_wide and not forced_kernels.value
