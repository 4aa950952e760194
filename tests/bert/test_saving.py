"""Bert.save_pretrained. `test_parity.py` also has transformers load what it writes."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import jax_fused_bert as fb
from jax_fused_bert.bert import checkpoint, parameters
from support import families, models

CONFIG = dataclasses.replace(models.TINY, head="token_classification", id2label=["größer", '\n"'])
MODEL = models.random_model(CONFIG)
OTHER = models.random_model(dataclasses.replace(models.TINY, num_hidden_layers=1))


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.dtype == wanted.dtype
        assert_array_equal(*models.in_float64((got, wanted)))


def contents(folder):
    return {str(x.relative_to(folder)): x.is_dir() or x.read_bytes() for x in folder.rglob("*")}


@pytest.mark.parametrize(("model_type", "head"), families.CASES)
def test_every_family_is_saved_as_transformers_does(tmp_path, model_type, head):
    recipe, _ = families.stored(model_type, head)
    model = fb.Bert.from_pretrained(families.write(tmp_path, recipe))
    model.save_pretrained(saved := tmp_path / "new" / "folder")
    assert_same(fb.Bert.from_pretrained(saved), model)
    tensors = safetensors.numpy.load_file(saved / "model.safetensors")
    assert tensors.keys() <= recipe["shapes"].keys()
    assert all("pooler" in name for name in recipe["shapes"].keys() - tensors.keys())
    config = json.loads((saved / "config.json").read_text())
    for name in config.keys() & recipe["config"].keys():
        assert config[name] == recipe["config"][name], name


@pytest.mark.parametrize("mode", [None, "int8", "fp8"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.any_device
def test_dtypes_and_quantised_models_round_trip(tmp_path, dtype, mode):
    model = models.random_model(CONFIG, dtype)
    model = model.quantize(mode) if mode else model
    model.save_pretrained(str(tmp_path))
    assert_same(fb.Bert.from_pretrained(tmp_path, dtype), model)
    assert (tmp_path / "model.safetensors").exists() == (mode is None)


@pytest.mark.parametrize("mode", ["int8", "fp8"])
@pytest.mark.any_device
def test_format_version_1_still_opens(mode):
    folder = Path(__file__).parents[1] / "expected" / f"version-1-{mode}"
    loaded = fb.Bert.from_pretrained(folder)
    original = fb.Bert.from_pretrained(folder.with_name("version-1-original"))
    ids = np.arange(8)[None]
    errors = models.relative_errors(loaded(ids).last_hidden_state, original(ids).last_hidden_state)
    assert 0 < errors.max() < 0.1


def test_a_later_format_version_is_refused(tmp_path):
    OTHER.quantize("fp8").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["jax_fused_bert"]["format_version"] = 3
    models.write_json(tmp_path / "config.json", config)
    with pytest.raises(ValueError, match="format_version 3, and this jax_fused_bert reads 1"):
        fb.Bert.from_pretrained(tmp_path)


def test_saving_again_keeps_other_files_and_permissions(tmp_path):
    OTHER.quantize("fp8").save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    (tmp_path / "config.json").chmod(0o600)
    MODEL.save_pretrained(tmp_path)
    assert_same(fb.Bert.from_pretrained(tmp_path), MODEL)
    modes = {path.name: path.stat().st_mode for path in tmp_path.iterdir()}
    assert modes.keys() == {"config.json", "model.safetensors", "tokenizer.json"}
    assert modes["config.json"] & 0o777 == 0o600
    assert modes["model.safetensors"] == modes["tokenizer.json"]


def test_8_bits_never_replace_floats(tmp_path):
    OTHER.save_pretrained(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="Save the 8-bit one in another folder"):
        OTHER.quantize("fp8").save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_an_interrupted_save_leaves_the_earlier_one(tmp_path, monkeypatch):
    def interrupted(tensors, path, metadata):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    OTHER.save_pretrained(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(safetensors.numpy, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        MODEL.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [({"head": None}, "logits_.* the shape None"), ({"num_hidden_layers": 1}, r"but it has \(2, ")],
)
def test_a_model_that_contradicts_its_config_is_not_saved(tmp_path, change, message):
    model = dataclasses.replace(MODEL, config=dataclasses.replace(CONFIG, **change))
    with pytest.raises(ValueError, match=message):
        model.save_pretrained(tmp_path)
    assert not contents(tmp_path)


def test_further_files_are_saved_with_the_model_or_not_at_all(tmp_path):
    arrays = parameters.by_name(MODEL)
    checkpoint.write(tmp_path, CONFIG, arrays, files={"a/x": b"1", "b/x": b"2"})
    before = contents(tmp_path)
    for files, stale in [
        ({"../x": b""}, []),
        ({}, ["../x"]),
        ({"a": b""}, []),
        ({"a/x/y": b""}, []),
    ]:
        with pytest.raises((ValueError, OSError), match=r"folder|exists"):
            checkpoint.write(tmp_path, CONFIG, arrays, files={"b/x": b"3"} | files, stale=stale)
        assert contents(tmp_path) == before
    checkpoint.write(tmp_path, CONFIG, arrays, files={"a/x": b"4"}, stale=["a/x", "b/x", "c/x"])
    del before["b"], before["b/x"]
    assert contents(tmp_path) == before | {"a/x": b"4"}
