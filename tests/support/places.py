"""Runs functions of several ops on the reference, the stand-in or the kernels.

They are held to the rule for a model's gradients in `cases.training`, since they round between
their ops too. The answer comes from the reference in float32, which the tests of each op vouch for.
"""

import contextlib
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support import harness, oracles, stand_in
from support.cases.training import SHARES
from support.harness import F16, F32, Call, normal

TOKENS, WIDTH = 40, 64


def rows(seed, *leading):
    return normal(seed, (*leading, TOKENS, WIDTH), F32)


def weight(seed, *leading, shape=(WIDTH, WIDTH)):
    return normal(seed, (*leading, *shape), F32, shape[0] ** -0.5)


def cast(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, tree)


def cotangent_of(y):
    return normal(99, y.shape, y.dtype)


def with_gradients(function):
    """Gives the results too. Integers are not varied, and each element has its own cotangent."""

    def both(*args):
        leaves, tree = jax.tree.flatten(args)
        floats = {i: x for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.floating)}
        results, pull = jax.vjp(
            lambda floats: function(*tree.unflatten(floats.get(*x) for x in enumerate(leaves))),
            floats,
        )
        (found,) = pull(jax.tree.map(cotangent_of, results))
        return results, list(found.values())

    return both


def real_rows(x, count):
    """With zeros in place of those that a token count leaves unspecified."""
    is_real = jnp.arange(x.shape[-2]) < jnp.asarray(count)[..., None]
    return jnp.where(is_real[..., None], x, 0)


def assert_agree(actual, expected, dtype=F32):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    failures = []
    for (path, x), y in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        y = oracles.wide(y)
        assert np.shape(x) == y.shape and np.isfinite(y).all()
        bound = SHARES[dtype] * np.abs(y).max(initial=0)
        failures += harness.complaints(jax.tree_util.keystr(path), *np.atleast_1d(x, y), bound)
    harness.fail_on(failures, "the results differ")


class Place(NamedTuple):
    name: str
    dtype: np.dtype = F32

    def entered(self):
        return stand_in.enabled() if self.name == "stand_in" else contextlib.nullcontext()

    def run(self, function, *args):
        call = Call(function, *cast(args, self.dtype))
        with self.entered():
            return call.on_gpu() if self.name == "kernels" else call.on_cpu()

    def check(self, function, plain, *args):
        """Holds `function` here to `plain` on the reference, and returns its results."""
        actual = self.run(function, *args)
        assert_agree(actual, REFERENCE.run(plain, *cast(args, self.dtype)), self.dtype)
        return actual


REFERENCE, STAND_IN, KERNELS = Place("reference"), Place("stand_in"), Place("kernels", F16)


def _on(*places):
    marks = {KERNELS: pytest.mark.gpu}
    cases = [pytest.param(x, id=x.name, marks=marks.get(x, ())) for x in places]
    return pytest.mark.parametrize("place", cases)


everywhere, in_custom_calls = _on(REFERENCE, STAND_IN, KERNELS), _on(STAND_IN, KERNELS)
on_the_cpu = _on(REFERENCE, STAND_IN)


class Step(NamedTuple):
    handler: str
    names: set  # Of its buffers and options.


def programs(text):
    """The steps of each custom call in a lowered program."""
    return [
        [
            Step(step.split("\\")[0], set(re.findall(r"0A(?:buffer|option) (\S+)", step)))
            for step in program.split("\\0Astep ")[1:]
        ]
        for program in re.findall(r'program = "(.*?)"', text)
    ]


def lowered(function, *args):
    """The program for CUDA if every op had a kernel, which needs no extension."""
    with stand_in.enabled(forced=True):
        return harness.custom_calls(lambda *args: function(*args), *args)[1]
