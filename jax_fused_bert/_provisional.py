"""The calls whose kernels are left out by default, until the whole GPU suite has passed on them."""

import os
from collections.abc import Mapping
from typing import Any

SWITCH = "JAX_FUSED_BERT_PROVISIONAL"

_DROPOUT_OPERANDS = {"dropout_seed", "dropout_mask"}
_SAVED_RESULTS = {"statistics", "slopes", "activated"}


def is_withheld(op: str, dtypes: Mapping[str, str], options: Mapping[str, Any]) -> bool:
    """Whether a handler's call, with buffers of these dtypes by name, must run its reference."""
    if os.environ.get(SWITCH) == "1":
        return False
    if op == "gemm":  # With only b transposed, 16 bits run the kernels that gradients use.
        transposes = options["transpose_a"], options["transpose_b"]
        return transposes == (False, True) and dtypes["a"] in ("float16", "bfloat16")
    return (
        op == "encoder"
        or op.endswith("_backward")
        or bool(dtypes.keys() & (_DROPOUT_OPERANDS | _SAVED_RESULTS))
        or options.get("combine", "add") != "add"
    )
