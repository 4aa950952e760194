"""Finds our ops in a traced program."""

from collections.abc import Iterator

from jax.extend import core

from jax_fused_bert._fusion.primitive import fused_p
from jax_fused_bert._fusion.schedule import Schedule
from jax_fused_bert._primitive import route
from jax_fused_bert._primitive.op import OPS


def routes(jaxpr: core.Jaxpr, platform: str) -> Iterator[tuple[str, route.Route]]:
    """Each call of an op, by its handler's name, and how it runs on one device."""
    for equation in jaxpr.eqns:
        inner = list(core.jaxprs_in_params(equation.params))
        if op := OPS.get(equation.primitive):
            call = op.custom_call([x.aval for x in equation.invars], **equation.params)
            yield call.handler, route.choose(call, op.xla, platform)
        elif equation.primitive is fused_p and platform in route.CUDA:
            graph = Schedule(**equation.params).graph
            for step in graph.steps:
                yield step.handler, route.Route("kernel", kernels=step.plan().kernels)
            inner = [inner[0].replace(eqns=[x for _, x in graph.equations])]
        for called in inner:
            yield from routes(called, platform)
