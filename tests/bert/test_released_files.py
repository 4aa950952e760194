"""What the first release stored still opens whole, and computes what it did then."""

import json
import shutil

import jax
import numpy as np
import orbax.checkpoint
import pytest

import jax_fused_bert as fb
from support import models, released

# Python 3.12 asks for tarfile's filter, which early releases of 3.11 lack.
pytestmark = pytest.mark.filterwarnings("ignore:Python 3.14 will:DeprecationWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(released.ARCHIVE, folder)
    return folder


@pytest.fixture(scope="module")
def records(folder):
    return json.loads((folder / "records.json").read_text())


def assert_as_recorded(model, record, run=released.run):
    assert released.digests(model) == record["leaves"]
    # On another CPU, an activation may round to the next 8-bit number.
    bound = 0.02 if isinstance(model.layers.qkv_weight, fb.Quantized) else 1e-5
    out = run(model)
    states = np.asarray(out.last_hidden_state)[released.MASK]
    assert models.relative_errors(states, np.array(record["states"])).max() < bound
    if record["logits"] is None:
        assert out.logits is None
    else:
        assert models.relative_errors(out.logits, np.array(record["logits"])).max() < bound


@pytest.mark.parametrize("mode", released.MODES)
def test_a_saved_model_with_a_head_and_a_relative_table_opens(folder, records, mode):
    model = fb.Bert.from_pretrained(folder / mode)
    assert model.config == released.CONFIG
    assert_as_recorded(model, records[mode])


@pytest.mark.parametrize("name", released.PLAIN_FOLDERS)
def test_a_saved_plain_model_opens(records, name):
    assert_as_recorded(fb.Bert.from_pretrained(released.ARCHIVE.with_name(name)), records[name])


def test_orbax_restores_into_new_models_of_the_same_config(folder, records):
    shapes = jax.eval_shape(
        lambda: released.in_each_mode(fb.Bert.init(released.CONFIG, jax.random.key(0)))
    )
    blank = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), shapes)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(folder / "orbax", blank)
    for mode in released.MODES:
        assert_as_recorded(restored[mode], records[mode])


@pytest.mark.parametrize("mode", ["floats", "int8"])
def test_an_export_takes_today_s_model(folder, records, mode):
    exported = jax.export.deserialize(bytearray((folder / f"{mode}.export").read_bytes()))
    assert_as_recorded(fb.Bert.from_pretrained(folder / mode), records[mode], exported.call)
