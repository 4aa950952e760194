"""Turns texts, or pairs of them, into token ids with no padding."""

import functools
import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jax_fused_bert.bert.files import ModelFiles
from jax_fused_bert.text.settings import Settings
from jax_fused_bert.text.tokenizer.backend import Backend
from jax_fused_bert.text.tokenizer.long_texts import Encoding, LongTexts, Template
from jax_fused_bert.text.tokenizer.offsets import Aligner
from jax_fused_bert.text.tokenizer.spec import read_spec

Text = str | tuple[str, str]

# A text is read in pieces if it has this many characters for each token of the limit, and enough
# of them to repay the search for a cut.
_LONG_CHARACTERS_PER_TOKEN = 16
_LONG_CHARACTERS = 4096


class Tokens(NamedTuple):
    """Texts laid end to end on the host, as `Bert.packed` takes them."""

    input_ids: np.ndarray
    cu_seqlens: np.ndarray
    token_type_ids: np.ndarray | None = None

    @classmethod
    def of(cls, rows: Sequence[Encoding], with_types: bool) -> "Tokens":
        ids = [row.ids for row in rows]
        types = _joined(row.type_ids for row in rows) if with_types else None
        return cls(_joined(ids), _offsets(map(len, ids)), types)


def _joined(rows: Iterable[Sequence[int]]) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(rows), np.int32)


def _offsets(lengths: Iterable[int]) -> np.ndarray:
    return np.fromiter(itertools.accumulate(lengths, initial=0), np.int32)


class Tokenizer:
    """A checkpoint's tokenizer, set to cut texts as sentence-transformers does.

    Attributes:
      max_length: The tokens that a text is cut to: at most the model's `positions`. It may be
        assigned.
      gives_types: Whether the model gets token types.
      has_chat_template: Whether its files hold one. It is never applied.
      files: The contents of the tokenizer's files, by name. Written to a folder that has no other
        of `FILES`, they give the same tokenizer. They hold the checkpoint's own length limit.
    """

    def __init__(self, files: ModelFiles, settings: Settings, positions: int):
        self._source = files.name
        try:
            spec = read_spec(files, settings.lower_case)
        except (AttributeError, KeyError, TypeError, UnicodeError) as error:
            raise ValueError(f"{files.name}: a tokenizer file is malformed: {error!r}.") from error
        self.files, self._pipeline = spec.files, spec.pipeline
        self.gives_types, self._keeps_end = spec.gives_types, spec.keeps_end
        self._special_ids, self.has_chat_template = spec.special_ids, spec.has_chat_template
        self._backend = Backend(spec.pipeline, spec.splits_special)
        self._long_texts = LongTexts(spec, self._backend)
        stated = settings.max_length or spec.max_length or positions
        if not isinstance(stated, int | float):
            raise ValueError(f"{files.name}: the length limit must be a number, got {stated!r}.")
        self.max_length = int(min(stated, positions))

    @property
    def max_length(self) -> int:
        return self._max_length

    @max_length.setter
    def max_length(self, limit: int) -> None:
        self._check_limit(limit, texts=1)
        self._truncate = self._backend.truncating(limit, self._keeps_end)
        self._max_length = limit

    def __call__(self, texts: Sequence[Text], with_types: bool = False) -> Tokens:
        with_types &= self.gives_types
        if long := self._long(texts):
            short = iter(self._truncate([x for index, x in enumerate(texts) if index not in long]))
            read = iter(self._long_texts.encode(list(long.values()), self._max_length))
            rows = [next(read if index in long else short) for index in range(len(texts))]
            return Tokens.of(rows, with_types)
        encodings = self._truncate(texts)
        ids = self._backend.joined(encodings, "ids")
        types = self._backend.joined(encodings, "type_ids") if with_types else None
        return Tokens(ids, _offsets(map(len, encodings)), types)

    def prompt_length(self, prompt: str) -> int:
        """The tokens that a prompt puts before a text, with the special ones that open it."""
        if not prompt:
            return 0
        ids, (_, alone, _), _ = self([prompt, ""])
        closing = self._special_ids.union(ids[alone:][-1:].tolist())
        # sentence-transformers leaves out a special token that ends the prompt itself, too.
        return int(alone - (alone > 0 and ids[alone - 1] in closing))

    def whole(self, text: str, most: int = sys.maxsize) -> list[int]:
        """A text's tokens from its start, with no special ones and whatever the length limit."""
        return self._long_texts.whole(text, most)

    def template(self, texts: int) -> Template:
        """The special tokens around one text, or around two."""
        return self._long_texts.templates[texts]

    @functools.cached_property
    def aligner(self) -> Aligner:
        return Aligner(self._pipeline)

    def _long(self, texts: Sequence[Text]) -> dict[int, Sequence[str]]:
        """The texts and pairs that are better read in pieces, by their indices."""
        limit = self._max_length
        most = max(_LONG_CHARACTERS_PER_TOKEN * limit, _LONG_CHARACTERS)
        long: dict[int, Sequence[str]] = {}
        if tuple in set(map(type, texts)):
            self._check_limit(limit, texts=2)
        elif max(map(len, texts), default=0) <= most:
            return long
        for index, text in enumerate(texts):
            if isinstance(text, str):
                if len(text) > most:
                    long[index] = [text]
            # A pair is costly much sooner if both of its texts lose tokens.
            elif (a := len(text[0])) + (b := len(text[1])) > most or (a > limit and b > limit):
                long[index] = text
        return long

    def _check_limit(self, limit: int, texts: int) -> None:
        """With less room than its special tokens take, `tokenizers` would not truncate at all."""
        if limit < (least := max(self.template(texts).special, 1)):
            what = "a text" if texts == 1 else "a pair"
            raise ValueError(
                f"{self._source}: {what} needs a length limit of at least {least}, got {limit}."
            )
