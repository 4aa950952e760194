"""Each field of config.json is honoured, refused or carried to the next save."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import jax_fused_bert as fb
from jax_fused_bert import _export
from support import families
from support.families import fields_in, variant

SEQUENCES = "sequence_classification"
KEY = jax.random.key(0)
IDS = np.array([[3, 1, 4, 5]])
OF_THE_HEAD = {
    "problem_type": "multi_label_classification",
    "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity",
}
UNUSED = OF_THE_HEAD | {"notes": {"größe": [1, None]}, "use_cache": False, "eos_token_id": 7}


def saved_fields(model, tmp_path):
    model.save_pretrained(tmp_path / "saved")
    return fields_in(tmp_path / "saved")


def optimizer_step(model):
    optimizer = optax.sgd(0.1)
    return optax.apply_updates(model, optimizer.update(model, optimizer.init(model))[0])


@pytest.mark.parametrize("model_type", families.MODEL_TYPES)
def test_every_field_survives_a_load_and_a_save(tmp_path, model_type):
    unread = {"type_vocab_size": 2, "pad_token_id": 0, "layer_norm_eps": 1e-7}
    before = fields_in(variant(tmp_path, model_type, SEQUENCES, **UNUSED, **unread))
    model = fb.Bert.from_pretrained(tmp_path)
    assert before.items() <= saved_fields(model, tmp_path).items()
    assert fb.Bert.from_pretrained(tmp_path / "saved").config == model.config


@pytest.mark.parametrize(
    "change",
    [jax.jit(lambda x: x), optimizer_step, lambda x: x.quantize("fp8")],
    ids=["jit", "optimizer", "quantize"],
)
def test_unused_fields_stay_with_their_own_model(tmp_path, change):
    for fields in ({}, UNUSED, UNUSED | {"notes": 2}):
        model = fb.Bert.from_pretrained(variant(tmp_path, "bert", SEQUENCES, **fields))
        assert fields.items() <= saved_fields(change(model), tmp_path).items()


def test_models_that_differ_in_boilerplate_meet_in_a_tree_map(tmp_path):
    first = fb.Bert.from_pretrained(variant(tmp_path, "bert"))
    fields = {"_name_or_path": "other", "transformers_version": "4.4.2", "notes": None}
    second = fb.Bert.from_pretrained(variant(tmp_path, "bert", **fields))
    assert len({first.config, second.config}) == 1
    assert not jax.tree.map(jnp.subtract, first, second).layers.up_weight.any()


def test_an_export_from_before_other_fields_takes_a_model_that_has_them(tmp_path, monkeypatch):
    model = fb.Bert.from_pretrained(variant(tmp_path, "bert", **UNUSED))
    exported = jax.export.export(jax.jit(lambda model: model.layers.up_bias))(model)
    assert_array_equal(
        jax.export.deserialize(exported.serialize()).call(model), model.layers.up_bias
    )
    fields = dataclasses.asdict(model.config)
    del fields["other_fields"]
    monkeypatch.setattr(_export.dataclasses, "asdict", lambda _: fields)
    assert_array_equal(
        jax.export.deserialize(exported.serialize()).call(model), model.layers.up_bias
    )


@pytest.mark.parametrize(
    ("options", "labels"),
    [({"num_labels": 1}, 1), ({"id2label": ["x", "y"]}, 2), ({"head": "question_answering"}, 2)],
)
def test_a_new_head_drops_what_described_the_old_one(tmp_path, options, labels):
    variant(tmp_path, "bert", SEQUENCES, label2id={"old": 0}, torch_dtype="float16", **UNUSED)
    fields = saved_fields(fb.Bert.from_pretrained(tmp_path, key=KEY, **options), tmp_path)
    assert not fields.keys() & OF_THE_HEAD.keys() and "old" not in fields.get("label2id", {})
    assert (fields["num_labels"], fields["torch_dtype"]) == (labels, "float32")
    assert fields["notes"] == UNUSED["notes"]


@pytest.mark.parametrize("options", [{}, {"num_labels": 3}, {"head": SEQUENCES}])
def test_a_key_draws_nothing_that_the_checkpoint_holds(tmp_path, options):
    variant(tmp_path, "roberta", SEQUENCES, id2label=dict(enumerate("abc")), **UNUSED)
    keyed = fb.Bert.from_pretrained(tmp_path, key=KEY, **options)
    jax.tree.map(assert_array_equal, keyed, fb.Bert.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("is_causal", True),
        ("add_cross_attention", True),
        ("pruned_heads", {"0": [1]}),
        ("per_layer_config", {"0": {"hidden_act": "relu"}}),
        ("quantization_config", {"quant_method": "fp8"}),
        ("configuration_files", ["config.4.0.0.json"]),
        ("attribute_map", {"hidden_act": "other"}),
        ("auto_map", {"AutoModel": "modeling.Other"}),
        ("relative_attention_num_buckets", 64),
        ("transformers_weights", "adapter_model.bin"),
    ],
)
def test_a_field_that_we_cannot_honour_is_refused(tmp_path, name, value):
    with pytest.raises(ValueError, match=name):
        fb.Bert.from_pretrained(variant(tmp_path, "mpnet", **{name: value}))


def test_fields_that_are_off_are_accepted(tmp_path):
    off = {"is_causal": False, "pruned_heads": {}, "auto_map": {"AutoTokenizer": ["a.B", None]}}
    model = fb.Bert.from_pretrained(variant(tmp_path, "bert", **off))
    assert off.items() <= json.loads(model.config.other_fields).items()


def test_distilbert_s_aliases_win_and_are_not_saved_stale(tmp_path):
    variant(tmp_path, "distilbert", n_heads=2, num_attention_heads=4)
    assert fb.Bert.from_pretrained(tmp_path).config.num_attention_heads == 4
    fields = saved_fields(fb.Bert.from_pretrained(tmp_path, num_attention_heads=1), tmp_path)
    assert fields["n_heads"] == 1 and "num_attention_heads" not in fields


@pytest.mark.parametrize("model_type", ["bert", "distilbert"])
def test_model_type_may_be_passed_instead(tmp_path, model_type):
    expected = fb.Bert.from_pretrained(variant(tmp_path, model_type, SEQUENCES))
    fields = fields_in(tmp_path)
    del fields["model_type"]
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert fb.Bert.from_pretrained(tmp_path, model_type=model_type).config == expected.config


@pytest.mark.parametrize(
    "fields",
    [
        {"id2label": {}, "label2id": {}, "num_labels": 3},
        {"id2label": {"1": "a", "2": "b", "3": "c"}, "label2id": {"a": 1, "b": 2, "c": 3}},
        {"id2label": {"0": "a"}, "num_labels": 3},
    ],
)
def test_labels_that_do_not_name_each_logit_give_no_names(tmp_path, fields):
    model = fb.Bert.from_pretrained(variant(tmp_path, "bert", SEQUENCES, **fields))
    assert (model.config.num_labels, model.config.id2label) == (3, None)
    expected = None if "num_labels" in fields else fields["id2label"]
    assert saved_fields(model, tmp_path).get("id2label") == expected
    renamed = dataclasses.replace(model.config, id2label=["x", "y", "z"])
    fields = saved_fields(dataclasses.replace(model, config=renamed), tmp_path)
    assert fields["label2id"] == {"x": 0, "y": 1, "z": 2}


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_without_a_padding_token_positions_count_from_0(tmp_path, model_type):
    model = fb.Bert.from_pretrained(variant(tmp_path, model_type, pad_token_id=-1))
    expected = model(IDS, position_ids=np.arange(4)).last_hidden_state
    assert_array_equal(model(IDS).last_hidden_state, expected)
    assert saved_fields(model, tmp_path)["pad_token_id"] == -1
