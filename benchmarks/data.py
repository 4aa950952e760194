"""Host arrays that cost next to nothing to make, and are the same in every process."""

import functools
import math
import zlib

import ml_dtypes
import numpy as np

# A prime, so that no two rows of an array are alike.
_PERIOD = 1_048_573


@functools.cache
def _noise(mean: float, deviation: float) -> np.ndarray:
    draws = np.random.default_rng(0).standard_normal(_PERIOD, np.float32)
    return (mean + deviation * draws).astype(ml_dtypes.bfloat16)


@functools.cache
def _pool(mean: float, deviation: float, periods: int) -> np.ndarray:
    return np.tile(_noise(mean, deviation), periods)


def normal(name: str, *shape: int, mean: float = 0.0, deviation: float = 1.0) -> np.ndarray:
    """bfloat16 noise: a view of a shared pool, from an offset that `name` chooses."""
    start, size = zlib.crc32(name.encode()) % _PERIOD, math.prod(shape)
    periods = 1 << (size // _PERIOD + 1).bit_length()
    return _pool(mean, deviation, periods)[start : start + size].reshape(shape)


def weight(name: str, *shape: int) -> np.ndarray:
    """A weight or bias that keeps activations near unit size."""
    return normal(name, *shape, deviation=0.03)


def gain(name: str, *shape: int) -> np.ndarray:
    """A layer norm's gamma."""
    return normal(name, *shape, mean=1.0, deviation=0.1)


def ids(count: int, limit: int) -> np.ndarray:
    return np.random.default_rng(limit).integers(limit, size=count, dtype=np.int32)


def spread(count: int) -> np.ndarray:
    """The rows, out of `count`, on which outputs are compared."""
    return np.linspace(0, count - 1, min(count, 251)).astype(np.int64)
