"""Makes a model's config and arrays of a checkpoint's files."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused_bert.bert import config_file, eight_bit_file, parameters
from jax_fused_bert.bert.checkpoint import layout
from jax_fused_bert.bert.checkpoint.places import places
from jax_fused_bert.bert.config import BertConfig
from jax_fused_bert.bert.family import LANGUAGE_MODELS
from jax_fused_bert.bert.files import ModelFiles
from jax_fused_bert.bert.parameters import Head
from jax_fused_bert.bert.tensors import Tensors, open_tensors, weight_files

Shapes = dict[str, tuple[int, ...]]


def read(
    files: ModelFiles, overrides: dict[str, Any], dtype: np.dtype, key: jax.Array | None
) -> tuple[BertConfig, dict[str, Any]]:
    """The config, and the arrays by their names in `parameters.shapes`, on the default device."""
    files.find(config_file.NAME)  # Settles the commit on the Hub, whose listing may be cached.
    if found := layout.unsupported_file(files):
        raise ValueError(f"{files.name} has {found}")
    fields = files.json(config_file.NAME)
    config = config_file.parse(files.name, fields, overrides)
    filenames = weight_files(files, layout.weights_name(files.name, fields))
    with open_tensors(files, filenames, config.family.plain_name) as tensors:
        # Many sentence encoders still name the class that they were pretrained as.
        if "head" not in overrides and _lacks_head(tensors, config):
            config = dataclasses.replace(config, head=None)
        config = _follow_ties(files.name, tensors, config, overrides)
        drawn: set[str] = set()
        if key is not None:
            if config.head is None:
                raise ValueError(f"{files.name}: key is for a new head, so name one with head=.")
            if "logits_weight" in _unfit_head(tensors, config):
                config = config_file.with_new_head(config, fields, overrides)
            drawn = _unfit_head(tensors, config)
        arrays: dict[str, Any] = eight_bit_file.read(files.name, fields, tensors, config, dtype)
        shapes = {k: x for k, x in parameters.shapes(config).items() if k not in {*arrays, *drawn}}
        _check(tensors, config, shapes)
        for field, shape in shapes.items():
            array = np.empty(shape, dtype)
            for place in places(config, [field]):
                place.put(array, tensors.read(place.name_in(tensors), place.shape(shape)))
            arrays[field] = jnp.asarray(array)
    if key is not None:
        arrays |= parameters.initialize(config, key, dtype, without=arrays)
    return config, arrays


def _lacks_head(tensors: Tensors, config: BertConfig) -> bool:
    """Whether the head is one of pretraining, and the files were saved without it."""
    if config.head not in (*LANGUAGE_MODELS, "replaced_token_detection"):
        return False
    if any(place.name_in(tensors) in tensors for place in places(config, Head._fields)):
        return False
    # A head that is only the tied word table leaves no trace but the prefix of the other tensors.
    has_own_tensors = not parameters.shapes(config).keys().isdisjoint(Head._fields)
    words = config.family.word_table
    return has_own_tensors or tensors.names().get(words) == words


def _follow_ties(
    model: str, tensors: Tensors, config: BertConfig, overrides: dict[str, Any]
) -> BertConfig:
    """As in transformers, either name serves for a tied tensor, and two that differ are untied."""
    name, words = config.family.decoder, config.family.word_table
    if not config.tie_word_embeddings or name not in tensors:
        return config
    if words not in tensors:
        tensors.alias(words, name)
    elif config.head in LANGUAGE_MODELS and not tensors.equal(words, name):
        if "tie_word_embeddings" in overrides:
            raise ValueError(
                f"{model}: tie_word_embeddings cannot be set, as {name} differs from {words}."
            )
        return dataclasses.replace(config, tie_word_embeddings=False)
    return config


def _unfit_head(tensors: Tensors, config: BertConfig) -> set[str]:
    """The arrays of the head whose tensors are missing or of another shape."""
    shapes = parameters.shapes(config)
    return {
        place.field
        for place in places(config, shapes.keys() & Head._fields)
        if tensors.shape(place.name_in(tensors)) != place.shape(shapes[place.field])
    }


def _check(tensors: Tensors, config: BertConfig, shapes: Shapes) -> None:
    """Looks at every header before anything is allocated, since a config may state any size."""
    for place in places(config, shapes):
        try:
            tensors.check(place.name_in(tensors), place.shape(shapes[place.field]))
        except ValueError as error:
            if place.field in Head._fields:
                raise ValueError(
                    f"{error} Pass key= for a new head, or head=None for none."
                ) from None
            raise
