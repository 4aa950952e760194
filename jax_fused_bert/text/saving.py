"""Lays an encoder's tokenizer and settings out as the files that sentence-transformers reads."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jax_fused_bert.bert import BertConfig
from jax_fused_bert.bert.files import ModelFiles
from jax_fused_bert.bert.tensors import PICKLE, WEIGHTS
from jax_fused_bert.text import tokenizer
from jax_fused_bert.text.modules import CONFIG, MEAN, POOLING_WIDTHS, Module
from jax_fused_bert.text.origin import CLASSIFIER
from jax_fused_bert.text.settings import (
    CROSS_ENCODER,
    MODEL_CONFIG,
    MODULES,
    PLAIN_TRANSFORMERS,
    SENTENCE_TRANSFORMER,
    TOKENIZER_ARGUMENTS,
    TRANSFORMER_CONFIGS,
    Settings,
    module_kind,
)

_TOKENIZER_CONFIG = "tokenizer_config.json"
_MODULE_FILES = CONFIG, WEIGHTS, PICKLE
# Every release of sentence-transformers knows the module by this name.
_TRANSFORMER = {"type": "sentence_transformers.models.Transformer"}


def files_of(
    config: BertConfig,
    tokenizer_files: Mapping[str, bytes],
    settings: Settings,
    modules: Sequence[Module],
) -> dict[str, bytes]:
    """Every file but the model's own, by its path in the folder."""
    kind = _kind(config, settings, modules)
    files = dict(tokenizer_files)
    if config.head == CLASSIFIER:
        # Either class may open a classifier, and each skips the files that are for the other.
        stated = json.loads(files.get(_TOKENIZER_CONFIG, b"{}"))
        files[_TOKENIZER_CONFIG] = _json(stated | {"model_max_length": settings.max_length})
    files[MODEL_CONFIG] = _json(_model_config(settings, kind))
    files[TRANSFORMER_CONFIGS[0]] = _json(_transformer_config(settings, kind))
    first = settings.modules[0] if settings.modules else _TRANSFORMER
    entries = [{**first, "idx": 0, "name": "0", "path": ""}]
    for index, module in enumerate(modules if kind == SENTENCE_TRANSFORMER else (), 1):
        folder, fields = f"{index}_{module_kind(module.entry)}", dict(module.config)
        if index == 1:
            names = [name for name in POOLING_WIDTHS if name in fields] or POOLING_WIDTHS[:1]
            fields |= dict.fromkeys(names, config.hidden_size)
        files[f"{folder}/{CONFIG}"] = _json(fields)
        if module.weights is not None:
            files[f"{folder}/{WEIGHTS}"] = module.weights
        entries.append({**module.entry, "idx": index, "name": str(index), "path": folder})
    return files | {MODULES: _json(entries)}


def stale_files(folder: Path) -> Iterator[str]:
    """What an earlier encoder may have left in a folder, for a loader to mix with the new one."""
    yield from (*tokenizer.FILES, *TRANSFORMER_CONFIGS)
    try:
        earlier = ModelFiles(folder).json(MODULES, kind=list)
    except (FileNotFoundError, ValueError):
        return
    root = folder.resolve()
    for entry in earlier[1:]:
        path = entry.get("path") if isinstance(entry, dict) else None
        # A path or a link that leads out of the folder is not ours to clear.
        if isinstance(path, str) and root in (place := (root / path).resolve()).parents:
            yield from (str(place.relative_to(root) / name) for name in _MODULE_FILES)


def _kind(config: BertConfig, settings: Settings, modules: Sequence[Module]) -> str:
    if config.head != CLASSIFIER:
        return SENTENCE_TRANSFORMER
    # A CrossEncoder's files have no place for these.
    has_own_embeddings = settings.truncate_dim or list(modules) != [MEAN]
    return settings.kind or (SENTENCE_TRANSFORMER if has_own_embeddings else CROSS_ENCODER)


def _model_config(settings: Settings, kind: str) -> dict[str, Any]:
    fields = {**settings.model_config, "model_type": kind, "truncate_dim": settings.truncate_dim}
    if settings.truncate_dim is None:
        del fields["truncate_dim"]
    if kind != settings.kind:
        fields.pop("default_prompt_name", None)
    return fields


def _transformer_config(settings: Settings, kind: str) -> dict[str, Any]:
    fields = {**settings.transformer_config, "max_seq_length": settings.max_length}
    for name in TOKENIZER_ARGUMENTS:
        if "model_max_length" in (fields.get(name) or {}):
            fields[name] = fields[name] | {"model_max_length": settings.max_length}
    # Releases before 5.4 know none of these fields, and a SentenceTransformer needs none.
    plain = PLAIN_TRANSFORMERS[kind]
    return fields | {n: x for n, x in plain.items() if n in fields or kind == CROSS_ENCODER}


def _json(contents: Any) -> bytes:
    # A lone surrogate can only be written as its JSON escape, which is also Python's.
    text = json.dumps(contents, indent=2, ensure_ascii=False) + "\n"
    return text.encode(errors="backslashreplace")
