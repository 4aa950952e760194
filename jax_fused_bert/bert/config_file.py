"""Translates between a `BertConfig` and transformers' config.json."""

import dataclasses
import json
from collections.abc import Collection
from typing import Any

import numpy as np

from jax_fused_bert.bert.config import BertConfig, label_names
from jax_fused_bert.bert.families import FAMILIES, HEADS, Family
from jax_fused_bert.bert.parameters import RELATIVE_BUCKETS
from jax_fused_bert.ops import checks

NAME = "config.json"
WEIGHTS_FIELD = "transformers_weights"
FORMAT_FIELD = "jax_fused_bert"

_ALL_FIELDS = [field.name for field in dataclasses.fields(BertConfig)]
_FIELDS = [name for name in _ALL_FIELDS if name not in ("head", "other_fields")]
_HEADS_BY_CLASS = {"Model": None, "ForPreTraining": "masked_lm"} | {
    ending: head for head, ending in HEADS.items()
}

# The fields that must be off, and what we would need to honour each.
_UNSUPPORTED = {
    "is_decoder": "decoders",
    "is_causal": "causal encoders",
    "add_cross_attention": "layers with cross-attention",
    "pruned_heads": "pruned heads",
    "per_layer_config": "layers that differ",
    "quantization_config": "transformers' quantised weights",
    "configuration_files": "configs for particular versions of transformers",
    "attribute_map": "renamed fields",
}
# transformers takes these by our names too, and over the names that a family has for them.
_ALIASES = "hidden_size", "num_attention_heads", "num_hidden_layers"
# What describes the saved files, and is never carried over from those that were loaded.
_REWRITTEN = "architectures", "dtype", "head", "other_fields", WEIGHTS_FIELD, FORMAT_FIELD
_LABELS = "id2label", "label2id"
# What tells other libraries how to read the logits of a trained head.
_OF_THE_HEAD = (
    "problem_type",
    "finetuning_task",
    "_num_labels",
    "sentence_transformers",
    "sbert_ce_default_activation_function",
)


def parse(model: str, fields: dict[str, Any], overrides: dict[str, Any]) -> BertConfig:
    """The config that the fields of a model's file state, with those of `overrides` changed."""
    fields = fields | {"model_type": overrides.get("model_type", fields.get("model_type"))}
    family = _family(model, fields)
    _check_supported(model, fields, family)
    stated, others = dict(family.defaults), _without(fields, _REWRITTEN)
    for name in (name for name in _FIELDS if name not in family.fixed):
        for theirs in (family.renamed.get(name, name), *[name] * (name in _ALIASES)):
            if theirs in fields:
                stated[name] = fields[theirs]
                if fields[theirs] is not None:
                    others.pop(theirs, None)
    stated |= _labels(fields)
    # Labels that we would not write again as they are stay as the file has them.
    labels = {name: fields[name] for name in _LABELS if fields.get(name)}
    others = _without(others, _LABELS)
    if not labels.items() <= _label_fields(stated["id2label"]).items():
        others |= labels
    stated["head"] = overrides["head"] if "head" in overrides else head(model, fields)
    if "id2label" in overrides:
        stated["num_labels"] = None
    elif overrides.get("num_labels", stated["num_labels"]) != stated["num_labels"]:
        stated["id2label"] = None
    stale = {*overrides, *(_LABELS if "id2label" in overrides else ())}
    if _replaces_head(fields, stated["head"]):
        stale.update(_OF_THE_HEAD)
    stated["other_fields"] = _without(others, stale)
    return BertConfig(**stated | overrides)


def with_new_head(
    config: BertConfig, fields: dict[str, Any], overrides: dict[str, Any]
) -> BertConfig:
    """The config for a head whose last layer is drawn, less what the file says of the old one."""
    changes: dict[str, Any] = {}
    stale = set(_OF_THE_HEAD)
    if _replaces_head(fields, config.head) and "id2label" not in overrides:
        changes |= {"id2label": None, "num_labels": overrides.get("num_labels")}
        stale.update(_LABELS)
    if "other_fields" not in overrides:
        changes["other_fields"] = _without(json.loads(config.other_fields), stale)
    return dataclasses.replace(config, **changes)


def head(model: str, fields: dict[str, Any]) -> str | None:
    """The head of the architecture that the fields name."""
    family = _family(model, fields)
    if (name := _architecture(fields)) is None:
        return None
    if (ending := _class_ending(name)) not in _HEADS_BY_CLASS:
        raise ValueError(
            f"{model}: the architecture must be {family.name} and one of {list(_HEADS_BY_CLASS)}, "
            f"got {name!r}. Pass head=None to Bert.from_pretrained for its encoder alone."
        )
    return _HEADS_BY_CLASS[ending]


def fields_of(config: BertConfig, dtype: np.dtype) -> dict[str, Any]:
    """The fields of the file, for weights that are stored in `dtype`."""
    family, others = config.family, json.loads(config.other_fields)
    values = {name: getattr(config, name) for name in _FIELDS if name not in family.fixed}
    values |= _label_fields(config.id2label)
    # Labels that were carried as they came are written only while the config agrees with them.
    carried = {name: others[name] for name in _LABELS if name in others}
    count = len(next(iter(carried.values()), ()))
    if count == config.num_labels and _labels(carried)["id2label"] == config.id2label:
        values |= carried
    if config.classifier_dropout is None and "classifier_dropout" in family.defaults:
        values["classifier_dropout"] = config.hidden_dropout_prob
    return _without(others, (*_REWRITTEN, *_LABELS, *_ALIASES)) | {
        "architectures": [family.name + HEADS.get(config.head or "", "Model")],
        **dict.fromkeys(["dtype", *others.keys() & {"torch_dtype"}], dtype.name),
        **{family.renamed.get(name, name): x for name, x in values.items() if x is not None},
    }


def _without(fields: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _family(model: str, fields: dict[str, Any]) -> Family:
    checks.choice(model, "model_type", fields.get("model_type"), FAMILIES)
    return FAMILIES[fields["model_type"]]


def _check_supported(model: str, fields: dict[str, Any], family: Family) -> None:
    for name, what in _UNSUPPORTED.items():
        if fields.get(name):
            raise ValueError(f"{model}: {name} must be false or absent, as {what} are unsupported.")
    position_type = fields.get("position_embedding_type") or "absolute"
    checks.choice(model, "position_embedding_type", position_type, ["absolute"])
    buckets = fields.get("relative_attention_num_buckets", RELATIVE_BUCKETS)
    if family.relative_bias and buckets != RELATIVE_BUCKETS:
        raise ValueError(
            f"{model}: relative_attention_num_buckets must be {RELATIVE_BUCKETS}, got {buckets!r}."
        )
    classes = fields["auto_map"] if isinstance(fields.get("auto_map"), dict) else {}
    for name in classes:
        if name.startswith(("AutoModel", "AutoConfig")):
            raise ValueError(
                f"{model}: auto_map names the checkpoint's own code, {classes[name]!r}, which is "
                f"never run. If it computes what {family.name} does, remove that field from {NAME}."
            )


def _architecture(fields: dict[str, Any]) -> str | None:
    if not (names := fields.get("architectures")):
        return None
    return str(names[0] if isinstance(names, list) else names)


def _class_ending(name: str) -> str:
    """XLM-R's checkpoints also name RoBERTa's classes, so any family's will do."""
    starts = (family.name for family in FAMILIES.values() if name.startswith(family.name))
    return next((name.removeprefix(start) for start in starts), "")


def _replaces_head(fields: dict[str, Any], head: str | None) -> bool:
    """Whether the file describes a head with labels, and `head` is of another kind."""
    stored = _HEADS_BY_CLASS.get(_class_ending(_architecture(fields) or ""))
    return head is not None and stored not in (None, "masked_lm", head)


def _labels(fields: dict[str, Any]) -> dict[str, Any]:
    """The labels' number and names. As in transformers, num_labels wins if the two disagree.

    Ids that do not count from 0 leave open which logit has which name, so they give only a number.
    """
    count, names = fields.get("num_labels"), fields.get("id2label") or None
    if count is None:
        count = len(names) if isinstance(names, dict | list) else 2
    try:
        names = label_names(NAME, names)
    except ValueError:
        names = None
    return {"num_labels": count, "id2label": names if names and len(names) == count else None}


def _label_fields(names: tuple[str, ...] | None) -> dict[str, Any]:
    if names is None:
        return {}
    return {
        "id2label": {str(index): name for index, name in enumerate(names)},
        "label2id": {name: index for index, name in enumerate(names)},
    }
