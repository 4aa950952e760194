"""Each rewrite happens where it may and nowhere else, and keeps the results."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fused_bert as fb
from support import harness, places
from support.harness import F16, F32, FP8, Call, int32
from support.places import TOKENS, WIDTH, real_rows, rows, weight, with_gradients

X, A, B, C = rows(0), weight(1), weight(2), weight(3)
NORM, OFFSETS = harness.norm_parameters(WIDTH), int32([0, 9, 29])


def check(place, function, name, count, gradients=True):
    """The results of `function(x, a, b, c, offsets)`, and how many steps or XLA ops have a name."""
    pair = [with_gradients(f) if gradients else f for f in (fb.fuse(function), function)]
    arguments = X, A, B, C, OFFSETS
    place.check(*pair, *arguments)
    text = places.lowered(pair[0], *arguments)
    steps = [step for program in places.programs(text) for step in program]
    assert sum(name in step.names for step in steps) + text.count(f"stablehlo.{name} ") == count


def rewrite_cases(cases):
    return lambda test: places.in_custom_calls(harness.cases(("function", "count"), cases)(test))


def counted(x, weight, count, **options):
    return real_rows(fb.linear(x, weight, token_count=count, **options), count)


def halves_around_the_whole(x, a, b, c, _):
    """The halves' gradients are written to one array, before and after that of the whole."""
    first, second = jnp.split(x, 2)
    return fb.linear(first, a), fb.linear(x, b), fb.linear(second, c)


def halves_in_reverse(x, a, b, c, _):
    first, second = jnp.split(x, 2)
    return fb.linear(second, a), fb.linear(x, b), fb.linear(first, c)


@rewrite_cases(
    {
        "its own residual": (lambda x, a, *_: fb.linear(x, a, residual=x), 1),
        "a later residual": (lambda x, a, b, *_: fb.linear(fb.linear(x, a), b, residual=x), 1),
        "three products": (lambda x, *w: [fb.linear(x, own) for own in w[:3]], 2),
        "a term of XLA's": (lambda x, a, *_: (fb.linear(x, a), jnp.sin(x)), 1),
        "a later term of XLA's": (lambda x, a, b, *_: fb.linear(x, a, jnp.sin(x[0])), 0),
        "no product": (lambda x, *_: fb.layer_norm(x, *NORM, residual=x), 0),
        "a term that is half written": (halves_around_the_whole, 0),
        "its halves in reverse": (halves_in_reverse, 0),
        "the same count": (lambda x, a, b, c, n: counted(x, a, n[2], residual=x), 1),
        "a term with all rows": (lambda x, a, b, c, n: (counted(x, a, n[2]), jnp.sin(x)), 0),
        "another count": (lambda x, a, b, c, n: (counted(x, a, n[1]), counted(x, b, n[2])), 0),
    }
)
def test_a_product_adds_another_gradient(place, function, count):
    check(place, function, "d_x_addend", count)


def activated(after, **options):
    def function(x, a, b, *_):
        extras = {name: {"residual": x, "norm": NORM}[name] for name in options}
        return after(fb.linear(x, a, b[0], activation="gelu", **extras), b)

    return function


@rewrite_cases(
    {
        "two products": (activated(fb.linear), 1),
        "a view between": (activated(lambda y, b: fb.linear(y.reshape(-1, 32), b[:32])), 1),
        "a second reader": (activated(lambda y, b: (fb.linear(y, b), y)), 0),
        "XLA between": (activated(lambda y, b: fb.linear(2 * y, b)), 0),
        "a residual": (activated(fb.linear, residual=True), 0),
        "a norm": (activated(fb.linear, norm=True), 0),
        "a gate": (lambda x, a, b, *_: fb.mlp(x, a, b[:32], gated=True), 0),
    }
)
def test_a_product_applies_an_activation_s_derivative(place, function, count):
    check(place, function, "d_x_factor", count)


def chain(first, second):
    return lambda x, a, b, c, n: second(first(x, a, c[0], n), b, c[1], n)


def dense(**options):
    return lambda x, w, bias, _: fb.linear(x, w, bias, **options)


def both_signs(x, w, *_):
    return jax.vmap(fb.linear, (None, 0))(jax.lax.stop_gradient(x), jnp.stack([w, -w]))


def side_by_side(first, second):
    return lambda x, a, b, c, n: (first(x, a, c[0], n), second(x, b, c[1], n))


@rewrite_cases(
    {
        "two products": (chain(dense(), dense()), 1),
        "an activation first": (chain(dense(activation="gelu"), dense()), 1),
        "a gate first": (lambda x, a, b, c, _: fb.mlp(x, a, b[:32], c[0], gated=True), 1),
        "a gate last": (chain(dense(), dense(gated=True)), 0),
        "an activation last": (chain(dense(), dense(activation="gelu")), 0),
        "a norm and a residual": (
            chain(dense(), lambda y, w, bias, _: fb.linear(y, w, bias, residual=y, norm=NORM)),
            1,
        ),
        "a norm alone": (chain(dense(), dense(norm=NORM)), 0),
        "other rows": (chain(dense(), lambda y, w, *_: fb.linear(y[:8], w)), 0),
        "XLA between": (chain(dense(), lambda y, w, *_: fb.linear(jnp.sin(y), w)), 0),
        "other counts": (lambda x, a, b, c, n: (counted(x, a, n[1]), counted(x, b, n[2])), 0),
        "groups first": (side_by_side(both_signs, dense()), 0),
        "groups last": (side_by_side(dense(), both_signs), 0),
        "a weight that is a result": (lambda x, a, b, *_: fb.linear(x, fb.linear(a, b)), 0),
    }
)
def test_two_weights_gradients_share_a_launch(place, function, count):
    check(place, function, "paired_x", count)


POSITIONS = int32(range(3, 3 + TOKENS))


def rotated(y, positions=POSITIONS, **options):
    heads = y.reshape(*y.shape[:-1], -1, 16)
    return fb.rope(heads, positions, theta=100, rotated_heads=2, **options).reshape(y.shape)


def counted_heads(product_count, rope_count):
    def function(x, a, b, c, n):
        y = fb.linear(x, a, token_count=None if product_count is None else n[product_count])
        positions = fb.packed_positions(n, TOKENS)
        return real_rows(rotated(y, positions, token_count=n[rope_count]), n[rope_count])

    return function


def normed_heads(x, a, b, *_):
    return rotated(fb.linear(x, a), gamma=1 + b[:2, :16], epsilon=0.5)


@rewrite_cases(
    {
        "a plain product": (lambda x, a, b, *_: rotated(fb.linear(x, a, b[0])), 1),
        "a batch": (
            lambda x, a, *_: rotated(fb.linear(x.reshape(2, 20, -1), a), POSITIONS[:20]),
            1,
        ),
        "the same count": (counted_heads(-1, -1), 1),
        "another count": (counted_heads(2, 1), 0),
        "one count": (counted_heads(None, 1), 0),
        "twice": (lambda x, a, *_: rotated(rotated(fb.linear(x, a))), 1),
        "a second reader": (lambda x, a, *_: (rotated(y := fb.linear(x, a)), y), 0),
        "an activation": (lambda x, a, *_: rotated(fb.linear(x, a, activation="gelu")), 0),
        "a gate": (lambda x, a, *_: rotated(fb.linear(x, a, gated=True)), 0),
        "a residual": (lambda x, a, *_: rotated(fb.linear(x, a, residual=x)), 0),
        "a norm": (lambda x, a, *_: rotated(fb.linear(x, a, norm=NORM)), 0),
        "other rows": (
            lambda x, a, *_: rotated(fb.linear(x, a).reshape(20, -1), POSITIONS[:20]),
            0,
        ),
        "a gamma whose gradient needs the product": (normed_heads, 0),
    }
)
def test_a_product_rotates_its_heads(place, function, count):
    check(place, function, "head_size", count)


def test_a_gradient_is_rotated_back_in_place():
    function = fb.fuse(lambda x, a: fb.linear(rotated(x), a))
    text = places.lowered(with_gradients(function), X, A)
    pattern = r"step rope_backward.*?buffer d_out (.*?)\\0Abuffer d_x (.*?)\\0A"
    ((d_out, d_x),) = re.findall(pattern, text)
    assert d_out == d_x


@rewrite_cases(
    {
        "a parameter": (normed_heads, 1),
        "a step's result": (
            lambda x, a, b, *_: rotated(fb.linear(x, a), gamma=fb.linear(x, b).reshape(-1)[:16]),
            0,
        ),
    }
)
def test_in_inference_a_product_normalises_its_heads(place, function, count):
    check(place, function, "head_gamma", count, gradients=False)


def joined(join):
    return lambda x, a, b, *_: join(fb.linear(x, a), fb.linear(x, b))


@rewrite_cases(
    {
        "stack": (joined(lambda y, z: jnp.stack([z, y])), 0),
        "nested": (
            lambda x, a, b, c, _: jnp.vstack(
                [fb.linear(x, c), jnp.vstack([fb.linear(x, a), fb.linear(x[:8], b)])]
            ),
            0,
        ),
        "columns": (joined(lambda y, z: jnp.concatenate([y, z], 1)), 1),
        "a part twice": (joined(lambda y, z: jnp.concatenate([y, z, y])), 1),
        "a part that is returned": (joined(lambda y, z: (jnp.concatenate([y, z]), y)), 1),
        "a part of a part": (joined(lambda y, z: jnp.concatenate([y[:8], z])), 1),
        "a part of XLA's": (joined(lambda y, z: jnp.concatenate([y, 2 * z])), 1),
        "two stages": (
            lambda x, a, b, *_: jnp.concatenate([y := fb.linear(x, a), fb.linear(2 * x @ y.T, y)]),
            1,
        ),
        "a reader": (joined(lambda y, z: fb.layer_norm(jnp.concatenate([y, z]), *NORM)), 0),
    }
)
def test_steps_write_into_a_stack(place, function, count):
    check(place, function, "concatenate", count, gradients=False)


def attended(after):
    def function(x, a, b, c, n):
        qkv = [x.reshape(TOKENS, 2, 32)] * 3
        return after(fb.packed_attention(qkv, n).reshape(x.shape), a, n)

    return function


@rewrite_cases(
    {
        "the same count": (attended(lambda y, a, n: counted(y, a, n[-1])), 1),
        "a smaller count": (attended(lambda y, a, n: counted(y, a, n[1])), 0),
        "no count": (attended(lambda y, a, n: fb.linear(y, a)), 0),
        "a result": (attended(lambda y, a, n: (counted(y, a, n[-1]), y)), 0),
        "XLA": (attended(lambda y, a, n: (counted(y, a, n[-1]), y.sum(0))), 0),
        "later rows": (attended(lambda y, a, n: counted(y[8:], a, n[-1])), 0),
        "a weight": (attended(lambda y, a, n: counted(a[:TOKENS, :TOKENS], y, n[-1])), 0),
    }
)
def test_attention_leaves_spare_rows(place, function, count):
    check(place, function, "leaves_spare_rows", count, gradients=False)


def two_counts(first, second):
    def function(x, a, b, c, n):
        y = fb.linear(x, a, token_count=None if first is None else n[first])
        return counted(y, b, n[second])

    return function


@rewrite_cases(
    {
        "the same count": (two_counts(2, 2), 1),
        "a larger count": (two_counts(2, 1), 0),
        "no count": (two_counts(None, 2), 0),
    }
)
def test_a_gradient_leaves_spare_rows(place, function, count):
    check(place, function, "leaves_spare_rows", count)


@places.in_custom_calls
@pytest.mark.parametrize("name", ["weight", "x"])
def test_only_a_parameter_gets_its_gradient_unrounded(place, name):
    """The gradient of each is 2049, of which float16 has no room for the last bit."""

    def loss(x, weight):
        return (fb.linear(x.astype(F16), weight.astype(F16)) * cotangent).sum()

    cotangent = np.zeros((WIDTH, WIDTH), F16)
    cotangent[:2, :2] = [[2048, 1], [1, 0]]
    ones = np.ones((WIDTH, WIDTH), F32)
    gradient = jax.grad(fb.fuse(loss), int(name == "weight"))
    found = place._replace(dtype=F32).run(gradient, ones, ones)
    assert (found.dtype, found[0, 0]) == (F32, 2049 if name == "weight" else 2048)


@harness.cases(
    ("axis", "out_dtype", "is_copied"),
    {"heads": (1, FP8, True), "within a head": (2, FP8, False), "floats": (1, None, False)},
)
def test_attention_stores_an_8_bit_result_twice(backend, axis, out_dtype, is_copied):
    def twice(qkv, offsets):
        out = fb.packed_attention(qkv, offsets, out_dtype=out_dtype)
        return jnp.concatenate([getattr(out, "values", out)] * 2, axis)

    arguments = harness.normal(0, (TOKENS, 3, 2, 32), F16), OFFSETS
    text = places.lowered(fb.fuse(twice), *arguments)
    assert bool(re.search(r"stablehlo\.concatenate", text)) != is_copied
    calls = (Call(function, *arguments) for function in (fb.fuse(twice), twice))
    actual, expected = (call.on_gpu() if backend.is_gpu else call.on_cpu() for call in calls)
    np.testing.assert_array_equal(actual.astype(F32), expected.astype(F32))
