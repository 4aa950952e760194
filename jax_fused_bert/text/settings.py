"""Reads how a checkpoint turns text into results, from sentence-transformers' files.

A setting that would change the results and is not implemented is an error, never ignored.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_fused_bert.bert.files import ModelFiles
from jax_fused_bert.bert.tensors import WEIGHTS, open_tensors
from jax_fused_bert.ops import checks
from jax_fused_bert.text import pooling
from jax_fused_bert.text.pooling import Dense, Normalize, Pooler

# Older files have a flag for each mode. The modes' results are concatenated in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}

# What newer files state about the plain transformer of each type of model.
_PLAIN_TRANSFORMERS = {
    kind: {
        "transformer_task": task,
        "modality_config": {"text": {"method": "forward", "method_output_name": result}},
        "module_output_name": name,
    }
    for kind, task, result, name in [
        ("SentenceTransformer", "feature-extraction", "last_hidden_state", "token_embeddings"),
        ("CrossEncoder", "sequence-classification", "logits", "scores"),
    ]
}
_FREE_TRANSFORMER_SETTINGS = {"max_seq_length", "do_lower_case", "unpad_inputs"}

_ON_EMBEDDINGS = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
_FREE_DENSE_SETTINGS = {"in_features", "out_features", "bias", "activation_function"}
_DENSE_ACTIVATIONS = {
    "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.GELU": "gelu",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.linear.Identity": None,
}


class Settings(NamedTuple):
    """Everything around the model that decides a result. The defaults suit a plain checkpoint.

    Attributes:
      modules: The kind and the folder of each module after the transformer.
    """

    max_length: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    modules: tuple[tuple[str, str], ...] = ()


def read_settings(files: ModelFiles) -> Settings:
    if not (listed := files.json("modules.json", required=False, kind=list)):
        return Settings()
    model = files.json("config_sentence_transformers.json", required=False)
    kind = model.get("model_type", "SentenceTransformer")
    checks.choice(files.name, "the model type", kind, _PLAIN_TRANSFORMERS)
    transformer = files.json("sentence_bert_config.json", required=False)
    _check_settings(files, transformer, _FREE_TRANSFORMER_SETTINGS, _PLAIN_TRANSFORMERS[kind])
    return Settings(
        max_length=transformer.get("max_seq_length"),
        lower_case=bool(transformer.get("do_lower_case")),
        prompts=model.get("prompts"),
        default_prompt_name=model.get("default_prompt_name"),
        truncate_dim=model.get("truncate_dim"),
        modules=_read_modules(files, listed, kind),
    )


def read_pooler(files: ModelFiles, settings: Settings, width: int) -> Pooler:
    """A checkpoint without a pooling module gets the mean, as in sentence-transformers."""
    if not settings.modules:
        return Pooler(("mean",))
    (_, folder), *later = settings.modules
    stated = files.json(f"{folder}/config.json")
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if stated.get(flag)]
    modes = stated.get("pooling_mode") or flagged or "mean"
    modes = tuple(modes) if isinstance(modes, list) else (modes,)
    for mode in modes:
        checks.choice(files.name, "the pooling mode", mode, pooling.MODES)
    pooler = Pooler(modes, bool(stated.get("include_prompt", True)))
    for kind, folder in later:
        if kind == "Dense":
            pooler = pooler.then(_read_dense(files, folder, pooler.dimension(width)))
        else:
            _check_settings(files, _normalize_settings(files, folder), set(), _ON_EMBEDDINGS)
            pooler = pooler.then(Normalize())
    return pooler


def _normalize_settings(files: ModelFiles, folder: str) -> dict[str, Any]:
    """Older checkpoints have no such file, and a cache without the Hub cannot tell that."""
    try:
        return files.json(f"{folder}/config.json")
    except FileNotFoundError:
        return {}


def _unsupported(files: ModelFiles, what: str) -> ValueError:
    return ValueError(f"{files.name}: TextEncoder does not support {what}.")


def _check_settings(
    files: ModelFiles, settings: dict[str, Any], free: set[str], plain: dict[str, Any]
) -> None:
    """Every setting but those that are `free` must be off, or as it is in `plain`."""
    for name, value in settings.items():
        if value and name not in free and value != plain.get(name):
            raise _unsupported(files, f"the setting {name}={value!r}")


def _read_modules(files: ModelFiles, listed: list[Any], model: str) -> tuple[tuple[str, str], ...]:
    if not all(isinstance(module, dict) and "type" in module for module in listed):
        raise ValueError(f"{files.name}: each module in modules.json must have a type.")
    # The modules' packages differ between releases of sentence-transformers.
    kinds = [
        kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
        for kind in (str(module["type"]) for module in listed)
    ]
    if model == "CrossEncoder":
        if kinds != ["Transformer"]:
            raise _unsupported(files, f"the modules {kinds} in a CrossEncoder, only Transformer")
    elif kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise _unsupported(
            files, f"the modules {kinds}, only Transformer, Pooling and then Dense or Normalize"
        )
    first, *folders = (module.get("path", "") for module in listed)
    if first:
        raise _unsupported(files, f"a Transformer module in the subfolder {first!r}")
    return tuple(zip(kinds[1:], folders, strict=True))


def _read_dense(files: ModelFiles, folder: str, width: int) -> Dense:
    stated = files.json(f"{folder}/config.json")
    _check_settings(files, stated, _FREE_DENSE_SETTINGS, _ON_EMBEDDINGS)
    activation = stated.get("activation_function", "torch.nn.modules.activation.Tanh")
    checks.choice(files.name, f"the activation of {folder}", activation, _DENSE_ACTIVATIONS)
    out = checks.count(files.name, f"out_features of {folder}", stated.get("out_features"))
    with open_tensors(files, f"{folder}/{WEIGHTS}") as tensors:
        weight = tensors.read("linear.weight", (out, width)).T
        bias = tensors.read("linear.bias", (out,)) if stated.get("bias", True) else [0] * out
    arrays = (jnp.asarray(x, jnp.float32) for x in (weight, bias))
    return Dense(next(arrays), next(arrays), _DENSE_ACTIVATIONS[activation])
