"""Checks the arguments of a model's calls: shapes always, and values where they are concrete."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused_bert.bert.config import BertConfig
from jax_fused_bert.ops import checks, packing


class Ids(NamedTuple):
    """A call's int32 arrays, which broadcast to the shape of `input_ids`. None is the default."""

    input_ids: jax.Array
    position_ids: jax.Array | None
    token_type_ids: jax.Array | None


def padded(op: str, config: BertConfig, given: Ids, mask: Any) -> tuple[Ids, jax.Array | None]:
    """The ids and the mask of a padded batch."""
    checks.cells(op, "input_ids", given.input_ids)
    ids = _integers(op, given)
    shape = ids.input_ids.shape
    takes_choices = config.head == "multiple_choice"
    if takes_choices and len(shape) == 3:
        checks.extent(op, "batch * choices * length of input_ids", math.prod(shape))
    elif len(shape) != 2:
        wanted = "[batch, choices, length] or " * takes_choices + "[batch, length]"
        raise ValueError(f"{op}: input_ids must have shape {wanted}, got {shape}.")
    if ids.position_ids is None:
        _check_length(op, config, "input_ids", shape[-1])
    if mask is None:
        _check_ranges(op, config, given, np.ones((), bool))
        return ids, None
    checked = packing.as_mask(op, "attention_mask", mask)
    if checked.shape != shape:
        raise ValueError(
            f"{op}: attention_mask must have the shape of input_ids, {shape}, got {checked.shape}."
        )
    if (known := checks.concrete(mask)) is not None:
        _check_ranges(op, config, given, known != 0)
        if config.counts_distances and (holed := packing.has_holes(known != 0)).any():
            raise ValueError(
                f"{op}: {config.model_type} takes no attention_mask with padding between real "
                f"tokens, as in row {holed.argmax()}."
            )
    return ids, checked


def packed(op: str, config: BertConfig, given: Ids, cu_seqlens: Any) -> tuple[Ids, jax.Array]:
    """The ids and the offsets of packed sequences."""
    ids = _integers(op, given)
    shape = ids.input_ids.shape
    if not shape:
        raise ValueError(f"{op}: input_ids must have shape [..., tokens], got {shape}.")
    offsets = checks.offsets(op, cu_seqlens, shape[-1])
    if not _broadcasts(offsets.shape[:-1], shape[:-1]):
        raise ValueError(
            f"{op}: cu_seqlens must have shape [..., sequences + 1] with the leading axes of "
            f"input_ids, {shape[:-1]}, got {offsets.shape}."
        )
    if (known := checks.concrete(cu_seqlens)) is not None:
        if ids.position_ids is None:
            _check_length(op, config, "cu_seqlens", np.diff(known).max(initial=0))
        _check_ranges(op, config, given, np.arange(shape[-1]) < known[..., -1:])
    return ids, offsets


def _integers(op: str, given: Ids) -> Ids:
    input_ids = checks.integers(op, "input_ids", given.input_ids)

    def optional(name: str) -> jax.Array | None:
        if (value := getattr(given, name)) is None:
            return None
        array = checks.integers(op, name, value)
        if not _broadcasts(array.shape, input_ids.shape):
            raise ValueError(
                f"{op}: {name} must broadcast to the shape of input_ids, {input_ids.shape}, got "
                f"{array.shape}."
            )
        return array

    return Ids(input_ids, optional("position_ids"), optional("token_type_ids"))


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    try:
        return jnp.broadcast_shapes(shape, target) == target
    except (TypeError, ValueError):
        return False


def _check_length(op: str, config: BertConfig, name: str, length: int) -> None:
    if length > config.max_length:
        raise ValueError(
            f"{op}: the sequences of {name} must have at most the {config.max_length} tokens that "
            f"the model has positions for, got {length}."
        )


def _check_ranges(op: str, config: BertConfig, given: Ids, real: np.ndarray) -> None:
    """Checks the ids of real tokens only: padding and spare rows may hold anything."""
    limits = config.vocab_size, config.max_position_embeddings, config.type_vocab_size
    for name, value, limit in zip(Ids._fields, given, limits, strict=True):
        if limit and value is not None and (known := checks.concrete(value)) is not None:
            checks.in_range(op, name, np.where(real, known, 0), limit)
