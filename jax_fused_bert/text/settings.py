"""Reads how a checkpoint turns text into an embedding, from sentence-transformers' files.

A setting that would change the embeddings and is not implemented is an error, never ignored.
"""

from typing import Any, NamedTuple

from jax_fused_bert.bert.files import ModelFiles
from jax_fused_bert.ops import checks
from jax_fused_bert.text import pooling

# Older files have a flag for each mode. The modes' results are concatenated in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}

# What newer files state about a plain text encoder.
_PLAIN_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_FREE_TRANSFORMER_SETTINGS = {"max_seq_length", "do_lower_case", "unpad_inputs"}


class Settings(NamedTuple):
    """Everything around the model that decides an embedding."""

    max_length: int
    truncation_side: str
    lower_case: bool
    pooling_modes: tuple[str, ...]
    normalize: bool


def read_settings(files: ModelFiles, max_positions: int) -> Settings:
    """A checkpoint without sentence-transformers' modules gets mean pooling, as it does there."""
    transformer: dict[str, Any] = {}
    pooling_modes: tuple[str, ...] = ("mean",)
    normalize = False
    if modules := files.json("modules.json", required=False, kind=list):
        _check_model(files)
        normalize = _check_modules(files, modules)
        transformer = _read_transformer(files)
        pooling_modes = _read_pooling(files, modules[1]["path"])
    tokenizer = files.json("tokenizer_config.json", required=False)
    stated = (
        transformer.get("max_seq_length")
        or tokenizer.get("model_max_length")
        or tokenizer.get("max_len")
        or max_positions
    )
    truncation_side = tokenizer.get("truncation_side", "right")
    checks.choice(files.name, "truncation_side", truncation_side, ["left", "right"])
    return Settings(
        max_length=int(min(stated, max_positions)),
        truncation_side=truncation_side,
        lower_case=bool(transformer.get("do_lower_case")),
        pooling_modes=pooling_modes,
        normalize=normalize,
    )


def _unsupported(files: ModelFiles, what: str) -> ValueError:
    return ValueError(f"{files.name}: TextEncoder does not support {what}.")


def _check_model(files: ModelFiles) -> None:
    model = files.json("config_sentence_transformers.json", required=False)
    if (kind := model.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        raise _unsupported(files, f"the model type {kind!r}")
    if (name := model.get("default_prompt_name")) and model.get("prompts", {}).get(name):
        raise _unsupported(files, f"the default prompt {name!r}")
    if model.get("truncate_dim"):
        raise _unsupported(files, "the setting truncate_dim")


def _check_modules(files: ModelFiles, modules: list[dict[str, Any]]) -> bool:
    """Whether the modules, which must be Transformer, Pooling and perhaps Normalize, normalise."""
    # The modules' packages differ between releases of sentence-transformers.
    kinds = [
        kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
        for kind in (module["type"] for module in modules)
    ]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise _unsupported(
            files, f"the modules {kinds}, only Transformer, Pooling and an optional Normalize"
        )
    if folder := modules[0]["path"]:
        raise _unsupported(files, f"a Transformer module in the subfolder {folder!r}")
    return kinds[-1] == "Normalize"


def _read_transformer(files: ModelFiles) -> dict[str, Any]:
    settings = files.json("sentence_bert_config.json", required=False)
    for name, value in settings.items():
        if (
            value
            and name not in _FREE_TRANSFORMER_SETTINGS
            and value != _PLAIN_TRANSFORMER.get(name)
        ):
            raise _unsupported(files, f"the setting {name}={value!r}")
    return settings


def _read_pooling(files: ModelFiles, folder: str) -> tuple[str, ...]:
    settings = files.json(f"{folder}/config.json")
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag)]
    stated = settings.get("pooling_mode") or flagged or "mean"
    modes = (stated,) if isinstance(stated, str) else tuple(stated)
    for mode in modes:
        checks.choice(files.name, "the pooling mode", mode, pooling.MODES)
    return modes
