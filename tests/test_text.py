"""TextEncoder: a real model against sentence-transformers, and the rest on a tiny one."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from models import relative_errors, write_json
from numpy.testing import assert_array_equal

import jax_fused_bert as fb
from jax_fused_bert.text import batching
from jax_fused_bert.text import encoder as encoder_module
from jax_fused_bert.text import pooling as pooling_module
from jax_fused_bert.text.tokenizer import Tokens

MODEL = models.random_model(dataclasses.replace(models.TINY, num_hidden_layers=1))
VOCABULARY = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefgh"])}
TEXTS = ["a b c", "", "h", "a b c d e f g h " * 4, "B a"]

# It comes with padding and truncation that must not be obeyed.
TOKENIZER = {
    "version": "1.0",
    "truncation": {"max_length": 4, "direction": "Right", "strategy": "LongestFirst", "stride": 0},
    "padding": {
        "strategy": {"Fixed": 16},
        "direction": "Right",
        "pad_to_multiple_of": None,
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "[PAD]",
    },
    "added_tokens": [],
    "normalizer": None,
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
    "decoder": None,
    "model": {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": VOCABULARY,
    },
}

POOLING = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(0),
    "mean": lambda states: states.mean(0),
    "sqrt": lambda states: states.sum(0) / np.sqrt(len(states)),
}


def modules(*kinds):
    return [
        {"path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]


SENTENCE_MODEL = {
    "modules.json": modules("Transformer", "Pooling"),
    "1_Pooling/config.json": {"pooling_mode": "mean"},
}


@pytest.fixture
def load(tmp_path):
    """Makes a float32 encoder of the tiny model and any more JSON files."""

    def load(files):
        models.write_checkpoint(tmp_path, MODEL)
        for name, contents in {"tokenizer.json": TOKENIZER, **files}.items():
            write_json(tmp_path / name, contents)
        return fb.TextEncoder(tmp_path, jnp.float32)

    with jax.default_matmul_precision("highest"):
        yield load


def oracle(texts, modes=("mean",), words=slice(22)):
    model, rows = models.in_float64(MODEL), []
    for text in texts:
        ids = np.array([2, *(VOCABULARY.get(word, 1) for word in text.split()[words]), 3])
        states = models.plain_bert(model, ids, np.arange(len(ids)), 0)
        rows.append(np.concatenate([POOLING[mode](states) for mode in modes]))
    return np.array(rows)


def assert_embeddings(actual, expected):
    assert isinstance(actual, np.ndarray)
    assert actual.dtype == np.float32
    assert relative_errors(actual, expected).max() < 1e-5


@pytest.fixture(scope="module")
def minilm():
    return fb.TextEncoder(models.real_checkpoint(models.MINILM))


def test_minilm_matches_sentence_transformers(minilm):
    stored = models.stored(models.MINILM, "embeddings")
    embeddings = minilm.encode(stored["texts"].tolist())
    assert embeddings.dtype == np.float32
    assert minilm.max_seq_length == 256
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, rtol=1e-6)
    assert (embeddings * stored["embeddings"]).sum(1).min() >= 0.9999


def test_minilm_gives_the_same_bits_every_time(minilm):
    texts = [text for text in models.stored(models.MINILM, "embeddings")["texts"] if len(text) < 70]
    assert_array_equal(minilm.encode(texts), minilm.encode(texts))


def test_minilm_runs_kernels_in_float16_on_a_gpu_and_else_the_reference(minilm):
    on_gpu = jax.default_backend() == "gpu"
    assert minilm.model.dtype == (jnp.float16 if on_gpu else jnp.float32)
    for texts in ("one text", ["many texts"] * 2000):
        used = minilm.kernels_used(texts)
        assert used.keys() == {"embedding_layer_norm", "encoder_layer"}
        assert all(("reference" not in kernels) == on_gpu for kernels in used.values()), used


def test_a_plain_checkpoint_gets_mean_pooling_up_to_its_last_position(load):
    encoder = load({"tokenizer_config.json": {"model_max_length": 10**30}})
    assert_embeddings(encoder.encode(TEXTS), oracle(TEXTS))


def test_one_string_no_strings_and_an_iterator(load):
    encoder = load({})
    assert_embeddings(encoder.encode("a b"), oracle(["a b"])[0])
    assert_array_equal(encoder.encode([]), np.empty((0, 64), np.float32), strict=True)
    assert_embeddings(encoder.encode(iter(TEXTS)), oracle(TEXTS))


@pytest.mark.parametrize(
    ("pooling", "modes"),
    [
        ({"pooling_mode": "cls"}, ["cls"]),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, ["cls"]),
        ({"pooling_mode": ["mean_sqrt_len_tokens", "max"]}, ["sqrt", "max"]),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, ["max", "mean"]),
    ],
)
def test_pooling_in_both_formats(load, pooling, modes):
    encoder = load(SENTENCE_MODEL | {"1_Pooling/config.json": pooling})
    assert encoder.dimension == 64 * len(modes)
    assert_embeddings(encoder.encode(TEXTS), oracle(TEXTS, modes))


def test_one_text_s_nan_stays_out_of_the_others_means():
    states = np.arange(6, dtype=np.float16)[:, None]
    states[2] = np.inf
    means = pooling_module.pool(states, np.array([0, 2, 4, 6]), ["mean"], normalize=False)
    assert_array_equal(means[:, 0], [0.5, np.nan, 4.5])


def test_the_newer_files_with_normalisation(load):
    stack = modules("Transformer", "Pooling", "Normalize")
    stack[2]["type"] = "sentence_transformers.base.modules.normalize.Normalize"
    files = {
        "modules.json": stack,
        "sentence_bert_config.json": {"transformer_task": "feature-extraction"},
        "config_sentence_transformers.json": {"default_prompt_name": "x", "prompts": {"x": ""}},
        "tokenizer_config.json": {"model_max_length": 7, "truncation_side": "left"},
    }
    expected = oracle(TEXTS, words=slice(-5, None))
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    assert_embeddings(load(SENTENCE_MODEL | files).encode(TEXTS), expected)


def test_the_sentence_config_overrides_the_tokenizer_s(load):
    files = {
        "sentence_bert_config.json": {"max_seq_length": 12, "do_lower_case": True},
        "tokenizer_config.json": {"model_max_length": 7},
    }
    expected = oracle([text.lower() for text in TEXTS], words=slice(10))
    assert_embeddings(load(SENTENCE_MODEL | files).encode(TEXTS), expected)


def test_order_is_kept_across_batches_and_chunks(load, monkeypatch):
    monkeypatch.setattr(encoder_module, "_TEXTS_PER_CHUNK", 400)
    monkeypatch.setattr(encoder_module, "_BATCHES_IN_FLIGHT", 2)
    distinct = [" ".join("abcdefgh"[(i * j) % 8] for j in range(i)) for i in range(30)]
    order = np.random.default_rng(0).integers(0, 30, 1200)
    embeddings = load({}).encode([distinct[i] for i in order])
    assert_embeddings(embeddings, oracle(distinct)[order])


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("longest", [1, 40, 512, 20000])
def test_batches_hold_every_text_in_few_shapes(on_gpu, longest):
    lengths = np.append(np.random.default_rng(0).integers(0, min(longest, 600) + 1, 3000), longest)
    tokens = Tokens(np.arange(lengths.sum(), dtype=np.int32), np.cumsum([0, *lengths]))
    capacities = batching.capacities(on_gpu, longest)
    batches = list(batching.batches(tokens, capacities))
    assert len(capacities) <= 3
    assert {(len(ids), len(offsets) - 1) for (ids, offsets), _ in batches} <= set(capacities)
    assert_array_equal(np.concatenate([ids[: cu[-1]] for (ids, cu), _ in batches]), tokens[0])
    assert_array_equal(np.concatenate([np.diff(cu)[:n] for (_, cu), n in batches]), lengths)
    for ((_, offsets), count), ((_, following), _) in itertools.pairwise(batches):
        assert count == capacities[-1].texts or offsets[-1] + following[1] > capacities[-1].tokens


def test_only_long_work_shows_a_progress_bar(load, capsys, monkeypatch):
    encoder = load({})
    encoder.encode(TEXTS, show_progress_bar=False)  # Compiling may count as long work.
    encoder.encode(TEXTS)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(encoder_module, "_SECONDS_BEFORE_PROGRESS_BAR", 0)
    encoder.encode(TEXTS, show_progress_bar=False)
    assert capsys.readouterr().err == ""
    encoder.encode(TEXTS)
    assert "5/5" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("modules.json", modules("Transformer", "Pooling", "Dense"), "the modules .*'Dense'"),
        ("modules.json", modules("Transformer"), r"the modules \['Transformer'\]"),
        ("modules.json", [*modules("Transformer"), {"type": "my.Pooling"}], "'my.Pooling'"),
        ("1_Pooling/config.json", {"pooling_mode": "lasttoken"}, "pooling mode .* 'lasttoken'"),
        ("1_Pooling/config.json", {"pooling_mode_weightedmean_tokens": True}, "'weightedmean'"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "'fill-mask'"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"truncate_dim": 8}, "truncate_dim"),
        (
            "config_sentence_transformers.json",
            {"default_prompt_name": "query", "prompts": {"query": "query: "}},
            "the default prompt 'query'",
        ),
    ],
)
def test_what_is_not_supported_is_named(load, name, contents, message):
    with pytest.raises(ValueError, match=message):
        load(SENTENCE_MODEL | {name: contents})


def test_a_missing_tokenizer(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no tokenizer\.json"):
        fb.TextEncoder(models.write_checkpoint(tmp_path, MODEL))


def test_a_tokenizer_that_outgrows_its_model(load):
    words = VOCABULARY | {f"w{i}": i for i in range(len(VOCABULARY), 51)}
    encoder = load({"tokenizer.json": TOKENIZER | {"model": TOKENIZER["model"] | {"vocab": words}}})
    with pytest.raises(ValueError, match=r"gave the id 50, .* vocab_size is 50"):
        encoder.encode("w50")


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (None, "texts must be a string or an iterable of strings, got NoneType"),
        (["a", b"b"], r"texts\[1\] must be a string, got bytes"),
        ([("a", "b")], r"texts\[0\] must be a string, got tuple"),
    ],
)
def test_what_is_not_text(load, texts, message):
    with pytest.raises(TypeError, match=message):
        load({}).encode(texts)
