"""Lowers an op to its reference, or to its custom call in a form that XLA can partition.

A handler sees each buffer as `[pieces, groups, rows, *named]`. `rows` is there only for operands
that have rows, and `groups` is 1 for an operand that all groups share. Pieces are independent
problems, one for each device that the call may be split over. XLA's batch partitioner shards
that axis, so each device gets its own rows and one copy of the parameters.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir, lower_with_sharding_in_types
from jax.interpreters import mlir

from jax_fused_bert import _extension
from jax_fused_bert._primitive.signature import Axes, Shape, Shaped, Signature


def _operand_types(ctx: mlir.LoweringRuleContext) -> Sequence[ShapedArray]:
    return cast(Sequence[ShapedArray], ctx.avals_in)


def lower_function(
    function: Callable[..., Sequence[Any]], ctx: mlir.LoweringRuleContext, *args: Any
) -> list[Any]:
    """Lowers `function` on types without shardings, so that it needs no annotations."""
    bare = [ShapedArray(aval.shape, aval.dtype) for aval in _operand_types(ctx)]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        results = mlir.lower_fun(function)(ctx.replace(avals_in=bare, avals_out=None), *args)
    return [
        lower_with_sharding_in_types(ctx, result, aval)
        for result, aval in zip(results, ctx.avals_out, strict=True)
    ]


class Pieces:
    """Cuts each leading axis of a call into `cuts[axis]` parts, and joins the results again."""

    def __init__(self, signature: Signature, operands: Mapping[str, Shaped], cuts: Shape = ()):
        self.signature = signature
        self.leading = signature.leading_shape(operands)
        self.group_rank = signature.group_rank(operands)
        self.cuts = cuts or (1,) * len(self.leading)
        self.count = math.prod(self.cuts)
        self.inner = tuple(size // cut for size, cut in zip(self.leading, self.cuts, strict=True))
        self.shapes = {
            name: signature.padded_shape(name, operand.shape, len(self.leading))
            for name, operand in operands.items()
        } | signature.result_shapes(operands)
        self.axes: dict[str, Axes] = signature.operands | signature.results

    def _inner_shape(self, name: str) -> tuple[Shape, Shape]:
        """The group axes and the row axes of one piece of a buffer."""
        groups, rows = self.inner[: self.group_rank], self.inner[self.group_rank :]
        if all(size == 1 for size in self.shapes[name][: self.group_rank]):
            groups = (1,) * len(groups)
        return groups, rows if self.axes[name].has_rows else (1,) * len(rows)

    def piece_shape(self, name: str) -> Shape:
        groups, rows = self._inner_shape(name)
        axes = self.axes[name]
        named = axes.split(self.shapes[name])[1]
        return (math.prod(groups), *[math.prod(rows)] * axes.has_rows, *named)

    def cut(self, name: str, array: jax.Array) -> jax.Array:
        own, named = self.axes[name].split(self.shapes[name])
        pairs = [(1, 1) if n == 1 else (c, n // c) for n, c in zip(own, self.cuts, strict=True)]
        array = array.reshape(sum(pairs, ()) + named)
        array = jnp.moveaxis(array, range(0, 2 * len(own), 2), range(len(own)))
        groups, rows = self._inner_shape(name)
        array = jnp.broadcast_to(array, self.cuts + groups + rows + named)
        return array.reshape(self.count, *self.piece_shape(name))

    def join(self, name: str, array: jax.Array) -> jax.Array:
        rank = len(self.leading)
        array = array.reshape(self.cuts + self.inner + self.shapes[name][rank:])
        return jnp.moveaxis(array, range(rank), range(0, 2 * rank, 2)).reshape(self.shapes[name])

    def plan(
        self, op: str, operands: Mapping[str, ShapedArray], portable: bool = False
    ) -> _extension.Plan:
        """Asks the handler how it would run one piece."""
        if self.signature.uncovered:
            raise _extension.NoKernelError(f"no kernel has {self.signature.uncovered}")
        dtypes = {name: aval.dtype for name, aval in operands.items()}
        dtypes |= self.signature.result_dtypes
        buffers = [(name, dtype.name, self.piece_shape(name)) for name, dtype in dtypes.items()]
        return _extension.plan(
            op, buffers, self.signature.options, self.signature.forced_kernels, portable
        )


def _automatic_devices(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices XLA may still split this op over."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape.items()
        return math.prod(size for name, size in sizes if name not in context.manual_axes)
    return getattr(context, "num_devices", 1)


def _choose_cuts(ctx: mlir.LoweringRuleContext, leading: Shape) -> Shape:
    """Follows the shardings that the types state, then spreads other devices over the batch."""
    if not all(isinstance(size, int) for size in leading):
        return ()
    result = ctx.avals_out[0]
    shards = [
        math.prod(result.sharding.mesh.shape[name] for name in jax.tree.leaves(entry))
        for entry in tuple(result.sharding.spec)[: len(leading)]
    ]
    spare = max(_automatic_devices(ctx) // math.prod(shards), 1)
    cuts = []
    for size, stated in zip(leading, shards, strict=True):
        extra = math.gcd(size // stated, spare)
        cuts.append(stated * extra)
        # Cutting behind an axis that is not cut all the way would transpose the data.
        spare = spare // extra if cuts[-1] == size else 1
    return tuple(cuts)


def lower_custom_call(
    op: str, signature: Signature, ctx: mlir.LoweringRuleContext, *args: Any
) -> list[Any]:
    """Lowers to the op's handler. Raises NoKernelError if that could not run it."""
    operands = dict(zip(signature.operands, _operand_types(ctx), strict=True))
    pieces = Pieces(signature, operands, _choose_cuts(ctx, signature.leading_shape(operands)))
    exporting = ctx.module_context.lowering_parameters.for_export
    scratch_bytes = pieces.plan(op, operands, portable=exporting).scratch_bytes
    results = [
        ShapedArray((pieces.count, *pieces.piece_shape(name)), dtype)
        for name, dtype in signature.result_dtypes.items()
    ]
    results.append(ShapedArray((pieces.count, scratch_bytes), np.dtype(np.uint8)))

    def call(*arrays: jax.Array) -> list[jax.Array]:
        cut = map(pieces.cut, signature.operands, arrays)
        *outputs, _ = _custom_call_p.bind(*cut, op=op, signature=signature, results=tuple(results))
        return list(map(pieces.join, signature.results, outputs))

    return lower_function(call, ctx, *args)


def _sharding_rule(operands: Sequence[ShapedArray], results: Sequence[ShapedArray]) -> Any:
    """Shardy's rule: the first axis is common to all buffers, and every other stands alone."""
    sizes = [results[0].shape[0]]

    def factor(index: int) -> str:
        return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"

    def factors(aval: ShapedArray) -> str:
        start = len(sizes)
        sizes.extend(aval.shape[1:])
        return f"[{', '.join(map(factor, [0, *range(start, len(sizes))]))}]"

    left, right = ", ".join(map(factors, operands)), ", ".join(map(factors, results))
    table = ", ".join(f"{factor(index)}={size}" for index, size in enumerate(sizes))
    return ir.Attribute.parse(f"#sdy.op_sharding_rule<({left})->({right}) {{{table}}}, custom>")


def _emit_custom_call(
    ctx: mlir.LoweringRuleContext, *args: Any, op: str, signature: Signature, results: Any
) -> Any:
    partitioning = None
    if results[0].shape[0] != 1:
        partitioning = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": "1"}),
            "sdy.sharding_rule": _sharding_rule(_operand_types(ctx), results),
        }
    wire_types: dict[type, Any] = {bool: np.int64, int: np.int64, float: np.float64, str: str}
    options = {name: wire_types[type(value)](value) for name, value in signature.option_items}
    return jax.ffi.ffi_lowering(_extension.target(op), extra_attributes=partitioning)(
        ctx,
        *args,
        buffers=",".join([*signature.operands, *signature.results]),
        forced_kernels=",".join(signature.forced_kernels),
        **options,
    )


# Bound only while lowering, so that the reshapes around it can be written in jax.numpy.
_custom_call_p = Primitive("jax_fused_bert_custom_call")
_custom_call_p.multiple_results = True
_custom_call_p.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(_custom_call_p, _emit_custom_call)
