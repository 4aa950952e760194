"""Rows past `token_count` reach no result and no gradient."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fused_bert as fb
from jax_fused_bert.ops.products import routes
from support import eight_bits, harness, oracles, places, stand_in
from support.cases import gemm_8bit
from support.harness import F16, F32, INT8, Call, int32, normal
from support.places import TOKENS, WIDTH, real_rows, rows, weight

# The parameters: two weights, a bias and a norm.
PARAMETERS = weight(1), weight(2), normal(3, WIDTH, F32), harness.norm_parameters(WIDTH)


def embedding(x, p, **count):
    """Its ids are out of range where `x` is NaN."""
    ids = jnp.where(jnp.isnan(x[..., 0]), 10**6, jnp.arange(TOKENS))
    return fb.embedding_layer_norm([p[0]], [ids], *p[3], **count)


def rope(x, gamma=None, **count):
    heads, positions = x.reshape(*x.shape[:-1], 4, 16), jnp.arange(TOKENS)
    options = {"theta": 100, "gamma": gamma, "rotated_heads": 3}
    return fb.rope(heads, positions, **options, **count).reshape(x.shape)


OPS = {
    "linear": lambda x, p, **count: fb.linear(x, p[0], p[2], activation="gelu", **count),
    "linear with a norm": lambda x, p, **count: fb.linear(x, p[0], residual=x, norm=p[3], **count),
    "mlp": lambda x, p, **count: fb.mlp(x, p[0], p[1], p[2], residual=x, **count),
    "layer_norm": lambda x, p, **count: fb.layer_norm(x, *p[3], bias=p[2], residual=x, **count),
    "embedding_layer_norm": embedding,
    "gated mlp": lambda x, p, **count: fb.mlp(x, p[0], p[1][:32], p[2], gated=True, **count),
    "rope": lambda x, _, **count: rope(x, **count),
    "rope with a norm": lambda x, p, **count: rope(x, p[3][0][:16], **count),
}
every_op = harness.cases("op", OPS)


def spoiled(x, count):
    return np.where((np.arange(TOKENS) < np.asarray(count)[..., None])[..., None], x, np.nan)


def check(place, op, count, mapped=lambda function: function):
    """With NaN in the spare rows of the input and of the cotangent."""

    def counted(x, p, cotangent, count):
        y, pull = jax.vjp(lambda x, p: op(x, p, token_count=count), x, p)
        return real_rows(y, count), *pull(cotangent)

    def plain(x, p, cotangent, count):
        y, pull = jax.vjp(op, jnp.where(jnp.isnan(x), 1, x), p)
        return real_rows(y, count), *pull(real_rows(cotangent, count))

    x, cotangent = (spoiled(rows(seed, *count.shape), count) for seed in (0, 4))
    _, d_x, _ = place.check(mapped(counted), mapped(plain), x, PARAMETERS, cotangent, count)
    np.testing.assert_array_equal(d_x[np.isnan(x)], 0)


@places.everywhere
@every_op
def test_spare_rows_reach_nothing(place, op):
    check(place, op, int32(29))


@places.everywhere
@every_op
def test_each_group_has_its_own_count(place, op):
    check(place, op, int32([TOKENS, 0, 7]))


@places.in_custom_calls
@every_op
def test_no_tokens(place, op):
    check(place, op, int32(0))


@places.in_custom_calls
@pytest.mark.parametrize("name", ["mlp", "layer_norm"])
def test_vmap(place, name):
    check(place, OPS[name], int32([1, 33]), functools.partial(jax.vmap, in_axes=(0, None, 0, 0)))


@pytest.mark.parametrize("name", ["linear", "linear with a norm", "mlp"])
def test_products_that_xla_runs(monkeypatch, name):
    monkeypatch.setattr(routes, "_SIZEABLE", 1)
    op = functools.partial(OPS[name], token_count=3)
    assert {route.kind for _, route in harness.routes(op, rows(0), PARAMETERS)} == {"xla"}
    check(places.STAND_IN, OPS[name], int32(29))


@eight_bits.both_dtypes
@pytest.mark.parametrize("result", ["floats", "rotated"])
def test_8_bits(backend, dtype, result):
    if backend.is_gpu:
        harness.skip_without_kernels(dtype)
    args, options = gemm_8bit.layer(TOKENS, 64, 128, dtype), gemm_8bit.post_norm(TOKENS, 128)
    answer = oracles.linear(*args, **options)[:29]
    args[0].scale[29:] = options["residual"][29:] = np.nan
    options["token_count"] = int32(29)
    if result == "floats":
        expected = np.pad(answer, [(0, TOKENS - 29), (0, 0)])
        backend.check(
            fb.linear, *args, **options, out_dtype=F16, expected=expected, view=lambda y: y[:29]
        )
        return
    call = Call(fb.linear, *args, **options, out_dtype=INT8, rotate=True)
    found = jax.tree.map(lambda x: x[:29], call.on_gpu() if backend.is_gpu else call.on_cpu())
    slack = eight_bits.float32_slack(answer, 64 + 128)
    complaints = eight_bits.rounding_complaints("result", found, answer, slack, backend.is_gpu)
    harness.fail_on(complaints, call)


@every_op
@harness.cases(
    ("count", "error", "message"),
    {
        "negative": (-1, ValueError, "token_count must .* got -1"),
        "too large": (TOKENS + 1, ValueError, "token_count must .* got 41"),
        "a float": (3.0, TypeError, "token_count must be integers"),
        "other groups": (int32([1, 2, 3]), ValueError, r"leading axes that broadcast with"),
    },
)
def test_bad_counts(op, count, error, message):
    with pytest.raises(error, match=message):
        op(rows(0, 2), PARAMETERS, token_count=count)


@places.everywhere
@harness.cases("op", {name: op for name, op in OPS.items() if not name.startswith(("emb", "rope"))})
def test_spare_rows_are_zero_on_request(place, op):
    def zeroed(x, p, count):
        return op(x, p, token_count=count, zero_spare_rows=True)

    def plain(x, p, count):
        return real_rows(op(jnp.where(jnp.isnan(x), 1, x), p), count)

    y = place.check(zeroed, plain, spoiled(rows(0), 29), PARAMETERS, int32(29))
    np.testing.assert_array_equal(y[29:], 0)


@pytest.mark.parametrize("op", [fb.linear, functools.partial(fb.linear, activation="gelu")])
def test_xla_s_product_zeroes_spare_rows_on_request(op):
    x, count = spoiled(rows(0), 29), {"token_count": int32(29), "zero_spare_rows": True}
    with mock.patch.object(routes, "_SIZEABLE", 1), stand_in.enabled() as calls:
        y = jax.jit(lambda x: op(x, PARAMETERS[0], PARAMETERS[2], **count))(x.astype(F32))
        np.testing.assert_array_equal(y[29:], 0)
    assert not calls and np.isfinite(y).all() and y[:29].any()


def test_8_bit_spare_rows_cannot_be_zeroed():
    with pytest.raises(ValueError, match="linear: zero_spare_rows needs a floating-point result"):
        fb.linear(rows(0), weight(1), token_count=3, zero_spare_rows=True, out_dtype=INT8)
