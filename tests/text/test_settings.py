"""What decides a TextEncoder's results: a checkpoint's files, its arguments and its attributes."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jax_fused_bert as fb
from jax_fused_bert.text import chunks
from support import models, text_model
from support.text_model import (
    MODEL,
    PROMPTS,
    SENTENCE_MODEL,
    TEXTS,
    assert_embeddings,
    classifier,
    modules,
    oracle,
    unit,
    with_dense,
)

pytestmark = pytest.mark.any_device


def changed(**fields):
    return models.random_model(dataclasses.replace(MODEL.config, **fields))


@pytest.mark.parametrize(
    "family", ["roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"]
)
def test_the_older_names_of_the_transformer_s_config(load, family):
    files = SENTENCE_MODEL | {f"sentence_{family}_config.json": {"max_seq_length": 9}}
    assert load(files | {"sentence_bert_config.json": {}}).max_seq_length == 9
    assert load(files | {"sentence_bert_config.json": {"max_seq_length": 7}}).max_seq_length == 7


@pytest.mark.parametrize("name", ["tokenizer_args", "processor_kwargs"])
def test_the_tokenizer_s_arguments_may_set_the_limit(load, name):
    harmless = {"model_args": {"trust_remote_code": True, "torch_dtype": "float16"}}
    fields = {"max_seq_length": 9, name: {"model_max_length": 6}, **harmless}
    assert load(SENTENCE_MODEL | {"sentence_bert_config.json": fields}).max_seq_length == 6


TRANSFORMER, WHOLE = "sentence_xlnet_config.json", "config_sentence_transformers.json"


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        (TRANSFORMER, {"tokenizer_args": {"do_lower_case": False}}, "do_lower_case=False in tok"),
        (TRANSFORMER, {"config_kwargs": {"num_hidden_layers": 0}}, "num_hidden_layers=0"),
        (TRANSFORMER, {"model_kwargs": {"variant": "fp16"}}, "variant='fp16'"),
        (TRANSFORMER, {"model_args": 1}, "must be an object"),
        (TRANSFORMER, {"processing_kwargs": {"text": {"max_length": 4}}}, "processing_kwargs="),
        (TRANSFORMER, {"query_length": 8}, f"query_length=8 in {TRANSFORMER}"),
        (TRANSFORMER, {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path="),
        (WHOLE, {"truncate_dim": 0}, "truncate_dim must be at least 1"),
        (WHOLE, {"truncate_dim": -3}, "truncate_dim must not be negative"),
        (WHOLE, {"prompts": ["a"]}, "must map names to strings"),
        (WHOLE, {"default_prompt_name": "title"}, "default_prompt_name must be one of"),
        ("1_Pooling/config.json", {"pooling_mode_attention": True}, "pooling_mode_attention="),
        ("modules.json", [x | {"name": "0"} for x in modules("Transformer", "Pooling")], "differ"),
        (
            "modules.json",
            [*modules("Transformer"), {"type": "sentence_transformers.Pooling", "path": "../a"}],
            "inside its folder",
        ),
    ],
)
def test_what_would_change_a_result_is_refused_by_name(load, name, contents, message):
    with pytest.raises(ValueError, match=message):
        load(SENTENCE_MODEL | {name: contents})


@pytest.mark.parametrize("files", [{}, SENTENCE_MODEL | {WHOLE: {"prompts": {"title": "a "}}}])
def test_the_standard_prompts_are_empty_unless_listed(load, files):
    encoder = load(files)
    for name in ("query", "document"):
        assert_embeddings(encoder.encode(TEXTS, prompt_name=name), oracle(TEXTS))


def test_the_default_prompt_of_a_sentence_encoder_is_not_for_predict(load):
    encoder = load(SENTENCE_MODEL | {WHOLE: PROMPTS}, classifier(3))
    assert_array_equal(encoder.predict(TEXTS), encoder.predict(TEXTS, prompt=""))


def test_the_limits_as_arguments_and_as_attributes(load):
    files = {"sentence_bert_config.json": {"max_seq_length": 12}, WHOLE: {"truncate_dim": 9}}
    encoder = load(SENTENCE_MODEL | files, max_seq_length=6, truncate_dim=5)
    assert_embeddings(encoder.encode(TEXTS), oracle(TEXTS, words=slice(4))[:, :5])
    encoder.max_seq_length, encoder.truncate_dim = 24, None
    assert_embeddings(encoder.encode(TEXTS), oracle(TEXTS))
    encoder.max_seq_length, encoder.truncate_dim = None, 100
    assert (encoder.max_seq_length, encoder.dimension) == (12, 64)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("max_seq_length", 25, ValueError),
        ("max_seq_length", 1, ValueError),
        ("max_seq_length", "8", TypeError),
        ("truncate_dim", 0, ValueError),
        ("model", "a-name", TypeError),
        ("dimension", 8, AttributeError),
        ("default_prompt_name", "query", AttributeError),
        ("max_length", 8, AttributeError),
    ],
)
def test_an_assignment_that_cannot_be_honoured(load, name, value, error):
    encoder = load({})
    with pytest.raises(error, match=f"{name}|length limit"):
        setattr(encoder, name, value)
    assert (encoder.max_seq_length, encoder.dimension) == (24, 64)


def test_the_limit_cannot_change_within_a_stream(load, monkeypatch):
    monkeypatch.setattr(chunks, "_TEXTS_PER_CHUNK", 1)
    encoder = load({})
    next(batches := encoder.encode_batches(TEXTS * 20))
    encoder.max_seq_length = 5
    with pytest.raises(RuntimeError, match="max_seq_length changed"):
        list(batches)


def test_a_model_with_fewer_positions_and_another_width(load, tmp_path):
    encoder, small = load({}), changed(max_position_embeddings=10, hidden_size=32)
    encoder.model = small
    assert (encoder.max_seq_length, encoder.dimension) == (10, 32)
    assert_embeddings(encoder.encode(TEXTS), load({}, small).encode(TEXTS))
    encoder.model = MODEL
    assert_embeddings(encoder.encode(TEXTS), oracle(TEXTS))
    dense = load(with_dense(tmp_path)[0])
    with pytest.raises(ValueError, match="hidden_size of 64, got 32"):
        dense.model = small
    assert dense.max_seq_length == 24


@pytest.mark.parametrize("files", [{}, SENTENCE_MODEL])
@pytest.mark.parametrize("head", ["token_classification", "question_answering", "masked_lm"])
def test_the_head_is_kept(load, files, head):
    encoder = load(files, model := changed(head=head))
    assert encoder.model.config.head == head
    assert_array_equal(encoder.model.head.logits_bias, model.head.logits_bias)


@pytest.mark.parametrize(
    ("files", "ending", "message"),
    [
        ({}, "ForTokenClassification", None),
        ({}, "ForSequenceClassification", "is missing"),
        ({}, "LMHeadModel", "BertLMHeadModel"),
        (SENTENCE_MODEL, "ForSequenceClassification", None),
        (SENTENCE_MODEL, "LMHeadModel", None),
    ],
)
def test_a_head_that_is_only_named(tmp_path, files, ending, message):
    text_model.write(tmp_path, files)
    models.write_checkpoint(tmp_path, MODEL, architectures=[f"Bert{ending}"])
    if message is None:
        assert fb.TextEncoder(tmp_path).model.head is None
    else:
        with pytest.raises(ValueError, match=message):
            fb.TextEncoder(tmp_path)


def test_a_call_says_why_its_head_did_not_load(tmp_path):
    text_model.write(tmp_path)
    models.write_checkpoint(tmp_path, MODEL, architectures=["BertForTokenClassification"])
    with pytest.raises(ValueError, match=r"got None\. .* classifier\.weight is missing"):
        fb.TextEncoder(tmp_path).entities("a")


def test_the_settings_come_with_the_tokenizer_unless_the_model_has_its_own(load, tmp_path):
    files, weight, bias = with_dense(tmp_path)
    encoder = load(files | {"sentence_bert_config.json": {"max_seq_length": 8}})
    encoder.model.save_pretrained(bare := tmp_path / "bare")
    expected = unit(np.tanh(oracle(TEXTS, words=slice(6)) @ weight.T + bias))
    assert_embeddings(fb.TextEncoder(bare, np.float32, tokenizer=tmp_path).encode(TEXTS), expected)
    own = fb.TextEncoder(text_model.write(bare, SENTENCE_MODEL), tokenizer=tmp_path)
    assert (own.max_seq_length, own.dimension) == (24, 64)
