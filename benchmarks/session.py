"""One run: everything compiles side by side, and only then is anything timed."""

import argparse
import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from concurrent import futures

import jax

import benchmarks.training.jax_peers
import benchmarks.training.ours  # noqa: F401 (both register their programs)
import jax_fused_bert as fb
from benchmarks import jax_peers, ours
from benchmarks.cases import Case, Encoder
from benchmarks.jax_runner import Job
from benchmarks.method import Result
from benchmarks.report import Report
from benchmarks.torch_process import TorchProcess


def run(cases: Sequence[Case], torch: Sequence[TorchProcess], options: argparse.Namespace) -> bool:
    """Times the cases. Returns whether ours ran all of them, and agreed with the others."""
    start = time.perf_counter()
    options.wall |= jax.default_backend() != "gpu"
    setting = {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "dtype": "bfloat16",
        "ops timed by": "wall clock" if options.wall else "CUPTI",
    }
    if options.gpu:
        setting["kernels chosen for"] = f"sm_{options.gpu}"
    report = Report(setting, options.json)
    # Models are timed first, and before any profile, because CUPTI slows every later launch.
    models = [case for case in cases if isinstance(case, Encoder)]
    cases = [*models, *(case for case in cases if not isinstance(case, Encoder))]
    forcing = fb.force_gpu(options.gpu) if options.gpu else contextlib.nullcontext()
    with forcing, futures.ThreadPoolExecutor(options.jobs) as pool:
        jobs = [list(_jobs(case, pool, options)) for case in cases]
    futures.wait([future for child in torch for future in child.prepared.values()])
    print(f"Set up in {time.perf_counter() - start:.0f} s.", flush=True)

    def measure(case: Case, contenders: list[Job | Result]) -> list[Result]:
        results = [job if isinstance(job, Result) else _measure(job, options) for job in contenders]
        for child in torch:
            if case.name in child.prepared:
                results += child.measure(case, _by_wall_clock(case, options))
        return results

    measured: Iterator[list[Result]] = map(measure, cases, jobs)
    if options.profile:
        measured = itertools.chain(list(itertools.islice(measured, len(models))), measured)
    for case, contenders, results in zip(cases, jobs, measured, strict=True):
        if options.profile:
            for job, result in zip(contenders, results, strict=False):
                _profile(job, result)
        report.add(case, results)
    print(f"Done in {time.perf_counter() - start:.0f} s.")
    return report.passed


def _by_wall_clock(case: Case, options: argparse.Namespace) -> bool:
    return options.wall or isinstance(case, Encoder)


def _jobs(
    case: Case, pool: futures.Executor, options: argparse.Namespace
) -> Iterator[Job | Result]:
    """The case's contenders in JAX, with a Result in place of any that failed to lower."""
    try:
        programs = list(ours.programs(case))
        forced = list(ours.each_kernel(case, programs)) if options.each_kernel else []
        peers = list(jax_peers.programs(case)) if "jax" in options.peers else []
    except Exception as error:
        yield Result.failure("ours", error)
        return
    for program in (*programs, *forced, *peers):
        try:
            yield Job(case, program, pool, _by_wall_clock(case, options), options.autotune)
        except Exception as error:
            is_forced = program.name in (each.name for each in forced)
            if not (is_forced and isinstance(error, ValueError) and "cannot run" in str(error)):
                yield Result.failure(program.name, error)


def _measure(job: Job, options: argparse.Namespace) -> Result:
    name = job.program.name
    try:
        result = job.run()
        if options.each_kernel and name.startswith("ours"):
            result.details["kernels"] = ours.kernels(job.program, job.types)
    except Exception as error:
        return Result.failure(name, error)
    return result


def _profile(job: Job | Result, result: Result) -> None:
    if isinstance(job, Job) and result.name.startswith("ours") and result.error is None:
        try:
            result.details |= job.profile()
        except Exception as error:
            result.error = Result.failure(result.name, error).error
