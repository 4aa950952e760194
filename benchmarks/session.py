"""One run: everything compiles side by side, and only then is anything timed."""

import argparse
import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence
from concurrent import futures

import benchmarks.training.jax_peers
import benchmarks.training.ours  # noqa: F401 (both register their programs)
import jax_fused_bert as fb
from benchmarks import data, jax_peers, machine, ours
from benchmarks.cases import Case, Encoder
from benchmarks.jax_runner import Job
from benchmarks.method import Result
from benchmarks.report import Report, Summary
from benchmarks.torch_process import TorchProcess


def run(cases: Sequence[Case], torch: Sequence[TorchProcess], options: argparse.Namespace) -> bool:
    """Times the cases. Returns whether ours ran all of them, and agreed with the others."""
    start = time.perf_counter()
    if options.summary and not machine.sm():
        raise SystemExit("JAX finds no NVIDIA GPU. The suites smoke and training_smoke need none.")
    options.wall |= not machine.sm()
    cases = list(map(_in_supported_dtype, cases))
    setting = machine.description() | {
        "dtype": " and ".join(dict.fromkeys(case.dtype.name for case in cases)),
        "ops timed by": "wall clock" if options.wall else "CUPTI",
        "XLA's autotuning": "on" if options.autotune else "off",
    }
    if options.gpu:
        setting["kernels chosen for"] = f"sm_{options.gpu}"
    print(f"Compiling {len(cases)} cases.", flush=True)
    # Models are timed first, and before any profile, because CUPTI slows every later launch.
    models = [case for case in cases if isinstance(case, Encoder)]
    cases = [*models, *(case for case in cases if not isinstance(case, Encoder))]
    with futures.ThreadPoolExecutor(options.jobs) as pool:
        jobs = [_jobs(case, pool, options) for case in cases]
    futures.wait([future for child in torch for future in child.prepared.values()])
    print(f"Set up in {time.perf_counter() - start:.0f} s.", flush=True)
    report = (Summary if options.summary else Report)(setting, options.json)

    def measure(case: Case, contenders: list[Job | Result]) -> list[Result]:
        results = [job if isinstance(job, Result) else _measure(job, options) for job in contenders]
        for child in torch:
            if case.name in child.prepared:
                results += child.measure(case, _by_wall_clock(case, options))
        return results or [Result("ours", error=f"No contender matches {case.contenders}.")]

    measured: Iterator[list[Result]] = map(measure, cases, jobs)
    if options.profile:
        measured = itertools.chain(list(itertools.islice(measured, len(models))), measured)
    for case, contenders, results in zip(cases, jobs, measured, strict=True):
        if options.profile:
            for job, result in zip(contenders, results, strict=False):
                _profile(job, result)
        report.add(case, results)
    print(f"\nDone in {time.perf_counter() - start:.0f} s.")
    return report.passed


def _in_supported_dtype(case: Case) -> Case:
    """With float16 in place of bfloat16, on GPUs that have no products in that."""
    lacks_it = case.dtype == data.BFLOAT16 and (case.gpu or machine.sm() or 80) < 80
    return dataclasses.replace(case, dtype=data.FLOAT16) if lacks_it else case


def _on_its_gpu(case: Case) -> contextlib.AbstractContextManager[None]:
    return fb.force_gpu(case.gpu) if case.gpu else contextlib.nullcontext()


def _by_wall_clock(case: Case, options: argparse.Namespace) -> bool:
    return options.wall or isinstance(case, Encoder)


def _jobs(case: Case, pool: futures.Executor, options: argparse.Namespace) -> list[Job | Result]:
    """The case's contenders in JAX, with a Result in place of any that failed to lower."""
    try:
        programs = [x for x in ours.programs(case) if case.wants(x.name)]
        forced = list(ours.each_kernel(case, programs)) if options.each_kernel and programs else []
        peers = jax_peers.programs(case) if "jax" in options.peers else []
        programs += [*forced, *(x for x in peers if case.wants(x.name))]
    except Exception as error:
        return [Result.failure("ours", error)]
    jobs: list[Job | Result] = []
    for program in programs:
        try:
            with _on_its_gpu(case):
                jobs.append(
                    Job(case, program, pool, _by_wall_clock(case, options), options.autotune)
                )
        except Exception as error:
            is_forced = program.name in (each.name for each in forced)
            if not (is_forced and isinstance(error, ValueError) and "cannot run" in str(error)):
                jobs.append(Result.failure(program.name, error))
    return jobs


def _measure(job: Job, options: argparse.Namespace) -> Result:
    name = job.program.name
    try:
        result = job.run()
        if options.each_kernel and name.startswith("ours"):
            with _on_its_gpu(job.case):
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
