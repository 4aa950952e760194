"""Host arrays that cost next to nothing to make, and are the same in every process."""

import functools
import math
import zlib
from collections.abc import Callable

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

BFLOAT16, FLOAT16, FLOAT32 = map(np.dtype, (ml_dtypes.bfloat16, np.float16, np.float32))

# A prime, so that no two rows of an array are alike.
_PERIOD = 1_048_573

# The static scale that suits values of unit deviation.
INT8_SCALE = 1 / 32


@functools.cache
def _noise(mean: float, deviation: float) -> np.ndarray:
    draws = np.random.default_rng(0).standard_normal(_PERIOD, np.float32)
    return (mean + deviation * draws).astype(BFLOAT16)


@functools.cache
def _pool(mean: float, deviation: float, dtype: np.dtype, periods: int) -> np.ndarray:
    return np.tile(_noise(mean, deviation).astype(dtype), periods)


@functools.cache
def _int8_pool(periods: int) -> np.ndarray:
    steps = _noise(0.0, 1.0).astype(np.float32) / INT8_SCALE
    return np.tile(steps.round().clip(-127, 127).astype(np.int8), periods)


def _view(pool: Callable[[int], np.ndarray], name: str, shape: tuple[int, ...]) -> np.ndarray:
    start, size = zlib.crc32(name.encode()) % _PERIOD, math.prod(shape)
    periods = 1 << (size // _PERIOD + 1).bit_length()
    return pool(periods)[start : start + size].reshape(shape)


def normal(
    name: str, *shape: int, mean: float = 0.0, deviation: float = 1.0, dtype: DTypeLike = BFLOAT16
) -> np.ndarray:
    """A view of a shared pool of noise, from an offset that `name` chooses.

    It has the precision of bfloat16 in every dtype.
    """
    return _view(functools.partial(_pool, mean, deviation, np.dtype(dtype)), name, shape)


def int8(name: str, *shape: int) -> np.ndarray:
    """`normal(name, *shape)` in steps of `INT8_SCALE`."""
    return _view(_int8_pool, name, shape)


def weight(name: str, *shape: int, dtype: DTypeLike = BFLOAT16) -> np.ndarray:
    """A weight or bias that keeps activations near unit size."""
    return normal(name, *shape, deviation=0.03, dtype=dtype)


def gain(name: str, *shape: int, dtype: DTypeLike = BFLOAT16) -> np.ndarray:
    """A layer norm's gamma."""
    return normal(name, *shape, mean=1.0, deviation=0.1, dtype=dtype)


def ids(count: int, limit: int) -> np.ndarray:
    return np.random.default_rng(limit).integers(limit, size=count, dtype=np.int32)


def spread(count: int) -> np.ndarray:
    """The rows, out of `count`, on which outputs are compared."""
    return np.linspace(0, count - 1, min(count, 251)).astype(np.int64)
