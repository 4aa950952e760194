"""Chooses the span of a document that answers a question."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jax_fused_bert.text.scores import softmax
from jax_fused_bert.text.windows import Document, Window, passage

# The length that SQuAD's models are fine-tuned on, by the defaults of BERT and of transformers.
WINDOW = 384


def best(
    document: Document, windows: list[Window], longest: int, may_be_empty: bool
) -> dict[str, Any]:
    """The span of at most `longest` tokens whose start and end logits have the highest sum.

    Windows are compared by logits. By probabilities, one with no answer in it could win with the
    least bad of its spans.
    """
    spans = document.spans
    is_visible = spans.starts < spans.ends
    if not is_visible.any():
        return _answer(0.0)
    candidates = [(*_best_span(x, is_visible, longest), x) for x in windows]
    total, first, last, window = max(candidates, key=lambda candidate: candidate[0])
    # A document has no answer only if even its most hopeful window says so.
    hopeful = min(windows, key=lambda window: window.opening.sum())
    if may_be_empty and hopeful.opening.sum() > total:
        return _answer(_probability(hopeful, -1, -1))
    score = _probability(window, first, last)
    first, last = window.first + first, window.first + last
    return _answer(score, *passage(document, first, last))


def _best_span(window: Window, is_visible: np.ndarray, longest: int) -> tuple[float, int, int]:
    own = is_visible[window.first : window.first + len(window.logits)]
    starts, ends = np.where(own, window.logits.T, -np.inf)
    longest = min(longest, len(ends))
    ends = np.pad(ends, (0, longest - 1), constant_values=-np.inf)
    totals = starts[:, None] + sliding_window_view(ends, longest)
    first, more = divmod(int(totals.argmax()), longest)
    return totals[first, more], first, first + more


def _probability(window: Window, first: int, last: int) -> float:
    """That of a start and an end among the window's tokens. -1 stands for no answer."""
    starts, ends = softmax(np.concatenate([window.logits, window.opening]).T)
    return float(starts[first] * ends[last])


def _answer(score: float, text: str = "", start: int = 0, end: int = 0) -> dict[str, Any]:
    return {"answer": text, "start": start, "end": end, "score": score}
