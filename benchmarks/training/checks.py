"""Samples a contender's outputs, and checks them against each other.

Outputs are the result, "out", and each operand's gradient under that operand's name, with a row for
each real token. Contenders draw different dropout masks, so their values cannot be compared. The
identities here hold under any mask, provided that forward and backward use the same one.
"""

import functools

import numpy as np

from benchmarks import data
from benchmarks.architectures import EPSILON
from benchmarks.cases import Case
from benchmarks.method import Sample, distance
from benchmarks.training import cases
from benchmarks.training.cases import QKV, RATE, Arrays


@functools.singledispatch
def sample(case: Case, outputs: Arrays, masks: str) -> Sample:
    """`masks` names those that the contender draws, if the case has dropout."""
    return Sample.of(outputs)


@sample.register
def _train(case: cases.Train, outputs: Arrays, masks: str) -> Sample:
    """Of the layers, only the first is among the outputs: its gradients pass through all others."""
    return Sample.of(outputs)._replace(masks=masks if case.dropout_rate else None)


@sample.register
def _packed_attention(case: cases.AttentionGrad, outputs: Arrays, masks: str) -> Sample:
    index = case.batch.lengths.argmax()
    rows = slice(*case.batch.cu_seqlens[index : index + 2])
    inputs = _floats(case.operands() | {"out": case.cotangent()}, rows)
    return Sample.of(outputs)._replace(
        masks=masks if case.dropout_rate else None,
        inconsistency=_attention_inconsistency(inputs, _floats(outputs, rows)),
    )


@sample.register
def _padded_attention(case: cases.PaddedAttentionGrad, outputs: Arrays, masks: str) -> Sample:
    rows = slice(case.batch.lengths[0])
    inputs = _floats(case.operands() | {"out": case.cotangent()}, (0, rows))
    inconsistency = _attention_inconsistency(inputs, _floats(outputs, rows))
    return Sample.of(outputs)._replace(inconsistency=inconsistency)


def _attention_inconsistency(inputs: Arrays, outputs: Arrays) -> float:
    """For one sequence. The inputs hold the cotangent as "out"."""
    sums = {name: (inputs[name] * outputs[name]).sum(0) for name in ("out", *QKV)}
    misses = [
        # The result is linear in the values.
        distance(sums["value"], sums["out"]),
        # Scaling a column of the queries is the same as scaling that of the keys.
        distance(sums["query"], sums["key"]),
        # Adding one vector to every key changes nothing.
        np.linalg.norm(outputs["key"].sum(0)) / np.linalg.norm(outputs["key"]),
    ]
    return float(np.max(misses))


@sample.register
def _dropout_norm(case: cases.DropoutNorm, outputs: Arrays, masks: str) -> Sample:
    """The result's own norm says little, so what dropout changed in it is sampled too."""
    rows = data.spread(case.rows)
    inputs, found = _floats(case.operands(), rows), _floats(outputs, rows)
    result = Sample.of(found | {"change": found["out"] - _normalized(inputs, 1.0)})
    if isinstance(case, cases.DropoutNormGrad):
        # The gradient of x shows the mask that the backward pass used.
        factors = (found["x"] != 0) / (1 - RATE)
        misses = [
            distance(found["out"], _normalized(inputs, factors)),
            distance(found["x"], factors * found["residual"]),
            abs(factors.mean() - 1),
        ]
        result = result._replace(inconsistency=float(np.max(misses)))
    return result._replace(masks=masks)


def _normalized(p: Arrays, factors: np.ndarray | float) -> np.ndarray:
    z = factors * (p["x"] + p["bias"]) + p["residual"]
    z = (z - z.mean(-1, keepdims=True)) / np.sqrt(z.var(-1, keepdims=True) + EPSILON)
    return z * p["gamma"] + p["beta"]


def _floats(arrays: Arrays, rows: slice | np.ndarray | tuple[int, slice]) -> Arrays:
    """Those rows of each array, and the whole of each vector, in float32."""
    return {name: (x[rows] if x.ndim > 1 else x).astype(np.float32) for name, x in arrays.items()}
