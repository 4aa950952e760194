"""Reads safetensors files, whole or in shards. Pickles are never loaded."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jax_fused_bert.bert.files import ModelFiles, import_extra
from jax_fused_bert.ops import checks

WEIGHTS = "model.safetensors"
_INDEX = ".index.json"
_PICKLE = "pytorch_model.bin"
_FLOAT_TYPES = "F16", "BF16", "F32", "F64"


class Tensors:
    """The tensors of open files. Two names are the same if `plain` makes them so."""

    def __init__(self, model: str, files: list[Any], plain: Callable[[str], str]):
        self._model, self._plain = model, plain
        self._places = {plain(name): (file, name) for file in files for name in list(file.keys())}

    def __contains__(self, name: str) -> bool:
        return self._plain(name) in self._places

    def check(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = _FLOAT_TYPES
    ) -> None:
        """Raises a ValueError unless the tensor is there, in this shape and one of the dtypes."""
        if name not in self:
            raise ValueError(f"{self._model}: the tensor {name} is missing.")
        file, name = self._places[self._plain(name)]
        header = file.get_slice(name)
        checks.choice(self._model, f"the dtype of {name}", header.get_dtype(), dtypes)
        if (stored := tuple(header.get_shape())) != shape:
            raise ValueError(
                f"{self._model}: the config gives the tensor {name} the shape {shape}, but it has "
                f"{stored}."
            )

    def read(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = _FLOAT_TYPES
    ) -> np.ndarray:
        self.check(name, shape, dtypes)
        file, name = self._places[self._plain(name)]
        return file.get_tensor(name)


@contextlib.contextmanager
def open_tensors(
    files: ModelFiles, weights: str = WEIGHTS, plain: Callable[[str], str] = str
) -> Iterator[Tensors]:
    """Opens the file `weights`, or else the shards that its index lists."""
    safetensors = import_extra("safetensors")
    with contextlib.ExitStack() as stack:
        opened = []
        for filename in _weight_files(files, weights):
            try:
                opened.append(
                    stack.enter_context(safetensors.safe_open(files.path(filename), "numpy"))
                )
            except safetensors.SafetensorError as error:
                raise ValueError(
                    f"{files.name}: {filename} is cut off or damaged: {error}."
                ) from error
        yield Tensors(files.name, opened, plain)


def _weight_files(files: ModelFiles, weights: str) -> list[str]:
    if files.find(weights):
        return [weights]
    if index := files.json(weights + _INDEX, required=False):
        if not isinstance(shards := index.get("weight_map"), dict):
            raise ValueError(f"{files.name}: {weights}{_INDEX} has no weight_map.")
        return sorted(set(map(str, shards.values())))
    pickle = weights.removesuffix(WEIGHTS) + _PICKLE
    for found in filter(files.has, (pickle, pickle + _INDEX)):
        raise ValueError(
            f"{files.name} has its weights only as a pickle, {found}, which is never loaded "
            f"because it can run code. Convert it to {weights}."
        )
    raise FileNotFoundError(f"{files.name} has no {weights}.")
