"""TextEncoder.save_pretrained, in place, in a new folder and over another encoder."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import jax_fused_bert as fb
from support import models, text_model
from support.text_model import (
    MODEL,
    PROMPTS,
    SENTENCE_MODEL,
    TEXTS,
    classifier,
    modules,
    with_dense,
)

WHOLE, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"


def read(path):
    return json.loads(path.read_bytes())


def contents(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


@pytest.mark.parametrize("target", [".", "new/folder"])
def test_the_same_encoder_comes_back(load, tmp_path, target):
    files = with_dense(tmp_path)[0] | {
        WHOLE: PROMPTS | {"similarity_fn_name": "dot", "note": "é \ud83d"},
        "sentence_roberta_config.json": {
            "do_lower_case": True,
            "tokenizer_args": {"model_max_length": 20},
        },
        "1_Pooling/config.json": {"pooling_mode": "max", "include_prompt": False},
    }
    files["modules.json"][2]["kwargs"] = ["task"]
    encoder, folder = load(files, max_seq_length=12, truncate_dim=5), tmp_path / target
    encoder.save_pretrained(folder)
    loaded = fb.TextEncoder(folder)
    for options in ({}, {"prompt_name": "document"}):
        assert_array_equal(loaded.encode(TEXTS, **options), encoder.encode(TEXTS, **options))
    assert read(folder / WHOLE).items() >= files[WHOLE].items()
    assert read(folder / "modules.json")[2]["kwargs"] == ["task"]
    assert [path.name for path in folder.glob("sentence_*")] == [TRANSFORMER]
    loaded.truncate_dim = None
    loaded.save_pretrained(folder)
    assert fb.TextEncoder(folder).dimension == 8


def test_a_tokenizer_from_elsewhere_keeps_its_rules(tmp_path):
    """Its class follows from the config.json beside it, which is not the one that is saved."""
    other = text_model.write(tmp_path / "other", SENTENCE_MODEL)
    (other / "tokenizer_config.json").unlink()
    config = dataclasses.replace(MODEL.config, model_type="roberta")
    models.random_model(config).save_pretrained(folder := tmp_path / "model")
    encoder = fb.TextEncoder(folder, tokenizer=other)
    encoder.save_pretrained(folder)
    np.testing.assert_equal(fb.TextEncoder(folder).tokenize(TEXTS), encoder.tokenize(TEXTS))


def test_nothing_of_an_earlier_encoder_is_left(load, tmp_path):
    load({}).save_pretrained(fresh := tmp_path / "fresh")
    (used := tmp_path / "used").mkdir()
    files = {"added_tokens.json": {"a b": 12}, "sentence_xlnet_config.json": {}, WHOLE: PROMPTS}
    text_model.write(used, with_dense(used)[0] | files)
    (used / "README.md").write_bytes(b"Mine")
    fb.TextEncoder(fresh).save_pretrained(used)
    assert contents(used) == contents(fresh) | {"README.md": b"Mine"}
    assert not (used / "2_Dense").exists()


def test_an_earlier_module_outside_the_folder_stays(load, tmp_path):
    models.write_json(outside := tmp_path / "outside" / "config.json", {})
    listed = [*modules("Transformer"), {"path": "../outside"}, {"path": "link"}, {"path": ""}, 7]
    models.write_json(tmp_path / "new" / "modules.json", listed)
    (tmp_path / "new" / "link").symlink_to(outside.parent)
    load({}).save_pretrained(tmp_path / "new")
    assert outside.exists()
    assert fb.TextEncoder(tmp_path / "new").dimension == 64


@pytest.mark.parametrize(
    ("files", "kind"), [({}, "CrossEncoder"), (SENTENCE_MODEL, "SentenceTransformer")]
)
def test_a_classifier_keeps_its_head_and_limit(load, tmp_path, files, kind):
    encoder, pairs = load(files, max_seq_length=9), [(text, "a b") for text in TEXTS]
    encoder.model = classifier(1)
    encoder.save_pretrained(tmp_path)
    assert_array_equal(fb.TextEncoder(tmp_path).predict(pairs), encoder.predict(pairs))
    assert read(tmp_path / WHOLE)["model_type"] == kind
    assert read(tmp_path / "tokenizer_config.json")["model_max_length"] == 9


def test_a_reranker_whose_model_was_replaced_by_an_encoder(load, tmp_path):
    files = {
        "modules.json": modules("Transformer"),
        TRANSFORMER: {"transformer_task": "sequence-classification"},
        WHOLE: PROMPTS | {"model_type": "CrossEncoder"},
    }
    encoder = load(files, classifier(1))
    encoder.model = models.random_model(dataclasses.replace(MODEL.config, hidden_size=32))
    encoder.save_pretrained(folder := tmp_path / "new")
    assert_array_equal(fb.TextEncoder(folder).encode(TEXTS), encoder.encode(TEXTS))
    assert read(folder / "1_Pooling/config.json")["word_embedding_dimension"] == 32


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("target", ["source", "new", "moved"])
def test_weights_held_in_16_bits_keep_their_digits(tmp_path, monkeypatch, dtype, target):
    precise = jax.tree.map(lambda x: x * np.float32(1.0001), MODEL)
    source = text_model.write(tmp_path / "source", model=precise)
    expected = safetensors.numpy.load_file(source / "model.safetensors")
    monkeypatch.chdir(tmp_path)
    encoder = fb.TextEncoder("source", dtype)
    monkeypatch.chdir(tmp_path.parent)
    tables = encoder.model.embeddings
    tables = tables._replace(word_table=tables.word_table.at[4, 0].set(3))
    encoder.model = dataclasses.replace(encoder.model, embeddings=tables)
    expected["embeddings.word_embeddings.weight"][4, 0] = 3
    if target == "moved":
        source.rename(tmp_path / target)
    encoder.save_pretrained(tmp_path / target)
    saved = safetensors.numpy.load_file(tmp_path / target / "model.safetensors")
    assert saved.keys() == expected.keys()
    for name, tensor in saved.items():
        assert_array_equal(tensor, expected[name], name, strict=True)


def test_an_encoder_outlives_its_folder(tmp_path):
    (source := tmp_path / "source").mkdir()
    encoder = fb.TextEncoder(text_model.write(source, with_dense(source)[0]), jnp.float16)
    shutil.rmtree(source)
    encoder.save_pretrained(tmp_path / "new")
    loaded = fb.TextEncoder(tmp_path / "new", jnp.float16)
    assert_array_equal(loaded.encode(TEXTS), encoder.encode(TEXTS))


def test_a_quantised_encoder_never_replaces_its_original(load, tmp_path):
    encoder = load(SENTENCE_MODEL, quantize="int8")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="another folder"):
        encoder.save_pretrained(tmp_path)
    assert contents(tmp_path) == before
    encoder.save_pretrained(tmp_path / "new")
    assert_array_equal(fb.TextEncoder(tmp_path / "new").encode(TEXTS), encoder.encode(TEXTS))


def qwen3(head):
    fields = {"model_type": "qwen3", "head": head, "num_hidden_layers": 1, "vocab_size": 12}
    sizes = {"hidden_size": 16, "num_attention_heads": 1, "head_dim": 16, "intermediate_size": 16}
    return models.random_model(fb.BertConfig(**fields | sizes, max_position_embeddings=24))


def test_the_default_pooling_is_that_of_the_model_s_checkpoint(tmp_path):
    causal, bare = (text_model.write(tmp_path / str(x), {}, qwen3(x)) for x in ("causal_lm", None))

    def pooling(encoder):
        encoder.save_pretrained(tmp_path / "saved")
        return fb.TextEncoder(tmp_path / "saved")._pooler.modes

    assert pooling(fb.TextEncoder(bare, tokenizer=causal)) == ("mean",)
    encoder = fb.TextEncoder(causal, tokenizer=bare)
    assert pooling(encoder) == ("lasttoken",)
    encoder.model = qwen3("sequence_classification")
    assert pooling(encoder) == ("lasttoken",)


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_chat_template_is_refused_or_ignored_and_is_saved(load, tmp_path, name):
    files, saved = {name: {"chat_template": "{{ messages[0].content }}"}}, tmp_path / "saved"
    with pytest.raises(ValueError, match=r"chat template.* Pass ignore_chat_template=True"):
        load(files, classifier(1))
    encoder = fb.TextEncoder(tmp_path, jnp.float32, ignore_chat_template=True)
    encoder.save_pretrained(saved)
    assert read(saved / name).items() >= files[name].items()
    reranker = fb.TextEncoder(saved, jnp.float32)
    assert_array_equal(reranker.predict("a"), encoder.predict("a"))
    with pytest.raises(ValueError, match="a SentenceTransformer would put each text into"):
        reranker.encode("a")
    fb.TextEncoder(text_model.write(tmp_path / "other")).save_pretrained(saved)
    assert not any(b"chat_template" in x for x in contents(saved).values())


@pytest.mark.parametrize(("stated", "limit"), [(40, 40), (10**30, 24)])
def test_rotary_positions_count_on_to_the_stated_limit(load, tmp_path, stated, limit):
    encoder = load(SENTENCE_MODEL | {TRANSFORMER: {"max_seq_length": stated}}, model := qwen3(None))
    ids = encoder.tokenize("a b c " * 20)["input_ids"]
    assert ids.shape == (1, limit)
    config = dataclasses.replace(model.config, max_position_embeddings=64)
    states = dataclasses.replace(model, config=config)(ids).last_hidden_state
    text_model.assert_embeddings(encoder.encode(["a b c " * 20]), states.mean(1))
    encoder.save_pretrained(tmp_path)
    assert read(tmp_path / TRANSFORMER)["max_seq_length"] == limit
