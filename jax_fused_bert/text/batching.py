"""Cuts tokenised texts into batches of very few shapes, since each shape is a compilation."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_fused_bert.text.tokenizer import Tokens


class Capacity(NamedTuple):
    """How much one compiled shape holds, and what it costs beside the others."""

    tokens: int
    texts: int
    cost: int


# The kernels stop at the last real token, so on a GPU spare rows cost only their pooling. But they
# choose their tiles by the buffer's size, and attention by its tokens for each text. These shapes
# are for one query, merged queries, pairs to rerank, passages and sentences.
_GPU_SHAPES = (128, 8), (2048, 64), (8192, 128), (32768, 256), (32768, 1024)
# The reference computes every row.
_REFERENCE_SHAPES = (32, 2), (64, 4), (128, 8), (512, 32), (2048, 16), (2048, 64), (2048, 256)
# A result for each token returns to the host with its spare rows, and is wanted less often.
_GPU_TOKEN_SHAPES = (1024, 64), (8192, 256)
_REFERENCE_TOKEN_SHAPES = (128, 8), (256, 2), (512, 32), (2048, 16)
_LONG_TEXTS = 4

# What a batch costs the reference besides its rows, in tokens.
_REFERENCE_OVERHEAD = 32


def capacities(on_gpu: bool, max_length: int, per_token: bool = False) -> tuple[Capacity, ...]:
    """The shapes to compile, from the smallest to one that holds any text."""
    shapes: Sequence[tuple[int, int]] = _GPU_SHAPES if on_gpu else _REFERENCE_SHAPES
    if per_token:
        shapes = _GPU_TOKEN_SHAPES if on_gpu else _REFERENCE_TOKEN_SHAPES
    # Long texts get shapes of their own, so that the others never pay for their rows.
    while (longest := shapes[-1][0]) < max_length:
        shapes = *shapes, (min(4 * longest, max_length), _LONG_TEXTS)
    return tuple(
        Capacity(tokens, texts, cost=1 if on_gpu else tokens + _REFERENCE_OVERHEAD)
        for tokens, texts in shapes
    )


class Batch(NamedTuple):
    """Texts that are filled up to a capacity with empty ones.

    Attributes:
      buffer: All that a program needs, in one array and so in one transfer. `fields` splits it.
      texts: How many are real, as are that many `tokens`.
    """

    buffer: np.ndarray
    capacity: Capacity
    texts: int
    tokens: int


def fields(buffer: Any, capacity: Capacity) -> tuple[Tokens, Any]:
    """The tokens in a batch's buffer, and the length of their prompt."""
    ids_end = capacity.tokens
    offsets_end = ids_end + capacity.texts + 1
    types = buffer[offsets_end:-1] if len(buffer) > offsets_end + 1 else None
    return Tokens(buffer[:ids_end], buffer[ids_end:offsets_end], types), buffer[-1]


def by_text(batch: Batch, result: np.ndarray) -> Iterator[np.ndarray]:
    """Each text's rows of a result that has one for each token, as float32 copies."""
    offsets = fields(batch.buffer, batch.capacity)[0].cu_seqlens[: batch.texts + 1]
    return (result[a:b].astype(np.float32) for a, b in itertools.pairwise(offsets.tolist()))


def empty_buffer(capacity: Capacity, with_types: bool) -> np.ndarray:
    return np.zeros(capacity.tokens * (1 + with_types) + capacity.texts + 2, np.int32)


def batches(
    tokens: Tokens, capacities: Sequence[Capacity], prompt_length: int = 0
) -> Iterator[Batch]:
    """The texts in order."""
    ids, cu_seqlens, types = tokens
    offsets, first = cu_seqlens.tolist(), 0
    while first < len(offsets) - 1:
        capacity, last = _next_batch(offsets, first, capacities)
        begin, end = offsets[first], offsets[last]
        buffer = empty_buffer(capacity, types is not None)
        own, _ = fields(buffer, capacity)
        own.input_ids[: end - begin] = ids[begin:end]
        own.cu_seqlens[: last - first] = cu_seqlens[first:last] - begin
        own.cu_seqlens[last - first :] = end - begin
        if types is not None and own.token_type_ids is not None:
            own.token_type_ids[: end - begin] = types[begin:end]
        buffer[-1] = prompt_length
        yield Batch(buffer, capacity, last - first, end - begin)
        first = last


def _next_batch(
    offsets: list[int], first: int, capacities: Sequence[Capacity]
) -> tuple[Capacity, int]:
    """The first capacity of those that do most for their cost, and where its texts end."""
    best, most = (capacities[-1], first), 0.0
    for capacity in capacities:
        last = bisect.bisect_right(offsets, offsets[first] + capacity.tokens, first) - 1
        last = min(last, first + capacity.texts)
        # An empty text counts for something too.
        work = (offsets[last] - offsets[first] + (last - first) / 1024) / capacity.cost
        if work > most:
            best, most = (capacity, last), work
        if last == len(offsets) - 1:
            break
    return best


def padded(tokens: Tokens, pad_id: int, length: int | None = None) -> dict[str, np.ndarray]:
    """All the texts as `[texts, length]`, by the names of a model's arguments."""
    lengths = np.diff(tokens.cu_seqlens)
    mask = np.arange(_size(lengths.max(initial=0), length)) < lengths[:, None]
    batch = {"attention_mask": mask.astype(np.int32)}
    for name, filler in (("input_ids", pad_id), ("token_type_ids", 0)):
        if (ids := getattr(tokens, name)) is not None:
            batch[name] = np.full(mask.shape, filler, np.int32)
            batch[name][mask] = ids
    return batch


def packed(tokens: Tokens, length: int | None = None) -> dict[str, np.ndarray]:
    """All the texts in `[length]`, by the names of the arguments of `Bert.packed`."""
    spare = _size(len(tokens.input_ids), length) - len(tokens.input_ids)
    ids = {"input_ids": tokens.input_ids, "token_type_ids": tokens.token_type_ids}
    batch = {name: np.pad(x, (0, spare)) for name, x in ids.items() if x is not None}
    return batch | {"cu_seqlens": tokens.cu_seqlens}


def _size(needed: int, length: int | None) -> int:
    if length is not None and length < needed:
        raise ValueError(f"TextEncoder: these texts need a length of {needed}, got {length}.")
    return needed if length is None else length
