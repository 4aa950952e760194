"""A padded batch for the model, and the rule for its states."""

import functools

import jax
import numpy as np
from numpy.testing import assert_array_equal

from support import models
from support.harness import BF16, F16, F32
from support.models import relative_errors

# On a token's relative error after two layers. In 16 bits, 13 roundings of at most half a step
# each add up like a random walk, to under two steps. In float32, the order of long sums dominates.
TOLERANCE = {F16: 2 * 2**-10, BF16: 2 * 2**-7, F32: 1e-5}

# Right padding, left padding, holes, no token at all, no padding, and single tokens.
ROWS = ["111100", "000111", "101001", "000000", "111111", "100000", "000001", "011010"]
MASK = np.array([list(map(int, row)) for row in ROWS], np.int32)
REAL = MASK == 1
IDS, TYPES, POSITIONS = (
    np.random.default_rng(limit).integers(0, limit, MASK.shape, np.int32) for limit in (50, 2, 24)
)
COLUMNS = np.broadcast_to(np.arange(6, dtype=np.int32), MASK.shape)


@functools.partial(jax.jit, static_argnames="max_seqlen")
def packed(model, *args, **kwargs):
    return model.packed(*args, **kwargs).last_hidden_state


def oracle(model, ids=IDS, real=REAL, types=0 * TYPES, positions=COLUMNS):
    """The float64 states of a padded batch's real tokens, `[tokens, width]`."""
    model = models.in_float64(model)
    rows = zip(ids, positions, types, real, strict=True)
    return np.concatenate(
        [models.plain_bert(model, i[r], p[r], t[r]) for i, p, t, r in rows if r.any()]
    )


def assert_states(states, real, expected):
    __tracebackhide__ = True
    states = np.asarray(states)
    assert relative_errors(states[real], expected).max() < TOLERANCE[states.dtype]
    assert_array_equal(states[~real].astype(F32), 0)
