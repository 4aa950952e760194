"""Times jax_fused_bert's ops and models beside their peers, and checks that the outputs agree.

With no arguments it prints a short Markdown table of ours beside stock JAX, on any GPU. In the
other suites, ops are timed as the sum of their kernels' durations, over 8 sets of inputs so that
none is in L2. Models are timed by the wall clock, dispatch included. The exit status is 1 if ours
fails a case or disagrees with another contender.
"""

import argparse
import collections
import dataclasses
import fnmatch
import importlib.util
import os
import sys
from pathlib import Path

from benchmarks import torch_process
from benchmarks.cases import Case, Encoder
from benchmarks.suites import SUITES
from benchmarks.torch_process import TorchProcess
from benchmarks.training.cases import Train


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join(SUITES)} (default: summary, or all with --cases). sweep is "
        "linear over many sizes, and the smoke suites are one tiny case of each kind, for any "
        "device",
    )
    add("--cases", nargs="+", metavar="PATTERN", help="whole names, as in base/few16 or '*/single'")
    add(
        "--contenders",
        nargs="+",
        metavar="PATTERN",
        help="time only these, as in ours expert_torch or 'ours_*' (default: each case's own)",
    )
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
    add(
        "--autotune",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="let XLA search for GEMM kernels, as it does by default. Without, set-up is quicker",
    )
    add("--jobs", type=int, help="programs that compile at once; more than 1 inflates their times")
    return parser


def _chosen(parser: argparse.ArgumentParser, options: argparse.Namespace) -> dict[str, list[Case]]:
    """The cases of each suite that the command line asks for."""
    if unknown := [suite for suite in options.suites if suite not in SUITES]:
        parser.error(f"suites must be among {list(SUITES)}, got {unknown}")
    suites = options.suites or (SUITES if options.cases else ["summary"])
    names, matches = [case.name for suite in suites for case in SUITES[suite]], set()
    for pattern in options.cases or ["*"]:
        matches.update(found := fnmatch.filter(names, pattern))
        if not found:
            parser.error(f"no case matches {pattern!r}; see --list")

    def adjusted(case: Case) -> Case:
        contenders = tuple(options.contenders or case.contenders)
        return dataclasses.replace(case, gpu=options.gpu or case.gpu, contenders=contenders)

    return {x: [adjusted(case) for case in SUITES[x] if case.name in matches] for x in suites}


def _torch_groups(suites: dict[str, list[Case]]) -> list[list[Case]]:
    """The cases of each PyTorch process. These compile side by side while JAX starts."""
    groups = collections.defaultdict(list)
    for suite, cases in suites.items():
        for case in cases:
            # The sweep has too many shapes for torch.compile.
            if suite != "sweep" and case.wants(*torch_process.CONTENDERS):
                groups[suite, _torch_group(suite, case)].append(case)
    return list(groups.values())


def _torch_group(suite: str, case: Case) -> object:
    """Gradients and rotary models are slow to compile. BERTs of one size share their weights."""
    if isinstance(case, Encoder) and "smoke" not in suite:
        if isinstance(case, Train):
            return case.name
        return (case.size, case.batch.tokens) if case.size.family else case.size
    return type(case) if suite == "training" else None


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    suites = _chosen(parser, options)
    cases = [case for chosen in suites.values() for case in chosen]
    if options.list:
        print(*(case.name for case in cases), sep="\n")
        return 0

    torch = [TorchProcess(group) for group in _torch_groups(suites) if "torch" in options.peers]
    options.summary = list(suites) == ["summary"] and not (
        options.contenders or options.each_kernel or options.profile
    )
    if options.summary:  # So that no profiler is needed.
        options.wall = True
    elif any(isinstance(x, Train) and x.wants("ours_padded", "stock_jax") for x in cases):
        # A padded step needs tens of GB in one piece, which a pool that grew in steps may lack.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.65" if torch else "0.9")
    else:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from benchmarks import session

    return 0 if session.run(cases, torch, options) else 1


if __name__ == "__main__":
    sys.exit(main())
