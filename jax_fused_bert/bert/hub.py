"""A model's files on the Hugging Face Hub, or in its cache while the Hub is out of reach."""

import contextlib
import json
from pathlib import Path
from types import ModuleType

# Most models that could have these do have them, and to miss one would silently change results.
_USUAL_FILES = (
    "config.json",
    "tokenizer_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)


class OutOfReach(FileNotFoundError):
    """The Hub did not say whether a file exists, and the cache does not hold it."""


class Repository:
    """Downloads files singly, when they are asked for."""

    def __init__(self, hub: ModuleType, name: str, revision: str | None):
        self._hub, self._name, self._revision = hub, name, revision
        self._found: str | None = None
        self._reachable = True

    def has(self, filename: str) -> bool:
        """Whether the model is known to have this file. Nothing is downloaded."""
        if (listing := self._cached_listing()) is not None:
            return filename in listing
        if not self._reachable:
            return isinstance(self._cached(filename), str)
        return filename in self._hub.list_repo_files(self._name, revision=self._revision)

    def download(self, filename: str) -> Path | None:
        """The local path of a file, or None if the model is known to have no such file."""
        # Once a file has been found, the cache has the commit that the revision now stands for.
        if self._found and self._known_absent(filename):
            return None
        cause = None
        if self._reachable:
            try:
                return self._ask_hub(filename)
            except self._hub.errors.LocalEntryNotFoundError as error:
                # The client would wait and try again for each further file.
                self._reachable, cause = False, error
        if isinstance(path := self._cached(filename), str):
            return Path(path)
        if self._known_absent(filename):
            return None
        raise OutOfReach(
            f"{self._name} is not a folder, its {filename} is not in the Hugging Face cache, and "
            "the Hub did not provide it. Without the Hub, pass the model's folder."
        ) from cause

    def presumed_absent(self, filename: str) -> bool:
        """Whether a cached model may do without a file that is out of reach.

        Other programs leave no record of the files that they never asked for. Without a listing, a
        rare file is therefore taken to be absent, as is modules.json beside a task's head.
        """
        config = self._cached("config.json")
        if not isinstance(config, str) or self._cached_listing() is not None:
            return False
        if filename not in _USUAL_FILES:
            return True
        if filename == "tokenizer_config.json" or isinstance(self._cached("modules.json"), str):
            return False
        classes = str(json.loads(Path(config).read_bytes()).get("architectures"))
        return "Classification" in classes or "QuestionAnswering" in classes

    def _ask_hub(self, filename: str) -> Path | None:
        errors = self._hub.errors
        try:
            path = self._hub.hf_hub_download(self._name, filename, revision=self._revision)
        except errors.LocalEntryNotFoundError as error:
            # A mirror's bare 404 lands here too.
            cause = error.__cause__
            if not isinstance(cause, errors.HfHubHTTPError) or cause.response.status_code != 404:
                raise
        except errors.EntryNotFoundError:
            pass
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(f"{self._name} has no revision {self._revision!r}.") from error
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            if self._found:  # Such as a private model whose token has since expired.
                raise errors.LocalEntryNotFoundError(filename) from error
            if not isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
                raise
            raise FileNotFoundError(
                f"{self._name} is neither a folder nor a model that you can read on the Hugging "
                f"Face Hub."
            ) from error
        else:
            self._found = filename
            return Path(path)
        self._cache_listing()
        return None

    def _cached(self, filename: str) -> object:
        """A path, the cache's mark of a file that does not exist, or None if it has neither."""
        return self._hub.try_to_load_from_cache(self._name, filename, revision=self._revision)

    def _known_absent(self, filename: str) -> bool:
        if (cached := self._cached(filename)) is not None:
            return not isinstance(cached, str)
        listing = self._cached_listing()
        return listing is not None and filename not in listing

    def _cached_listing(self) -> set[str] | None:
        """The names of all files of the commit. Older clients cache no listings."""
        if not hasattr(self._hub, "get_cached_repo_tree"):
            return None
        try:
            tree = self._hub.get_cached_repo_tree(self._name, revision=self._revision)
        except (self._hub.errors.CachedRepoTreeNotFoundError, self._hub.errors.HFValidationError):
            return None
        return {file.path for file in tree}

    def _cache_listing(self) -> None:
        """Has the client cache the listing, as it does for a snapshot, here of one cached file."""
        if not self._found or not isinstance(path := self._cached(self._found), str):
            return
        commit = Path(path).parents[self._found.count("/")].name

        class Quiet(self._hub.utils.tqdm):  # type: ignore[name-defined]
            def __init__(self, *args: object, **options: object):
                super().__init__(*args, **options | {"disable": True})

        # A mirror need not serve listings, and the model loads without one.
        with contextlib.suppress(Exception):
            self._hub.snapshot_download(
                self._name, revision=commit, allow_patterns=self._found, tqdm_class=Quiet
            )
