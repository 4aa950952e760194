"""Reads the modules of sentence-transformers that follow the transformer, as a `Pooler`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_fused_bert import atomic
from jax_fused_bert.bert.files import ModelFiles
from jax_fused_bert.bert.tensors import WEIGHTS, open_tensors, weight_files
from jax_fused_bert.ops import checks
from jax_fused_bert.text import pooling
from jax_fused_bert.text.pooling import Dense, Normalize, Pooler
from jax_fused_bert.text.settings import Settings, check_fields, module_kind

CONFIG = "config.json"
# The old and the new name of the width that a pooling module expects.
POOLING_WIDTHS = "word_embedding_dimension", "embedding_dimension"

# Older files have a flag for each mode. The modes' results are concatenated in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}

_FREE_SETTINGS = {
    "Pooling": {"pooling_mode", "include_prompt", *POOLING_WIDTHS, *_POOLING_FLAGS},
    "Dense": {"in_features", "out_features", "bias", "activation_function"},
    "Normalize": set(),
}
_ON_EMBEDDINGS = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
_DENSE_ACTIVATIONS = {
    "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.GELU": "gelu",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.linear.Identity": None,
}


class Module(NamedTuple):
    """A module as it was stored: its entry in modules.json, its config and its weights' file."""

    entry: Mapping[str, Any]
    config: Mapping[str, Any]
    weights: bytes | None = None


# What sentence-transformers gives a checkpoint that has no pooling module: the mean, or the last
# token if it is a causal language model.
MEAN = Module({"type": "sentence_transformers.models.Pooling"}, {"pooling_mode_mean_tokens": True})
_LAST = MEAN._replace(config={"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True})


def read_modules(
    files: ModelFiles, settings: Settings, width: int, model_files: ModelFiles
) -> tuple[Pooler, tuple[Module, ...]]:
    """The modules for states of this width, both to run and to save again.

    `files` are those of the settings, which may have come with another model's tokenizer.
    """
    if not settings.modules[1:]:
        default = _LAST if _is_causal_lm(model_files) else MEAN
        return _pooling(files, dict(default.config)), (default,)
    pooler, modules = Pooler(("mean",)), []
    for entry in settings.modules[1:]:
        kind, folder = module_kind(entry), str(atomic.inside(Path(), str(entry.get("path", ""))))
        config, weights = _read_config(files, kind, f"{folder}/{CONFIG}"), None
        if kind == "Pooling":
            pooler = _pooling(files, config)
        elif kind == "Dense":
            pooler = pooler.then(_read_dense(files, folder, config, pooler.dimension(width)))
            weights = files.path(f"{folder}/{WEIGHTS}").read_bytes()
        else:
            pooler = pooler.then(Normalize())
        modules.append(Module(entry, config, weights))
    return pooler, tuple(modules)


def _is_causal_lm(files: ModelFiles) -> bool:
    config = files.json(CONFIG, required=False)
    names = config.get("architectures")
    is_lm = isinstance(names, list) and any(str(x).endswith("ForCausalLM") for x in names[:1])
    return is_lm and bool(config.get("is_causal", True))


def _read_config(files: ModelFiles, kind: str, filename: str) -> dict[str, Any]:
    # An older Normalize has no config.
    config = files.json(filename, required=kind != "Normalize")
    check_fields(files, filename, config, _FREE_SETTINGS[kind], _ON_EMBEDDINGS)
    return config


def _pooling(files: ModelFiles, config: dict[str, Any]) -> Pooler:
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
    modes = config.get("pooling_mode") or flagged or "mean"
    modes = tuple(modes) if isinstance(modes, list) else (modes,)
    for mode in modes:
        checks.choice(files.name, "the pooling mode", mode, pooling.MODES)
    return Pooler(modes, bool(config.get("include_prompt", True)))


def _read_dense(files: ModelFiles, folder: str, config: dict[str, Any], width: int) -> Dense:
    activation = config.get("activation_function", "torch.nn.modules.activation.Tanh")
    checks.choice(files.name, f"the activation of {folder}", activation, _DENSE_ACTIVATIONS)
    out = checks.count(files.name, f"out_features of {folder}", config.get("out_features"))
    with open_tensors(files, weight_files(files, f"{folder}/{WEIGHTS}")) as tensors:
        weight = tensors.read("linear.weight", (out, width)).T
        bias = tensors.read("linear.bias", (out,)) if config.get("bias", True) else [0] * out
    arrays = (jnp.asarray(x, jnp.float32) for x in (weight, bias))
    return Dense(next(arrays), next(arrays), _DENSE_ACTIVATIONS[activation])
