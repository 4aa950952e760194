"""Saves a model's config and arrays as a checkpoint, in a new folder or over an earlier one."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_fused_bert import atomic
from jax_fused_bert.bert import config_file, eight_bit_file, parameters
from jax_fused_bert.bert.checkpoint.earlier import Earlier
from jax_fused_bert.bert.checkpoint.places import places
from jax_fused_bert.bert.config import BertConfig
from jax_fused_bert.bert.family import ENCODER_MODULES
from jax_fused_bert.bert.files import import_extra
from jax_fused_bert.bert.tensors import WEIGHTS


def write(
    folder: str | os.PathLike[str],
    config: BertConfig,
    arrays: dict[str, Any],
    *,
    files: Mapping[str, bytes] = {},
    stale: Iterable[str] = (),
) -> None:
    """Saves a model. Every file is complete before any replaces an earlier one.

    Args:
      folder: Where to save it.
      config: Its architecture.
      arrays: Its arrays, by their names in `parameters.shapes`.
      files: Further files to write, by their paths in the folder.
      stale: Files to remove from the folder, if they are there and not among those written.
    """
    save_file = import_extra("safetensors.numpy").save_file
    quantized = eight_bit_file.weights_among(arrays)
    floats = {name: np.asarray(x) for name, x in arrays.items() if name not in quantized}
    _check_shapes(config, floats, quantized)
    fields = config_file.fields_of(config, floats["word_table"].dtype)
    fields |= eight_bit_file.statement(parameters.group(arrays)[1])

    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    earlier = Earlier(folder)
    if quantized and earlier.has_floats:
        raise FileExistsError(
            f"{folder} holds a model that is not quantised. Save the 8-bit one in another folder."
        )
    tensors = _tensors(config, floats, earlier.unloaded_tensors(config))
    tensors |= eight_bit_file.tensors(quantized)

    with atomic.staging(folder, config_file.NAME, [*stale, *earlier.files]) as stage:
        for name, contents in files.items():
            (path := atomic.inside(stage, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
        described = stage / config_file.NAME
        described.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
        weights = stage / (eight_bit_file.NAME if quantized else WEIGHTS)
        save_file(tensors, weights, metadata={"format": "pt"})
        weights.chmod(described.stat().st_mode)  # safetensors ignores the umask.


def _tensors(
    config: BertConfig, floats: dict[str, np.ndarray], kept: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The tensors of these arrays, with those that are kept of an earlier checkpoint."""
    tensors = dict(kept)
    for place in places(config, floats):
        # transformers finds a tied tensor by its usual name, and wants an untied one under both.
        for name in place.names[-1:] if config.tie_word_embeddings else place.names:
            tensors[name] = place.take(floats[place.field])
    # The encoder's tensors all have the prefix if there is a head, be it ours or a kept one.
    if config.head is None and all(name.startswith(ENCODER_MODULES) for name in kept):
        return tensors
    return {config.family.prefixed_name(name, config.head): x for name, x in tensors.items()}


def _check_shapes(config: BertConfig, floats: dict[str, Any], quantized: dict[str, Any]) -> None:
    """A model that was edited apart from its config would be saved in part, or not load again."""
    shapes = parameters.shapes(config)
    for name in (shapes | floats).keys() - quantized.keys():
        if (shape := np.shape(floats[name]) if name in floats else None) != shapes.get(name):
            raise ValueError(
                f"Bert.save_pretrained: the config gives {name} the shape {shapes.get(name)}, but "
                f"it has {shape}."
            )
