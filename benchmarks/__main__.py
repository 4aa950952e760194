"""Times jax_fused_bert's ops and models beside their peers, and checks that the outputs agree.

Ops are timed as the sum of their kernels' durations, over 8 sets of inputs so that none is in L2.
Models are timed by the wall clock, dispatch included. The exit status is 1 if ours fails a case or
disagrees with another contender.
"""

import argparse
import fnmatch
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.cases import SUITES as _INFERENCE_SUITES
from benchmarks.cases import Case
from benchmarks.torch_process import TorchProcess
from benchmarks.training.cases import SUITES as _TRAINING_SUITES
from benchmarks.training.cases import Train

SUITES = _INFERENCE_SUITES | _TRAINING_SUITES
_DEFAULT_SUITES = ["model", "attention", "norms", "linear"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join(SUITES)} (default: {', '.join(_DEFAULT_SUITES)}). sweep is "
        "linear over many sizes, and the smoke suites are one tiny case of each kind, for any "
        "device",
    )
    add("--cases", nargs="+", default=["*"], metavar="PATTERN", help="as in 'base/*' or single")
    add("--list", action="store_true", help="print the cases' names, and run nothing")
    add(
        "--peers",
        nargs="+",
        choices=["jax", "torch", "none"],
        default=["jax", *["torch"] * bool(importlib.util.find_spec("torch"))],
        help="jax is XLA and cuDNN (default: jax, and torch if it is installed)",
    )
    add("--json", type=Path, metavar="FILE", help="write the figures there too")
    add("--wall", action="store_true", help="time ops by the wall clock: fair to overlap")
    add("--gpu", type=int, metavar="SM", help="choose our kernels as on that GPU, as in 80")
    add("--each-kernel", action="store_true", help="also time every kernel that can run a case")
    add(
        "--profile",
        action="store_true",
        help="print the GPU time of each kernel that ours runs, and a model's layer in order",
    )
    add("--autotune", action="store_true", help="let XLA search for GEMM kernels, which is slow")
    add("--jobs", type=int, help="programs that compile at once; more than 1 inflates their times")
    return parser


def _matches(name: str, patterns: list[str]) -> bool:
    """Whether a pattern matches the name, or whole parts of it between slashes."""
    return any(fnmatch.fnmatchcase(f"/{name}/", f"*/{pattern}/*") for pattern in patterns)


def _torch_groups(suites: dict[str, list[Case]]) -> Iterator[list[Case]]:
    """The cases of each PyTorch process. These compile side by side while JAX starts."""
    for suite, chosen in suites.items():
        if suite == "training":  # Gradients are slow to compile, and a model's most of all.
            groups: dict[object, list[Case]] = {}
            for case in chosen:
                group = case.name if isinstance(case, Train) else type(case)
                groups.setdefault(group, []).append(case)
            yield from groups.values()
        elif suite != "sweep":  # It has too many shapes for torch.compile.
            yield chosen


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if unknown := [suite for suite in options.suites if suite not in SUITES]:
        parser.error(f"suites must be among {list(SUITES)}, got {unknown}")
    suites = {
        suite: chosen
        for suite, cases in SUITES.items()
        if suite in (options.suites or _DEFAULT_SUITES)
        and (chosen := [case for case in cases if _matches(case.name, options.cases)])
    }
    cases = [case for chosen in suites.values() for case in chosen]
    if not cases:
        parser.error(f"no case matches {options.cases}; see --list")
    if options.list:
        print(*(case.name for case in cases), sep="\n")
        return 0

    torch = [TorchProcess(group) for group in _torch_groups(suites) if "torch" in options.peers]
    if any(isinstance(case, Train) for case in cases):
        # A padded step needs tens of GB in one piece, which a pool that grew in steps may lack.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.65" if torch else "0.9")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from benchmarks import session

    return 0 if session.run(cases, torch, options) else 1


if __name__ == "__main__":
    sys.exit(main())
