"""Compares each contender with ours, and prints a line for each case."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Case, Encoder
from benchmarks.method import Result

# Relative norms. bfloat16 rounds to 4e-3, and a model's errors grow with its depth.
# int8 rounds to 1e-2 and fp8 to 3e-2, which 24 layers of random weights grow to 0.2 and 0.3.
_OP_TOLERANCES = {"bfloat16": 2e-2, "int8": 6e-2, "float8_e4m3fn": 8e-2}
_MODEL_TOLERANCES = {"bfloat16": 5e-2, "int8": 0.3, "float8_e4m3fn": 0.45}
_LINE_LIMIT = 300

LEGEND = (
    "Times in us. (N) is a time over the first. diff: the outputs' largest relative distance to "
    "the first, or in 8 bits each one's."
)


class Report:
    """The table on the terminal, and the same figures in a JSON file."""

    def __init__(self, setting: dict[str, Any], path: Path | None):
        self.setting, self.path = setting, path
        self.rows: dict[str, Any] = {}
        self.passed = True
        print(", ".join(f"{name} {value}" for name, value in setting.items()))
        print(LEGEND, flush=True)

    def add(self, case: Case, results: Sequence[Result]) -> None:
        """Reports one case. The first result is ours."""
        entries = {result.name: _entry(result, results[0]) for result in results}
        by_dtype = _MODEL_TOLERANCES if isinstance(case, Encoder) else _OP_TOLERANCES
        tolerances = {x.name: max(by_dtype[x.dtype], by_dtype[results[0].dtype]) for x in results}
        differences = {name: x["difference"] for name, x in entries.items() if "difference" in x}
        wrong = {name: x for name, x in differences.items() if not x <= tolerances[name]}
        self.passed &= not wrong and not any(x.error for x in results if x.name.startswith("ours"))

        cells = [_cell(name, entry) for name, entry in entries.items() if "us" in entry]
        if differences and results[0].dtype != "bfloat16":
            cells.append(" ".join(["diff", *(f"{x:.1e}" for x in differences.values())]))
        elif differences:
            cells.append(f"diff {np.max(list(differences.values())):.0e}")
        lines = [f"{case.name:<28}" + "  ".join(cells)]
        lines += [
            f"  MISMATCH of {results[0].name} and {name}: {x:.1e}" for name, x in wrong.items()
        ]
        lines += [line[:_LINE_LIMIT] for result in results for line in _notes(result)]
        print(*lines, sep="\n", flush=True)

        self.rows[case.name] = entries
        if self.path:  # Written after every case, so that a run that is cut short leaves its rows.
            self.path.write_text(json.dumps(self.setting | {"cases": self.rows}, indent=1))


def _entry(result: Result, ours: Result) -> dict[str, Any]:
    if result.microseconds is None or result.sample is None:
        return {"error": result.error}
    entry = {"us": result.microseconds} | result.details
    if result is not ours and ours.microseconds is not None and ours.sample is not None:
        distance = np.linalg.norm(ours.sample - result.sample) / np.linalg.norm(result.sample)
        entry |= {"ratio": result.microseconds / ours.microseconds, "difference": float(distance)}
    return entry


def _cell(name: str, entry: dict[str, Any]) -> str:
    time = f"{entry['us']:.{1 if entry['us'] < 1000 else 0}f}"
    cell = f"{name} {time} ({entry['ratio']:.2f})" if "ratio" in entry else f"{name} {time:>6}"
    return f"{cell} {entry['tb_per_s']:.2f} TB/s" if "tb_per_s" in entry else cell


def _notes(result: Result) -> list[str]:
    if result.error:
        return [f"  {result.name} FAILED: {result.error}"]
    details, notes = result.details, []
    if "compile_s" in details and result.name.startswith("ours"):
        figures = f"compiled in {details['compile_s']} s, temporaries {details['temp_mb']} MB"
        notes.append(f"  {result.name}: {figures}")
    if details.get("kernels"):
        notes.append(f"  {result.name} runs {', '.join(details['kernels'])}")
    profile = sorted(details.get("profile", {}).items(), key=lambda item: -item[1][1])
    if profile:
        notes.append(f"  {result.name}: each kernel")
    for kernel, (launches, total) in profile:
        notes.append(
            f"    {total:9.1f} us = {launches:3.0f} x {total / launches:7.1f}  {_short(kernel)}"
        )
    if layer := details.get("layer"):
        notes.append(f"  {result.name}: one layer, in launch order")
        notes += [f"    {time:9.1f} us  {_short(kernel)}" for kernel, time in layer]
    return notes


def _short(kernel: str) -> str:
    return kernel.removeprefix("void ").replace("(anonymous namespace)::", "")[:120]
