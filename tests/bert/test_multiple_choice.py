"""The axis of the choices. `test_families.py` holds each family's head to transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jax_fused_bert as fb
from support import families, meshes
from support.families import CHOICES

IDS = np.random.default_rng(0).integers(2, 20, (4, 3, 10), np.int32)
MASK = np.arange(10) < np.arange(12).reshape(4, 3, 1)
TYPES = np.arange(10) // 5


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = families.checkpoint(tmp_path_factory.mktemp("model"), "bert", CHOICES)
    return jax.device_get(fb.Bert.from_pretrained(folder))


@pytest.mark.parametrize("first_token_only", [False, True])
def test_each_choice_is_a_sequence(model, first_token_only):
    out = model(IDS, MASK, TYPES, first_token_only=first_token_only)
    rows = model(IDS.reshape(12, 10), MASK.reshape(12, 10), TYPES)
    states = rows.last_hidden_state.reshape(4, 3, 10, -1)
    assert_allclose(out.logits, rows.logits.reshape(4, 3), atol=1e-5, strict=True)
    assert_allclose(
        out.last_hidden_state, states[:, :, 0] if first_token_only else states, atol=1e-5
    )
    assert out.logits[0, 0] == 0  # It has no tokens.


@pytest.mark.parametrize("axis_type", [meshes.AUTO, meshes.EXPLICIT], ids=str)
def test_sharded_questions_are_not_gathered(model, axis_type):
    def loss(model, ids):
        return jax.nn.log_softmax(model(ids, ids > 4, TYPES).logits)[:, 0].sum()

    mesh = meshes.mesh_of(axis_type)
    ids = jax.device_put(IDS, NamedSharding(mesh, P("a")))
    found, collectives = meshes.run_sharded(mesh, loss, model, ids)
    assert collectives == {"all-reduce"}
    assert_allclose(found, loss(model, IDS), rtol=1e-5)


def test_a_new_head_has_one_logit_and_the_pretrained_pooler(tmp_path):
    stored = families.tensors_in(families.checkpoint(tmp_path, "roberta"))
    model = fb.Bert.from_pretrained(tmp_path, head=CHOICES, key=jax.random.key(0))
    assert_array_equal(model.head.dense_weight, stored["pooler.dense.weight"].T)
    assert model.head.logits_weight.shape == (16, 1)


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        (IDS[0, 0], None, r"\[batch, choices, length\] or \[batch, length\], got \(10,\)"),
        (IDS, MASK[0], "attention_mask must have the shape of input_ids"),
        (IDS + 100, MASK, "input_ids must be between 0 and 19"),
        (np.ones((1, 2, 161), np.int32), None, "at most the 160 tokens"),
        (jax.ShapeDtypeStruct((2**20, 2**10, 2), jnp.int32), None, r"at most 2\*\*30"),
    ],
)
def test_bad_input(model, ids, mask, message):
    with pytest.raises(ValueError, match=message):
        model(ids, mask) if isinstance(ids, np.ndarray) else jax.eval_shape(model.__call__, ids)


def test_other_heads_take_no_choices(tmp_path):
    model = fb.Bert.from_pretrained(families.checkpoint(tmp_path, "bert"))
    with pytest.raises(ValueError, match=r"must have shape \[batch, length\]"):
        model(IDS)


@pytest.mark.parametrize(
    ("name", "value"),
    [("summary_type", "mean"), ("summary_activation", ""), ("summary_use_proj", False)],
)
def test_electra_refuses_another_summary_only_with_this_head(tmp_path, name, value):
    families.variant(tmp_path, "electra", CHOICES, **{name: value})
    with pytest.raises(ValueError, match=f"{name} must be .* or absent, got {value!r}"):
        fb.Bert.from_pretrained(tmp_path)
    assert fb.Bert.from_pretrained(tmp_path, head=None).head is None
