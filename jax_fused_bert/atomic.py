"""Writes files so that a failure or an interruption leaves the earlier ones as they were."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath


def inside(folder: Path, name: str) -> Path:
    """The path of a file in a folder or its subfolders. The name may come from a model's files."""
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise ValueError(f"{name!r} must name a file inside its folder.")
    return folder / name


@contextlib.contextmanager
def staging(folder: Path, last: str = "", stale: Iterable[str] = ()) -> Iterator[Path]:
    """Yields an empty folder. If the block succeeds, its files take their places in `folder`.

    Each moves by one rename, once all are on the disk, and the one named `last` after the others.
    Then the files `stale` are removed, unless they were just written, with subfolders left empty.
    """
    unwanted = {inside(folder, name) for name in stale}
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as name:
        yield (stage := Path(name))
        staged = sorted(filter(Path.is_file, stage.rglob("*")), key=(stage / last).__eq__)
        targets = [folder / path.relative_to(stage) for path in staged]
        for path, target in zip(staged, targets, strict=True):
            with path.open("rb") as file:
                os.fsync(file.fileno())
            if target.is_dir():
                raise IsADirectoryError(f"{target} is a folder, so no file can take its place.")
            if target.exists():
                shutil.copymode(target, path)
        for target in targets:
            target.parent.mkdir(parents=True, exist_ok=True)
        for path, target in zip(staged, targets, strict=True):
            path.replace(target)
    for path in filter(os.path.lexists, unwanted.difference(targets)):
        path.unlink()
        if path.parent != folder and not path.parent.is_symlink() and not os.listdir(path.parent):
            path.parent.rmdir()
