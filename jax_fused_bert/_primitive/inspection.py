"""Finds our ops in a traced program."""

from collections.abc import Iterator
from typing import cast

from jax.core import ShapedArray
from jax.extend import core

from jax_fused_bert._extension import NoKernelError
from jax_fused_bert._primitive.lowering import Pieces
from jax_fused_bert._primitive.op import OPS


def planned_kernels(jaxpr: core.Jaxpr) -> Iterator[tuple[str, tuple[str, ...], str]]:
    """Each op in the program, with the kernels that it launches on one GPU, or else why none."""
    for equation in jaxpr.eqns:
        if op := OPS.get(equation.primitive):
            signature = equation.params["signature"]
            types = (cast(ShapedArray, x.aval) for x in equation.invars)
            operands = dict(zip(signature.operands, types, strict=True))
            try:
                if not signature.use_kernels:
                    raise NoKernelError("the call asks for it")
                yield op.name, Pieces(signature, operands).plan(op.name, operands).kernels, ""
            except NoKernelError as error:
                yield op.name, (), str(error)
        for inner in core.jaxprs_in_params(equation.params):
            yield from planned_kernels(inner)
