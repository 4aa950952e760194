"""Compares and compresses embeddings on the host, as sentence-transformers does."""

from collections.abc import Callable
from typing import Any

import numpy as np

# Each function of pairs of rows. Distances are negated, so that more is always closer.
SIMILARITIES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "cosine": lambda a, b: np.vecdot(unit(a), unit(b)),
    "dot": np.vecdot,
    "euclidean": lambda a, b: -np.linalg.norm(a - b, axis=-1),
    "manhattan": lambda a, b: -np.abs(a - b).sum(-1),
}
PRECISIONS = "float32", "int8", "uint8", "binary", "ubinary"


def unit(rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    return np.divide(rows, np.maximum(np.sqrt(np.vecdot(rows, rows)), 1e-12)[..., None], out=out)


def similarity(name: str, a: Any, b: Any) -> np.ndarray:
    """Each row of `a` against each row of `b`."""
    a, b = map(np.atleast_2d, _operands("similarity", a, b))
    if name in ("cosine", "dot"):
        return unit(a) @ unit(b).T if name == "cosine" else a @ b.T
    # A row of the shorter at a time, since all the differences together may not fit in memory.
    scores = np.empty((len(a), len(b)), np.float32)
    few, many, by_few = (a, b, scores) if len(a) <= len(b) else (b, a, scores.T)
    for index, row in enumerate(few):
        by_few[index] = SIMILARITIES[name](row, many)
    return scores


def similarity_pairwise(name: str, a: Any, b: Any) -> np.ndarray:
    """Each row of `a` against the same row of `b`."""
    a, b = _operands("similarity_pairwise", a, b)
    if a.ndim == b.ndim == 2 and len(a) != len(b) and 1 not in (len(a), len(b)):
        raise ValueError(
            f"TextEncoder: similarity_pairwise needs as many embeddings on both sides, got "
            f"{a.shape} and {b.shape}."
        )
    return SIMILARITIES[name](a, b)


def _operands(op: str, a: Any, b: Any) -> tuple[np.ndarray, np.ndarray]:
    a, b = np.asarray(a), np.asarray(b)
    if a.dtype.kind in "SU" or b.dtype.kind in "SU":
        raise TypeError(f"TextEncoder: {op} takes embeddings, not texts. Pass encode(texts).")
    if not {a.ndim, b.ndim} <= {1, 2} or a.shape[-1] != b.shape[-1]:
        raise ValueError(
            f"TextEncoder: {op} needs embeddings of one length, as [length] or [texts, length], "
            f"got {a.shape} and {b.shape}."
        )
    return a.astype(np.float32, copy=False), b.astype(np.float32, copy=False)


def with_precision(rows: np.ndarray, precision: str) -> np.ndarray:
    """A bit for each sign, or 256 levels between the least and the most of each column."""
    if precision == "float32":
        return rows
    if precision.endswith("binary"):
        levels = np.packbits(rows > 0, -1)
    elif len(rows) == 1:
        raise ValueError(
            f"TextEncoder: precision={precision!r} takes its ranges from the texts of the call, so "
            "it needs more than one."
        )
    else:
        least = rows.min(0, initial=np.inf)
        steps = (rows.max(0, initial=-np.inf) - least) / 255
        levels = ((rows - least) / np.where(steps > 0, steps, 1)).clip(0, 255).astype(np.uint8)
    return levels if precision.startswith("u") else (levels ^ 128).view(np.int8)
