"""Traced functions as flat lists of equations: making them, running them and following data."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jax_fused_bert._primitive.op import OPS

# These leave the bytes of their operand as they are, if they keep its size.
_RELABELLINGS = {"reshape", "squeeze", "broadcast_in_dim", "stop_gradient", "pvary"}
_RELABELLINGS |= {"random_wrap", "random_unwrap"}


def build(inputs: Iterable[Any], equations: Iterable[Any], outputs: Iterable[Any]) -> core.Jaxpr:
    """A jaxpr of those equations that the outputs need."""
    outputs, kept = list(outputs), []
    needed = set(variables(outputs))
    for equation in reversed(list(equations)):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            kept.append(equation)
            needed.update(variables(equation.invars))
    effects = frozenset().union(*(equation.effects for equation in kept))
    source = core.DebugInfo("fuse", "fused function", None, None)
    return core.Jaxpr([], list(inputs), outputs, kept[::-1], effects, source)


def run(jaxpr: core.Jaxpr, *args: Any) -> list[Any]:
    return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, []))(*args)


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [x for x in atoms if not isinstance(x, core.Literal)]


def dependents(jaxpr: core.Jaxpr, inputs: Iterable[Any]) -> set[Any]:
    """These variables, and all that are computed from them."""
    found = set(inputs)
    for equation in jaxpr.eqns:
        if not found.isdisjoint(variables(equation.invars)):
            found.update(equation.outvars)
    return found


def is_plain_call(equation: Any) -> bool:
    """Whether it only calls its jaxpr: a fused function, or a jitted one with no shardings."""
    shardings = *equation.params.get("in_shardings", ()), *equation.params.get("out_shardings", ())
    is_sharded = any(isinstance(x, jax.sharding.Sharding) for x in shardings)
    return equation.primitive.name in ("jit", "fused") and not is_sharded


def flatten(
    traced: Any, inlines: Callable[[Any], bool] = is_plain_call
) -> tuple[core.Jaxpr, list[Any]]:
    """A jaxpr with its calls inlined, and its constants, which it takes before its inputs.

    No output and no operand of our ops is a literal.
    """
    equations: list[Any] = []
    constants: dict[Any, Any] = {}

    def constant(aval: Any, value: Any) -> Any:
        constants[variable := core.Var(aval)] = value
        return variable

    def named(x: Any) -> Any:
        is_literal = isinstance(x, core.Literal)
        return constant(x.aval, jnp.asarray(x.val, x.aval.dtype)) if is_literal else x

    def inline(called: Any, args: Sequence[Any]) -> list[Any]:
        jaxpr = getattr(called, "jaxpr", called)
        names = dict(zip(jaxpr.invars, args, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(called, "consts", ()), strict=True):
            names[variable] = constant(variable.aval, value)

        def renamed(atoms: Sequence[Any]) -> list[Any]:
            return [x if isinstance(x, core.Literal) else names[x] for x in atoms]

        for equation in jaxpr.eqns:
            operands = renamed(equation.invars)
            if inlines(equation):
                results = inline(equation.params["jaxpr"], operands)
            else:
                results = [core.Var(x.aval) for x in equation.outvars]
                operands = list(map(named, operands)) if equation.primitive in OPS else operands
                equations.append(equation.replace(invars=operands, outvars=results))
            names.update(zip(equation.outvars, results, strict=True))
        return renamed(jaxpr.outvars)

    inputs = [core.Var(x.aval) for x in getattr(traced, "jaxpr", traced).invars]
    outputs = list(map(named, inline(traced, inputs)))
    return build([*constants, *inputs], equations, outputs), list(constants.values())


def nbytes(variable: Any) -> Any:
    return math.prod(variable.aval.shape) * variable.aval.dtype.itemsize


def view_offsets(equation: Any) -> list[Any] | None:
    """Where each result starts in the operand's bytes, if all are dense parts of them."""
    name, params = equation.primitive.name, equation.params
    if len(equation.invars) != 1 or not variables(equation.invars) or not equation.outvars:
        return None
    (operand,), result = equation.invars, equation.outvars[0]
    shape, dtype = operand.aval.shape, operand.aval.dtype
    if name in _RELABELLINGS:
        is_in_order = params.get("dimensions") is None or name == "squeeze"
        return [0] if is_in_order and nbytes(result) == nbytes(operand) else None
    if name == "transpose":
        moved = [axis for axis in params["permutation"] if shape[axis] != 1]
        return [0] if moved == sorted(moved) else None
    if name == "reduce_precision":  # jax.checkpoint rounds what it saves to its own dtype.
        bits = jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant
        return [0] if (params["exponent_bits"], params["mantissa_bits"]) == bits else None
    if name in ("unstack", "split") and math.prod(shape[: params["axis"]]) == 1:
        return [0, *itertools.accumulate(map(nbytes, equation.outvars[:-1]))]
    if name == "slice" and set(params["strides"] or [1]) == {1}:
        own = result.aval.shape
        cut = max((axis for axis, size in enumerate(shape) if own[axis] != size), default=0)
        starts = enumerate(params["start_indices"])
        first = sum(start * math.prod(shape[axis + 1 :]) for axis, start in starts)
        return [first * dtype.itemsize] if math.prod(own[:cut]) == 1 else None
    return None
