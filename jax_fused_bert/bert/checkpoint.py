"""Reads Hugging Face checkpoints. No other file knows the names of their tensors."""

import contextlib
import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_fused_bert.bert import parameters
from jax_fused_bert.bert.config import BertConfig
from jax_fused_bert.bert.files import ModelFiles, import_extra
from jax_fused_bert.bert.parameters import Embeddings
from jax_fused_bert.ops import checks
from jax_fused_bert.ops.encoder_layer import Layers

_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_FLOAT_TYPES = ("F16", "BF16", "F32", "F64")

_EMBEDDING_TENSORS = {
    "word_table": "embeddings.word_embeddings.weight",
    "position_table": "embeddings.position_embeddings.weight",
    "type_table": "embeddings.token_type_embeddings.weight",
    "gamma": "embeddings.LayerNorm.weight",
    "beta": "embeddings.LayerNorm.bias",
}

# The modules of a layer whose weight and bias, side by side, make up two fields of `Layers`.
_LAYER_MODULES = {
    ("qkv_weight", "qkv_bias"): (
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
    ),
    ("out_weight", "out_bias"): ("attention.output.dense",),
    ("attention_gamma", "attention_beta"): ("attention.output.LayerNorm",),
    ("up_weight", "up_bias"): ("intermediate.dense",),
    ("down_weight", "down_bias"): ("output.dense",),
    ("output_gamma", "output_beta"): ("output.LayerNorm",),
}


def read_config(files: ModelFiles) -> BertConfig:
    fields = files.json("config.json")
    if not isinstance(fields, dict):
        raise ValueError(f"{files.name}: config.json must hold an object, got {fields!r}.")
    checks.choice(files.name, "model_type", fields.get("model_type"), ["bert"])
    position_type = fields.get("position_embedding_type", "absolute")
    checks.choice(files.name, "position_embedding_type", position_type, ["absolute"])
    if fields.get("is_decoder"):
        raise ValueError(f"{files.name}: is_decoder must be false, as only encoders are supported.")
    known = {field.name for field in dataclasses.fields(BertConfig)}
    return BertConfig(**{name: fields[name] for name in known & fields.keys()})


def read_parameters(
    files: ModelFiles, config: BertConfig, dtype: np.dtype
) -> tuple[Embeddings, Layers]:
    """The encoder's parameters, on the default device. Poolers and heads are left unread."""
    shapes = parameters.shapes(config)
    with contextlib.ExitStack() as stack:
        tensors = _Tensors(files, stack)

        def stacked(field: str, modules: tuple[str, ...], kind: str) -> np.ndarray:
            array = np.empty(shapes[field], dtype)
            for index, layer in enumerate(array):
                for module, part in zip(modules, np.split(layer, len(modules), -1), strict=True):
                    # PyTorch stores a weight as [out, in].
                    name = f"encoder.layer.{index}.{module}.{kind}"
                    part[...] = tensors.read(name, part.shape[::-1]).astype(dtype, copy=False).T
            return array

        arrays = {
            field: jnp.asarray(tensors.read(name, shapes[field]).astype(dtype, copy=False))
            for field, name in _EMBEDDING_TENSORS.items()
        }
        for fields, modules in _LAYER_MODULES.items():
            for field, kind in zip(fields, ("weight", "bias"), strict=True):
                arrays[field] = jnp.asarray(stacked(field, modules, kind))
    return parameters.group(arrays)


def _weight_files(files: ModelFiles) -> list[str]:
    if files.find(_WEIGHTS):
        return [_WEIGHTS]
    if index := files.json(_WEIGHTS_INDEX, required=False):
        return sorted(set(index["weight_map"].values()))
    for pickle in filter(files.has, _PICKLES):
        raise ValueError(
            f"{files.name} has its weights only as a pickle, {pickle}, which is never loaded "
            f"because it can run code. Convert it to {_WEIGHTS}."
        )
    raise FileNotFoundError(f"{files.name} has no {_WEIGHTS}.")


def _plain_name(name: str) -> str:
    """A tensor's name as a bare BertModel of today spells it."""
    name = name.removeprefix("bert.")
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


class _Tensors:
    """A checkpoint's tensors by plain name, in files that stay open as long as `stack`."""

    def __init__(self, files: ModelFiles, stack: contextlib.ExitStack):
        safetensors = import_extra("safetensors")
        self._model = files.name
        self._places: dict[str, tuple[Any, str]] = {}
        for filename in _weight_files(files):
            try:
                file = stack.enter_context(safetensors.safe_open(files.path(filename), "numpy"))
            except safetensors.SafetensorError as error:
                raise ValueError(
                    f"{files.name}: {filename} is cut off or damaged: {error}."
                ) from error
            names = file.keys()
            self._places |= {_plain_name(name): (file, name) for name in names}

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self._places:
            raise ValueError(f"{self._model}: the tensor {name} is missing.")
        file, name = self._places[name]
        header = file.get_slice(name)
        checks.choice(self._model, f"the dtype of {name}", header.get_dtype(), _FLOAT_TYPES)
        if (stored := tuple(header.get_shape())) != shape:
            raise ValueError(
                f"{self._model}: config.json gives the tensor {name} the shape {shape}, but it "
                f"has {stored}."
            )
        return file.get_tensor(name)
