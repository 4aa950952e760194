"""Finds our ops in a traced program."""

from collections.abc import Iterator

from jax.extend import core

from jax_fused_bert._extension import NoKernelError
from jax_fused_bert._primitive.op import OPS


def planned_kernels(jaxpr: core.Jaxpr) -> Iterator[tuple[str, tuple[str, ...], str]]:
    """Each op in the program, with the kernels that it launches on one GPU, or else why none."""
    for equation in jaxpr.eqns:
        if op := OPS.get(equation.primitive):
            avals = [x.aval for x in equation.invars]
            name = op.name + "_backward" * (equation.primitive is op.vjp_p)
            try:
                if op.xla_signature(avals, **equation.params):
                    yield name, ("xla",), ""
                elif call := op.custom_call(avals, **equation.params):
                    yield name, call.plan(call.pieces()).kernels, ""
                else:
                    raise NoKernelError("the call asks for it, is empty or is a higher derivative")
            except NoKernelError as error:
                yield name, (), str(error)
        for inner in core.jaxprs_in_params(equation.params):
            yield from planned_kernels(inner)
