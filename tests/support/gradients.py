"""Runs an op and its backward on a back end, and holds both to the tolerance rule for gradients.

The rule, for the reference and every kernel alike: against the float64 oracle, the largest error of
each result and gradient is at most twice the yardstick, plus one rounding step. What the oracle
makes exactly zero, such as a spare row or a dropped element, is exactly zero.

The yardstick is the error of the plain formula with its intermediate arrays in the input's dtype,
as in FlashAttention. The reference would not do, since its backward is wider than tensor cores'.
A few elements often decide that error, so it is the worst of some ways for the roundings to fall.
Sums are float32 in every dtype, so it is also at least the random walk that `support` describes,
over the longest sum.
"""

import contextlib
import copy
import functools
import inspect

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np

import jax_fused_bert as fb
from support import harness
from support.gradient_oracles import Dropout, Formulas, sum_to
from support.harness import F32, Call

KEY = np.array([20, 27], np.uint32)
DROPOUT = {"dropout_rate": 0.25, "dropout_key": KEY}

# Each op's backward call, and the table whose rows are forced in turn unless a test names others.
BACKWARDS = {
    fb.layer_norm: ("layer_norm_backward", "layer_norm_backward"),
    fb.rms_norm: ("layer_norm_backward", "layer_norm_backward"),
    fb.rope: ("rope_backward", "rope_backward"),
    fb.embedding_layer_norm: ("embedding_layer_norm_backward", "embedding_backward"),
    fb.linear: ("linear_backward", "weight_gradient"),
    fb.gemm: (None, "gemm"),
    fb.packed_attention: ("packed_attention_backward", "attention_backward"),
    fb.padded_attention: ("padded_attention_backward", "attention_backward"),
    fb.dot_product_attention: ("padded_attention_backward", "attention_backward"),
}

_RESULTS = "the result", "the sum"
_NOT_IN_FORMULAS = "out_dtype", "return_sum", "return_residual", "max_seqlen"


def _rounding(dtype, shift=1):
    """Rounds float32 to the precision of `dtype`, on a grid that is stretched by `1 / shift`.

    What needs no rounding stays. Veltkamp's splitting is many times faster than NumPy's casts.
    """
    splitter = 2.0 ** (23 - jnp.finfo(dtype).nmant) + 1

    def nearest(x):
        scaled = x * splitter
        return scaled - (scaled - x)

    def rounded(x):
        x = np.asarray(x, F32)
        return (
            nearest(x) if shift == 1 else np.where(nearest(x) == x, x, nearest(x * shift) / shift)
        )

    return rounded


def _jitter():
    """Far below any bound, but it leaves no zero that is owed to cancellation."""
    rng = np.random.default_rng(0)
    return lambda x: x * rng.uniform(1, 1 + 1e-12, np.shape(x))


class Backward(Call):
    """A call that gives an op's results and its gradients, by name.

    Args:
      op: One of the public ops.
      *args: Its arguments, as are `kwargs`. A dropout key is two words in a NumPy array.
      wrt: The names of the arrays to differentiate for; by default all floating-point ones.
      cotangent: Broadcasts to each result. By default it is random.
      poison: Indexes the rows of the first result whose cotangent is NaN.
      through: Wraps the op, which it must not change, as a function of keyword arguments.
    """

    def __init__(self, op, *args, wrt=None, cotangent=None, poison=None, through=None, **kwargs):
        super().__init__(op, *args, **kwargs)
        self.op = through(op) if through else op
        self.parameters = list(inspect.signature(op).parameters)[: len(args)]
        self.names = [
            (self.parameters[argument.idx] if kind.idx == 0 else argument.key)
            + jax.tree_util.keystr(within)
            for (kind, argument, *within), _ in jax.tree.leaves_with_path((args, kwargs))
        ]
        self.wrt = [i for i in self.floating if wrt is None or self.names[i] in wrt]
        assert wrt is None or len(self.wrt) == len(wrt), f"{wrt} are not all among {self.names}"
        self.results = jax.eval_shape(self.forward, self.arrays)
        # The cotangents follow the arguments, so that they are traced too.
        self.cotangents = range(len(self.names), len(self.names) + len(self.results))
        for i, result in zip(self.cotangents, self.results, strict=True):
            values = harness.normal(200 + i, result.shape, F32) if cotangent is None else cotangent
            self.arrays[i] = np.broadcast_to(values, result.shape).astype(result.dtype)
        if poison is not None:
            self.arrays[self.cotangents[0]][poison] = np.nan

    def _keywords(self, arrays):
        args, kwargs = self._arguments(arrays)
        return dict(zip(self.parameters, args, strict=True)) | kwargs

    def forward(self, arrays):
        results = jax.tree.leaves(self.op(**self._keywords(arrays)))
        return results[: 2 if self.kwargs.get("return_sum") else 1]

    def __call__(self, arrays):
        varied = {i: arrays[i] for i in self.wrt}
        results, pull = jax.vjp(lambda varied: self.forward(arrays | varied), varied)
        (gradients,) = pull([arrays[i] for i in self.cotangents])
        return self._by_name(results, gradients)

    def _by_name(self, results, gradients):
        found = dict(zip(_RESULTS[: len(self.results)], results, strict=False))
        return found | {f"d {self.names[i]}": gradients[i] for i in self.wrt}

    def with_arrays(self, arrays):
        other = copy.copy(self)
        other.arrays = self.arrays | arrays
        return other

    def _formula(self, wide, **arithmetic):
        """Each result and gradient, before the sums over axes that its operand lacks."""
        floats = {i: self.arrays[i].astype(wide) for i in (*self.floating, *self.cotangents)}
        given = self._keywords(self.arrays | floats).items()
        given = {name: x for name, x in given if x is not None and name not in _NOT_IN_FORMULAS}
        dropping = given.keys() & {"dropout_rate", "dropout_key", "dropout_mask"}
        dropout = Dropout(**{name: given.pop(name) for name in dropping})
        formula = getattr(Formulas(dropout=dropout, **arithmetic), self.function.__name__)
        with np.errstate(all="ignore"):
            results, gradients = formula([floats[i] for i in self.cotangents], **given)
        return self._by_name(results, {i: gradients[self.names[i]] for i in self.wrt})

    @property
    def types(self):
        return self._by_name(self.results, self.arrays)

    def oracle(self):
        terms = self._formula(np.float64)
        return {name: sum_to(like.shape, terms[name]) for name, like in self.types.items()}

    def targets(self, has_nan=False):
        """Each result's and gradient's answer, and its bound. NaN asks for nothing, if allowed."""
        types, terms = self.types, self._formula(np.float64, rounded=_jitter())
        answers = {name: sum_to(like.shape, terms[name]) for name, like in types.items()}
        assert has_nan or all(np.isfinite(x).all() for x in answers.values()), "NaN in the oracle"
        sum_length = harness.OPS[self.function].sum_length(*self.args, **self.kwargs)
        sum_length += sum(self.results[0].shape)
        yardsticks = {
            name: harness.random_walk(x, sum_length + terms[name].size // max(x.size, 1))
            for name, x in answers.items()
        }
        ways = max(3, 32 // max(min(x.size for x in answers.values()), 1))
        stored = _rounding(self.results[0].dtype)
        for way in range(ways):
            rounded = _rounding(self.dtype, 0.5 ** (way / ways))
            for name, plain in self._formula(F32, rounded=rounded, stored=stored).items():
                plain = sum_to(types[name].shape, plain).astype(types[name].dtype)
                error = np.abs(plain.astype(np.float64) - answers[name])
                finite = np.isfinite(answers[name])
                error = error.max(initial=0, where=finite)
                magnitude = np.abs(answers[name]).max(initial=1, where=finite)
                if hypothesis.currently_in_test_context():
                    hypothesis.assume(error < magnitude / 16)
                assert error < magnitude / 16, f"a yardstick of {error} judges nothing in {name}"
                yardsticks[name] = max(yardsticks[name], error)
        targets = {}
        for name, answer in answers.items():
            bound = 2 * yardsticks[name] + harness.rounding_step(types[name].dtype, answer)
            targets[name] = (
                answer,
                np.select([answer == 0, np.isfinite(answer)], [0, bound], np.inf),
            )
        return targets

    def complaints(self, kernel, found, targets):
        for name, like in self.types.items():
            if (found[name].shape, found[name].dtype) != (like.shape, like.dtype):
                yield f"{kernel}, {name}: got {found[name].dtype}{list(found[name].shape)}"
            else:
                arrays = np.atleast_1d(found[name], *targets[name])
                yield from harness.complaints(f"{kernel}, {name}", *arrays)


def on_each_kernel(call, tables, run):
    """Yields a label, the rows and `run()`, for the registry's choice and then for other rows."""
    names = [name for table in tables for name in harness.kernel_names(table, call.dtype)]
    harness.skip_without_kernels(call.dtype)
    chosen = used(call)
    for name in [None, *(name for name in names if name not in chosen)]:
        label = f"forced {name}" if name else f"default {chosen}"
        try:
            with fb.force_kernel(name) if name else contextlib.nullcontext():
                result = run()
        except Exception as error:
            if name and isinstance(error, ValueError) and "cannot run" in str(error):
                continue
            error.add_note(f"The kernels were: {label}.")
            raise
        yield label, {name} if name else set(chosen), result


def used(call):
    return [name for names in fb.kernels_used(call, call.arrays).values() for name in names]


def results(backend, call, tables=None):
    """Yields a label, the rows that ran, and what the call gave, for each implementation."""
    if backend.is_gpu:
        tables = BACKWARDS[call.function][1:] if tables is None else tables
        yield from on_each_kernel(call, tables, call.on_gpu)
    else:
        yield "reference", {"reference"}, call.on_cpu()


def check(backend, op, *args, tables=None, has_nan=False, expected=None, **kwargs):
    """Holds an op and its gradients to the rule, and returns the names of the rows that ran.

    Args:
      backend: Where to run.
      op: As in `Backward`, as are `args` and `kwargs`.
      tables: The tables whose rows are forced in turn; by default that of the op's backward.
      has_nan: Whether NaN may reach some answers, which are then not checked.
      expected: Answers that were worked out by hand, by name. The oracle must agree with them.
    """
    failures, ran = [], set()
    with jax.default_matmul_precision("highest"):
        call = Backward(op, *args, **kwargs)
        targets = call.targets(has_nan)
        for name, answer in (expected or {}).items():
            harness.assert_close(targets[name][0].astype(F32), answer, f"the oracle, {name}")
        for label, rows, found in results(backend, call, tables):
            ran |= rows
            failures += call.complaints(label, found, targets)
        is_empty = any(x.size == 0 for x in call.arrays.values())
        if backend.is_gpu and (backward := BACKWARDS[op][0]) and not is_empty:
            listed = fb.kernels_used(call, call.arrays)
            if "reference" in listed.get(backward, ["reference"]):
                failures.append(f"{backward} ran on no kernel: {listed}")
    harness.fail_on(failures, call)
    return ran


def assert_repeatable(backend, call, tables=None, runs=30):
    """Every run gives the same bits, but for the atomic sums of embedding tables."""

    def unsteady():
        program, arrays = jax.jit(functools.partial(call)), jax.device_put(call.arrays)
        first, *others = jax.device_get([program(arrays) for _ in range(runs)])
        varied = {n for other in others for n in first if other[n].tobytes() != first[n].tobytes()}
        return sorted(name for name in varied if "table" not in name)

    if backend.is_gpu:
        tables = BACKWARDS[call.function][1:] if tables is None else tables
        found = [(label, names) for label, _, names in on_each_kernel(call, tables, unsteady)]
    else:
        with harness.on_cpu():
            found = [("reference", unsteady())]
    harness.fail_on((f"{label}: {names} vary" for label, names in found if names), call)
