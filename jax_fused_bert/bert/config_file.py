"""Translates between a `BertConfig` and transformers' config.json."""

import dataclasses
from typing import Any

import numpy as np

from jax_fused_bert.bert.config import BertConfig
from jax_fused_bert.bert.families import FAMILIES, HEADS, Family
from jax_fused_bert.ops import checks

NAME = "config.json"

_FIELDS = [field.name for field in dataclasses.fields(BertConfig) if field.name != "head"]
_HEADS_BY_CLASS = {"Model": None, "ForPreTraining": "masked_lm"} | {
    ending: head for head, ending in HEADS.items()
}


def parse(model: str, fields: dict[str, Any], overrides: dict[str, Any]) -> BertConfig:
    """The config that the fields of a model's file state, with those of `overrides` changed."""
    family = _family(model, fields)
    position_type = fields.get("position_embedding_type", "absolute")
    checks.choice(model, "position_embedding_type", position_type, ["absolute"])
    if fields.get("is_decoder"):
        raise ValueError(f"{model}: is_decoder must be false, as only encoders are supported.")
    stated = dict(family.defaults)
    for name in _FIELDS:
        if (theirs := family.renamed.get(name, name)) in fields:
            stated[name] = fields[theirs]
    if "head" not in overrides:
        stated["head"] = head(model, fields)
    if overrides.keys() & {"num_labels", "id2label"}:
        stated |= {"num_labels": None, "id2label": None}
    return BertConfig(**stated | overrides)


def _family(model: str, fields: dict[str, Any]) -> Family:
    checks.choice(model, "model_type", fields.get("model_type"), FAMILIES)
    return FAMILIES[fields["model_type"]]


def head(model: str, fields: dict[str, Any]) -> str | None:
    """The head of the architecture that the fields name."""
    family = _family(model, fields)
    if not (architectures := fields.get("architectures")):
        return None
    # XLM-R's checkpoints also name RoBERTa's classes, so any family's will do.
    name = str(architectures[0] if isinstance(architectures, list) else architectures)
    for ending, kind in _HEADS_BY_CLASS.items():
        if name in (other.name + ending for other in FAMILIES.values()):
            return kind
    raise ValueError(
        f"{model}: the architecture must be {family.name} and one of {list(_HEADS_BY_CLASS)}, got "
        f"{name!r}. Pass head=None to Bert.from_pretrained for its encoder alone."
    )


def fields_of(config: BertConfig, dtype: np.dtype) -> dict[str, Any]:
    """The fields of the file, for weights that are stored in `dtype`."""
    family = config.family
    values = {name: getattr(config, name) for name in _FIELDS if name not in family.fixed}
    if config.id2label is not None:
        values["id2label"] = dict(enumerate(config.id2label))
        values["label2id"] = {label: index for index, label in enumerate(config.id2label)}
    if config.classifier_dropout is None and "classifier_dropout" in family.defaults:
        values["classifier_dropout"] = config.hidden_dropout_prob
    return {
        "architectures": [family.name + HEADS.get(config.head or "", "Model")],
        "dtype": dtype.name,
        **{family.renamed.get(name, name): x for name, x in values.items() if x is not None},
    }
