"""Translates between a `BertConfig` and transformers' config.json."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jax_fused_bert.bert import rope_fields
from jax_fused_bert.bert.config import GLOBAL, OPTIONS, BertConfig, label_names
from jax_fused_bert.bert.families import FAMILIES, OLD_MODEL_TYPES
from jax_fused_bert.bert.family import HEADS, LANGUAGE_MODELS, Family
from jax_fused_bert.ops import checks

NAME = "config.json"
WEIGHTS_FIELD = "transformers_weights"
FORMAT_FIELD = "jax_fused_bert"

# The fields of `BertConfig` that are not fields of the file.
_DERIVED = "head", "other_fields", "rope_factor"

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
    _check_supported(model, fields | _only(overrides, ["is_causal"]), family)
    stated, others = dict(family.file_defaults), _without(fields, _REWRITTEN)
    stated |= {name: fields[x] for name, x in family.old_names.items() if fields.get(x) is not None}
    longest = stated.get("max_position_embeddings")
    for name in _stated_fields(family):
        for theirs in (family.renamed.get(name, name), *[name] * (name in _ALIASES)):
            if theirs in fields:
                stated[name] = fields[theirs]
                if fields[theirs] is not None:
                    others.pop(theirs, None)
    if stated.get("pad_token_id") == family.defaults.get("pad_token_id") == -1:
        others["pad_token_id"] = -1  # Carried along, since it would otherwise be saved as null.
    # transformers takes this half of ModernBERT's window too, and over the whole.
    if "local_attention" in family.defaults and others.get("sliding_window") is not None:
        reach = checks.count(model, "sliding_window", others.pop("sliding_window"))
        stated["local_attention"] = 2 * reach
    # Nomic's newer files have the length that it was trained on too, which limits nothing.
    if isinstance(longest, int) and isinstance(stated["max_position_embeddings"], int):
        stated["max_position_embeddings"] = max(longest, stated["max_position_embeddings"])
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
    if _replaces_head(fields, family, stated["head"]):
        stale.update(_OF_THE_HEAD)
    if "global_attn_every_n_layers" in overrides:
        stated.pop("layer_types", None)
    if "rope_theta" in family.defaults:
        stale.update(rope_fields.NAMES, ["layer_types"])
        stated |= rope_fields.parse(model, fields, BertConfig(**stated | overrides))
    is_scaled_gte = family is FAMILIES["gte"] and stated["rope_factor"] != 1
    if fields["model_type"] in OLD_MODEL_TYPES or is_scaled_gte:
        stale.add("auto_map")  # That code would misread the fields that we save.
    stated["other_fields"] = _without(others, stale)
    config = BertConfig(**stated | overrides)
    if config.head is not None:
        _check_required(model, fields, config.head_layout.required)
    return config


def with_new_head(
    config: BertConfig, fields: dict[str, Any], overrides: dict[str, Any]
) -> BertConfig:
    """The config for a head whose last layer is drawn, less what the file says of the old one."""
    changes: dict[str, Any] = {}
    stale = set(_OF_THE_HEAD)
    if _replaces_head(fields, config.family, config.head) and "id2label" not in overrides:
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
    if (ending := _class_ending(name)) not in (heads := _heads_by_class(family)):
        raise ValueError(
            f"{model}: the architecture must be {family.name} and one of {list(heads)}, "
            f"got {name!r}. Pass head=None to Bert.from_pretrained for its encoder alone."
        )
    return heads[ending]


def fields_of(config: BertConfig, dtype: np.dtype) -> dict[str, Any]:
    """The fields of the file, for weights that are stored in `dtype`."""
    family, others = config.family, json.loads(config.other_fields)
    values = {name: getattr(config, name) for name in _stated_fields(family)}
    values |= {old: values[name] for name, old in family.old_names.items() if old in others}
    if config.rope_theta is not None:
        values |= rope_fields.of(config)
    if config.has("layer_types"):
        values["layer_types"] = list(config.attention_types)
    if config.has("num_key_value_heads"):
        values["num_key_value_heads"] = config.layer_specs[0].key_heads
    if "pad_token_id" in others or config.pad_token_id == -1:
        # transformers tells null from -1 and from the default, so a file keeps the one that it had.
        spelling = {"pad_token_id": others.get("pad_token_id")}
        if dataclasses.replace(config, **spelling).pad_token_id == config.pad_token_id:
            values, others = _without(values, spelling), others | spelling
    values |= _label_fields(config.id2label)
    # Labels that were carried as they came are written only while the config agrees with them.
    carried = {name: others[name] for name in _LABELS if name in others}
    count = len(next(iter(carried.values()), ()))
    if count == config.num_labels and _labels(carried)["id2label"] == config.id2label:
        values |= carried
    if config.classifier_dropout is None and "classifier_dropout" in family.file_defaults:
        values["classifier_dropout"] = config.hidden_dropout_prob
    return _without(others, (*_REWRITTEN, *_LABELS, *_ALIASES)) | {
        "architectures": [family.name + HEADS.get(config.head or "", "Model")],
        **dict.fromkeys(["dtype", *others.keys() & {"torch_dtype"}], dtype.name),
        **{family.renamed.get(name, name): x for name, x in values.items() if x is not None},
    }


def _without(fields: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _only(fields: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: fields[name] for name in names if name in fields}


def _family(model: str, fields: dict[str, Any]) -> Family:
    checks.choice(model, "model_type", fields.get("model_type"), [*FAMILIES, *OLD_MODEL_TYPES])
    return FAMILIES[OLD_MODEL_TYPES.get(fields["model_type"], fields["model_type"])]


def _stated_fields(family: Family) -> list[str]:
    """The fields of `BertConfig` that a family's file has, under whatever names."""
    absent = {*_DERIVED, *family.fixed, *OPTIONS.difference(family.defaults)}
    return [field.name for field in dataclasses.fields(BertConfig) if field.name not in absent]


def _heads_by_class(family: Family) -> dict[str, str | None]:
    pretraining = {"ForPreTraining": "masked_lm"} if "masked_lm" in family.heads else {}
    return {"Model": None, **pretraining} | {HEADS[head]: head for head in family.heads}


def _check_required(model: str, fields: dict[str, Any], required: Mapping[str, Any]) -> None:
    for name, value in required.items():
        if fields.get(name, value) != value:
            wanted = "null" if value is None else repr(value)
            raise ValueError(f"{model}: {name} must be {wanted} or absent, got {fields[name]!r}.")


def _check_supported(model: str, fields: dict[str, Any], family: Family) -> None:
    for name, what in _without(_UNSUPPORTED, family.defaults).items():
        if fields.get(name):
            raise ValueError(f"{model}: {name} must be false or absent, as {what} are unsupported.")
    stated = {name: x for name, x in fields.items() if x not in (None, "")}
    _check_required(model, stated, family.required)
    if "is_causal" in family.defaults:
        if fields.get("is_causal", True) is None:
            raise ValueError(f"{model}: is_causal must be true, false or absent, got null.")
        if (types := fields.get("layer_types")) and types != [GLOBAL] * len(types):
            raise ValueError(f"{model}: layer_types must all be {GLOBAL!r}, got {types!r}.")
        if fields.get("use_bidirectional_attention") and fields.get("is_causal") is None:
            raise ValueError(
                f"{model}: use_bidirectional_attention is set, but transformers ignores it and "
                f'attends causally. State "is_causal" in {NAME} to say which is right.'
            )
    classes = fields["auto_map"] if isinstance(fields.get("auto_map"), dict) else {}
    for name, code in classes.items():
        is_known = str(code).rpartition(".")[2].startswith(family.published_code)
        if name.startswith(("AutoModel", "AutoConfig")) and not is_known:
            raise ValueError(
                f"{model}: auto_map names the checkpoint's own code, {code!r}, which is never run. "
                f"If it computes what {family.name} does, remove that field from {NAME}."
            )


def _architecture(fields: dict[str, Any]) -> str | None:
    if not (names := fields.get("architectures")):
        return None
    return str(names[0] if isinstance(names, list) else names)


def _class_ending(name: str) -> str:
    """XLM-R's checkpoints also name RoBERTa's classes, so any family's will do."""
    starts = (x for family in FAMILIES.values() for x in (family.name, *family.published_code))
    return next((name.removeprefix(start) for start in starts if name.startswith(start)), "")


def _replaces_head(fields: dict[str, Any], family: Family, head: str | None) -> bool:
    """Whether the file describes a head with labels, and `head` is of another kind."""
    stored = _heads_by_class(family).get(_class_ending(_architecture(fields) or ""))
    return head is not None and stored not in (None, *LANGUAGE_MODELS, head)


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
