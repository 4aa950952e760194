"""A tiny model with a tokenizer, and its embeddings in plain NumPy."""

import dataclasses
import re

import numpy as np
import safetensors.numpy

from support import harness, models
from support.models import relative_errors, write_json

MODEL = models.random_model(dataclasses.replace(models.TINY, num_hidden_layers=1))
VOCABULARY = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefgh"])}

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
    "last": lambda states: states[-1],
    "weighted": lambda states: np.average(states, 0, np.arange(len(states)) + 1),
    "max": lambda states: states.max(0),
    "mean": lambda states: states.mean(0),
    "sqrt": lambda states: states.sum(0) / np.sqrt(len(states)),
}


def oracle(texts, modes=("mean",), words=slice(22), skipped=0):
    model, rows = models.in_float64(MODEL), []
    for text in texts:
        ids = np.array([2, *(VOCABULARY.get(word, 1) for word in text.split()[words]), 3])
        states = models.plain_bert(model, ids, np.arange(len(ids)), 0)
        rows.append(np.concatenate([POOLING[mode](states[skipped:]) for mode in modes]))
    return np.array(rows)


def assert_embeddings(actual, expected):
    assert isinstance(actual, np.ndarray)
    assert actual.dtype == np.float32
    assert relative_errors(actual, expected).max() < 1e-5


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def write(folder, files=(), model=MODEL):
    """Saves the model, its tokenizer and any more JSON files."""
    model.save_pretrained(folder)
    files = {"tokenizer.json": TOKENIZER, **dict(files)}
    # The generic class runs tokenizer.json as it is, where BERT's would lower the case.
    generic = {"tokenizer_class": "PreTrainedTokenizerFast"}
    files["tokenizer_config.json"] = generic | files.get("tokenizer_config.json", {})
    for name, contents in files.items():
        write_json(folder / name, contents)
    return folder


TEXTS = ["a b c", "", "h", "a b c d e f g h " * 4, "B a"]


def modules(*kinds):
    return [
        {"path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]


SENTENCE_MODEL = {
    "modules.json": modules("Transformer", "Pooling"),
    "1_Pooling/config.json": {"pooling_mode": "mean"},
}


def with_dense(folder, **settings):
    """The files of a model whose modules end in Dense and Normalize, and the Dense's arrays."""
    weight, bias = harness.normal(0, (8, 64), "f4", 0.1), harness.normal(1, 8, "f4")
    (folder / "2_Dense").mkdir()
    tensors = {"linear.weight": weight, "linear.bias": bias}
    safetensors.numpy.save_file(tensors, folder / "2_Dense" / "model.safetensors")
    files = {
        "modules.json": modules("Transformer", "Pooling", "Dense", "Normalize"),
        "2_Dense/config.json": {"in_features": 64, "out_features": 8, **settings},
    }
    return SENTENCE_MODEL | files, weight, bias


PROMPTS = {"default_prompt_name": "query", "prompts": {"query": "g h ", "document": "f "}}


def classifier(labels):
    fields = {"head": "sequence_classification", "num_labels": labels}
    return models.random_model(dataclasses.replace(MODEL.config, **fields))


def with_head(head, labels):
    fields = {"head": head, "id2label": labels, "num_labels": len(labels)}
    return models.random_model(dataclasses.replace(MODEL.config, **fields))


def untrained(folder, texts):
    """A tiny model that has a token for each word of these texts, and learns them in seconds."""
    words = sorted(set(re.findall(r"[a-z0-9]+|\S", " ".join(texts).lower())))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    sizes = {"vocab_size": len(words), "hidden_size": 32, "intermediate_size": 32}
    config = dataclasses.replace(MODEL.config, **sizes, attention_probs_dropout_prob=0)
    model = models.random_model(config)
    # Small tables change quickly beside the optimizer's steps.
    for table in model.embeddings[:3]:
        table /= 16
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words), "utf-8")
    return folder
