"""Which products are faster in XLA than in our kernels, and how XLA runs them.

Our fastest kernels take 8 or 16 bits, and rows that are whole units of 16 bytes.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fused_bert import _extension
from jax_fused_bert._primitive import Arrays, Reference, Site, forced_kernels
from jax_fused_bert.ops import inputs
from jax_fused_bert.ops.layer_norm import normalize, per_row
from jax_fused_bert.ops.numerics import allows_tf32, contract, widen
from jax_fused_bert.ops.output import Output
from jax_fused_bert.ops.products import reference

# TMA is slower where rows start within a sector, and fastest where they start a cache line.
_UNIT_BYTES, _SECTOR_BYTES, _LINE_BYTES = 16, 32, 128
# In multiplications. Below the first, a launch is all that any way costs.
_SIZEABLE, _LARGE = 1 << 21, 1 << 30
# A tile has at least so many rows and columns, however few the product has.
_LEAST_EXTENT = 16
# Our kernels use `mma.sync` there, which has a fraction of the rate of cuBLAS's `tcgen05`.
DATA_CENTRE_BLACKWELL = 100, 103
# From so many rows, skipping the spare ones matters, and our TF32 kernels fill the GPU.
_MANY_ROWS = 4096

# The other limits come from `benchmarks.corners` on an H100, and apply to Hopper alone.
# cuBLAS gains 5 to 25% on large products from this depth, or up to so many results, since it has
# wider tiles and more of them to choose from.
_DEEP, _FEW_RESULTS = 1024, 1 << 24
# Such a weight takes longer to move than to multiply by few rows, and cuBLAS moves it faster.
_HEAVY_WEIGHT, _FEW_ROWS, _FEW_ROWS_TO_TRAIN = 1 << 22, 16, 512
# Up to so many rows, XLA's gradient of any plain product is the faster.
_FEW_PLAIN_ROWS_TO_TRAIN = 1024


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

    def why_cublas(self, sm: int, skips_in_tf32: bool) -> str:
        """Why cuBLAS multiplies it so much faster that no fusion would make up for that, if so."""
        if self.dtype.itemsize == 1 or not self._has(_SIZEABLE):
            return ""
        if sm in DATA_CENTRE_BLACKWELL and self._has(_LARGE):
            return "only cuBLAS has this GPU's fastest instructions"
        is_ours = skips_in_tf32 and sm >= 80 and self.rows >= _MANY_ROWS
        return "cuBLAS is faster in float32" * (self.dtype == jnp.float32 and not is_ours)

    def why_xla(
        self, site: Site, out_dtype: Any, is_plain: bool, tf32: bool, awkward: bool = False
    ) -> str:
        """Why XLA's product, and its fusion of the rest, is the faster way, if it is.

        One that `is_plain` has nothing to fuse but a bias. One that is `awkward` has a transposed
        left operand, or a right one for each left one.
        """
        if 1 in (self.dtype.itemsize, out_dtype.itemsize) or not self._has(_SIZEABLE):
            return ""
        if reason := self.why_cublas(site.sm, tf32 and "token_count" in site.operands):
            return reason
        if out_dtype == jnp.float32 != self.dtype:
            return "cuBLAS is faster with a float32 result"
        if self._is_odd(_UNIT_BYTES):
            return "its rows are not whole units of 16 bytes"
        # XLA would compute the spare rows, copy a slice of a stack, and end the custom call.
        if site.is_fused or "token_count" in site.operands:
            return ""
        if site.sm != 90:
            return "it has nothing to fuse" * is_plain
        training = site.saves or site.is_backward
        return "cuBLAS is faster at its size" * self._loses_on_hopper(is_plain, awkward, training)

    def _is_odd(self, unit: int) -> bool:
        return any(size * 2 % unit for size in (self.depth, self.width))

    def _loses_on_hopper(self, is_plain: bool, awkward: bool, training: bool) -> bool:
        is_heavy = self.depth * self.width >= _HEAVY_WEIGHT
        if not is_plain:
            return training and is_heavy and self.rows <= _FEW_ROWS_TO_TRAIN
        if training:
            return self.rows <= _FEW_PLAIN_ROWS_TO_TRAIN
        if awkward or self._is_odd(_SECTOR_BYTES) or (is_heavy and self.rows <= _FEW_ROWS):
            return True
        return self._has(_LARGE) and (self.depth >= _DEEP or self.rows * self.width <= _FEW_RESULTS)

    def units(self, out: Output) -> dict[str, int]:
        """What to pad the axes of `linear` to, so that our kernels can fuse its epilogue.

        The columns of an 8-bit result stay as they are.
        """
        if self.dtype.itemsize > 2 or forced_kernels.value or not self._has(_SIZEABLE):
            return {}
        axes = {"in": (self.depth, self.dtype.itemsize)}
        axes |= {} if out.eight_bits else {"out": (self.width, 2)}
        return {
            # Short rows would grow too much in whole lines.
            axis: (_LINE_BYTES if size * item >= 4 * _LINE_BYTES else _UNIT_BYTES) // item
            for axis, (size, item) in axes.items()
            if size * item % _UNIT_BYTES
        }


def splits_off_norm(x: inputs.Input, weight: inputs.Input) -> bool:
    """Whether a `linear` is best as XLA's product, followed by our norm's kernel."""
    if (sm := _extension.traced_sm()) not in DATA_CENTRE_BLACKWELL or weight.ndim != 2:
        return False
    product = Product(math.prod(x.shape[:-1]), weight.shape[0], weight.shape[1], x.dtype)
    return bool(product.why_cublas(sm, False)) and not forced_kernels.value


def computes_spare_rows(product: Product) -> bool:
    """Whether a `linear` of this size goes to XLA in spite of its token count."""
    return bool(product.why_cublas(_extension.traced_sm(), allows_tf32()))


def _sizes(site: Site, a: str, depth_axis: int = -1) -> Product:
    *rows, width = site.out.shape
    operand = site.operands[a]
    return Product(math.prod(rows), operand.shape[depth_axis], width, operand.dtype)


def linear(site: Site, *, activation: str, **options: Any) -> tuple[str, Reference] | None:
    product, training = _sizes(site, "x"), site.saves or site.is_backward
    is_activated = activation != "none" or "gated" in options
    is_plain = not is_activated and not {"residual", "gamma"} & site.operands.keys()
    # A gradient's products have the operands' dtype, whatever that of the result.
    dtype = product.dtype if site.is_backward else site.out.dtype
    if not (reason := product.why_xla(site, dtype, is_plain, options["tf32"])):
        return None
    rounds = dtype == product.dtype and (is_plain or training or site.sm in DATA_CENTRE_BLACKWELL)
    is_bare = is_plain and not (training or options.get("zero_spare_rows"))
    if rounds and is_bare and "bias" in site.operands:
        return reason, _biased_product
    return reason, functools.partial(_linear, rounds=rounds, training=training)


def _biased_product(operands: Arrays, *, tf32: bool, **_: Any) -> Arrays:
    """XLA folds the bias into a product only if that has two axes, and the same dtype."""
    x = operands["x"]
    y = contract("mk,kn->mn", x.reshape(-1, x.shape[-1]), operands["weight"], tf32, True)
    return {"out": (y + per_row(operands["bias"], y)).reshape(*x.shape[:-1], -1)}


def _linear(
    operands: Arrays,
    *,
    rounds: bool,
    training: bool,
    activation: str,
    epsilon: float,
    tf32: bool,
    gated: bool = False,
    is_rms: bool = False,
    zero_spare_rows: bool = False,
) -> Arrays:
    """It saves what the backward handler needs, and masks spare rows only where it must."""
    operands = reference.with_whole_columns(operands) if gated else operands
    operands = reference.without_spare_rows(operands) if training else operands
    y = widen(contract("...k,kn->...n", operands["x"], operands["weight"], tf32, rounds))
    saved = {"activated": y}
    if "bias" in operands:
        y += per_row(operands["bias"], y)
    if activation != "none" or gated:
        activate: Any = functools.partial(reference.activate, activation=activation)
        if activation == "gelu" and rounds and operands["x"].dtype.itemsize == 2:
            activate = _gelu_for_16_bits
        y, saved["derivatives"] = _with_derivatives(y, activate, gated)
        saved["activated"] = y
    if "residual" in operands:
        # XLA would fold an addition into cuBLAS's call, which then needs a widened copy.
        y -= -widen(operands["residual"])
    out = normalize(y, operands, epsilon, is_rms) if "gamma" in operands else y
    if training or zero_spare_rows:
        out, y = inputs.counted(operands, out), inputs.counted(operands, y)
    return {"out": out, "sum": y} | saved


def _gelu_for_16_bits(y: jax.Array) -> jax.Array:
    """XLA's erf takes half the time of the erfc that keeps a float32 GELU's tail accurate."""
    return 0.5 * y * (1 + jax.lax.erf(y * math.sqrt(0.5)))


def _with_derivatives(y: jax.Array, activate: Any, gated: bool) -> tuple[jax.Array, jax.Array]:
    """The activation and its derivatives: with a gate, those for each half, `[..., 2, out]`."""
    if not gated:
        return jax.jvp(activate, [y], [jnp.ones_like(y)])
    gate, up = jnp.split(y, 2, -1)
    activated, slope = _with_derivatives(gate, activate, False)
    return activated * up, jnp.stack([slope * up, activated], -2)


def gemm(site: Site, *, transpose_a: bool, tf32: bool, **_: Any) -> tuple[str, Reference] | None:
    product = _sizes(site, "a", -2 if transpose_a else -1)
    is_plain = not {"alpha", "c"} & site.operands.keys()
    matrices = math.prod(site.out.shape[:-2])
    is_paired = matrices != 1 and all(
        math.prod(site.operands[x].shape[:-2]) == matrices for x in "ab"
    )
    awkward = transpose_a or is_paired
    if not (reason := product.why_xla(site, site.out.dtype, is_plain, tf32, awkward)):
        return None
    return reason, _rounded_gemm if is_plain and site.out.dtype == product.dtype else reference.gemm


def _rounded_gemm(operands: Arrays, *, tf32: bool, **transposes: bool) -> Arrays:
    subscripts = "{},{}->{}".format(*reference.gemm_subscripts(**transposes))
    return {"out": contract(subscripts, operands["a"], operands["b"], tf32, True)}
