"""Reads documents of any length through overlapping windows, for a head that scores each token."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jax_fused_bert.text import batching, programs
from jax_fused_bert.text.runner import Runner
from jax_fused_bert.text.tokenizer import Encoding, Spans, Text, Tokens

_OVERLAP = 128
_WINDOWS_PER_CHUNK = 256


class Document(NamedTuple):
    text: str
    spans: Spans


class Window(NamedTuple):
    """The logits of some of a document's tokens.

    Attributes:
      first: The index in the document of the window's first token.
      logits: `[tokens, labels]`, without those of the question and the special tokens.
      opening: The logits of the sequence's first token, which stands for no answer.
    """

    first: int
    logits: np.ndarray
    opening: np.ndarray


class _Place(NamedTuple):
    """Where a window's tokens lie in the document, and where in the model's sequence."""

    document: Document
    first: int
    rows: slice
    is_last: bool


def read(
    runner: Runner, texts: Iterable[Text], length: int, overlap: int | None
) -> Iterator[tuple[Document, list[Window]]]:
    """Each document with its windows of `length` tokens. A pair is a question and a document."""
    places: collections.deque[_Place] = collections.deque()

    def sequences() -> Iterator[Encoding]:
        for text in texts:
            for place, sequence in _cut(runner, text, length, overlap):
                places.append(place)
                yield sequence

    def chunks(rows: Iterator[Encoding]) -> Iterator[Tokens]:
        while chunk := list(itertools.islice(rows, _WINDOWS_PER_CHUNK)):
            yield runner.checked(Tokens.of(chunk, runner.has_types))

    windows = []
    for batch, result in runner.run(programs.TOKEN_LOGITS, chunks(sequences())):
        for logits in batching.by_text(batch, result):
            document, first, rows, is_last = places.popleft()
            windows.append(Window(first, logits[rows], logits[:1]))
            if is_last:
                yield document, windows
                windows = []


def _cut(
    runner: Runner, text: Text, length: int, overlap: int | None
) -> Iterator[tuple[_Place, Encoding]]:
    tokenizer = runner.tokenizer
    *questions, context = [text] if isinstance(text, str) else text
    template = tokenizer.template(len(questions) + 1)
    before = [tokenizer.whole(question, length) for question in questions]
    room = length - template.special - sum(map(len, before))
    shared = min(_OVERLAP, room // 2) if overlap is None else overlap
    if not 0 <= shared < room:
        raise ValueError(
            f"TextEncoder: a window of {length} tokens has room for {max(room, 0)} of the document"
            f"{' after the question' * len(questions)}, which must be more than the overlap, "
            f"{max(shared, 0)}."
        )
    ids = tokenizer.whole(context)
    document = Document(context, tokenizer.aligner(context, ids))
    start = template.start_of_last([len(x) for x in before])
    firsts = range(0, max(len(ids) - shared, 1), room - shared)
    for first in firsts:
        own = ids[first : first + room]
        place = _Place(document, first, slice(start, start + len(own)), first == firsts[-1])
        yield place, template.fill([*before, own])


def passage(document: Document, first: int, last: int) -> tuple[str, int, int]:
    """The characters from one token to another, without outer whitespace, and their offsets."""
    start, end = int(document.spans.starts[first]), int(document.spans.ends[last])
    text = document.text[start:end].rstrip()
    end = start + len(text)
    text = text.lstrip()
    return text, end - len(text), end
