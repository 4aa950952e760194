"""Tokenises long texts and pairs, reading little more of them than the model will.

`tokenizers` reads a whole text before it truncates. Before release 1.0 it also builds every
combination of the parts that a pair's two texts lose.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_fused_bert.text.tokenizer.backend import Backend
from jax_fused_bert.text.tokenizer.classes import Json
from jax_fused_bert.text.tokenizer.cuts import Cutter, Piece
from jax_fused_bert.text.tokenizer.spec import Spec

# Enough for prose to fill the limit from its first piece.
_CHARACTERS_PER_TOKEN = 6
_SHORTEST_PIECE = 256
_PIECE_OF_WHOLE = 1 << 15


class Encoding(NamedTuple):
    ids: Sequence[int]
    type_ids: Sequence[int]


class Template:
    """The special tokens and the token types that a post-processor gives one text, or a pair."""

    def __init__(self, post_processor: Json | None, texts: int):
        # A tokenizer with a token for each text shows where the post-processor puts the texts.
        def encode(vocabulary: dict[str, int], words: Sequence[str]) -> Encoding:
            model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "A"}
            backend = Backend({"version": "1.0", "post_processor": post_processor, "model": model})
            (encoding,) = backend.encode([tuple(words) if texts == 2 else words[0]])
            return Encoding(encoding.ids, encoding.type_ids)

        self.special = len(encode({"A": 0}, ["", ""]).ids)
        one, other = encode({"A": 0, "B": 1}, "AB"), encode({"A": 1, "B": 0}, "AB")
        self._slots = [(x, x != y, kind) for x, kind, y in zip(*one, other.ids, strict=True)]

    def fill(self, texts: Sequence[Sequence[int]]) -> Encoding:
        ids: list[int] = []
        types: list[int] = []
        for token, is_text, token_type in self._slots:
            ids += texts[token] if is_text else [token]
            types += [token_type] * (len(ids) - len(types))
        return Encoding(ids, types)

    def start_of_last(self, earlier: Sequence[int]) -> int:
        """Where the last text starts, after texts of these lengths."""
        start = 0
        for token, is_text, _ in self._slots:
            if is_text and token == len(earlier):
                break
            start += earlier[token] if is_text else 1
        return start


class _Reader:
    """The tokens of one text so far, from the end that truncation keeps.

    Attributes:
      kept: The first `budget` of them.
      count: How many were read.
      rival: The other text of a pair, if it matters which of them is longer.
    """

    def __init__(self, pieces: Iterator[Piece], budget: int):
        self.pieces = pieces
        self.budget = budget
        self.kept: list[int] = []
        self.count = 0
        self.rival: _Reader | None = None

    def needs_more(self) -> bool:
        return self.count < self.budget or bool(self.rival and self.count <= self.rival.count)

    def add(self, ids: list[int]) -> None:
        self.kept += ids[: self.budget - len(self.kept)]
        self.count += len(ids)


class LongTexts:
    """Gives the tokens that `tokenizers` would, with its `longest_first` truncation."""

    def __init__(self, spec: Spec, backend: Backend):
        self._backend = backend
        self._keeps_end = spec.keeps_end
        self._cutter = Cutter(spec.pipeline, backend, spec.splits_special)
        self.templates = {n: Template(spec.pipeline["post_processor"], n) for n in (1, 2)}

    def whole(self, text: str, most: int) -> list[int]:
        reader = _Reader(self._cutter.pieces(text, _PIECE_OF_WHOLE, from_end=False), most)
        self._read([reader], from_end=False)
        return reader.kept

    def encode(self, rows: Sequence[Sequence[str]], limit: int) -> list[Encoding]:
        """Each row holds one text or two."""
        readers = [self._readers(row, limit) for row in rows]
        self._read(list(dict.fromkeys(x for row in readers for x in row)), self._keeps_end)
        order = -1 if self._keeps_end else 1
        encodings = []
        for row in readers:
            shares = _longest_first([reader.count for reader in row], row[0].budget)
            texts = [x.kept[:share][::order] for x, share in zip(row, shares, strict=True)]
            encodings.append(self.templates[len(row)].fill(texts))
        return encodings

    def _readers(self, row: Sequence[str], limit: int) -> list[_Reader]:
        budget = limit - self.templates[len(row)].special
        size = max(_CHARACTERS_PER_TOKEN * limit, _SHORTEST_PIECE)
        readers = {x: _Reader(self._cutter.pieces(x, size, self._keeps_end), budget) for x in row}
        if len(readers) == 2 and budget % 2:
            first, second = readers.values()
            first.rival, second.rival = second, first
        return [readers[text] for text in row]

    def _read(self, readers: list[_Reader], from_end: bool) -> None:
        """Reads a piece of every text at a time, since the tokenizer spreads a batch over cores."""
        while hungry := [reader for reader in readers if reader.needs_more()]:
            pieces = {reader: next(reader.pieces, None) for reader in hungry}
            readers = [reader for reader in readers if pieces.get(reader, True)]
            read = {reader: piece for reader, piece in pieces.items() if piece}
            ids = self._backend.ids(*(text for piece in read.values() for text in piece))
            for reader, whole, context in zip(read, ids[::2], ids[1::2], strict=True):
                new = whole[len(context) :]
                reader.add(new[::-1] if from_end else new)


def _longest_first(counts: list[int], budget: int) -> list[int]:
    """The tokens that each text may keep. An odd one goes to the longer, or else the second."""
    if len(counts) == 1:
        return [budget]
    shorter = min(*counts, budget // 2)
    shares = [shorter, budget - shorter]
    return shares[::-1] if counts[0] > counts[1] else shares
