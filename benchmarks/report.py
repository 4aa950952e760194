"""Compares each contender with ours, and prints a line for each case, as text or Markdown."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Case, Encoder
from benchmarks.method import Result, Sample, distance

# Relative norms. bfloat16 rounds to 4e-3, and a model's errors grow with its depth.
# None stands for any floats. int8 rounds to 1e-2 and fp8 to 3e-2, which 24 layers of
# random weights grow to 0.2 and 0.3.
_OP_TOLERANCES = {None: 2e-2, "int8": 6e-2, "float8_e4m3fn": 8e-2}
_MODEL_TOLERANCES = {None: 5e-2, "int8": 0.3, "float8_e4m3fn": 0.45}
# For the norms of outputs under different dropout masks.
_OP_NORM_TOLERANCE, _MODEL_NORM_TOLERANCE = 0.1, 0.3
_LINE_LIMIT = 300

_LABELS = {"difference": "diff", "norm_difference": "norms", "inconsistency": "self"}

LEGEND = (
    "Times in us. (N) is a time over the first. diff: the outputs' largest relative distance to "
    "the first, or in 8 bits each one's. norms: the same of their norms, where dropout masks "
    "differ. self: by how much a result and its gradients miss identities between them. "
    "awaited: a model's latency if each call is awaited before the next, not run back to back."
)


class Report:
    """The table on the terminal, and the same figures in a JSON file."""

    def __init__(self, setting: dict[str, Any], path: Path | None):
        self.setting, self.path = setting, path
        self.rows: dict[str, Any] = {}
        self.passed = True
        print(*self._header(), sep="\n", flush=True)

    def add(self, case: Case, results: Sequence[Result]) -> None:
        """Reports one case. The first result is ours."""
        entries = {result.name: _entry(result, results[0]) for result in results}
        faults = [fault for x in results for fault in _faults(case, x, results[0], entries[x.name])]
        self.passed &= not faults and not any(x.error for x in results if x.name.startswith("ours"))
        print(*self._lines(case, results, entries, faults), sep="\n", flush=True)

        self.rows[case.name] = entries
        if self.path:  # Written after every case, so that a run that is cut short leaves its rows.
            self.path.write_text(json.dumps(self.setting | {"cases": self.rows}, indent=1))

    def _header(self) -> list[str]:
        return [", ".join(f"{name} {value}" for name, value in self.setting.items()), LEGEND]

    def _lines(
        self, case: Case, results: Sequence[Result], entries: dict[str, Any], faults: list[str]
    ) -> list[str]:
        cells = [_cell(name, entry) for name, entry in entries.items() if "us" in entry]
        for figure, label in _LABELS.items():
            values = [entry[figure] for entry in entries.values() if figure in entry]
            if values and results[0].dtype:
                cells.append(" ".join([label, *(f"{x:.1e}" for x in values)]))
            elif values:
                cells.append(f"{label} {np.max(values):.0e}")
        lines = [f"{case.name:<32} " + "  ".join(cells)]
        if awaited := [
            _time(name, x, "awaited_") for name, x in entries.items() if "awaited_us" in x
        ]:
            lines.append(f"{'  awaited':<32} " + "  ".join(awaited))
        lines += [f"  {fault}" for fault in faults]
        return lines + [line[:_LINE_LIMIT] for result in results for line in _notes(result)]


class Summary(Report):
    """A Markdown table, for cases that have one contender of ours and one of stock JAX."""

    _ROW = "| {:<42} | {:>9} | {:>13} | {:>6} | {} |"

    def _header(self) -> list[str]:
        return [
            "",
            *(f"- {name}: {value}" for name, value in self.setting.items()),
            "",
            "Stock JAX has cuDNN's attention from compute capability 8.0. The ratio is its time "
            "over ours. The check gives the outputs' relative distance, or under dropout that of "
            "their norms.",
            "",
            self._ROW.format("Case", "Ours, us", "Stock JAX, us", "Ratio", "Check"),
            self._ROW.format("-" * 42, *("-" * width + ":" for width in (8, 12, 5)), "-----"),
        ]

    def _lines(
        self, case: Case, results: Sequence[Result], entries: dict[str, Any], faults: list[str]
    ) -> list[str]:
        ours, peer, *_ = *entries.values(), {}
        times = (f"{entry['us']:.1f}" if "us" in entry else "" for entry in (ours, peer))
        ratio = f"{peer['ratio']:.2f}" if "ratio" in peer else ""
        faults = faults + [f"{x.name} FAILED: {x.error}"[:_LINE_LIMIT] for x in results if x.error]
        apart = peer.get("difference", peer.get("norm_difference"))
        check = "; ".join(faults) or ("not compared" if apart is None else f"ok, {apart:.0e}")
        return [self._ROW.format(case.name, *times, ratio, check.replace("|", r"\|"))]


def _entry(result: Result, ours: Result) -> dict[str, Any]:
    if result.microseconds is None or result.sample is None:
        return {"error": result.error}
    entry = {"us": result.microseconds} | result.details
    if broken := [name for name, x in result.sample.arrays.items() if not np.isfinite(x).all()]:
        entry["not_finite"] = broken
    if result.sample.inconsistency is not None:
        entry["inconsistency"] = result.sample.inconsistency
    if result is not ours and ours.microseconds is not None and ours.sample is not None:
        entry["ratio"] = result.microseconds / ours.microseconds
        if "awaited_us" in entry:
            entry["awaited_ratio"] = entry["awaited_us"] / ours.details["awaited_us"]
        entry |= _comparison(ours.sample, result.sample)
    return entry


def _comparison(ours: Sample, other: Sample) -> dict[str, Any]:
    """How far apart the worst output is: its values, or under different masks only its norm."""
    pairs = {name: (x, other.arrays[name]) for name, x in ours.arrays.items()}
    figure = "difference"
    if ours.masks != other.masks:
        figure = "norm_difference"
        pairs = {name: tuple(map(np.linalg.norm, pair)) for name, pair in pairs.items()}
    distances = [distance(*pair) for pair in pairs.values()]
    worst = int(np.argmax(distances))
    return {figure: distances[worst]} | ({"worst": list(pairs)[worst]} if len(pairs) > 1 else {})


def _faults(case: Case, result: Result, ours: Result, entry: dict[str, Any]) -> Iterator[str]:
    is_model = isinstance(case, Encoder)
    by_dtype = _MODEL_TOLERANCES if is_model else _OP_TOLERANCES
    tolerances = {
        "difference": max(by_dtype[result.dtype], by_dtype[ours.dtype]),
        "norm_difference": _MODEL_NORM_TOLERANCE if is_model else _OP_NORM_TOLERANCE,
    }
    where = f" in {entry['worst']}" if "worst" in entry else ""
    for figure, tolerance in tolerances.items():
        if not entry.get(figure, 0) <= tolerance:
            yield f"MISMATCH of {ours.name} and {result.name}{where}: {entry[figure]:.1e}"
    if not entry.get("inconsistency", 0) <= by_dtype[result.dtype]:
        yield f"INCONSISTENT outputs of {result.name}: {entry['inconsistency']:.1e}"
    if "not_finite" in entry:
        yield f"NOT FINITE in {result.name}: {', '.join(entry['not_finite'])}"


def _time(name: str, entry: dict[str, Any], prefix: str = "") -> str:
    microseconds, ratio = entry[f"{prefix}us"], entry.get(f"{prefix}ratio")
    time = f"{microseconds:.{1 if microseconds < 1000 else 0}f}"
    return f"{name} {time} ({ratio:.2f})" if ratio else f"{name} {time:>6}"


def _cell(name: str, entry: dict[str, Any]) -> str:
    cell = _time(name, entry)
    if "peak_mb" in entry:
        return f"{cell} {entry['peak_mb'] / 1e3:.2f} GB"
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
