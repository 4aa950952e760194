"""Cuts tokenised texts into batches of very few shapes, since each shape is a compilation."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jax_fused_bert.text.tokenizer import Tokens


class Capacity(NamedTuple):
    """How much one compiled shape holds."""

    tokens: int
    texts: int


# The kernels stop at the last real token, so on a GPU spare rows cost only their pooling. The
# reference computes them all, and needs finer steps.
_GPU_CAPACITIES = Capacity(1024, 64), Capacity(16384, 1024)
_REFERENCE_CAPACITIES = Capacity(128, 16), Capacity(512, 64), Capacity(2048, 256)


def capacities(on_gpu: bool, max_length: int) -> tuple[Capacity, ...]:
    """The shapes to compile, from the smallest to one that holds any text."""
    *smaller, largest = _GPU_CAPACITIES if on_gpu else _REFERENCE_CAPACITIES
    return (*smaller, largest._replace(tokens=max(largest.tokens, max_length)))


def batches(tokens: Tokens, capacities: Sequence[Capacity]) -> Iterator[tuple[Tokens, int]]:
    """The texts in order, as batches that are filled up with empty sequences, and their counts."""
    offsets, largest = tokens.cu_seqlens, capacities[-1]
    first = 0
    while first < len(offsets) - 1:
        reach = offsets[first : first + largest.texts + 1] - offsets[first]
        texts = int(np.searchsorted(reach, largest.tokens, side="right")) - 1
        used = reach[texts]
        capacity = next(c for c in capacities if used <= c.tokens and texts <= c.texts)
        rows = slice(offsets[first], offsets[first + texts])
        spare = np.zeros(capacity.tokens - used, np.int32)
        input_ids, types = np.append(tokens.input_ids[rows], spare), tokens.token_type_ids
        types = None if types is None else np.append(types[rows], spare)
        cu_seqlens = np.full(capacity.texts + 1, used, np.int32)
        cu_seqlens[:texts] = reach[:texts]
        yield Tokens(input_ids, cu_seqlens, types), texts
        first += texts


def padded(tokens: Tokens, pad_id: int) -> dict[str, np.ndarray]:
    """All the texts as one batch, `[texts, longest]`, by the names of a model's arguments."""
    lengths = np.diff(tokens.cu_seqlens)
    mask = np.arange(lengths.max(initial=0)) < lengths[:, None]
    batch = {"attention_mask": mask.astype(np.int32)}
    for name, filler in (("input_ids", pad_id), ("token_type_ids", 0)):
        if (ids := getattr(tokens, name)) is not None:
            batch[name] = np.full(mask.shape, filler, np.int32)
            batch[name][mask] = ids
    return batch
