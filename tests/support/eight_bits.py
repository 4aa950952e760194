"""Holds calls with 8-bit operands or results to the tolerance rule, and builds their inputs.

The oracle gets the same quantised operands, and gives the result before it is rounded. A float
result is held to the rule in `support`. An 8-bit one must be the rounding of something within a
slack of the oracle's value, so it can be a step off only near a boundary. Row scales have the same
slack. It is the sum of:

- What the rule allows a float32 result.
- For a kernel, what it allows in the op's 16-bit dtype, through which values may pass: two steps at
  the row's largest magnitude. That covers a rotation too, which adds 16 errors and divides by 4.
- The op's own leeway, which a float result gets as well: see `_activation_leeway` and
  `_attention_leeway`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fused_bert as fb
from support import harness, oracles
from support.harness import F32, FP8, INT8, Call, complaints, normal

both_dtypes = pytest.mark.parametrize("dtype", [INT8, FP8], ids=str)

# Of the unit-variance results, the static scales saturate a few.
FORMS = {
    "float": {},
    "static int8": {"out_dtype": INT8, "out_scale": np.array(0.02, F32)},
    "static fp8": {"out_dtype": FP8, "out_scale": 0.006, "return_unquantized": True},
    "int8 by row": {"out_dtype": INT8},
    "fp8 by row": {"out_dtype": FP8},
    "rotated": {"out_dtype": INT8, "rotate": True},
    "rotated and floats": {"out_dtype": INT8, "rotate": True, "return_unquantized": True},
    "rotated static": {"out_dtype": INT8, "out_scale": 0.02, "rotate": True},
}


def quantized(x, dtype=INT8, axis=-1, rotate=False):
    """`fb.quantize` by the oracle, in NumPy arrays."""
    last = -1 if axis is None else axis % x.ndim - x.ndim
    rows = np.moveaxis(oracles.wide(x), last, -1)
    rows = oracles.rotate(rows) if rotate else rows
    scale = np.array(oracles.largest_fits(rows, dtype, None if axis is None else -1), F32)
    values = np.ascontiguousarray(oracles.round_to(rows / scale[..., None], dtype).astype(dtype))
    return fb.Quantized(values, scale, x.dtype, last, rotate)


def uneven(seed, shape, dtype, axis=-1, scale=1.0):
    """Random rows along `axis` of different sizes, so that one's scale cannot serve another."""
    sizes = list(shape)
    sizes[axis] = 1
    sizes = np.random.default_rng(seed + 1000).uniform(0.5, 1.5, sizes).astype(F32)
    return (normal(seed, shape, F32, scale) * sizes).astype(dtype)


def check(backend, op, *args, **kwargs):
    """Holds a call to the rule, and returns the names of what ran."""
    call, table = Call(op, *args, **kwargs), harness.OPS[op].table
    if backend.is_gpu and call.dtype.itemsize == 1:
        assert harness.kernel_names(table, call.dtype), f"no {table} kernel takes {call.dtype}"
    # Hopper's kernels take fp8 only at the default precision.
    with jax.default_matmul_precision("default" if call.dtype == FP8 else "highest"):
        reference = call.on_cpu()
        judge = _Judge(call, reference)
        harness.fail_on(judge("reference", reference), call)
        if backend.is_gpu:
            return harness.judge_all(backend.results(call), judge, call)
    return {"reference"}


def assert_hopper_ran(backend, table, dtype, ran):
    hopper = (
        [x for x in harness.kernel_names(table, dtype) if "sm90" in x] if backend.is_gpu else []
    )
    assert not hopper or ran.intersection(hopper), f"all of {hopper} declined the call"


def _parts(result):
    return result if isinstance(result, tuple) else (result,)


class _Judge:
    """Yields what is wrong with an implementation's result of a call."""

    def __init__(self, call, reference):
        self.op, self.references = harness.OPS[call.function], _parts(reference)
        self.sum_length = self.op.sum_length(*call.args, **call.kwargs)
        form = "out_dtype", "out_scale", "rotate", "return_unquantized"
        options = {name: x for name, x in call.kwargs.items() if name not in form}
        oracle = functools.partial(getattr(oracles, call.function.__name__), *call.args, **options)
        self.leeway = self.kernel_leeway = 0
        if self.op.table == "attention":
            self.leeway = _parts(oracle(mean=_attention_leeway(call.dtype)))[0]
            if call.dtype == INT8:
                oracle = functools.partial(oracle, mean=oracles.mean_by_rounded_weights)
        elif options.get("activation") not in (None, "relu") and self.references[0].dtype != F32:
            assert "norm" not in options
            self.kernel_leeway = _activation_leeway(oracle(activation=None, residual=None))
        first, *others = _parts(oracle())
        self.answers = [first] * (1 + call.kwargs.get("return_unquantized", False)) + others
        _check_types(call, self.references, self.answers)

    def __call__(self, name, result):
        is_kernel = name != "reference"
        parts = zip(_parts(result), self.references, self.answers, strict=True)
        for index, (part, reference, answer) in enumerate(parts):
            label, leeway = f"{name}, result {index}", 0
            if answer is self.answers[0]:
                leeway = self.leeway + is_kernel * self.kernel_leeway
            if isinstance(part, fb.Quantized):
                slack = float32_slack(answer, self.sum_length if is_kernel else None) + leeway
                yield from rounding_complaints(label, part, answer, slack, is_kernel)
                continue
            bound = harness.reference_bound(reference, answer)
            if is_kernel:
                bound = harness.kernel_bound(reference, answer, self.sum_length)
            if self.op.table == "attention" and index == 0:
                bound = np.where(answer.any(-1, keepdims=True), bound, 0)
            yield from complaints(label, part, answer, bound + leeway)


def _check_types(call, results, answers):
    first, options = (
        jax.tree.leaves(call.args, lambda x: isinstance(x, fb.Quantized))[0],
        call.kwargs,
    )
    floats = getattr(first, "float_dtype", first.dtype)
    out = results[0]
    assert [x.shape for x in results] == [x.shape for x in answers]
    assert out.dtype == options.get("out_dtype", first.dtype if "out_scale" in options else floats)
    assert all(x.dtype == floats for x in results[1:])
    assert isinstance(out, fb.Quantized) == (out.dtype.itemsize == 1)
    if isinstance(out, fb.Quantized):
        assert (out.float_dtype, out.rotated) == (floats, options.get("rotate", False))
        if "out_scale" in options:
            np.testing.assert_array_equal(out.scale, F32.type(options["out_scale"]), strict=True)
        elif harness.OPS[call.function].table != "attention":
            assert out.scale.shape == out.shape[:-1]


def float32_slack(answer, sum_length=None):
    """The rule's bound in float32: the reference's, or with `sum_length` a kernel's."""
    reference = answer.astype(F32)
    if sum_length is None:
        return harness.reference_bound(reference, answer)
    return harness.kernel_bound(reference, answer, sum_length)


def rounding_complaints(name, actual, answer, slack, through_floats=False):
    """Yields what is wrong with `actual` as the 8-bit form of `answer`.

    Args:
      name: Starts each complaint.
      actual: A `Quantized`.
      answer: The float64 values, before any rotation.
      slack: How far each may be off before it is rounded. Rows of zeros must be exact.
      through_floats: Whether they may have been rounded to `actual.float_dtype` too.
    """
    dtype, scale = actual.dtype, oracles.wide(actual.scale)
    top = np.abs(answer).max(-1, keepdims=True, initial=0)
    if actual.rotated:
        answer = oracles.rotate(answer)
        if np.ndim(slack):
            slack = oracles.rotate(slack, np.abs(oracles.ROTATION))
    if through_floats:
        steps = 2 * np.ldexp(float(jnp.finfo(actual.float_dtype).eps), np.frexp(top)[1] - 1)
        # Two steps of bfloat16 can be two of int8, of which one is the most that it may cost.
        slack = slack + (np.fmin(steps, scale[..., None]) if dtype == INT8 else steps)
    slack = np.where(top == 0, 0, np.broadcast_to(slack, answer.shape))
    if scale.ndim:
        bound = slack.max(-1, initial=0) / oracles.LARGEST[dtype.name] + 1e-30
        expected = oracles.largest_fits(answer, dtype)
        yield from complaints(f"{name}, scales", scale, expected, np.nan_to_num(bound))
        if (scale <= 0).any():
            yield f"{name}: the scale of row {np.argwhere(scale <= 0)[0].tolist()} is not positive"
    with np.errstate(divide="ignore", invalid="ignore"):
        low, expected, high = (
            oracles.round_to((answer + x) / scale[..., None], dtype) for x in (-slack, 0, slack)
        )
    values = oracles.wide(actual.values)
    # Beside a scale of NaN, which is how a row keeps one, the values may be anything.
    values = np.where(np.isnan(scale)[..., None], np.nan, values)
    bound = np.nan_to_num(np.where(values > expected, high - expected, expected - low))
    yield from complaints(f"{name}, values", values, expected, bound)


def _activation_leeway(x):
    """The fast forms multiply `x / 2` by the hardware's tanh, which is good to 2**-11."""
    return 2**-11 * np.maximum(np.abs(x) / 2, 1) + 3e-5


def _attention_leeway(dtype):
    """How far the rounding of the weights can move attention, as a `mean` for the oracle."""

    def of_floats(weights, value, scores):
        return float(jnp.finfo(dtype).eps) * oracles.weighted_mean(weights, np.abs(value), scores)

    def of_integers(weights, value, scores):
        # A float32 weight is off by a few steps of its score and of the row's largest, and so
        # may round either way near a boundary. Each that does pulls the mean towards its value or
        # away, by one part in the total.
        top = scores.max(-1, keepdims=True, initial=-np.inf)
        error = 255 * weights * 2**-19 * (1 + np.abs(scores) + np.abs(top))
        doubtful = (np.abs(255 * weights % 1 - 0.5) <= error).astype(float)
        count = doubtful.sum(-1, keepdims=True)
        mean = oracles.mean_by_rounded_weights(weights, value, scores)
        total = np.rint(255 * weights).sum(-1, keepdims=True)
        return (doubtful @ np.abs(value) + count * np.abs(mean)) / (total - count)

    return of_integers if dtype == INT8 else of_floats
