"""Dropout in every op: its masks, its gradients, and what transformations make of it.

The tests of each op's gradients hold its dropout to the oracle too.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jax_fused_bert as fb
from jax_fused_bert.ops import dropout
from support import gradients, harness, oracles
from support.gradient_oracles import Dropout
from support.harness import BF16, F16, F32, assert_close, int32, normal

RATE = 0.25
WIDTH = 36
GAMMA, BETA = harness.norm_parameters(WIDTH)
X, SKIP, BIAS = normal(1, (3, 5, WIDTH), F32), normal(2, (3, 5, WIDTH), F32), normal(3, WIDTH, F32)


def key(seed=0, impl=None):
    return jax.random.key(seed, impl=impl)


def with_dropout(op, rate=RATE, **options):
    """`op` as a jitted function of a key and then its arrays."""
    return jax.jit(lambda key, *args: op(*args, dropout_rate=rate, dropout_key=key, **options))


# For each op, a function of a key and `[batch, 16]` ones whose result is zero where it drops.


def _norm_probe(key, ones, **options):
    x = ones[..., None] * np.ones(16, F32)
    return with_dropout(fb.layer_norm, **options)(key, x, *np.ones((2, 16), F32))


def _embedding_probe(key, ones):
    tables, ids = [np.ones((2, 16), F32)], [ones.astype(np.int32)]
    return with_dropout(fb.embedding_layer_norm)(key, tables, ids, *np.ones((2, 16), F32))


def _qkv(ones):
    """Uniform attention over values that are the identity, so the output shows the weights."""
    qkv = np.zeros((16, 3, 2, 16), F32)
    qkv[:, 2] = np.eye(16)[:, None]
    return ones[..., None, None, None] * qkv


PROBES = {
    "norm_input": lambda key, ones: _norm_probe(key, ones, return_sum=True)[1],
    "norm_output": functools.partial(_norm_probe, dropout_at="output"),
    "embedding": _embedding_probe,
    "packed": lambda key, ones: with_dropout(fb.packed_attention)(key, _qkv(ones), int32([0, 16])),
    "padded": lambda key, ones: with_dropout(fb.padded_attention)(key, _qkv(ones)),
    "dot_product": lambda key, ones: with_dropout(fb.dot_product_attention)(
        key, *jnp.unstack(_qkv(ones), axis=-3)
    ),
}
every_probe = harness.cases("probe", PROBES)
ONES = np.ones((4, 16), F32)


def assert_independent(a, b):
    """Two masks agree as often as chance has it, within five standard deviations."""
    chance = RATE**2 + (1 - RATE) ** 2
    assert abs(np.mean(a == b) - chance) < 5 * np.sqrt(chance * (1 - chance) / np.size(a))


# The generator


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("0 0 0 0 0 0", "5f6fb709 0d893f64 4f121f81 4f730a48"),
        ("ffffffff " * 6, "5207ddc2 45165e59 4d8ee751 8c52f662"),
        (
            "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0",
            "4dfccaba 190a87f0 c47362ba b6b5242a",
        ),
    ],
)
def test_philox_gives_the_known_answers_of_random123(words, expected):
    words = [np.uint32(int(word, 16)) for word in words.split()]
    assert [f"{int(x):08x}" for x in dropout.philox(words[:4], words[4:])] == expected.split()


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9, 1])
def test_the_share_that_is_dropped(rate):
    kept = np.asarray(dropout.draw_rows(np.uint32([1, 2]), rate, np.arange(1000), 1001))
    assert abs(1 - kept.mean() - rate) <= 5 * np.sqrt(rate * (1 - rate) / kept.size)


def test_neighbours_are_independent_along_every_axis():
    seed, (number, head, query) = np.uint32([0, 0]), np.ix_(*map(np.arange, (16, 16, 32)))
    scores = dropout.draw_scores(seed, RATE, (0, query, head, number), 64)
    for kept in map(np.asarray, (scores, dropout.draw_rows(seed, RATE, np.arange(256), 64))):
        for axis in range(kept.ndim):
            for step in (1, 2, 8):
                assert_independent(kept, np.roll(kept, step, axis))


def test_any_square_of_scores_can_be_drawn_again():
    seed, row = np.uint32([3, 4]), (5, np.arange(20), 1, 7)
    part = jax.jit(lambda start: dropout.draw_scores(seed, RATE, row, 20, start))
    whole = Dropout(RATE, seed).of_scores(7, 5, 2, 20, 70)[1]
    for start in (0, 16, 48):
        assert_array_equal(part(start), whole[:, start : start + 20])


# Keys and transformations


@every_probe
def test_a_key_decides_the_mask(backend, probe):
    program = jax.jit(probe).lower(key(), ONES).compile()
    first, again, other = (np.asarray(program(key(seed), ONES)) for seed in (0, 0, 1))
    assert_array_equal(first, again)
    assert_independent(first != 0, other != 0)
    assert_independent(first[:2] != 0, first[2:] != 0)
    assert_independent(first[:, :8] != 0, first[:, 8:] != 0)
    assert len(np.unique(first.round(6))) == 2


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg", "raw"])
def test_every_kind_of_key_and_vmap_over_keys(backend, impl):
    make = jax.random.PRNGKey if impl == "raw" else functools.partial(key, impl=impl)
    keys, probe = jnp.stack([make(seed) for seed in range(3)]), PROBES["norm_output"]
    loop = np.stack([probe(key, ONES) for key in keys])
    assert_independent(loop[0] != 0, loop[1] != 0)
    assert_array_equal(jax.vmap(probe, (0, None))(keys, ONES), loop)
    if impl == "raw":
        assert_array_equal(loop[2], probe(key(2), ONES))


@every_probe
def test_vmap_equals_a_loop(backend, probe):
    keys, stacked = jax.random.split(key(), 2), np.stack([ONES, ONES])
    loop = np.stack([probe(key, ONES) for key in keys])
    assert_allclose(jax.vmap(probe)(keys, stacked), loop, rtol=1e-6)
    assert_allclose(jax.vmap(probe, (None, 0))(keys[0], stacked), loop[[0, 0]], rtol=1e-6)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@every_probe
def test_shards_have_the_masks_of_one_device(probe, axis_type):
    expected = probe(key(), ONES)
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        ones = jax.device_put(ONES, NamedSharding(mesh, P("data")))
        program = jax.jit(probe).lower(key(), ones).compile()
        actual = np.asarray(program(key(), ones))
    assert_allclose(actual, expected, rtol=1e-6)
    assert "all-gather" not in program.as_text()


@every_probe
def test_inside_shard_map_each_shard_has_its_own_key(probe):
    keys = jax.random.split(key(), 4)
    expected = np.concatenate([probe(key, ONES[:1]) for key in keys])
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))
    sharded = jax.shard_map(
        lambda keys, ones: probe(keys[0], ones), mesh=mesh, in_specs=P("data"), out_specs=P("data")
    )
    assert_allclose(jax.jit(sharded)(keys, ONES), expected, rtol=1e-6)


@harness.needs_extension
@every_probe
def test_on_cuda_a_kernel_draws_the_mask(probe):
    text = jax.jit(probe).trace(key(), ONES).lower(lowering_platforms=("cuda",)).as_text()
    assert "dropout_seed" in text


def test_a_cuda_graph_reads_each_call_s_key(backend):
    def several(key, x):
        # XLA captures a program as a graph only if it has at least five commands.
        drop = with_dropout(fb.layer_norm, dropout_at="output")
        return [drop(key, rows, GAMMA, BETA) for rows in x]

    program, x = jax.jit(several), jax.device_put([X + i for i in range(6)])
    for seed in (0, 1, 2, 0, 1):
        kept = Dropout(RATE, (0, seed)).of_rows(X.shape)
        for out in jax.device_get(program(key(seed), x)):
            assert_array_equal(out != 0, kept)


# Norms


def plain_norm(x, gamma, beta, bias, residual, kept, at):
    z = x + bias
    z = (z * kept / (1 - RATE) if at == "input" else z) + residual
    y = (z - z.mean(-1, keepdims=True)) / z.std(-1, keepdims=True) * gamma + beta
    return y * kept / (1 - RATE) if at == "output" else y, z


@pytest.mark.parametrize("at", ["input", "output"])
def test_layer_norm_and_every_gradient(backend, at):
    def ours(x, gamma, beta, bias, residual, **options):
        options |= {"dropout_rate": RATE, "dropout_at": at, "return_sum": True}
        return fb.layer_norm(x, gamma, beta, bias=bias, residual=residual, **options)

    arrays, cotangents = (X, GAMMA, BETA, BIAS, SKIP), (SKIP, X)
    *results, kept = ours(*arrays, dropout_key=key(), return_mask=True)
    assert (kept.shape, kept.dtype) == (X.shape, bool)
    expected, pull = jax.vjp(functools.partial(plain_norm, kept=kept, at=at), *arrays)
    assert_close(np.stack(results), np.stack(expected))
    for source in ({"dropout_key": key()}, {"dropout_mask": kept}):
        actual, our_pull = jax.vjp(jax.checkpoint(functools.partial(ours, **source)), *arrays)
        pairs = zip(actual + our_pull(cotangents), expected + pull(cotangents), strict=True)
        for got, wanted in pairs:
            assert_close(got, wanted)


def test_forward_mode_and_second_derivatives_have_the_same_mask():
    ours = with_dropout(fb.layer_norm, return_mask=True)
    kept = ours(key(), X, GAMMA, BETA)[1]

    def curvature(norm):
        gradient = jax.grad(lambda x: (norm(x)[0] * SKIP).sum())
        return jax.jit(lambda x: jax.jvp(gradient, (x,), (SKIP,))[1])(X)

    expected = curvature(lambda x: plain_norm(x, GAMMA, BETA, 0, 0, kept, "input"))
    assert_close(curvature(lambda x: ours(key(), x, GAMMA, BETA)), expected)


def test_the_mask_depends_on_neither_dtype_nor_broadcasting(backend):
    norm = with_dropout(fb.layer_norm, return_mask=True, return_sum=True, residual=0 * SKIP)
    kept = norm(key(), X, GAMMA, BETA)[2]
    assert_array_equal(norm(key(), X[0], GAMMA, BETA)[1] != 0, kept)
    halves = with_dropout(fb.layer_norm, return_sum=True)(key(), X.astype(BF16), GAMMA, BETA)
    assert_array_equal(halves[1] != 0, kept)


def test_rates_of_zero_and_one(backend):
    out, kept = with_dropout(fb.layer_norm, 0, return_mask=True)(key(), X, GAMMA, BETA)
    assert_close(out, oracles.layer_norm(X, GAMMA, BETA))
    assert kept.all()
    out = with_dropout(fb.layer_norm, 1, residual=SKIP)(key(), X * np.nan, GAMMA, BETA)
    assert_close(out, oracles.layer_norm(SKIP, GAMMA, BETA))


def test_the_embedding_drops_after_its_norm(backend):
    tables, ids = [X[0], SKIP[0]], [int32([[4, 0, 1], [1, 1, 3]]), int32([0, 1, 2])]
    out = with_dropout(fb.embedding_layer_norm)(key(), tables, ids, GAMMA, BETA)
    expected = oracles.embedding_layer_norm(tables, ids, GAMMA, BETA) / (1 - RATE)
    assert_close(out, np.where(out == 0, 0, expected))


# Attention


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_attention_s_backward_has_the_forward_s_mask(backend, packed, remat):
    zeros, identity = np.zeros((64, 1, 64), F16), np.eye(64, dtype=F16)[:, None]

    def attend(value):
        if packed:
            return with_dropout(fb.packed_attention)(key(), (zeros, zeros, value), int32([0, 64]))
        return with_dropout(fb.dot_product_attention)(key(), zeros, zeros, value)

    @jax.jit
    def both(identity):
        out, pull = jax.vjp(jax.checkpoint(attend) if remat else attend, identity)
        return out, *pull(identity)

    kept = Dropout(RATE, (0, 0)).of_scores(0, 0, 1, 64, 64).swapaxes(0, 1)
    for actual, expected in zip(jax.device_get(both(identity)), (kept, kept.T), strict=True):
        assert_allclose(actual, expected / 48, rtol=2**-9)


def test_every_kernel_that_takes_dropout_draws_the_oracle_s_mask(backend):
    # Without a gradient, a kernel saves nothing and may be another one.
    calls = [
        gradients.Backward(fb.packed_attention, qkv, int32([0, 1, 134, 150]), **gradients.DROPOUT)
        for head_size in (32, 64, 128)
        for qkv in [normal(0, (153, 3, 2, head_size), F16)]
    ]
    for call in calls:
        targets, failures = call.targets()["the result"], []
        for name, out in backend.results(harness.Call(call.function, *call.args, **call.kwargs)):
            failures += harness.complaints(name, out, *targets)
        harness.fail_on(failures, call)


def plain_attention(query, key, value, visible, kept):
    """With masks of `[tokens, heads, tokens]`."""
    key, value = (jnp.repeat(x, query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = jnp.einsum("tnh,snh->tns", query, key) / np.sqrt(query.shape[-1])
    weights = jax.nn.softmax(scores, where=visible) * kept / (1 - RATE)
    return jnp.einsum("tns,snh->tnh", weights, value)


@pytest.mark.parametrize("window", [None, (13, 5)])
@pytest.mark.parametrize("packed", [False, True])
def test_attention_and_its_gradients(packed, window):
    # Many empty sequences make the reference's tiles small, so that a sequence has several.
    offsets, tokens = int32([0, 3, 48, *[69] * 6]), np.arange(72)
    distance = tokens - tokens[:, None]
    visible = (distance >= -13) & (distance <= 5) if window else np.ones((72, 72), bool)
    if packed:
        sequence = np.searchsorted(offsets, tokens, side="right")
        visible &= (sequence == sequence[:, None]) & (tokens < 69)
    op = fb.packed_attention if packed else fb.dot_product_attention
    attend = with_dropout(op, local_window_size=window)

    def ours(*qkv):
        return attend(key(), qkv, offsets) if packed else attend(key(), *qkv)

    identity = np.broadcast_to(np.eye(72, dtype=F32)[:, None], (72, 2, 72))
    kept = np.asarray(ours(np.zeros((72, 4, 72), F32), 0 * identity, identity)) != 0
    assert_independent(kept[:, 0][visible], kept[:, 1][visible])
    qkv = [normal(seed, (72, heads, 8), F32) for seed, heads in enumerate((4, 2, 2))]
    plain = functools.partial(plain_attention, visible=visible[:, None], kept=kept)
    (actual, our_pull), (expected, pull) = jax.vjp(ours, *qkv), jax.vjp(jax.jit(plain), *qkv)
    for got, wanted in zip((actual, *our_pull(qkv[0])), (expected, *pull(qkv[0])), strict=True):
        assert_close(got, wanted)


def test_a_sequence_major_batch_has_the_same_masks():
    out = with_dropout(fb.padded_attention, layout="SB3NH")(key(), _qkv(ONES).swapaxes(0, 1))
    assert_allclose(out.swapaxes(0, 1), PROBES["padded"](key(), ONES), rtol=1e-6)


@harness.rejected(
    ({"dropout_rate": 0.1}, ValueError, "a dropout_rate of 0.1 needs a dropout_key"),
    ({"dropout_rate": 10}, ValueError, "dropout_rate must be between 0 and 1, got 10"),
    ({"dropout_rate": 0.1, "dropout_key": 7}, TypeError, "dropout_key must be a key"),
    ({"dropout_rate": 0.1, "dropout_key": BIAS}, TypeError, "from jax.random.key, got"),
    (
        {"dropout_rate": 0.1, "dropout_key": np.zeros((3, 2), np.uint32)},
        ValueError,
        "dropout_key must be one key, got (3,)",
    ),
    ({"dropout_mask": X > 0, "dropout_key": 7}, ValueError, "not both"),
    ({"dropout_mask": X}, TypeError, "dropout_mask must be booleans"),
    ({"dropout_mask": X[..., 1:] > 0}, ValueError, "dropout_mask must have shape [..., width=36]"),
    ({"dropout_mask": X > 0, "out_dtype": jnp.int8}, ValueError, "no dropout in 8 bits"),
    ({"dropout_at": "sum"}, ValueError, "dropout_at must be one of"),
)
def test_bad_arguments(arguments, error, message):
    arguments = {"x": X, "gamma": GAMMA, "beta": BETA} | arguments
    harness.assert_rejects(fb.layer_norm, arguments, error, message)
