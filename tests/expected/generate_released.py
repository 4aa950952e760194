"""Stores the files that the first release writes for a tiny model, and what it computes.

Run it on the CPU, with a checkout of commit 54553d8 on `PYTHONPATH`. Files from any later code
would not show that those of the release still open.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import orbax.checkpoint

import jax_fused_bert as fb

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import models, released


def record(model):
    out = jax.tree.map(lambda x: x.round(6), models.in_float64(released.run(model)))
    return {
        "leaves": released.digests(model),
        "states": out.last_hidden_state[released.MASK].tolist(),
        "logits": None if out.logits is None else out.logits.tolist(),
    }


def write(folder):
    by_mode = released.in_each_mode(jax.device_put(models.random_model(released.CONFIG)))
    for mode, model in by_mode.items():
        model.save_pretrained(folder / mode)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", by_mode)
    (folder / "orbax" / "commit_success.txt").write_text("")  # It held the temporary path.
    for mode in ("floats", "int8"):
        exported = jax.export.export(released.run, platforms=["cpu"])(by_mode[mode])
        (folder / f"{mode}.export").write_bytes(exported.serialize())
    plain = {
        name: fb.Bert.from_pretrained(released.ARCHIVE.with_name(name))
        for name in released.PLAIN_FOLDERS
    }
    records = {name: record(model) for name, model in (by_mode | plain).items()}
    (folder / "records.json").write_text(json.dumps(records))


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps paths out of the exports.
    with tempfile.TemporaryDirectory() as name:
        write(Path(name))
        shutil.make_archive(str(released.ARCHIVE).removesuffix(".tar.xz"), "xztar", name)
