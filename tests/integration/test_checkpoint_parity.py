"""Unusual checkpoints, and saves over them, beside transformers: `make parity`."""

import importlib

import jax
import numpy as np
import pytest

import jax_fused_bert as fb
from support import families
from support.families import shard, variant
from support.models import relative_errors

pytestmark = pytest.mark.parity

IDS = np.array([[3, 1, 4, 5, 9]])
OLD = {"rope_parameters": None, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}


def theirs(folder, kind=""):
    """What transformers computes, having found every tensor that it needs."""
    transformers, torch = map(importlib.import_module, ("transformers", "torch"))
    auto = getattr(transformers, f"AutoModel{kind}")
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model(torch.tensor(IDS))[0].detach().numpy()


def assert_agree(model, folder, kind=""):
    with jax.default_matmul_precision("highest"):
        out = model(IDS)
    ours = out.logits if kind else out.last_hidden_state
    assert relative_errors(ours, theirs(folder, kind)).max() < 1e-4


@pytest.mark.parametrize("model_type", families.MODEL_TYPES)
@pytest.mark.parametrize("held", ["different", "decoder"])
def test_tied_tensors(tmp_path, model_type, held):
    def tensors(stored):
        dropped = ("word_embeddings.weight", "lm_head.bias", "predictions.bias")
        return {k: x for k, x in stored.items() if held == "different" or not k.endswith(dropped)}

    variant(tmp_path, model_type, "untied_masked_lm", tensors, tie_word_embeddings=True)
    model = fb.Bert.from_pretrained(tmp_path)
    assert_agree(model, tmp_path, "ForMaskedLM")
    model = jax.tree.map(lambda x: 1.1 * x, model)
    model.save_pretrained(tmp_path)
    assert_agree(model, tmp_path, "ForMaskedLM")


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("distilbert", {"n_heads": 2, "num_attention_heads": 4}),
        ("distilbert", {"hidden_act": "relu", "layer_norm_eps": 0.5}),
        ("roberta", {"pad_token_id": -1}),
        ("mpnet", {"pad_token_id": 0}),
        ("bert", {"id2label": {"1": "a", "2": "b", "3": "c"}, "pad_token_id": -1}),
        ("bert", {"id2label": {"0": "a"}, "num_labels": 3}),
        ("modernbert", {"global_rope_theta": 3.0, "hidden_act": "relu"}),
        ("modernbert", OLD | {"global_rope_theta": 3.0, "local_rope_theta": 2.0}),
        ("modernbert", OLD | {"layer_types": None, "global_attn_every_n_layers": 2}),
        ("modernbert", {"sliding_window": 1, "pad_token_id": None}),
        ("nomic_bert", {"rope_theta": 3.0}),
        ("gte", OLD | {"rope_theta": 3.0}),
        ("eurobert", OLD | {"rope_theta": 3.0, "classifier_pooling": "bos"}),
        ("qwen3", {"rope_scaling": OLD["rope_scaling"], "pad_token_id": None}),
    ],
)
def test_fields(tmp_path, model_type, fields):
    variant(tmp_path, model_type, "sequence_classification", **fields)
    model = fb.Bert.from_pretrained(tmp_path)
    assert_agree(model, tmp_path, "ForSequenceClassification")
    model.save_pretrained(tmp_path)
    assert_agree(model, tmp_path, "ForSequenceClassification")


@pytest.mark.parametrize("model_type", [*families.MODEL_TYPES, "electra", *families.ROTARY])
def test_a_head_that_was_left_out_works_after_a_save_in_place(tmp_path, model_type):
    shard(variant(tmp_path, model_type, "sequence_classification"))
    whole = fb.Bert.from_pretrained(tmp_path)
    fb.Bert.from_pretrained(tmp_path, head=None).save_pretrained(tmp_path)
    assert_agree(whole, tmp_path, "ForSequenceClassification")


def test_a_bare_encoder_keeps_its_pooler(tmp_path):
    model = fb.Bert.from_pretrained(variant(tmp_path, "bert"))
    model.save_pretrained(tmp_path)
    assert_agree(model, tmp_path)
