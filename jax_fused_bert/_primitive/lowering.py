"""Lowers an op to its reference, or to its custom call in a form that XLA can partition."""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir, lower_with_sharding_in_types
from jax.interpreters import mlir

from jax_fused_bert import _extension
from jax_fused_bert._primitive.custom_call import CustomCall
from jax_fused_bert._primitive.program import assemble
from jax_fused_bert._primitive.signature import Shape, Signature
from jax_fused_bert._primitive.typing_rules import result_types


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


def automatic_devices(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices XLA may still split this op over."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape.items()
        return math.prod(size for name, size in sizes if name not in context.manual_axes)
    return getattr(context, "num_devices", 1)


def choose_cuts(ctx: mlir.LoweringRuleContext, op: str, signature: Signature, types: Any) -> Shape:
    """Follows the shardings that the types state, then spreads other devices over the batch."""
    leading = signature.leading_shape(types)
    if not all(isinstance(size, int) for size in leading):
        return ()
    result = next(iter(result_types(op, signature, types).values()))
    shards = [
        math.prod(result.sharding.mesh.shape[name] for name in jax.tree.leaves(entry))
        for entry in tuple(result.sharding.spec)[: len(leading)]
    ]
    spare = max(automatic_devices(ctx) // math.prod(shards), 1)
    cuts = []
    for size, stated in zip(leading, shards, strict=True):
        extra = math.gcd(size // stated, spare)
        cuts.append(stated * extra)
        # Cutting behind an axis that is not cut all the way would transpose the data.
        spare = spare // extra if cuts[-1] == size else 1
    return tuple(cuts)


def lower_custom_call(call: CustomCall, ctx: mlir.LoweringRuleContext, *args: Any) -> list[Any]:
    """Lowers to a custom call of one step."""
    step, pieces = call.step(), call.pieces.count
    program, scratch = assemble([step], list(step.inputs), list(step.outputs), is_export(ctx))
    results = [ShapedArray((pieces, *x.shape), x.dtype) for x in step.outputs.values()]

    def run(*arrays: jax.Array) -> list[jax.Array]:
        *found, _ = custom_call_p.bind(
            *call.cut(arrays),
            handler=call.handler,
            program=program,
            results=(*results, scratch_type(scratch, pieces)),
        )
        return call.join(found)

    return lower_function(run, ctx, *args)


def is_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def scratch_type(size: int, pieces: int = 1) -> ShapedArray:
    """That of a custom call's last result."""
    return ShapedArray((pieces, size), np.dtype(np.uint8))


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
    ctx: mlir.LoweringRuleContext, *args: Any, handler: str, program: str, results: Any
) -> Any:
    partitioning = None
    if results[-1].shape[0] != 1:
        partitioning = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": "1"}),
            "sdy.sharding_rule": _sharding_rule(_operand_types(ctx), results),
        }
    emit = jax.ffi.ffi_lowering(_extension.target(handler), extra_attributes=partitioning)
    return emit(ctx, *args, program=program)


# Bound only while lowering, so that the reshapes around it can be written in jax.numpy.
custom_call_p = Primitive("jax_fused_bert_custom_call")
custom_call_p.multiple_results = True
custom_call_p.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(custom_call_p, _emit_custom_call)
