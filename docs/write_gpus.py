"""Rewrites the tables that end docs/gpus.md from the kernel registry. It needs no GPU."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax_fused_bert as fb

PAGE = Path(__file__).with_name("gpus.md")
MARK = "<!-- docs/write_gpus.py writes everything below. -->\n"

_GPUS = {75: "sm_75", 80: "sm_80 to sm_89", 90: "sm_90", 100: "sm_100 and later"}
_DTYPES = {
    "float32": "fp32",
    "bfloat16": "bf16",
    "float16": "fp16",
    "int8": "int8",
    "float8_e4m3fn": "fp8",
}


def is_complete(kernels: Sequence[fb.Kernel]) -> bool:
    """Whether a build has every row. One that includes sm_90 has the older GPUs' rows too."""
    return any(kernel.min_sm == 90 for kernel in kernels)


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |\n"


def _head(title: str, *columns: str) -> str:
    return f"\n## {title}\n\n{_line(*columns)}{'|---' * len(columns)}|\n"


def _dtypes(kernels: Iterable[fb.Kernel]) -> str:
    names = {name for kernel in kernels for name in kernel.dtypes}
    return ", ".join(_DTYPES[name] for name in sorted(names, key=list(_DTYPES).index))


def kernel_line(kernel: fb.Kernel) -> str:
    """A kernel's line in the table of kernels."""
    last = {None: " and later", kernel.min_sm: ""}.get(kernel.max_sm, f" to sm_{kernel.max_sm}")
    return _line(f"`{kernel.name}`", f"sm_{kernel.min_sm}{last}", _dtypes([kernel]))


def page(kernels: Sequence[fb.Kernel]) -> str:
    """The page as it should be: its prose, and then the tables."""
    gpus = [f"{name} ({'run' if sm == 90 else 'never run'})" for sm, name in _GPUS.items()]
    text = PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK
    text += _head("Input dtypes", "Table", *gpus)
    for op, group in itertools.groupby(kernels, lambda kernel: kernel.op):
        rows = list(group)
        cells = (_dtypes(x for x in rows if x.min_sm <= sm <= (x.max_sm or sm)) for sm in _GPUS)
        text += _line(f"`{op}`", *cells)
    text += _head("Every kernel, in order of preference", "Kernel", "GPUs", "Input dtypes")
    return text + "".join(map(kernel_line, kernels))


if __name__ == "__main__":
    if not is_complete(fb.list_kernels()):
        raise SystemExit("This install lacks kernels. Build it with JAX_FUSED_BERT_ARCHS=all.")
    PAGE.write_text(page(fb.list_kernels()), encoding="utf-8")
