"""The stored form of a quantised model, which is the only part of a checkpoint that is our own.

Version 1: config.json has `"jax_fused_bert": {"format_version": 1, "quantization": "int8"}`, or
"fp8". The tensors are in a file that transformers does not look for, since it would take them for
floats. Those that are not quantised have their usual names. Each of the layers' four weights is
`<field>.values`, the bytes of `[layers, out, in]`, and `<field>.scale`, float32 `[layers, out]`, as
`Recipe.quantize` makes them. A change to a recipe or to the Hadamard transform needs a new
version here.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused_bert.bert import config_file, parameters
from jax_fused_bert.bert.config import BertConfig
from jax_fused_bert.bert.parameters import WEIGHTS
from jax_fused_bert.bert.recipe import RECIPES
from jax_fused_bert.bert.tensors import Tensors
from jax_fused_bert.ops import checks
from jax_fused_bert.ops.quantization import FP8, INT8, Quantized

NAME = "model.8bit.safetensors"
TENSORS = [f"{field}.{part}" for field in WEIGHTS for part in ("values", "scale")]

_KEY, _VERSION = config_file.FORMAT_FIELD, 1
_MODES = {"int8": INT8, "fp8": FP8}


def statement(weights: dict[str, Quantized]) -> dict[str, Any]:
    """What config.json says of these weights: nothing if there are none."""
    if not weights:
        return {}
    mode = next(mode for mode, dtype in _MODES.items() if dtype == weights["qkv_weight"].dtype)
    return {_KEY: {"format_version": _VERSION, "quantization": mode}}


def stated_dtype(model: str, fields: dict[str, Any]) -> np.dtype | None:
    """The 8-bit dtype that the fields of config.json state, if any."""
    if (stated := fields.get(_KEY)) is None:
        return None
    if (version := stated.get("format_version") if isinstance(stated, dict) else None) != _VERSION:
        raise ValueError(
            f"{model} has format_version {version!r}, and this jax_fused_bert reads {_VERSION}. "
            "Upgrade jax_fused_bert."
        )
    checks.choice(model, "quantization", stated.get("quantization"), _MODES)
    return _MODES[stated["quantization"]]


def tensors(weights: dict[str, Quantized]) -> dict[str, np.ndarray]:
    found = {}
    for field, weight in weights.items():
        found[f"{field}.values"] = np.ascontiguousarray(weight.values).view(np.uint8)
        found[f"{field}.scale"] = np.ascontiguousarray(weight.scale, np.float32)
    return found


def read(
    stored: Tensors, config: BertConfig, float_dtype: np.dtype, dtype: np.dtype
) -> dict[str, Quantized]:
    shapes = parameters.shapes(config)
    _, floats, _ = parameters.group(
        {name: jax.ShapeDtypeStruct(shape, float_dtype) for name, shape in shapes.items()}
    )
    expected = jax.eval_shape(RECIPES[dtype].quantize, floats)
    weights = {}
    for field in WEIGHTS:
        like = getattr(expected, field)
        values = stored.read(f"{field}.values", like.values.shape, ("U8",)).view(like.dtype)
        scale = stored.read(f"{field}.scale", like.scale.shape, ("F32",))
        weights[field] = dataclasses.replace(
            like, values=jnp.asarray(values), scale=jnp.asarray(scale)
        )
    return weights
