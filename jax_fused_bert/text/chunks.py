"""Checks a caller's texts, and cuts any iterable of them into lists of bounded size."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jax_fused_bert.text.tokenizer import Text

_TEXTS_PER_CHUNK = 4096
_CHARACTERS_PER_CHUNK = 1 << 21
_SEQUENCES = list, tuple, np.ndarray


def chunks(texts: Any, prompt: str = "", pairs: bool = False) -> Iterator[list[Text]]:
    """The texts in order, each after the prompt. With `pairs`, any may be a pair of strings."""
    if isinstance(texts, str):
        texts = [texts]
    elif (is_table := _has_columns(texts)) or not isinstance(texts, Iterable):
        for_pairs = ', or zip(table["query"], table["passage"]) for pairs' * pairs
        advice = f' Pass one of its columns, such as table["text"]{for_pairs}.' * is_table
        raise TypeError(
            f"TextEncoder: texts must be a string or an iterable of strings, got "
            f"{type(texts).__name__}.{advice}"
        )
    if pairs and isinstance(texts, tuple) and _is_pair(_from_arrow(texts)):
        raise ValueError(
            "TextEncoder: a tuple of two strings may be one pair or two texts. Pass [(a, b)] for "
            "the pair, or [a, b] for the texts."
        )
    chunk: list[Text] = []
    size = 0
    for index, text in enumerate(texts):
        if not isinstance(text, str) and not (pairs and _is_pair(text)):
            text = _from_arrow(text)
            if not isinstance(text, str) and not (pairs and _is_pair(text)):
                wanted = "a string or a pair of strings" if pairs else "a string"
                raise TypeError(
                    f"TextEncoder: texts[{index}] must be {wanted}, got {type(text).__name__}."
                )
        if isinstance(text, str):
            chunk.append(prompt + text)
        else:
            chunk.append((prompt + text[0], str(text[1])))
            text = text[0] + text[1]
        size += len(text)
        if not text.isascii():
            _check_unicode(index, text)
        if len(chunk) == _TEXTS_PER_CHUNK or size >= _CHARACTERS_PER_CHUNK:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def each(texts: Any, prompt: str = "", pairs: bool = False) -> Iterator[Any]:
    """The texts of all the chunks."""
    return itertools.chain.from_iterable(chunks(texts, prompt, pairs))


def each_pair(questions: Any, contexts: Any) -> Iterator[tuple[str, str]]:
    """Pairs from two iterables of one length. A single string goes with each of the others."""
    if isinstance(questions, str):
        (question,) = each(questions)
        return ((question, context) for context in each(contexts))
    if isinstance(contexts, str):
        (context,) = each(contexts)
        return ((question, context) for question in each(questions))
    firsts, seconds = list(each(questions)), list(each(contexts))
    if len(firsts) != len(seconds):
        raise ValueError(
            f"TextEncoder: there must be as many questions as contexts, got {len(firsts)} and "
            f"{len(seconds)}."
        )
    return zip(firsts, seconds, strict=True)


def characters(chunk: list[Text]) -> int:
    return sum([len(x) if isinstance(x, str) else len(x[0]) + len(x[1]) for x in chunk])


def _has_columns(value: Any) -> bool:
    """Whether it is a mapping or a table, many of which iterate over their columns' names."""
    # An instance of pandas' Series also has its labels as attributes.
    names = "columns", "column_names"
    return isinstance(value, Mapping) or any(hasattr(type(value), name) for name in names)


def _from_arrow(value: Any) -> Any:
    """An Arrow column yields scalars of its own, and two zipped ones yield pairs of them."""
    if isinstance(value, list | tuple) and len(value) == 2:
        return tuple(x.as_py() if hasattr(x, "as_py") else x for x in value)
    return value.as_py() if hasattr(type(value), "as_py") else value


def _is_pair(value: Any) -> bool:
    return (
        isinstance(value, _SEQUENCES)
        and len(value) == 2
        and isinstance(value[0], str)
        and isinstance(value[1], str)
    )


def _check_unicode(index: int, text: str) -> None:
    """Half an emoji, as cut-off JSON leaves it, would fail the tokenizer with no word of where."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"TextEncoder: texts[{index}] is not valid Unicode: {error}.") from None
