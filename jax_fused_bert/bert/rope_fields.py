"""Rotary positions in config.json, which has two spellings of them.

transformers 5 writes `rope_parameters`, by type of layer in ModernBERT. Older files have each base
in a field of its own, and `rope_scaling`. We read both, and write both.
"""

from typing import Any

from jax_fused_bert.bert.config import GLOBAL, LOCAL, BertConfig
from jax_fused_bert.ops import checks

NAMES = "rope_parameters", "rope_scaling"


def parse(model: str, fields: dict[str, Any], config: BertConfig) -> dict[str, float]:
    """The fields of `BertConfig` that those two give, for a config that has all the others."""
    parameters, scaling = (_object(model, name, fields.get(name)) for name in NAMES)
    by_field = {"rope_theta": scaling or parameters}
    if config.has("local_rope_theta"):
        if parameters and parameters.keys().isdisjoint([GLOBAL, LOCAL]):
            raise ValueError(
                f"{model}: rope_parameters must be by {GLOBAL!r} and {LOCAL!r}, got {parameters}."
            )
        if scaling.get("type", "default") != "default" and "rope_type" not in scaling:
            raise ValueError(
                f"{model}: transformers ignores this rope_scaling, {scaling}. Write rope_type for "
                "type to apply it, or else remove it."
            )
        by_field = {
            field: _object(model, "rope_parameters", parameters.get(kind)) | scaling
            for field, kind in [("rope_theta", GLOBAL), ("local_rope_theta", LOCAL)]
        }
    found: dict[str, float] = {}
    factors = set()
    for field, own in by_field.items():
        theta = getattr(config, field)
        if field == "local_rope_theta" and fields.get(field, theta) is None:
            theta = found["rope_theta"]
        own = {"partial_rotary_factor": fields.get("partial_rotary_factor")} | own
        found[field], factor = _theta_and_factor(model, {"rope_theta": theta} | own, config)
        factors.add(factor)
    if len(factors) > 1:
        raise ValueError(f"{model}: rope_parameters must scale all layers alike, got {parameters}.")
    return found | {"rope_factor": factors.pop()}


def of(config: BertConfig) -> dict[str, Any]:
    """The two fields for a config. None is for one to leave out."""
    scaling = None
    if config.rope_factor != 1:
        scaling = {"rope_type": "linear", "factor": config.rope_factor}

    def parameters(theta: float | None) -> dict[str, Any]:
        return {"rope_theta": theta, **(scaling or {"rope_type": "default"})}

    stated = parameters(config.rope_theta)
    if config.has("local_rope_theta"):
        stated = {GLOBAL: stated, LOCAL: parameters(config.local_rope_theta)}
    return {"rope_parameters": stated, "rope_scaling": scaling}


def _object(model: str, name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise ValueError(f"{model}: {name} must be an object, got {value!r}.")
    return value or {}


def _theta_and_factor(model: str, own: dict[str, Any], config: BertConfig) -> tuple[float, float]:
    for name, off in [("partial_rotary_factor", 1), ("mixed_b", None), (GLOBAL, None)]:
        if own.get(name) not in (None, off):
            raise ValueError(f"{model}: RoPE with {name}={own[name]!r} is unsupported.")
    kind = own.get("rope_type", own.get("type", "default"))
    kinds = ["default", "linear", *["ntk"] * (config.model_type == "gte")]
    checks.choice(model, "the rope_type of rope_parameters or rope_scaling", kind, kinds)
    theta = checks.positive(model, "rope_theta", own["rope_theta"])
    if kind == "default":
        return theta, 1.0
    factor = checks.positive(model, "the factor of RoPE scaling", own.get("factor"))
    # GTE's NTK scaling applies at every length, so it is another base with linear scaling.
    return (theta * factor, factor ** (2 / config.head_size)) if kind == "ntk" else (theta, factor)
