"""Models for tests: real checkpoints, random ones, and a plain BERT to hold them to."""

import dataclasses
import json
import math
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import jax_fused_bert as fb

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BERT_BASE = "google-bert/bert-base-uncased"
GRANITE = "ibm-granite/granite-embedding-small-english-r2"
MODERNBERT = "answerdotai/ModernBERT-base"

# A folder of checkpoints to use in place of the Hub, each named as the last part of its name.
LOCAL_MODELS = "JAX_FUSED_BERT_TEST_MODELS"

TINY = fb.BertConfig(
    vocab_size=50,
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=128,
    max_position_embeddings=24,
)


def real_checkpoint(name, needs_float32=False):
    """What to load a real model from. Skips the test if a folder of models lacks it."""
    if not os.environ.get(LOCAL_MODELS):
        return name
    folder = Path(os.environ[LOCAL_MODELS], name.split("/")[-1])
    if not folder.is_dir():
        pytest.skip(f"{LOCAL_MODELS} is set, and {folder.name} is not in that folder")
    if needs_float32:
        with safetensors.safe_open(folder / "model.safetensors", "numpy") as file:
            names = file.keys()
            if {file.get_slice(name).get_dtype() for name in names} & {"F16", "BF16"}:
                pytest.skip(f"needs float32 weights, and the local {folder.name} has 16-bit ones")
    return folder


def stored(name, what):
    """The arrays that expected/generate.py stored for a real model."""
    with np.load(
        Path(__file__).parents[1] / "expected" / f"{name.split('/')[-1]}-{what}.npz"
    ) as file:
        return dict(file)


def random_model(config, dtype=np.float32, param_dtype=None):
    """A model in NumPy arrays whose attention is far from uniform, and whose vectors all matter.

    Its parameters have 8 significant bits, so it is the same model in every dtype.
    """
    rng = np.random.default_rng(0)

    def draw(path, leaf):
        name, noise = path[-1].name, rng.standard_normal(leaf.shape, np.float32)
        noise *= leaf.shape[-2] ** -0.5 if name.endswith("weight") else 0.25
        return (noise + name.endswith("gamma")).astype(jnp.bfloat16).astype(leaf.dtype)

    shapes = jax.eval_shape(
        lambda: fb.Bert.init(config, jax.random.key(0), dtype, param_dtype=param_dtype)
    )
    return jax.tree.map_with_path(draw, shapes)


_erf = np.vectorize(math.erf, otypes=[float])


def plain_bert(model, input_ids, position_ids, token_type_ids, xp=np, erf=_erf):
    """The states of one sequence, in NumPy or jax.numpy, by no code of the package."""
    config, tables = model.config, model.embeddings
    heads = config.num_attention_heads

    def norm(x, gamma, beta):
        x = x - x.mean(-1, keepdims=True)
        return x / xp.sqrt((x * x).mean(-1, keepdims=True) + config.layer_norm_eps) * gamma + beta

    x = tables.word_table[input_ids] + tables.position_table[position_ids]
    x = norm(x + tables.type_table[token_type_ids], tables.gamma, tables.beta)
    for index in range(config.num_hidden_layers):
        p = model.layers._make(array[index] for array in model.layers)
        qkv = (x @ p.qkv_weight + p.qkv_bias).reshape(len(x), 3, heads, -1)
        query, key, value = qkv.transpose(1, 2, 0, 3)
        scores = query @ key.swapaxes(1, 2) / math.sqrt(query.shape[-1])
        weights = xp.exp(scores - scores.max(-1, keepdims=True))
        context = weights / weights.sum(-1, keepdims=True) @ value
        x = x + context.swapaxes(0, 1).reshape(x.shape) @ p.out_weight + p.out_bias
        x = norm(x, p.attention_gamma, p.attention_beta)
        inner = x @ p.up_weight + p.up_bias
        inner = inner / 2 * (1 + erf(inner / math.sqrt(2)))
        x = norm(x + inner @ p.down_weight + p.down_bias, p.output_gamma, p.output_beta)
    return x


def in_float64(tree):
    return jax.tree.map(lambda x: np.asarray(x).astype(np.float64), tree)


def relative_errors(actual, expected):
    """The relative norm of each row's error."""
    actual, expected = in_float64((actual, expected))
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def hugging_face_tensors(model):
    """A model's parameters as transformers' BertModel names and stores them."""
    tables = model.embeddings
    tensors = {
        "embeddings.word_embeddings.weight": tables.word_table,
        "embeddings.position_embeddings.weight": tables.position_table,
        "embeddings.token_type_embeddings.weight": tables.type_table,
        "embeddings.LayerNorm.weight": tables.gamma,
        "embeddings.LayerNorm.bias": tables.beta,
    }
    for index in range(model.config.num_hidden_layers):
        p = model.layers._make(array[index] for array in model.layers)
        query, key, value = zip(np.split(p.qkv_weight, 3, 1), np.split(p.qkv_bias, 3), strict=True)
        modules = {
            "attention.self.query": query,
            "attention.self.key": key,
            "attention.self.value": value,
            "attention.output.dense": (p.out_weight, p.out_bias),
            "attention.output.LayerNorm": (p.attention_gamma, p.attention_beta),
            "intermediate.dense": (p.up_weight, p.up_bias),
            "output.dense": (p.down_weight, p.down_bias),
            "output.LayerNorm": (p.output_gamma, p.output_beta),
        }
        for module, (weight, bias) in modules.items():
            tensors[f"encoder.layer.{index}.{module}.weight"] = np.ascontiguousarray(weight.T)
            tensors[f"encoder.layer.{index}.{module}.bias"] = bias
    return tensors


def write_json(path, contents):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(contents))


def write_checkpoint(folder, model, tensors=None, **config):
    """Saves a model as transformers would, but for any other tensors or fields given."""
    fields = {"model_type": "bert", **dataclasses.asdict(model.config), **config}
    write_json(folder / "config.json", fields)
    safetensors.numpy.save_file(
        tensors or hugging_face_tensors(model), folder / "model.safetensors"
    )
    return folder
