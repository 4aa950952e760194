"""A model's files, in a folder or on the Hugging Face Hub, and the packages that read them."""

import functools
import importlib
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from jax_fused_bert import atomic
from jax_fused_bert.bert.hub import OutOfReach, Repository


def import_extra(name: str) -> ModuleType:
    """Imports a package of the `models` extra, which the ops and `Bert.init` do without."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"Loading a model needs the package {name}. Install jax-fused-bert[models]."
        ) from error


class ModelFiles:
    """The files of one model. Those on the Hub are downloaded singly, when they are asked for.

    Attributes:
      name: The folder or the name on the Hub, as it was given.
      folder: None for a model on the Hub.
    """

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None = None):
        if not isinstance(name_or_folder, str | os.PathLike):
            raise TypeError(
                f"name_or_folder must be a string or a path, got {type(name_or_folder).__name__}."
            )
        self.name = os.fspath(name_or_folder)
        folder = Path(self.name).expanduser()
        self.folder = folder if self.name and folder.is_dir() else None
        if self.folder is None and (not isinstance(name_or_folder, str) or folder.is_file()):
            raise FileNotFoundError(f"{self.name} is not a folder.")
        if self.folder is not None and revision is not None:
            raise ValueError(f"{self.name} is a folder, which has no revision {revision!r}.")
        self._revision = revision

    @functools.cached_property
    def _repository(self) -> Repository:
        import_extra("huggingface_hub.errors")
        return Repository(import_extra("huggingface_hub"), self.name, self._revision)

    def has(self, filename: str) -> bool:
        """Whether the model has this file. Nothing is downloaded."""
        if self.folder is None:
            return self._repository.has(filename)
        return atomic.inside(self.folder, filename).is_file()

    def find(self, filename: str) -> Path | None:
        """The local path of a file, or None if the model has no such file."""
        try:
            return self._locate(filename)
        except OutOfReach:
            if self._repository.presumed_absent(filename):
                return None
            raise

    def path(self, filename: str) -> Path:
        """The local path of a file that the model must have."""
        if (path := self._locate(filename)) is None:
            at = "" if self._revision is None else f" at the revision {self._revision!r}"
            raise FileNotFoundError(f"{self.name} has no {filename}{at}.")
        return path

    def _locate(self, filename: str) -> Path | None:
        if self.folder is None:
            return self._repository.download(filename)
        return self.folder / filename if self.has(filename) else None

    def json(self, filename: str, *, required: bool = True, kind: type = dict) -> Any:
        """The contents of a JSON file. One that is absent and not required reads as empty."""
        path = self.path(filename) if required else self.find(filename)
        try:
            contents = kind() if path is None else json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self.name}: {filename} is not valid JSON: {error}.") from error
        if not isinstance(contents, kind):
            wanted = "an object" if kind is dict else "a list"
            raise ValueError(f"{self.name}: {filename} must hold {wanted}, got {contents!r:.80}.")
        return contents
