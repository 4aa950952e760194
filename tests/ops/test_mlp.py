"""`mlp`, and the options of `linear` that add a norm of its own."""

import functools

import jax
import numpy as np
import pytest

import jax_fused_bert as fb
from support import eight_bits, harness, models, oracles, places
from support.eight_bits import quantized
from support.gradients import DROPOUT
from support.harness import F16, F32, FP8, INT8, Call, normal
from support.places import WIDTH, rows, weight, with_gradients

X, NORM = rows(0, 2), harness.norm_parameters(WIDTH)
WEIGHTS = weight(1, shape=(WIDTH, 128)), weight(2, shape=(128, WIDTH))
BIASES = normal(3, 128, F32, 0.25), normal(4, WIDTH, F32, 0.25)


def two_layers(x, up, down, up_bias=None, down_bias=None, *, linear, activation="gelu", **ending):
    return linear(linear(x, up, up_bias, activation=activation), down, down_bias, **ending)


CALLS = {
    "plain": lambda op, x, weights, *_: op(x, *weights),
    "no activation": lambda op, x, weights, biases, _: op(x, *weights, *biases, activation=None),
    "a block": lambda op, x, weights, biases, norm: op(
        x, *weights, *biases, activation="silu", residual=x, norm=norm, epsilon=0.1
    ),
}


@places.everywhere
@harness.cases("apply", CALLS)
def test_values_and_gradients(place, apply):
    arguments = X, WEIGHTS, BIASES, NORM
    ops = fb.mlp, functools.partial(two_layers, linear=fb.linear)
    y, _ = place.check(*(with_gradients(functools.partial(apply, op)) for op in ops), *arguments)
    formula = functools.partial(two_layers, linear=oracles.linear)
    places.assert_agree(y, apply(formula, *places.cast(arguments, place.dtype)), place.dtype)


def test_its_gradient_is_one_call_with_no_pass_of_its_own():
    block = with_gradients(functools.partial(CALLS["a block"], fb.mlp))
    _, (down, up) = places.programs(places.lowered(block, X, WEIGHTS, BIASES, NORM))
    assert "d_x_factor" in down.names and {"d_x_addend", "paired_d_weight"} <= up.names


@harness.cases(
    ("dtype", "rotate", "scale"),
    {"int8": (INT8, False, None), "rotated": (INT8, True, None), "fp8": (FP8, False, 0.5)},
)
def test_8_bits(backend, dtype, rotate, scale):
    if backend.is_gpu:
        harness.skip_without_kernels(dtype)
    x = quantized(X.astype(F16), dtype, rotate=rotate)
    weights = [quantized(w.astype(F16), dtype, 0, rotate) for w in WEIGHTS]

    def both(x, up, down, biases):
        form = {"out_dtype": dtype, "out_scale": scale, "rotate": rotate}
        inner = fb.linear(x, up, biases[0], activation="gelu", **form)
        return fb.mlp(x, up, down, *biases, inner_scale=scale), fb.linear(inner, down, biases[1])

    call = Call(both, x, *weights, BIASES)
    actual, by_hand = call.on_gpu() if backend.is_gpu else call.on_cpu()
    np.testing.assert_array_equal(actual, by_hand, strict=True)
    # Only the activations are rounded, by at most half a step of fp8.
    expected = two_layers(x, *weights, *BIASES, linear=oracles.linear)
    assert models.relative_errors(actual, expected).max() < 2**-4


@harness.rejected(
    ({"down_weight": WEIGHTS[0]}, ValueError, "[in, inner] and [inner, out], got (64, 128) and"),
    ({"up_weight": BIASES[0]}, ValueError, "got (128,) and (128, 64)"),
    ({"up_weight": np.ones((WIDTH, 128), np.int32)}, TypeError, "up_weight"),
    ({"inner_scale": 1.0}, ValueError, "inner_scale needs a Quantized down_weight"),
)
def test_bad_arguments(arguments, error, message):
    good = {"x": X, "up_weight": WEIGHTS[0], "down_weight": WEIGHTS[1]}
    harness.assert_rejects(fb.mlp, good | arguments, error, message)


@eight_bits.both_dtypes
def test_8_bits_have_no_gradient(dtype):
    x, weights = quantized(X, dtype), [quantized(w, dtype, 0) for w in WEIGHTS]
    with pytest.raises(TypeError, match="has no gradient in 8 bits"):
        jax.grad(lambda bias: fb.mlp(x, *weights, bias).sum())(BIASES[0])


@places.everywhere
@pytest.mark.parametrize("activation", [None, "gelu"])
@harness.cases(
    "options",
    {"dropout": DROPOUT, "the sum": {"return_sum": True}, "both": DROPOUT | {"return_sum": True}},
)
def test_linear_drops_before_the_residual_and_returns_the_sum(place, activation, options):
    def fused(x, w, bias, norm):
        return fb.linear(x, w, bias, activation=activation, residual=x, norm=norm, **options)

    def by_hand(x, w, bias, norm):
        y = jax.nn.gelu(x @ w + bias, approximate=False) if activation else x @ w + bias
        return fb.layer_norm(y, *norm, residual=x, **options)

    place.check(with_gradients(fused), with_gradients(by_hand), X, weight(5), BIASES[1], NORM)


@harness.rejected(
    (DROPOUT, ValueError, "dropout_rate and return_sum need a norm"),
    ({"return_sum": True}, ValueError, "return_sum need a norm"),
    ({"dropout_rate": 1.5, "norm": NORM}, ValueError, "dropout_rate"),
)
def test_bad_arguments_of_linear(arguments, error, message):
    harness.assert_rejects(fb.linear, {"x": X, "weight": weight(5)} | arguments, error, message)
