"""Writes files so that a failure or an interruption leaves the earlier ones as they were."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def staging(folder: Path, last: str = "") -> Iterator[Path]:
    """Yields an empty folder. If the block succeeds, its files take their places in `folder`.

    Each moves by one rename, once all are on the disk, and the one named `last` after the others.
    """
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as name:
        yield Path(name)
        staged = sorted(Path(name).iterdir(), key=lambda path: path.name == last)
        for path in staged:
            with path.open("rb") as file:
                os.fsync(file.fileno())
            if (earlier := folder / path.name).exists():
                shutil.copymode(earlier, path)
        for path in staged:
            path.replace(folder / path.name)
