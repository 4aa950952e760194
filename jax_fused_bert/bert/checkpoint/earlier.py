"""The checkpoint that a save replaces: its files, and the tensors that must outlive them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jax_fused_bert.bert import config_file, eight_bit_file, parameters
from jax_fused_bert.bert.checkpoint import layout
from jax_fused_bert.bert.checkpoint.places import places
from jax_fused_bert.bert.config import BertConfig
from jax_fused_bert.bert.files import ModelFiles
from jax_fused_bert.bert.tensors import INDEX, PICKLE, WEIGHTS, Tensors, open_tensors, shard_names


class Earlier:
    """What a folder holds before a model is saved in it. Damaged files hold nothing to keep.

    Attributes:
      files: The files of safetensors weights and their indexes, which the save supersedes.
    """

    def __init__(self, folder: Path):
        self._model = model = ModelFiles(folder)
        if found := layout.unsupported_file(model):
            raise FileExistsError(f"Nothing was saved, as {folder} has {found}")
        names = [WEIGHTS, WEIGHTS + INDEX, eight_bit_file.NAME]
        with contextlib.suppress(FileNotFoundError, ValueError):
            name = layout.weights_name(model.name, model.json(config_file.NAME))
            names = [name, *names] if model.has(name) else names
        names = list(filter(model.has, dict.fromkeys(names)))
        # The weights that a loader would take come first, and then any that were left behind.
        self._sets = [self._shards(name) if name.endswith(INDEX) else [name] for name in names]
        unlisted = {path.name for path in folder.glob(layout.SHARDS)}.difference(*self._sets)
        self._sets.append(sorted(unlisted))
        self.files = set(names).union(*self._sets)

    @property
    def has_floats(self) -> bool:
        pickled = any(map(self._model.has, (PICKLE, PICKLE + INDEX)))
        return pickled or bool(self.files - {eight_bit_file.NAME})

    def unloaded_tensors(self, config: BertConfig) -> dict[str, np.ndarray]:
        """The tensors that a model of this config has no place for, by their stored names.

        Those of another architecture are left out, since they would not fit the saved encoder.
        """
        family, kept = config.family, {}
        taken = set(map(family.plain_name, _own_names(config)))
        for names in self._sets:
            with open_tensors(self._model, names, family.plain_name, skips_damaged=True) as tensors:
                if not _same_architecture(tensors, config):
                    continue
                if _has_tied_copy(tensors, config):
                    taken.add(family.decoder)
                for plain, name in tensors.names().items():
                    if plain not in taken:
                        kept[name] = tensors.stored(name)
                        taken.add(plain)
        return kept

    def _shards(self, index: str) -> list[str]:
        try:
            names = shard_names(self._model, index)
            return [x for x in names if self._model.has(x) and x.endswith(".safetensors")]
        except ValueError:
            return []


def _own_names(config: BertConfig) -> Iterator[str]:
    """Every name under which a file may hold a part of this model."""
    yield from eight_bit_file.TENSORS
    for place in places(config, {*parameters.shapes(config), "logits_weight"}):
        yield from place.names


def _same_architecture(tensors: Tensors, config: BertConfig) -> bool:
    """Goes by the layers' names and widths, since depth and tables may be changed after loading."""
    shapes = parameters.shapes(config)
    fields = shapes.keys() & {"attention_gamma", "qkv_weight", "qkv_bias", "up_weight", "up_bias"}
    held = [x for x in places(config, fields) if x.name_in(tensors) in tensors]
    return any(x.field == "attention_gamma" for x in held) and all(
        tensors.shape(x.name_in(tensors)) == x.shape(shapes[x.field]) for x in held
    )


def _has_tied_copy(tensors: Tensors, config: BertConfig) -> bool:
    """Whether the decoder is the word table. Kept beside a trained table, it would untie them."""
    name, words = config.family.decoder, config.family.word_table
    if not config.tie_word_embeddings or name not in tensors:
        return False
    return words not in tensors or tensors.equal(words, name)
