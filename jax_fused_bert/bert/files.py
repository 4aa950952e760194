"""A model's files, in a folder or on the Hugging Face Hub, and the packages that read them."""

import importlib
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any


def import_extra(name: str) -> ModuleType:
    """Imports a package of the `models` extra, which the ops and `Bert.init` do without."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"Loading a model needs the package {name}. Install jax-fused-bert[models]."
        ) from error


class ModelFiles:
    """The files of one model. Those on the Hub are downloaded singly, when they are asked for."""

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None = None):
        if not isinstance(name_or_folder, str | os.PathLike):
            raise TypeError(
                f"name_or_folder must be a string or a path, got {type(name_or_folder).__name__}."
            )
        self.name = os.fspath(name_or_folder)
        folder = Path(self.name).expanduser()
        self._folder = folder if self.name and folder.is_dir() else None
        if self._folder is None and (not isinstance(name_or_folder, str) or folder.is_file()):
            raise FileNotFoundError(f"{self.name} is not a folder.")
        if self._folder is not None and revision is not None:
            raise ValueError(f"{self.name} is a folder, which has no revision {revision!r}.")
        self._revision = revision

    def has(self, filename: str) -> bool:
        """Whether the model has this file. Nothing is downloaded."""
        if self._folder is not None:
            return (self._folder / filename).is_file()
        hub = import_extra("huggingface_hub")
        return filename in hub.list_repo_files(self.name, revision=self._revision)

    def find(self, filename: str) -> Path | None:
        """The local path of a file, or None if the model has no such file."""
        if self._folder is not None:
            return self._folder / filename if self.has(filename) else None
        hub, errors = import_extra("huggingface_hub"), import_extra("huggingface_hub.errors")
        try:
            return Path(hub.hf_hub_download(self.name, filename, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:
            # A mirror's bare 404 lands here too, as does a file that the cache knows to be absent.
            cause = error.__cause__
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
                return None
            if hub.try_to_load_from_cache(self.name, filename, revision=self._revision) is not None:
                return None
            # To take an unreachable file for an absent one would silently drop its settings.
            raise FileNotFoundError(
                f"{self.name} is not a folder, its {filename} is not in the Hugging Face cache, "
                f"and the Hub did not provide it. Without the Hub, pass the model's folder."
            ) from error
        except errors.EntryNotFoundError:
            return None
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(f"{self.name} has no revision {self._revision!r}.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise FileNotFoundError(
                f"{self.name} is neither a folder nor a model that you can read on the Hugging "
                f"Face Hub."
            ) from error

    def path(self, filename: str) -> Path:
        """The local path of a file that the model must have."""
        if (path := self.find(filename)) is None:
            at = "" if self._revision is None else f" at the revision {self._revision!r}"
            raise FileNotFoundError(f"{self.name} has no {filename}{at}.")
        return path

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
