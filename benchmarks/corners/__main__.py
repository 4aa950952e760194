"""Times every op and model call beside plain JAX, on a fixed grid of shapes, by the wall clock.

A ratio is the peer's time over ours. The exit status is 1 if any call fails.
"""

import argparse
import collections
import fnmatch
import json
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

import jax

from benchmarks.corners.grid import CORNERS, Corner
from benchmarks.corners.trial import Put, Trial
from benchmarks.jax_runner import NO_AUTOTUNING
from benchmarks.method import Result

Row = dict[str, Any]


def _trials(corner: Corner, pool: futures.Executor, options: Any) -> Iterator[tuple[Row, Any]]:
    """Each with its trial, or with the exception that tracing raised."""
    pair = corner.build()
    for way in corner.ways:
        for gradient in [False, True][: 1 + pair.differentiable]:
            row = {"name": corner.name, "way": way, "pass": "gradient" if gradient else "forward"}
            try:
                yield row, Trial(pair, way, gradient, pool, options)
            except Exception as error:
                yield row, error


def _copying_once() -> Put:
    """Puts each host array on the device once, for all of a corner's trials."""
    copies: dict[int, jax.Array] = {}

    def put(x: Any) -> jax.Array:
        if id(x) not in copies:
            copies[id(x)] = jax.device_put(x)
        return copies[id(x)]

    return put


def _measure(row: Row, trial: Trial | Exception, put: Put) -> Row:
    try:
        if isinstance(trial, Exception):
            raise trial
        return row | trial.run(put)
    except Exception as error:
        return row | {"error": Result.failure("", error).error}


def _median(passes: list[Row]) -> Row:
    """The pass with the median ratio, or the lower of two. One that failed comes before all."""
    failed = [row for row in passes if "error" in row]
    return failed[0] if failed else sorted(passes, key=lambda x: x["ratio"])[(len(passes) - 1) // 2]


def _line(row: Row) -> str:
    start = f"{row['name']:<52} {row['way']:<5} {row['pass']:<8}"
    if "error" in row:
        return f"{start} {row['error']:.200}"
    times = f"{row['ours_us']:9.1f} us {row['peer_us']:9.1f} us {row['ratio']:6.2f}"
    return f"{start} {times}" + (f"  off by {row['distance']:.0e}" if "distance" in row else "")


def _summarise(rows: list[Row]) -> None:
    timed = sorted((row for row in rows if "ratio" in row), key=lambda row: row["ratio"])
    ratios = collections.defaultdict(list)
    for row in timed:
        kind = "eager" if row["way"] == "eager" else row["name"].partition("/")[0]
        ratios[f"{kind}, {row['pass']}"].append(row["ratio"])
        if row["way"] != "eager":
            ratios["all that are jitted"].append(row["ratio"])
    print(f"\n{'':<32} {'calls':>5} {'geometric mean':>15} {'median':>7} {'worst':>6}")
    for kind, x in sorted(ratios.items()):
        mean, median = statistics.geometric_mean(x), statistics.median(x)
        print(f"{kind:<32} {len(x):5} {mean:15.2f} {median:7.2f} {x[0]:6.2f}")
    slow = (row for row in timed if row["ratio"] < 1 / 1.15)
    print("\nOver 15% slower than the peer:", *map(_line, slow), sep="\n")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.corners", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], metavar="PATTERN", help="as in 'linear/float32/*'")
    add("--json", type=Path, metavar="FILE", help="write the figures there too")
    add("--passes", type=int, default=1, help="time all calls so often, and keep each one's median")
    add(
        "--autotune",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="let XLA search for GEMM kernels, as it does by default. Without, set-up is quicker",
    )
    options = parser.parse_args()
    corners = [x for x in CORNERS if any(fnmatch.fnmatch(x.name, y) for y in options.patterns)]
    if not corners:
        parser.error(f"no shape matches {options.patterns}")
    if options.passes < 1:
        parser.error(f"--passes must be at least 1, got {options.passes}")

    start = time.perf_counter()
    with futures.ThreadPoolExecutor() as pool:
        compiler = {} if options.autotune else NO_AUTOTUNING
        trials = [list(_trials(corner, pool, compiler)) for corner in corners]
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {len(corners)} shapes.")
    print(f"Set up in {time.perf_counter() - start:.0f} s.", flush=True)
    found = collections.defaultdict(list)
    for own in trials * options.passes:
        put = _copying_once()
        for row, trial in own:
            measured = _measure(row, trial, put)
            found[tuple(row.values())].append(measured)
            print(_line(measured), flush=True)
        rows = list(map(_median, found.values()))
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1), encoding="utf-8")
    _summarise(rows)
    return any("error" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
