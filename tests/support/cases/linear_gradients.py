"""Calls of linear's backward."""

import numpy as np

import jax_fused_bert as fb
from support import harness
from support.gradients import check
from support.harness import F32, normal


def operands(rows, depth, width, dtype, given=("bias",), parameters=F32):
    """`x` and the weight, and the other operands that are named."""
    rows = np.atleast_1d(rows).tolist()
    extras = {
        "bias": normal(2, width, parameters),
        "residual": normal(3, (*rows, width), dtype),
        "norm": harness.norm_parameters(width, parameters),
    }
    args = normal(0, (*rows, depth), dtype), normal(1, (depth, width), dtype, depth**-0.5)
    return args, {name: extras[name] for name in given}


def check_linear(backend, rows, depth, width, dtype, given=("bias",), parameters=F32, **options):
    args, extras = operands(rows, depth, width, dtype, given, parameters)
    return check(backend, fb.linear, *args, **extras | options)
