"""Cuts tokenised texts into batches of very few shapes, since each shape is a compilation."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jax_fused_bert.text.tokenizer import Tokens


class Capacity(NamedTuple):
    """How much one compiled shape holds, and what it costs beside the others."""

    tokens: int
    texts: int
    cost: int


# The kernels stop at the last real token, so on a GPU spare rows cost only their pooling. The
# reference computes them all, and sizes its attention's tiles by the tokens for each text.
_GPU_CAPACITIES = (1024, 64), (16384, 1024)
_REFERENCE_CAPACITIES = (32, 2), (64, 4), (128, 8), (512, 32), (2048, 16), (2048, 64), (2048, 256)

# What a batch costs the reference besides its rows, in tokens.
_REFERENCE_OVERHEAD = 32


def capacities(on_gpu: bool, max_length: int) -> tuple[Capacity, ...]:
    """The shapes to compile, from the smallest to one that holds any text."""
    shapes = _GPU_CAPACITIES if on_gpu else _REFERENCE_CAPACITIES
    longest = shapes[-1][0]
    return tuple(
        Capacity(
            max(tokens, max_length) if tokens == longest else tokens,
            texts,
            cost=1 if on_gpu else tokens + _REFERENCE_OVERHEAD,
        )
        for tokens, texts in shapes
    )


def batches(tokens: Tokens, capacities: Sequence[Capacity]) -> Iterator[tuple[Tokens, int]]:
    """The texts in order, as batches that are filled up with empty sequences, and their counts."""
    offsets = tokens.cu_seqlens
    first = 0
    while first < len(offsets) - 1:
        reach = offsets[first : first + capacities[-1].texts + 1] - offsets[first]
        fitting = {
            c: min(int(np.searchsorted(reach, c.tokens, side="right")) - 1, c.texts)
            for c in capacities
        }
        # The first of those that do most for their cost. An empty text counts for something too.
        capacity = max(capacities, key=lambda c: (reach[fitting[c]] + fitting[c] / 1024) / c.cost)
        texts = fitting[capacity]
        used = reach[texts]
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
