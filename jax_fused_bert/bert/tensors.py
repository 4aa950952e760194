"""Reads safetensors files, whole or in shards. Pickles are never loaded."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_fused_bert.bert.files import ModelFiles, import_extra
from jax_fused_bert.ops import checks

WEIGHTS = "model.safetensors"
INDEX = ".index.json"
PICKLE = "pytorch_model.bin"
_FLOAT_TYPES = "F16", "BF16", "F32", "F64"
# safetensors writes NumPy arrays of these, but reads them only as bytes.
_FLOAT8_TYPES = {
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
    "F8_E8M0": jnp.float8_e8m0fnu,
}
_PACKED_TYPES = "F4", "F6_E2M3", "F6_E3M2"


class Tensors:
    """The tensors of open files. Two names are the same if `plain` makes them so."""

    def __init__(self, model: str, files: dict[Path, Any], plain: Callable[[str], str]):
        self._model, self._files, self._plain = model, files, plain
        self._copies: dict[str, list[tuple[Path, str]]] = {}
        for path, file in files.items():
            for name in list(file.keys()):
                self._copies.setdefault(plain(name), []).append((path, name))
        self._raw: dict[Path, dict[str, Any]] = {}

    def __contains__(self, name: object) -> bool:
        return self._plain(str(name)) in self._copies

    def names(self) -> dict[str, str]:
        """Each tensor's name in its file, by its plain one."""
        return {plain: copies[0][1] for plain, copies in self._copies.items()}

    def alias(self, name: str, held: str) -> None:
        """Makes `name` stand for a tensor that the files hold."""
        self._copies[self._plain(name)] = self._copies[self._plain(held)]

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None if there is no such tensor."""
        return tuple(self._header(*self._first(name)).get_shape()) if name in self else None

    def check(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = _FLOAT_TYPES
    ) -> None:
        """Raises a ValueError unless the tensor is there, in this shape and one of the dtypes."""
        if name not in self:
            raise ValueError(f"{self._model}: the tensor {name} is missing.")
        path, name = self._first(name)
        dtype = self._header(path, name).get_dtype()
        checks.choice(self._model, f"the dtype of {name}", dtype, dtypes)
        if (stored := self.shape(name)) != shape:
            raise ValueError(
                f"{self._model}: the config gives the tensor {name} the shape {shape}, but it has "
                f"{stored}."
            )

    def read(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = _FLOAT_TYPES
    ) -> np.ndarray:
        """A tensor that passes `check`, and whose copies, if it has several, agree."""
        self.check(name, shape, dtypes)
        first, *others = self._copies[self._plain(name)]
        tensor = self._load(*first)
        for path, other in others:
            if not np.array_equal(tensor, self._load(path, other)):
                raise ValueError(
                    f"{self._model}: {first[1]} in {first[0].name} and {other} in {path.name} name "
                    "the same tensor, but have different values."
                )
        return tensor

    def stored(self, name: str) -> np.ndarray:
        """A tensor in whatever shape and dtype it has."""
        return self._load(*self._first(name))

    def equal(self, name: str, other: str) -> bool:
        return np.array_equal(self.stored(name), self.stored(other))

    def _first(self, name: str) -> tuple[Path, str]:
        return self._copies[self._plain(name)][0]

    def _header(self, path: Path, name: str) -> Any:
        return self._files[path].get_slice(name)

    def _load(self, path: Path, name: str) -> np.ndarray:
        if (dtype := self._header(path, name).get_dtype()) in _PACKED_TYPES:
            raise ValueError(f"{self._model}: NumPy has no dtype for {name}, which is {dtype}.")
        if dtype not in _FLOAT8_TYPES:
            return self._files[path].get_tensor(name)
        if path not in self._raw:
            self._raw[path] = dict(import_extra("safetensors").deserialize(path.read_bytes()))
        raw = self._raw[path][name]
        return np.frombuffer(raw["data"], _FLOAT8_TYPES[dtype]).reshape(raw["shape"])


@contextlib.contextmanager
def open_tensors(
    files: ModelFiles,
    filenames: list[str],
    plain: Callable[[str], str] = str,
    skips_damaged: bool = False,
) -> Iterator[Tensors]:
    safetensors, opened = import_extra("safetensors"), {}
    with contextlib.ExitStack() as stack:
        for name in filenames:
            path = files.path(name)
            try:
                opened[path] = stack.enter_context(safetensors.safe_open(path, "numpy"))
            except safetensors.SafetensorError as error:
                if skips_damaged:
                    continue
                raise ValueError(f"{files.name}: {name} is cut off or damaged: {error}.") from error
        yield Tensors(files.name, opened, plain)


def shard_names(files: ModelFiles, index: str) -> list[str]:
    if not isinstance(shards := files.json(index).get("weight_map"), dict):
        raise ValueError(f"{files.name}: {index} has no weight_map.")
    return sorted(set(map(str, shards.values())))


def weight_files(files: ModelFiles, weights: str) -> list[str]:
    """The file `weights`, or else the shards that its index lists. It may be that index."""
    for name in filter(files.find, (weights, weights + INDEX)):
        return shard_names(files, name) if name.endswith(INDEX) else [name]
    pickle = weights.removesuffix(WEIGHTS) + PICKLE
    for found in filter(files.has, (pickle, pickle + INDEX)):
        raise ValueError(
            f"{files.name} has its weights only as a pickle, {found}, which is never loaded "
            f"because it can run code. Convert it to {weights}."
        )
    return [weights]  # Opening it says whether it is absent or out of reach.
