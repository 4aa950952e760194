"""The stored form of a quantised model, which is the only part of a checkpoint that is our own.

Version 1: config.json has `"jax_fused_bert": {"format_version": 1, "quantization": "int8"}`, or
"fp8". The tensors are in a file that transformers does not look for, since it would take them for
floats. Those that are not quantised have their usual names. Each of the layers' four weights is
`<field>.values`, the bytes of `[layers, out, in]`, and `<field>.scale`, float32 `[layers, out]`, as
`Recipe.quantize` makes them. A change to a recipe or to the Hadamard transform needs a new
version here.

Version 2 is written only if some products stay in floats. It adds `"float_layers"`, which lists
those layers by field. `<field>.values` and `<field>.scale` then hold the other layers, and
`<field>.floats` holds these, as `[layers, in, out]`. A weight that is in floats throughout has its
usual names.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused_bert.bert import config_file, parameters
from jax_fused_bert.bert.config import BertConfig
from jax_fused_bert.bert.parameters import WEIGHTS, Layers, PartlyQuantized
from jax_fused_bert.bert.recipe import RECIPES, keep_floats
from jax_fused_bert.bert.tensors import Tensors
from jax_fused_bert.ops import checks
from jax_fused_bert.ops.quantization import FP8, INT8, Quantized

Weights = dict[str, Quantized | PartlyQuantized]

NAME = "model.8bit.safetensors"
TENSORS = [f"{field}.{part}" for field in WEIGHTS for part in ("values", "scale", "floats")]

_KEY, _VERSIONS = config_file.FORMAT_FIELD, (1, 2)
_MODES = {"int8": INT8, "fp8": FP8}


def weights_among(arrays: dict[str, Any]) -> Weights:
    """Those that have any layer in 8 bits."""
    return {name: x for name, x in arrays.items() if isinstance(x, Quantized | PartlyQuantized)}


def statement(layers: Layers) -> dict[str, Any]:
    """What config.json says of these layers: nothing if they are in floats."""
    if layers.eight_bits is None:
        return {}
    mode = next(mode for mode, dtype in _MODES.items() if dtype == layers.eight_bits)
    kept = {
        field: weight.float_layers if isinstance(weight, PartlyQuantized) else range(len(weight))
        for field in WEIGHTS
        if not isinstance(weight := getattr(layers, field), Quantized)
    }
    stated = {"format_version": 2 if kept else 1, "quantization": mode}
    return {_KEY: stated | ({"float_layers": {x: list(kept[x]) for x in kept}} if kept else {})}


def stated_dtype(model: str, fields: dict[str, Any]) -> np.dtype | None:
    """The 8-bit dtype that the fields of config.json state, if any."""
    if (stated := fields.get(_KEY)) is None:
        return None
    version = stated.get("format_version") if isinstance(stated, dict) else None
    if version not in _VERSIONS:
        raise ValueError(
            f"{model} has format_version {version!r}, and this jax_fused_bert reads 1 and 2. "
            "Upgrade jax_fused_bert."
        )
    checks.choice(model, "quantization", stated.get("quantization"), _MODES)
    return _MODES[stated["quantization"]]


def tensors(weights: Weights) -> dict[str, np.ndarray]:
    found = {}
    for field, weight in weights.items():
        if isinstance(weight, PartlyQuantized):
            found[f"{field}.floats"], weight = np.ascontiguousarray(weight.floats), weight.rounded
        found[f"{field}.values"] = np.ascontiguousarray(weight.values).view(np.uint8)
        found[f"{field}.scale"] = np.ascontiguousarray(weight.scale, np.float32)
    return found


def read(
    model: str, fields: dict[str, Any], stored: Tensors, config: BertConfig, float_dtype: np.dtype
) -> Weights:
    """The weights that the fields of config.json state to have any layer in 8 bits."""
    if (dtype := stated_dtype(model, fields)) is None:
        return {}
    kept, shapes = _float_layers(model, fields[_KEY], config), parameters.shapes(config)
    _, floats, _ = parameters.group(
        {name: jax.ShapeDtypeStruct(shape, float_dtype) for name, shape in shapes.items()}
    )
    expected = jax.eval_shape(lambda x: keep_floats(RECIPES[dtype].quantize(x), x, kept), floats)

    def weight(field: str, like: Any) -> Any:
        if isinstance(like, PartlyQuantized):
            own = stored.read(f"{field}.floats", like.floats.shape).astype(float_dtype)
            return PartlyQuantized(weight(field, like.rounded), jnp.asarray(own), like.float_layers)
        values = stored.read(f"{field}.values", like.values.shape, ("U8",)).view(like.dtype)
        scale = stored.read(f"{field}.scale", like.scale.shape, ("F32",))
        return dataclasses.replace(like, values=jnp.asarray(values), scale=jnp.asarray(scale))

    return {field: weight(field, x) for field, x in weights_among(expected._asdict()).items()}


def _float_layers(
    model: str, stated: dict[str, Any], config: BertConfig
) -> dict[str, tuple[int, ...]]:
    kept, layers = stated.get("float_layers", {}), range(config.num_hidden_layers)
    if not isinstance(kept, dict) or not all(
        field in WEIGHTS and isinstance(own, list) and own == [i for i in layers if i in own]
        for field, own in kept.items()
    ):
        raise ValueError(
            f"{model}: float_layers must give, for any of {WEIGHTS}, rising indices below "
            f"{len(layers)}, got {kept!r}."
        )
    return {field: tuple(map(int, own)) for field, own in kept.items()}
