"""The checkpoint that an encoder's model came from, which may hold more digits than the model."""

import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_fused_bert.bert import Bert, config_file, eight_bit_file, parameters
from jax_fused_bert.bert.files import ModelFiles
from jax_fused_bert.text.settings import SENTENCE_TRANSFORMER

CLASSIFIER = "sequence_classification"
# Where sentence-transformers looks for a name that has no owner.
_OWNERS = "sentence-transformers", "cross-encoder"


def find_files(name_or_folder: str | os.PathLike[str], revision: str | None = None) -> ModelFiles:
    """A folder or a model on the Hub. A short name that is neither is tried with each owner."""
    files = ModelFiles(name_or_folder, revision)
    if files.folder is not None or "/" in files.name:
        return files
    errors = []
    for candidate in (files, *(ModelFiles(f"{x}/{files.name}", revision) for x in _OWNERS)):
        try:
            candidate.path(config_file.NAME)
        except FileNotFoundError as error:
            errors.append(error)
        else:
            return candidate
    errors[0].add_note(f"It was not found under {' or '.join(_OWNERS)} either.")
    raise errors[0]


class Origin(NamedTuple):
    """A folder or a name on the Hub, and the kind of its own sentence-transformers files."""

    name: str | Path
    revision: str | None
    kind: str | None

    @classmethod
    def of(cls, files: ModelFiles, revision: str | None, kind: str | None) -> "Origin":
        """One that still holds after the working directory has changed."""
        return cls(files.name if files.folder is None else files.folder.absolute(), revision, kind)

    def load(self, dtype: DTypeLike, param_dtype: DTypeLike | None = None) -> tuple[Bert, str]:
        """The model with its head, or without one that is unusable, and then the reason.

        Many sentence encoders still name the class that they were trained as, and lack its head.
        """
        options: dict[str, Any] = {"param_dtype": param_dtype, "revision": self.revision}
        try:
            return Bert.from_pretrained(self.name, dtype, **options), ""
        except ValueError as error:
            files = ModelFiles(self.name, self.revision)
            if self.kind != SENTENCE_TRANSFORMER and (
                config_file.head(files.name, files.json(config_file.NAME)) in (None, CLASSIFIER)
            ):
                raise
            reason = str(error)
        return Bert.from_pretrained(self.name, dtype, head=None, **options), reason


def unrounded_arrays(model: Bert, *origins: Origin) -> dict[str, Any]:
    """A model's arrays by name, with the digits that loading it in 16 bits rounded away.

    They come from the first origin that can be read, for each value that is still its rounding.
    """
    arrays = parameters.by_name(model)
    rounded = eight_bit_file.weights_among(arrays)
    held = {name: np.asarray(x) for name, x in arrays.items() if name not in rounded}
    if all(x.itemsize >= 4 for x in held.values()):
        return arrays
    stored = _stored_arrays(origins)
    wide = {name: x.astype(np.float32) for name, x in held.items()}
    restored = False
    for name, x in held.items():
        if isinstance(original := stored.get(name), jax.Array) and original.shape == x.shape:
            values = np.asarray(original)
            rounded = (values.astype(x.dtype) == x) & (values != wide[name])
            np.copyto(wide[name], values, where=rounded)
            restored |= bool(rounded.any())
    return arrays | wide if restored else arrays


def _stored_arrays(origins: tuple[Origin, ...]) -> dict[str, Any]:
    for origin in origins:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return parameters.by_name(origin.load(np.float32)[0])
    return {}
