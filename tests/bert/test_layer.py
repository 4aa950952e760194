"""The options of a layer that BERT does not use, against a plain formula."""

import functools

import numpy as np
import pytest

from support import harness, layers, places
from support.harness import F32, int32
from support.places import rows, with_gradients
from support.subjects import TINY, Draw

OPTIONS = {
    "pre_norm": {"pre_norm": True},
    "key_heads": {"key_heads": 1},
    "no biases": {"biases": ()},
    "window": {"window": (3, 1)},
    "is_causal": {"is_causal": True},
    "scale": {"scale": 0.3},
    "all": {
        "pre_norm": True,
        "heads": 4,
        "key_heads": 2,
        "biases": ("qkv", "down"),
        "window": (5, 0),
        "is_causal": True,
        "scale": 0.1,
    },
}


def call_of(name):
    """The layer, its formula and their arguments."""
    spec = layers.spec_of(2, 32, **OPTIONS[name])
    stacks = layers.draw_stacks(Draw(0, 1, TINY, F32), spec)
    functions = (functools.partial(f, spec=spec) for f in (layers.second_layer, layers.formula))
    return *functions, (rows(0), rows(1), int32([0, 9, 9, 33]), stacks)


@places.in_custom_calls
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(place, name):
    layer, formula, arguments = call_of(name)
    expected = formula(*places.cast(arguments, place.dtype))
    places.assert_agree(place.run(layer, *arguments), expected, place.dtype)


@places.in_custom_calls
def test_the_gradients_with_all_options(place):
    layer, _, arguments = call_of("all")
    place.check(with_gradients(layer), with_gradients(layer), *arguments)


def test_the_reference_with_all_options():
    layer, formula, (x, *rest) = call_of("all")
    found, (d_x, *_) = places.REFERENCE.run(with_gradients(layer), x, *rest)
    places.assert_agree(found, formula(x, *rest))
    step, direction = 1e-6, harness.normal(5, x.shape, np.float64)
    ahead, behind = (sum(formula(x + h * direction, *rest)) for h in (step, -step))
    expected = np.vdot(ahead - behind, places.cotangent_of(x)) / (2 * step)
    assert np.vdot(d_x, direction) == pytest.approx(expected, rel=1e-4)
