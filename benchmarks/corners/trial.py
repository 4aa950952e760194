"""Compiles and times one way of calling a pair of contenders."""

import functools
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import data, method
from benchmarks.corners.contenders import Contender, Pair
from benchmarks.jax_runner import types_of

_MAPPED = 3
# A program repeats a small call, as a model would, so that dispatch is not all that is timed.
_MOST_REPEATS, _BYTES_TO_REPEAT = 8, 1 << 29

Put = Callable[[Any], Any]


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _mapped(contender: Contender) -> Contender:
    stacks = jax.tree.map(lambda x: np.broadcast_to(x, (_MAPPED, *x.shape)), contender.examples)
    function = jax.vmap(contender.function, (0, None, None))
    return contender._replace(function=function, examples=stacks)


def _differentiated(contender: Contender) -> Contender:
    """It returns the result too, so that no compiler can drop any of the work."""
    function, *inputs = contender
    out = jax.eval_shape(function, *inputs)

    def both(examples: Any, parameters: Any, given: Any) -> Any:
        constants, cotangent = given
        out, pullback = jax.vjp(lambda *x: function(*x, constants), examples, parameters)
        return out, list(filter(_is_float, jax.tree.leaves(pullback(cotangent))))

    given = contender.constants, data.normal("cotangent", *out.shape, dtype=out.dtype)
    return contender._replace(function=both, constants=given)


def _distance(found: Any, wanted: Any) -> jax.Array:
    """The largest relative distance between any two results."""

    def one(x: jax.Array, y: jax.Array) -> jax.Array:
        x, y = x.astype(jnp.float32), y.astype(jnp.float32)
        return jnp.linalg.norm(x - y) / (jnp.linalg.norm(y) + 1e-3)

    return jnp.stack(jax.tree.leaves(jax.tree.map(one, found, wanted))).max()


class Trial:
    """Traced at once, compiled by `pool` with these `options`, and timed later."""

    def __init__(self, pair: Pair, way: str, gradient: bool, pool: Executor, options: Any):
        self.contenders, self.eager = [pair.ours, pair.peer], way == "eager"
        if way == "vmap":
            self.contenders = list(map(_mapped, self.contenders))
        if gradient:
            self.contenders = list(map(_differentiated, self.contenders))
        self.agreement = None
        if self.eager:
            self.repeats = 1
            # The first call compiles each primitive.
            self.programs = [pool.submit(self._warmed, x) for x in self.contenders]
            return
        out = jax.eval_shape(*(peer := self.contenders[1]))
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((peer.examples, out)))
        self.repeats = min(max(_BYTES_TO_REPEAT // size, 1), _MOST_REPEATS)
        self.programs = [pool.submit(self._lower(x).compile, options) for x in self.contenders]
        if pair.alike:
            self.agreement = pool.submit(jax.jit(_distance).lower(out, out).compile, options)

    @staticmethod
    def _warmed(contender: Contender) -> Callable[[Any], Any]:
        contender.function(*jax.device_put(contender[1:]))
        return lambda sets: [contender.function(*sets[0])]

    def _lower(self, contender: Contender) -> jax.stages.Lowered:
        call = jax.jit(contender.function)
        repeated = jax.jit(lambda sets: [call(*inputs) for inputs in sets])
        return repeated.lower([types_of(contender[1:])] * self.repeats)

    def run(self, put: Put) -> dict[str, float]:
        """The microseconds and temporary megabytes of each, and the distance of their results."""
        programs = [future.result() for future in self.programs]
        calls = [
            functools.partial(program, [jax.tree.map(put, x[1:])] * self.repeats)
            for program, x in zip(programs, self.contenders, strict=True)
        ]
        results = jax.block_until_ready([call()[0] for call in calls])
        times = method.paired_microseconds(calls, jax.block_until_ready)
        figures = {"ratio": times[1] / times[0]}
        for name, program, total in zip(("ours", "peer"), programs, times, strict=True):
            figures[f"{name}_us"] = total / self.repeats
            if not self.eager:
                figures[f"{name}_mb"] = program.memory_analysis().temp_size_in_bytes / 1e6
        if self.agreement:
            figures["distance"] = float(self.agreement.result()(*results))
        return figures
