"""Compiles and times the contenders that are written in JAX."""

import collections
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import data, method
from benchmarks.cases import Batch, Case, Encoder
from benchmarks.method import Result

# XLA's search over GEMM kernels takes seconds for each shape. Without it, cuBLAS chooses.
_NO_AUTOTUNING = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_NO_CUDA_GRAPHS = {"xla_gpu_enable_command_buffer": ""}


class Program(NamedTuple):
    """One way to compute a case.

    Attributes:
      name: The contender.
      function: What is jitted.
      args: Its arguments, on the host.
      padded: The batch, if the output has its padding.
    """

    name: str
    function: Callable[..., jax.Array]
    args: tuple[Any, ...]
    padded: Batch | None = None


class Job:
    """A program that is traced at once, compiled by `pool`, and timed later."""

    def __init__(self, case: Case, program: Program, pool: Executor, wall: bool, autotune: bool):
        self.case, self.program, self.wall = case, program, wall
        self.sets = method.input_sets(case)
        options = ({} if autotune else _NO_AUTOTUNING) | ({} if wall else _NO_CUDA_GRAPHS)
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), program.args)
        start = time.perf_counter()
        call = jax.jit(program.function)
        lowered = jax.jit(lambda sets: [call(*args) for args in sets]).lower([types] * self.sets)
        self.compile_seconds = time.perf_counter() - start
        self.compiled = pool.submit(self._compile, lowered, options)

    def _compile(self, lowered: jax.stages.Lowered, options: Any) -> jax.stages.Compiled:
        start = time.perf_counter()
        compiled = lowered.compile(options)
        self.compile_seconds += time.perf_counter() - start
        return compiled

    def run(self, profile: bool) -> Result:
        compiled = self.compiled.result()
        first = jax.device_put(self.program.args)
        sets = [first, *(jax.device_put(first, may_alias=False) for _ in range(self.sets - 1))]
        result = Result(self.program.name, sample=self._sample(compiled(sets)[-1]))
        if self.wall:
            total = method.wall_microseconds(lambda: compiled(sets), jax.block_until_ready)
        else:
            total = sum(microseconds for _, microseconds in _kernel_times(compiled, sets).values())
        result.microseconds = total / self.sets
        if isinstance(self.case, Encoder) and (memory := compiled.memory_analysis()):
            result.details["compile_s"] = round(self.compile_seconds, 2)
            result.details["temp_mb"] = round(memory.temp_size_in_bytes / 1e6, 1)
        if profile:
            result.details["profile"] = {
                name: (launches / self.sets, microseconds / self.sets)
                for name, (launches, microseconds) in _kernel_times(compiled, sets).items()
            }
        return result

    def _sample(self, output: jax.Array) -> np.ndarray:
        """Taken on the host, since XLA would compile a gather for each shape."""
        host, batch = np.asarray(output), self.program.padded
        if batch is None:
            return host[data.spread(len(host))].astype(np.float32).ravel()
        sequences, positions = (index[data.spread(batch.tokens)] for index in batch.mask.nonzero())
        return host[sequences, positions].astype(np.float32).ravel()


def _kernel_times(compiled: jax.stages.Compiled, *args: Any) -> dict[str, tuple[float, float]]:
    """Each kernel's launches and total microseconds in one run."""
    # Imported late because it needs absl-py in JAX 0.10.
    from jax.experimental.mosaic.gpu.profiler import Cupti

    # Detaching CUPTI after every measurement is slow, and unsafe while CUDA graphs exist.
    runs = method.PROFILED_RUNS
    _, timings = Cupti(finalize=False).measure(compiled, aggregate=False, iterations=runs)(*args)
    if timings is None:
        raise RuntimeError("CUPTI saw no kernel. Use --wall.")
    milliseconds = collections.defaultdict(list)
    for run in timings:
        for name, duration in run:
            milliseconds[name].append(duration)
    return {name: (len(x) / runs, 1e3 * sum(x) / runs) for name, x in milliseconds.items()}
