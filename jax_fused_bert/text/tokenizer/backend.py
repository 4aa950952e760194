"""Runs a pipeline with the `tokenizers` package, whose interface changed with release 1.0."""

import array
import functools
import json
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jax_fused_bert.bert.files import import_extra
from jax_fused_bert.text.tokenizer.classes import Json


class Backend:
    """A tokenizer that several threads may use at once.

    Args:
      pipeline: What tokenizer.json would hold, with no padding and no truncation.
      splits_special: Whether a special token in a text is read as ordinary text.
    """

    def __init__(self, pipeline: Json, splits_special: bool = False):
        self._library = import_extra("tokenizers")
        self._splits_special = splits_special
        self._is_compiled = hasattr(self._library.Tokenizer, "compile")
        try:
            tokenizer = self._library.Tokenizer.from_str(json.dumps(pipeline))
            self._tokenizer = tokenizer.compile() if self._is_compiled else tokenizer
        except Exception as error:  # Before release 1.0, it raises nothing more specific.
            raise ValueError(
                f"tokenizers {self._library.__version__} cannot load the tokenizer: {error}"
            ) from error
        self.encode = self._encoder(self._tokenizer)

    def ids(self, *texts: str) -> list[list[int]]:
        """All the tokens of each text, with no special ones around them."""
        return [encoding.ids for encoding in self.encode(texts, add_special_tokens=False)]

    def joined(self, encodings: Sequence[Any], field: str) -> np.ndarray:
        """The `ids` or the `type_ids` of all encodings end to end, as int32."""
        if self._is_compiled:
            # No id becomes a Python int, which would keep other threads from the interpreter.
            exporters = map(operator.attrgetter(f"{field}_dlpack"), encodings)
            arrays: Iterable[Any] = map(np.from_dlpack, exporters)
            return np.frombuffer(b"".join(arrays), np.int64).astype(np.int32)
        values = array.array("I")
        for encoding in encodings:
            values.fromlist(getattr(encoding, field))
        return np.frombuffer(values, np.int32)

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab(with_added_tokens=False)

    def truncating(self, limit: int, keeps_end: bool) -> Callable[[Sequence[Any]], list[Any]]:
        """`encode`, cutting each text or pair to `limit` tokens."""
        direction = "left" if keeps_end else "right"
        if self._is_compiled:
            truncation = self._library.Truncation(limit, direction=direction)
            return functools.partial(self.encode, truncation=truncation)
        # Here truncation is a setting of the tokenizer, so a second one shares the first's stages.
        twin = self._library.Tokenizer(self._tokenizer.model)
        for name in ("normalizer", "pre_tokenizer", "post_processor"):
            if (stage := getattr(self._tokenizer, name)) is not None:
                setattr(twin, name, stage)
        added = self._tokenizer.get_added_tokens_decoder()
        twin.add_tokens([added[index] for index in sorted(added)])
        twin.enable_truncation(limit, direction=direction)
        return self._encoder(twin)

    def _encoder(self, tokenizer: Any) -> Callable[..., list[Any]]:
        if self._is_compiled:
            return functools.partial(
                tokenizer.encode_batch, encode_special_tokens=self._splits_special
            )
        tokenizer.encode_special_tokens = self._splits_special
        return tokenizer.encode_batch_fast
