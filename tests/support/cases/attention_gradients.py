"""Calls of attention's backward."""

import jax
import numpy as np

import jax_fused_bert as fb
from support import gradients, harness
from support.gradients import Backward, check

# The backward reads what the forward saved, so some tests force the rows of both.
BOTH = "attention", "attention_backward"


def check_packed(backend, qkv, cu_seqlens, **options):
    """With NaN in the cotangents of the spare rows."""
    poison = np.s_[cu_seqlens[-1] :]
    return check(backend, fb.packed_attention, qkv, cu_seqlens, poison=poison, **options)


def check_between_malformed(backend, array, cu_seqlens, **options):
    """Holds every other example, whose offsets are good, to the rule."""
    call = Backward(fb.packed_attention, array, cu_seqlens, **options)
    targets, failures = Backward(fb.packed_attention, array, cu_seqlens[1], **options).targets(), []
    for _, bound in targets.values():
        bound[::2] = np.inf
    with jax.default_matmul_precision("highest"):
        for label, _, found in gradients.results(backend, call):
            failures += call.complaints(label, found, targets)
    harness.fail_on(failures, call)
