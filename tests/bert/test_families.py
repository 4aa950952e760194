"""Every family with every head, against what transformers computed for tiny models."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import jax_fused_bert as fb
from support import families, models
from support.families import REAL, checkpoint
from support.models import relative_errors

pytestmark = pytest.mark.any_device

SEQUENCES = "sequence_classification"
CU_SEQLENS = np.cumsum([0, *REAL.sum(1)])


@pytest.fixture(autouse=True)
def _full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def assert_matches(actual, expected):
    assert actual.dtype == np.float32
    assert relative_errors(actual.ravel(), expected.ravel()) < 1e-5


@pytest.mark.parametrize(("model_type", "head"), families.CASES)
def test_the_padded_call_matches_transformers(tmp_path, model_type, head):
    recipe, expected = families.stored(model_type, head)
    model = fb.Bert.from_pretrained(families.write(tmp_path, recipe))
    out = jax.device_get(model(**families.batch(model_type)))
    assert (out.logits is None) == (head == "none")
    result = out.last_hidden_state if head == "none" else out.logits
    assert_matches(families.sample(result, head), expected)
    if head not in (SEQUENCES, families.CHOICES):
        assert_array_equal(result[~REAL], 0)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "mpnet", "electra", *families.ROTARY])
@pytest.mark.parametrize("head", [SEQUENCES, "token_classification"])
def test_the_packed_call_matches_transformers(tmp_path, model_type, head):
    recipe, expected = families.stored(model_type, head)
    model = fb.Bert.from_pretrained(families.write(tmp_path, recipe))
    batch = families.batch(model_type)
    del batch["attention_mask"]
    # Two groups with spare rows of garbage, which share offsets that have empty sequences.
    batch = {name: np.stack([np.append(x[REAL], [99] * 30)] * 2) for name, x in batch.items()}
    out = jax.device_get(model.packed(cu_seqlens=CU_SEQLENS[[0, 0, 1, 2, 3, 3]], **batch))
    assert_array_equal(out.last_hidden_state[:, REAL.sum() :], 0)
    if head == SEQUENCES:
        assert_matches(out.logits[1, 1:4], expected)
        assert_array_equal(out.logits[:, [0, 4]], 0)
    else:
        assert_matches(out.logits[1, : REAL.sum()][::-7], expected)
        assert_array_equal(out.logits[:, REAL.sum() :], 0)


def test_a_classifier_reads_the_first_real_token(tmp_path):
    recipe, expected = families.stored("roberta", SEQUENCES)
    model = fb.Bert.from_pretrained(families.write(tmp_path, recipe))
    batch = {name: np.roll(x[1:], 20, 1) for name, x in families.batch("roberta").items()}
    batch["attention_mask"][1] = 0
    logits = np.asarray(model(**batch).logits)
    assert_matches(logits[0], expected[1])
    assert_array_equal(logits[1], 0)
    whole = {name: x[:1] for name, x in families.batch("roberta").items()}
    assert_matches(np.asarray(model(**whole | {"attention_mask": None}).logits), expected[:1])


def test_roberta_counts_the_positions_of_hidden_tokens_but_not_of_padding_tokens(tmp_path):
    model = fb.Bert.from_pretrained(checkpoint(tmp_path, "roberta"))
    ids, mask = np.array([[5, 6, 1, 7, 8]]), np.array([[1, 0, 0, 1, 1]])
    expected = model(ids, mask, position_ids=np.array([2, 3, 1, 4, 5])).last_hidden_state
    assert_matches(np.asarray(model(ids, mask).last_hidden_state), np.asarray(expected))


@pytest.mark.parametrize("model_type", ["mpnet", "modernbert"])
def test_attention_by_distance_refuses_a_mask_with_holes(tmp_path, model_type):
    model = fb.Bert.from_pretrained(checkpoint(tmp_path, model_type))
    ids, mask = np.full((2, 4), 5), np.array([[0, 1, 1, 0], [1, 0, 1, 0]])
    with pytest.raises(ValueError, match="padding between real tokens, as in row 1"):
        model(ids, mask)
    states = np.asarray(jax.jit(fb.Bert.__call__)(model, ids, mask).last_hidden_state)
    assert_array_equal(np.isnan(states).any(-1), mask * [[0], [1]])


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_an_empty_batch_has_logits(tmp_path, shape):
    model = fb.Bert.from_pretrained(checkpoint(tmp_path, "roberta", SEQUENCES))
    assert_array_equal(model(np.zeros(shape, np.int32)).logits, np.zeros((shape[0], 3)))


def test_roberta_has_two_positions_fewer(tmp_path):
    model = fb.Bert.from_pretrained(checkpoint(tmp_path, "roberta"))
    assert np.isfinite(model(np.full((1, 158), 5)).last_hidden_state).all()
    with pytest.raises(ValueError, match=r"at most the 158 tokens .* got 159"):
        model(np.full((1, 159), 5))


@pytest.mark.parametrize("mode", [None, "int8", "fp8"])
def test_a_relative_bias_of_zero_gives_what_the_fused_layers_do(mode):
    config = dataclasses.replace(models.TINY, model_type="mpnet")
    mpnet = models.random_model(config, jnp.float16)
    tables = mpnet.embeddings
    ids = np.arange(2, 42).reshape(2, 20)

    def states(table):
        model = dataclasses.replace(mpnet, embeddings=tables._replace(relative_table=table))
        with jax.default_matmul_precision("default"):
            return (model.quantize(mode) if mode else model)(ids, ids < 35).last_hidden_state[0]

    fused = states(None)
    # Kernels that round differently flip some 8-bit values.
    assert relative_errors(states(0 * tables.relative_table), fused).max() < (
        0.03 if mode else 2e-3
    )
    assert relative_errors(states(20 * tables.relative_table), fused).mean() > 0.1


def test_the_head_can_be_left_out(tmp_path):
    model = fb.Bert.from_pretrained(checkpoint(tmp_path, "bert", "masked_lm"), head=None)
    assert (model.head, model.config.head) == (None, None)


def test_a_masked_lm_that_is_only_claimed_is_an_encoder(tmp_path):
    recipe, _ = families.stored("mpnet", "none")
    recipe["config"]["architectures"] = ["MPNetForMaskedLM"]
    assert fb.Bert.from_pretrained(families.write(tmp_path, recipe)).head is None
    with pytest.raises(ValueError, match=r"lm_head\.dense\.weight is missing"):
        fb.Bert.from_pretrained(tmp_path, head="masked_lm")


@pytest.mark.parametrize(
    ("head", "lost"), [("masked_lm", "cls.predictions.bias"), (SEQUENCES, "classifier.weight")]
)
def test_a_head_that_lacks_a_tensor(tmp_path, head, lost):
    recipe, _ = families.stored("bert", head)
    del recipe["shapes"][lost]
    with pytest.raises(ValueError, match=f"{lost} is missing. Pass key= for a new head"):
        fb.Bert.from_pretrained(families.write(tmp_path, recipe))


def test_an_unknown_architecture(tmp_path):
    recipe, _ = families.stored("bert", "none")
    recipe["config"]["architectures"] = ["BertLMHeadModel"]
    with pytest.raises(ValueError, match=r"got 'BertLMHeadModel'\. Pass head=None"):
        fb.Bert.from_pretrained(families.write(tmp_path, recipe))
    assert fb.Bert.from_pretrained(tmp_path, head=None).head is None


@pytest.mark.parametrize("start", ["none", SEQUENCES])
def test_a_new_head_keeps_the_pretrained_pooler(tmp_path, start):
    checkpoint(tmp_path, "bert", start)
    options = {"head": SEQUENCES, "id2label": ["a", "b"], "hidden_dropout_prob": 0}
    model = fb.Bert.from_pretrained(tmp_path, key=jax.random.key(0), **options)
    stored = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    pooler = next(x for name, x in stored.items() if name.endswith("pooler.dense.weight"))
    assert_array_equal(model.head.dense_weight, pooler.T)
    assert_array_equal(model.head.logits_bias, [0, 0])
    assert_allclose(np.std(model.head.logits_weight), 0.02, rtol=0.4)
    assert (model.config.id2label, model.config.hidden_dropout_prob) == (("a", "b"), 0)


def test_a_new_head_needs_a_key_and_a_kind(tmp_path):
    checkpoint(tmp_path, "roberta", "masked_lm")
    model = fb.Bert.from_pretrained(tmp_path, head=SEQUENCES, num_labels=5, key=jax.random.key(0))
    assert (model.head.dense_weight.shape, model.head.logits_weight.shape) == ((16, 16), (16, 5))
    with pytest.raises(ValueError, match=r"classifier\.dense\.weight is missing. Pass key="):
        fb.Bert.from_pretrained(tmp_path, head=SEQUENCES)
    with pytest.raises(ValueError, match="key is for a new head"):
        fb.Bert.from_pretrained(tmp_path, head=None, key=jax.random.key(0))
    with pytest.raises(TypeError, match="num_label"):
        fb.Bert.from_pretrained(tmp_path, num_label=3)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "albert"}, "model_type must be one of .* 'albert'"),
        ({"rope_theta": 1e4}, "bert has no option rope_theta"),
        ({"model_type": "qwen3", "head": "masked_lm"}, "head must be one of"),
        ({"model_type": "qwen3", "num_key_value_heads": 5}, "must divide num_attention_heads"),
        ({"model_type": "qwen3", "head_dim": 5}, "need heads of an even size, got 5"),
        ({"model_type": "gte", "rope_theta": 0}, "rope_theta must be"),
        ({"model_type": "modernbert", "layer_types": ["full_attention"]}, "list the 22 layers"),
        ({"model_type": "modernbert", "classifier_pooling": "late"}, "classifier_pooling must"),
        ({"head": "pooler"}, "head must be one of"),
        ({"num_labels": 3, "id2label": ["a"]}, "must name the 3 labels of num_labels, got 1"),
        ({"id2label": {1: "a", 2: "b"}}, "ids of id2label must count from 0"),
        ({"hidden_dropout_prob": 10}, "hidden_dropout_prob must be between 0 and 1"),
        ({"model_type": "roberta", "max_position_embeddings": 2}, "must exceed pad_token_id"),
    ],
)
def test_a_bad_config(fields, message):
    with pytest.raises(ValueError, match=message):
        fb.BertConfig(**fields)
