"""Bert.from_pretrained, on checkpoints that the tests write."""

import os
import sys
from unittest import mock

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import errors

import jax_fused_bert as fb
from support import models
from support.models import TINY, write_checkpoint, write_json

MODEL = models.random_model(TINY)
TENSORS = models.hugging_face_tensors(MODEL)
UP = "encoder.layer.1.intermediate.dense.weight"


def assert_loads(source, dtype=np.float32, **kwargs):
    loaded = fb.Bert.from_pretrained(source, **kwargs)
    assert loaded.config == TINY
    for got, wanted in zip(jax.tree.leaves(loaded), jax.tree.leaves(MODEL), strict=True):
        assert isinstance(got, jax.Array)
        np.testing.assert_array_equal(got, wanted.astype(dtype), strict=True)
    return loaded


@pytest.mark.any_device
def test_a_bare_encoder_from_a_path_or_a_string(tmp_path):
    write_checkpoint(tmp_path, MODEL, architectures=["BertModel"], hidden_dropout_prob=0.1)
    assert assert_loads(tmp_path).dtype == np.float32
    assert_loads(str(tmp_path))


def test_the_prefix_the_old_spelling_and_unused_tensors(tmp_path):
    tensors = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for name, x in TENSORS.items()
    }
    tensors["bert.embeddings.position_ids"] = np.arange(24)
    tensors["cls.predictions.bias"] = np.zeros(50, np.float32)
    assert_loads(write_checkpoint(tmp_path, MODEL, tensors))


@pytest.mark.parametrize("stored", [jnp.bfloat16, np.float64])
@pytest.mark.any_device
def test_other_stored_dtypes(tmp_path, stored):
    tensors = {name: x.astype(stored) for name, x in TENSORS.items()}
    assert_loads(write_checkpoint(tmp_path, MODEL, tensors))


@pytest.mark.any_device
def test_dtype_and_param_dtype(tmp_path):
    write_checkpoint(tmp_path, MODEL)
    mixed = fb.Bert.from_pretrained(tmp_path, dtype=jnp.float16, param_dtype=jnp.float32)
    assert (mixed.dtype, mixed.layers.up_weight.dtype) == (jnp.float16, jnp.float32)
    half = fb.Bert.from_pretrained(tmp_path, dtype=jnp.bfloat16)
    assert {half.dtype, *(x.dtype for x in jax.tree.leaves(half))} == {np.dtype(jnp.bfloat16)}
    assert_loads(tmp_path, np.float16, param_dtype=np.float16)


def test_shards(tmp_path):
    (write_checkpoint(tmp_path, MODEL) / "model.safetensors").unlink()
    places = {name: f"part{i % 2}.safetensors" for i, name in enumerate(TENSORS)}
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": places})
    for part in set(places.values()):
        tensors = {name: x for name, x in TENSORS.items() if places[name] == part}
        safetensors.numpy.save_file(tensors, tmp_path / part)
    assert_loads(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "model_type must be one of .* got 'gpt2'"),
        ({"model_type": None}, "model_type must be one of .* got None"),
        ({"hidden_act": "mish"}, "hidden_act must be one of .* got 'mish'"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type .* 'relative_key'"),
        ({"is_decoder": True}, "is_decoder must be false"),
        ({"vocab_size": 51}, r"word_embeddings.weight the shape \(51, 64\), but it has \(50, 64\)"),
        ({"num_hidden_layers": 3}, "encoder.layer.2.attention.self.query.weight is missing"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        fb.Bert.from_pretrained(write_checkpoint(tmp_path, MODEL, **config))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({name: x for name, x in TENSORS.items() if name != UP}, f"{UP} is missing"),
        (TENSORS | {UP: TENSORS[UP].T.copy()}, rf"{UP} the shape \(128, 64\), but it has \(64, 1"),
        (TENSORS | {UP: TENSORS[UP].astype(np.int8)}, f"dtype of {UP} .* got 'I8'"),
    ],
    ids=["missing", "misshapen", "quantised"],
)
def test_a_tensor_that_does_not_fit(tmp_path, tensors, message):
    with pytest.raises(ValueError, match=message):
        fb.Bert.from_pretrained(write_checkpoint(tmp_path, MODEL, tensors))


@pytest.mark.parametrize("kept", [0, 100, -1])
@pytest.mark.parametrize(
    ("name", "message"), [("model.safetensors", "is cut off"), ("config.json", "is not valid JSON")]
)
def test_a_cut_off_file(tmp_path, name, message, kept):
    path = write_checkpoint(tmp_path, MODEL) / name
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{name} {message}"):
        fb.Bert.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file(tmp_path, name):
    (write_checkpoint(tmp_path, MODEL) / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {name}"):
        fb.Bert.from_pretrained(tmp_path)


def test_a_pickle_is_refused(tmp_path):
    (write_checkpoint(tmp_path, MODEL) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"only as a pickle, pytorch_model\.bin"):
        fb.Bert.from_pretrained(tmp_path)


def test_what_is_not_a_folder(tmp_path):
    write_checkpoint(tmp_path, MODEL)
    for source in (tmp_path / "absent", str(tmp_path / "absent"), str(tmp_path / "config.json")):
        with pytest.raises(FileNotFoundError, match="a folder"):
            fb.Bert.from_pretrained(source)
    with pytest.raises(TypeError, match="name_or_folder must be a string or a path, got int"):
        fb.Bert.from_pretrained(3)


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, MODEL)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match=r"safetensors\. Install jax-fused-bert\[models\]"):
        fb.Bert.from_pretrained(tmp_path)


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Makes `tmp_path` stand in for a model on the Hub, and lists the files downloaded."""
    names = []

    def download(_, name, revision):
        if not (tmp_path / name).exists():
            raise errors.EntryNotFoundError(name)
        names.append(name)
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(
        huggingface_hub, "list_repo_files", lambda _, revision: os.listdir(tmp_path)
    )
    return names


def test_only_the_needed_files_are_downloaded(tmp_path, downloads):
    (write_checkpoint(tmp_path, MODEL) / "pytorch_model.bin").touch()
    assert_loads("someone/tiny")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="only as a pickle"):
        fb.Bert.from_pretrained("someone/tiny")
    assert set(downloads) == {"config.json", "model.safetensors"}


def test_every_file_comes_from_the_revision(tmp_path, monkeypatch):
    def download(_, name, revision):
        if revision != "v1":
            raise errors.RevisionNotFoundError("", response=mock.Mock(headers={}))
        return str(tmp_path / name)

    write_checkpoint(tmp_path, MODEL)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_loads("someone/tiny", revision="v1")
    with pytest.raises(FileNotFoundError, match="someone/tiny has no revision 'v2'"):
        fb.Bert.from_pretrained("someone/tiny", revision="v2")
    with pytest.raises(ValueError, match="is a folder, which has no revision 'v1'"):
        fb.Bert.from_pretrained(tmp_path, revision="v1")
