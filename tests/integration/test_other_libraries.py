"""Our ops in Flax and Equinox, and our model in Orbax, jax.export and the compilation cache."""

import dataclasses
import functools
import os
import runpy
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest
from flax import linen
from numpy.testing import assert_allclose, assert_array_equal

import jax_fused_bert as fb
from support import harness, models, oracles
from support.harness import F32, normal

EXAMPLES = Path(__file__).parents[2] / "examples"
X = normal(0, (3, 10, 16), F32)
REAL = np.arange(10) < np.array([[10], [4], [7]])
IDS = np.arange(30, dtype=np.int32).reshape(3, 10)
CONFIG = dataclasses.replace(models.TINY, num_hidden_layers=1, head="sequence_classification")
MODEL = models.random_model(CONFIG)

MASKS = {
    "none": None,
    "keys": REAL[:, None, None, :],
    # Flax's own helper gives floats, and padding rows that see no key.
    "queries_and_keys": np.asarray(linen.make_attention_mask(REAL, REAL)),
    "causal": np.asarray(linen.make_causal_mask(IDS)),
}


@pytest.fixture(autouse=True)
def _full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def assert_trees_close(actual, expected):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_allclose(got, wanted, rtol=1e-5, atol=2e-5)


def with_gradient(function, *args):
    def both(*args):
        out, pull = jax.vjp(function, *args)
        return out, pull(X)

    return jax.jit(both)(*args)


# Flax


def import_nnx():
    """NNX uses JAX's private names, so Flax 0.12.12's cannot be imported beside JAX 0.12.2."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@harness.cases("mask", MASKS)
@pytest.mark.any_device
def test_linen_attention_and_its_gradient_equal_flax_s(mask):
    theirs = linen.MultiHeadDotProductAttention(2, dropout_rate=0.5, deterministic=True)
    ours = theirs.clone(attention_fn=fb.flax_attention)
    parameters = theirs.init(jax.random.key(0), X)
    actual, expected = (
        with_gradient(
            lambda p, x, layer=layer: layer.apply(p, x, x[:, ::-1], mask=mask), parameters, X
        )
        for layer in (ours, theirs)
    )
    assert_trees_close(actual, expected)


@harness.cases("mask", MASKS)
@pytest.mark.any_device
def test_nnx_attention_equals_flax_s(mask):
    nnx = import_nnx()

    def run(attention_fn):
        options = {"num_kv_heads": 2, "decode": False, "attention_fn": attention_fn}
        layer = nnx.MultiHeadAttention(4, 16, rngs=nnx.Rngs(0), precision="highest", **options)
        return layer(X, mask=mask)

    assert_trees_close(run(fb.flax_attention), run(nnx.dot_product_attention))


@pytest.mark.any_device
def test_a_bias_a_dtype_and_causality_are_flax_s():
    qkv, bias = normal(1, (3, 2, 5, 2, 8), F32), normal(2, (2, 5, 5), F32)
    expected = linen.dot_product_attention(*qkv, bias, np.tri(5))
    assert_trees_close(fb.flax_attention(*qkv, bias, is_causal=True), expected)
    assert fb.flax_attention(*qkv, dtype=jnp.float16).dtype == jnp.float16


@pytest.mark.parametrize(
    ("precision", "setting"),
    [
        (jax.lax.DotAlgorithmPreset.F32_F32_F32, "highest"),
        (jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X6, "highest"),
        (jax.lax.DotAlgorithmPreset.TF32_TF32_F32, "default"),
        (jax.lax.DotAlgorithmPreset.DEFAULT, "default"),
        (jax.lax.DotAlgorithm(F32, F32, F32), "highest"),
        ("F32_F32_F32", "highest"),
        (("default", "float32"), "highest"),
    ],
    ids=str,
)
def test_every_spelling_of_a_precision(precision, setting):
    def program(precision):
        attend = functools.partial(fb.flax_attention, precision=precision)
        return str(jax.make_jaxpr(attend)(*normal(1, (3, 2, 5, 2, 8), F32)))

    assert program("highest") != program("default")
    assert program(precision) == program(setting)


@pytest.mark.parametrize("dtype", [jnp.float16, F32])
def test_forcing_a_float32_softmax_widens_the_result_as_in_flax(dtype):
    qkv = normal(1, (3, 3, 10, 2, 8), F32)
    options = {"dtype": dtype, "force_fp32_for_softmax": True, "mask": MASKS["queries_and_keys"]}
    actual, expected = (
        np.asarray(f(*qkv, **options)) for f in (fb.flax_attention, linen.dot_product_attention)
    )
    assert_allclose(actual, expected, atol=8 * jnp.finfo(dtype).eps, strict=True)


@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize("attention", [fb.flax_attention, linen.dot_product_attention])
def test_dropout_has_flax_s_scale_and_broadcasting(attention, broadcast):
    zeros = np.zeros((2, 32, 3, 32), F32)
    identity, keys = zeros + np.eye(32, dtype=F32)[:, None], np.arange(32) < [[[[16]]], [[[16]]]]
    with harness.on_cpu():
        options = {"dropout_rng": jax.random.key(0), "dropout_rate": 0.25, "mask": keys}
        weights = np.asarray(
            attention(zeros, zeros, identity, broadcast_dropout=broadcast, **options)
        )
    assert_allclose(np.unique(weights), [0, 1 / 12], rtol=1e-6)
    assert_array_equal(weights[..., 16:], 0)
    assert (weights[..., :16] == 0).mean() == pytest.approx(0.25, abs=0.08)
    assert (weights[0] == weights[1]).all() == broadcast
    assert (weights[:, :, 0] == weights[:, :, 1]).all() == broadcast


def test_flax_s_layers_pass_their_dropout_keys():
    nnx = import_nnx()
    options = {"dropout_rate": 0.5, "deterministic": False, "attention_fn": fb.flax_attention}
    with harness.on_cpu():
        stateful = nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0), **options)
        assert not np.allclose(stateful(X), stateful(X))
        layer = linen.MultiHeadDotProductAttention(2, **options)
        parameters = layer.init(jax.random.key(0), X)
        outs = [layer.apply(parameters, X, rngs={"dropout": jax.random.key(i)}) for i in (0, 0, 1)]
    assert_array_equal(outs[0], outs[1])
    assert not np.allclose(outs[0], outs[2])


def test_sowing_the_weights_is_refused():
    layer = linen.MultiHeadDotProductAttention(2, attention_fn=fb.flax_attention)
    with pytest.raises(ValueError, match="cannot be sown"):
        layer.init(jax.random.key(0), X, sow_weights=True)


@pytest.mark.any_device
def test_the_flax_example_equals_flax_s_own_layers():
    nnx = import_nnx()
    block = runpy.run_path(EXAMPLES / "flax_block.py")["Block"](16, 2, rngs=nnx.Rngs(0))
    attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0))

    def plain(x):
        x = block.first_norm(x + attention(x, mask=MASKS["keys"]))
        return block.second_norm(x + block.down(nnx.gelu(block.up(x), approximate=False)))

    assert_trees_close(with_gradient(lambda x: block(x, REAL), X), with_gradient(plain, X))


@pytest.mark.any_device
def test_the_equinox_example():
    block = runpy.run_path(EXAMPLES / "equinox_block.py")["Block"](16, 2, key=jax.random.key(0))
    qkv = oracles.linear(X, block.qkv).reshape(3, 10, 3, 2, 8).transpose(2, 0, 1, 3, 4)
    attended = oracles.dot_product_attention(*qkv, mask=MASKS["keys"]).reshape(X.shape)
    x = oracles.linear(attended, block.out, residual=X, norm=block.first_norm)
    inner = oracles.linear(x, block.up, activation="gelu")
    expected = oracles.linear(inner, block.down, residual=x, norm=block.second_norm)

    def loss(block):
        out = jax.vmap(block)(X, REAL.sum(1))
        return (out * X).sum(), out

    gradient, out = eqx.filter_jit(eqx.filter_grad(loss, has_aux=True))(block)
    assert_trees_close(out, expected)
    assert_trees_close(gradient.second_norm, ((expected * X).sum((0, 1)), X.sum((0, 1))))


def test_the_package_imports_none_of_them():
    names = {"flax", "equinox", "optax", "orbax", "torch", "transformers"}
    script = f"import sys, jax_fused_bert; assert not {names} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


# The model as a pytree


@pytest.mark.parametrize("mode", [None, "int8"])
@pytest.mark.any_device
def test_orbax_restores_a_model_and_its_optimizer(tmp_path, mode):
    model = jax.device_put(MODEL.quantize(mode) if mode else MODEL)
    state = {"model": model, "optimizer": optax.adam(1e-3).init(MODEL)}
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", jax.tree.map(jnp.zeros_like, state))
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    jax.tree.map(assert_array_equal, *models.in_float64((restored, state)))


@pytest.mark.parametrize("mode", [None, "fp8"])
def test_an_export_that_takes_the_model_is_serialised(mode):
    config = dataclasses.replace(CONFIG, id2label=["no", "yes"])
    with harness.on_cpu():
        model = models.random_model(config, jnp.bfloat16)
        model = model.quantize(mode) if mode else model
        call = jax.jit(lambda model, ids, mask: model(ids, mask))
        data = jax.export.export(call, platforms=["cpu"])(model, IDS, REAL).serialize()
        out = jax.export.deserialize(data).call(model, IDS, REAL)
        assert_array_equal(out.logits, call(model, IDS, REAL).logits)


@pytest.mark.any_device
def test_a_second_process_finds_the_model_in_the_compilation_cache(tmp_path):
    script = """
import jax, numpy as np, jax_fused_bert as fb
config = fb.BertConfig(vocab_size=9, hidden_size=64, num_attention_heads=2, num_hidden_layers=1)
model = jax.eval_shape(lambda: fb.Bert.init(config, jax.random.key(0)))
ids = np.ones((2, 5), np.int32)
jax.monitoring.register_event_listener(lambda event, **_: print(event))
jax.jit(lambda model, ids: model(ids, ids)).lower(model, ids).compile()
"""
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    # With these seeds, sets of strings come in different orders.
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script],
            env=os.environ | settings | {"PYTHONHASHSEED": seed},
            text=True,
        )
        for seed in "01"
    )
    assert "cache_misses" in first
    assert "cache_hits" in second
    assert "cache_misses" not in second
