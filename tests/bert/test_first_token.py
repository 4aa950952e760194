"""`first_token_only` gives the first rows of the whole result, for less work."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jax_fused_bert as fb
from support import meshes, models, places
from support.cases.model_8bit import in_8_bits
from support.eight_bits import both_dtypes
from support.families import checkpoint
from support.harness import Call
from support.models import relative_errors

SEQUENCES = "sequence_classification"
MODEL = models.random_model(dataclasses.replace(models.TINY, head=SEQUENCES))
IDS = np.random.default_rng(0).integers(2, 20, (4, 10), np.int32)
MASK = np.int32([[1] * 10, [0, 0, 0, 1, 1, 1, 1, 0, 0, 0], [0] * 10, [1] + [0] * 9])
OFFSETS = np.int32([0, 3, 3, 8])


def first_rows(x):
    """Those of a padded result. The empty sequence's are zeros, like all its rows."""
    return x[np.arange(4), MASK.argmax(1)] if x.ndim == 3 else x


@pytest.mark.parametrize(
    ("kind", "head"),
    [
        ("bert", SEQUENCES),
        ("bert", "token_classification"),
        ("modernbert", "none"),
        ("eurobert", SEQUENCES),
        ("qwen3", SEQUENCES),
    ],
)
def test_both_calls_give_the_first_rows(tmp_path, kind, head):
    model = fb.Bert.from_pretrained(checkpoint(tmp_path, kind, head))
    expected = jax.tree.map(first_rows, jax.device_get(model(IDS, MASK)))
    tokens, cu_seqlens = fb.pack(IDS, MASK)
    positions, _ = fb.pack(np.broadcast_to(np.arange(10), IDS.shape), MASK)
    for out in (
        model(IDS, MASK, first_token_only=True),
        model.packed(tokens, cu_seqlens, position_ids=positions, first_token_only=True),
    ):
        places.assert_agree(out, expected)
        assert not out.last_hidden_state[2].any()


def loss(model, ids, first_token_only):
    padded = model(ids, ids > 4, first_token_only=first_token_only).logits
    packed = model.packed(ids, OFFSETS, first_token_only=first_token_only, remat=True).logits
    return jnp.sin(padded).sum() + jnp.sin(packed).sum()


@places.everywhere
def test_the_gradient_is_the_same(place):
    def gradient(first_token_only):
        def run(model, ids):
            model = dataclasses.replace(model, dtype=model.layers.up_weight.dtype)
            return jax.tree.leaves(jax.grad(loss)(model, ids, first_token_only))

        return run

    place.check(gradient(True), gradient(False), MODEL, IDS)


@both_dtypes
def test_in_8_bits(backend, dtype):
    def first_states(model, ids, mask):
        return model(ids, mask, first_token_only=True).last_hidden_state

    call = Call(first_states, model := in_8_bits(MODEL, dtype), IDS, MASK)
    found = call.on_gpu() if backend.is_gpu else call.on_cpu()
    real, exact = MASK.any(1), first_rows(np.asarray(MODEL(IDS, MASK).last_hidden_state))
    whole = first_rows(np.asarray(model(IDS, MASK).last_hidden_state))
    noise = relative_errors(whole[real], exact[real]).max()
    assert relative_errors(found[real], exact[real]).max() < 2 * noise


@pytest.mark.parametrize("axis_type", [meshes.AUTO, meshes.EXPLICIT], ids=str)
@pytest.mark.parametrize("mode", [None, "fp8"])
def test_a_sharded_batch_is_not_gathered(axis_type, mode):
    model, mesh = jax.device_get(MODEL.quantize(mode) if mode else MODEL), meshes.mesh_of(axis_type)
    ids = jax.device_put(IDS, NamedSharding(mesh, P("a")))
    found, collectives = meshes.run_sharded(mesh, lambda *x: loss(*x, True), model, ids)
    assert collectives == {"all-reduce"}
    assert_allclose(found, loss(model, IDS, True), rtol=1e-3)


def test_the_last_layer_multiplies_only_those_rows():
    text = places.lowered(lambda x: x.packed(IDS[0], OFFSETS, first_token_only=True), MODEL)
    inner = MODEL.config.intermediate_size
    assert re.findall(rf"buffer out \w+ \d+ \d+ 1 (\d+) {inner}\\", text) == ["10", "3"]
