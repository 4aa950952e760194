"""Keeps PyTorch in a process of its own, because CUPTI allows a process only one profiler."""

import importlib
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.cases import Case
from benchmarks.method import Result

# A case that wants none of these needs no process.
CONTENDERS = "expert_torch", "torch", "torch_cudnn", "flash2", "triton", "transformers"


def _call(function: str, *args: Any) -> Any:
    # Inductor's pool of workers takes longer to start than these few kernels take to compile.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    return getattr(importlib.import_module("benchmarks.torch_runner"), function)(*args)


class TorchProcess:
    """Starts at once to import PyTorch and compile the peers of `cases`."""

    def __init__(self, cases: Sequence[Case]):
        self._child = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.prepared = {case.name: self._child.submit(_call, "prepare", case) for case in cases}

    def measure(self, case: Case, wall: bool) -> list[Result]:
        try:
            self.prepared[case.name].result()
            return self._child.submit(_call, "measure", case, wall).result()
        except Exception as error:
            return [Result.failure("torch", error)]
