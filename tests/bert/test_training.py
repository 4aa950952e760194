"""The model with dropout, rematerialisation and mixed precision, on the CPU."""

import dataclasses
import itertools
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jax_fused_bert as fb
from support import harness, models, stand_in, text_model
from support.harness import custom_calls
from support.meshes import run_sharded
from support.models import relative_errors

CONFIG = dataclasses.replace(models.TINY, head="sequence_classification")
MODEL = models.random_model(CONFIG)
IDS = np.random.default_rng(0).integers(2, 50, (8, 6), np.int32)
MASK = np.arange(6) < np.array([[6], [3], [1], [5]] * 2)
LABELS = IDS[:, 0] % 2
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def configured(**fields):
    return models.random_model(dataclasses.replace(CONFIG, **fields))


def loss(model, key=None, remat=False):
    logits = model(IDS, MASK, dropout_key=key, remat=remat).logits
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()


gradient = jax.jit(jax.grad(loss), static_argnames="remat")


def flat(tree):
    return np.concatenate([x.ravel() for x in jax.tree.leaves(models.in_float64(tree))])


def test_a_key_decides_the_dropout_and_padding_stays_zero():
    keys = [None, *map(jax.random.key, (0, 0, 1))]
    off, first, again, other = (MODEL(IDS, MASK, dropout_key=x).last_hidden_state for x in keys)
    assert_array_equal(first, again)
    assert_array_equal(first[~MASK], 0)
    for states in (off, other):
        assert relative_errors(first[MASK], states[MASK]).min() > 0.05


@pytest.mark.parametrize("rate", [*NO_DROPOUT, "classifier_dropout", None])
def test_each_rate_of_the_config_acts_alone(rate):
    model = configured(**NO_DROPOUT | {"classifier_dropout": 0} | ({rate: 0.5} if rate else {}))
    arguments = np.append(IDS[MASK], [-1, 99]), np.cumsum([0, *MASK.sum(1)])
    on, off = MODEL.packed(*arguments), model.packed(*arguments, dropout_key=jax.random.key(0))
    states, logits = (relative_errors(a.ravel(), b.ravel()) for a, b in zip(on, off, strict=True))
    assert states > 0.05 if rate in NO_DROPOUT else states < 1e-5
    assert logits > 0.05 if rate else logits < 1e-5


@pytest.mark.parametrize(("model_type", "sites"), [("bert", 3), ("distilbert", 2)])
def test_dropout_stands_where_transformers_has_it(model_type, sites):
    model = configured(model_type=model_type)
    program = str(jax.make_jaxpr(loss)(model, jax.random.key(0)))
    assert program.count("_rate=0.1") == 1 + sites * CONFIG.num_hidden_layers


def test_gradients_without_dropout_are_those_of_the_fused_layers():
    actual = gradient(configured(**NO_DROPOUT), jax.random.key(0))
    assert relative_errors(flat(actual), flat(gradient(MODEL))) < 1e-5


def test_the_gradient_has_the_forward_s_masks():
    with jax.enable_x64():
        model, key = models.random_model(CONFIG, np.float64), jax.random.key(0)
        found, step = jax.device_get(gradient(model, key)), 1e-7
        moved = [jax.tree.map(lambda x, d, h=h: x + h * d, model, found) for h in (step, -step)]
        ahead, behind = (jax.jit(loss)(model, key) for model in moved)
        assert (ahead - behind) / (2 * step) == pytest.approx(np.sum(flat(found) ** 2), rel=1e-6)


def test_remat_gives_the_same_gradient_from_less_memory():
    key = jax.random.key(0)
    actual, expected = (flat(gradient(MODEL, key, remat=remat)) for remat in (True, False))
    assert relative_errors(actual, expected) < 1e-5

    def kept(remat):
        ids = np.ones((64, 24), np.int32)
        forward = lambda model: model(ids, dropout_key=key, remat=remat).logits  # noqa: E731
        pull = jax.eval_shape(
            lambda model: jax.vjp(forward, model)[1], configured(num_hidden_layers=12)
        )
        return sum(x.size for x in jax.tree.leaves(pull))

    assert kept(True) < kept(False) / 5


def test_training_in_bfloat16_tracks_float32():
    optimizer = optax.adam(3e-4)

    @jax.jit
    def step(model, state, key):
        value, found = jax.value_and_grad(loss)(model, key)
        updates, state = optimizer.update(found, state)
        return optax.apply_updates(model, updates), state, value

    def losses(dtype):
        model = dataclasses.replace(MODEL, dtype=np.dtype(dtype))
        state = optimizer.init(model)
        for key in jax.random.split(jax.random.key(0), 30):
            model, state, value = step(model, state, key)
            yield float(value)
        assert {x.dtype for x in jax.tree.leaves(model)} == {np.dtype(np.float32)}

    exact, mixed = list(losses(jnp.float32)), list(losses(jnp.bfloat16))
    assert np.mean(exact[-5:]) < np.mean(exact[:5]) / 3
    assert mixed == pytest.approx(exact, abs=0.02)


@pytest.mark.parametrize(
    ("model_type", "axis_type"), [("bert", AxisType.Explicit), ("mpnet", AxisType.Auto)], ids=str
)
def test_shards_do_not_repeat_masks_or_gather(axis_type, model_type):
    def summed(model, ids, key):
        logits = model(ids, ids > 0, dropout_key=key, remat=True).logits
        return logits.sum(), logits

    model = configured(model_type=model_type, classifier_dropout=0, num_hidden_layers=1)
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        ids = jax.device_put(IDS[[0] * 8], NamedSharding(mesh, P("data")))
        arguments = model, ids, jax.random.key(0)
        program = jax.jit(jax.grad(summed, has_aux=True)).lower(*arguments).compile()
        found, logits = jax.device_get(program(*arguments))
    assert len(np.unique(logits[:, 0])) == 8
    assert_array_equal(found.head.logits_bias, 8)
    assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("model_type", ["bert", "mpnet"])
def test_sharded_custom_calls_have_the_reference_s_gradient_and_only_sum(axis_type, model_type):
    def summed(model, ids, key):
        before_the_first_low_id = jnp.cumsum(ids <= 9, -1) == 0
        return jnp.sin(model(ids, before_the_first_low_id, dropout_key=key).logits).sum()

    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    ids = jax.device_put(IDS, NamedSharding(mesh, P("data")))
    model = configured(model_type=model_type, num_hidden_layers=1)
    arguments = jax.grad(summed), model, ids, jax.random.key(0)
    expected, _ = run_sharded(mesh, *arguments)
    with stand_in.enabled() as calls:
        actual, collectives = run_sharded(mesh, *arguments)
    assert relative_errors(flat(actual), flat(expected)) < 1e-5
    assert collectives == {"all-reduce"}
    rows = [step["d_x"][:3] for step in calls if {"d_x", "token_count"} <= step.keys()]
    # On each of four devices, the layer has four products and two norms.
    assert rows == [(1, 1, IDS.size // 4)] * (4 * 6)


def test_forward_mode_and_second_derivatives_through_the_custom_calls(calls):
    with jax.enable_x64():
        model, step = models.random_model(CONFIG, np.float64), 1e-7
        value, found = jax.device_get(jax.jit(jax.value_and_grad(loss))(model))
        along = jax.jit(lambda model, to: jax.jvp(jax.value_and_grad(loss), (model,), (to,)))
        (again, _), (slope, curvature) = along(model, found)
        moved = [jax.tree.map(lambda x, d, h=h: x + h * d, model, found) for h in (step, -step)]
        ahead, behind = (flat(gradient(model)) for model in moved)
        np.testing.assert_allclose([again, slope], [value, np.sum(flat(found) ** 2)], rtol=1e-9)
        assert relative_errors(flat(curvature), (ahead - behind) / (2 * step)) < 1e-6


@harness.needs_extension
@pytest.mark.parametrize("key", [None, np.uint32([0, 1])], ids=["plain", "dropout"])
def test_the_cuda_program_has_one_call_each_way_for_all_layers(key):
    model = dataclasses.replace(MODEL, dtype=np.dtype(jnp.bfloat16))
    _, text = custom_calls(jax.grad(loss), model, key)
    # With a key, the embeddings have calls of their own, each named after its one step.
    encoder = ["graph"] * 2
    if key is not None:
        encoder += ["embedding_layer_norm", "embedding_layer_norm_backward"]
    others = [*["unpack"] * 4, "linear", "linear_backward"]
    assert sorted(re.findall(r"@jax_fused_bert_(\w+)", text)) == sorted(encoder + others)


def test_bad_dropout_keys():
    with pytest.raises(TypeError, match="Bert: dropout_key must be a key"):
        MODEL(IDS, dropout_key=0)
    with pytest.raises(ValueError, match="a quantised model is for inference"):
        MODEL.quantize("fp8")(IDS, dropout_key=jax.random.key(0))


def test_the_example_learns_on_two_devices_and_saves(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "finetune.py"
    options = ["--steps=200", "--learning-rate=1e-2", "--dtype=float32", f"--output={tmp_path}"]
    example = runpy.run_path(str(script))
    texts = {name: example["docstrings"](name) for name in example["MODULES"]}
    name = text_model.untrained(tmp_path / "untrained", itertools.chain(*texts.values()))
    settings = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    settings["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # Compiling is most of the time.
    said = subprocess.check_output(
        [sys.executable, script, name, *options], env=settings, text=True
    )
    assert float(said.split()[-1]) > 0.6  # The largest of six classes has a third.
    classifier = fb.TextEncoder(tmp_path, devices=jax.devices("cpu")[:1])
    logits = classifier.predict(texts["tarfile"][:16])
    labels = [classifier.model.config.id2label[x] for x in logits.argmax(1)]
    assert labels.count("tarfile") > 12
