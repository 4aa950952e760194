"""Draws the README's chart from files that `python -m benchmarks ... --json FILE` wrote.

It shows every model case that has both peers. Where files repeat a case, the last one counts.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

_PEERS = {"stock_jax": "Over stock\nJAX", "expert_torch": "Over hand-tuned\nPyTorch"}
_MODELS = {
    "base": "BERT-base",
    "minilm": "MiniLM",
    "large": "BERT-large",
    "modernbert": "ModernBERT-base",
    "train": "Training step",
}
_BATCHES = {
    "sentences": "512 short sentences",
    "passages": "128 ragged passages",
    "documents": "16 long documents",
    "full128": "128 sequences of 128",
    "full384": "64 sequences of 384",
    "batch32": "32 sequences of 128",
    "few16": "16 short texts",
    "batch8": "8 sequences of 128",
    "single": "one sequence of 128",
}
# Each has a contrast of at least 3.5 to both white and near black, since the page shows through.
_INK, _INFERENCE, _TRAINING = "#737d87", "#2f81d6", "#c9701a"
_STYLE = {
    **dict.fromkeys(["text.color", "xtick.color", "ytick.color"], _INK),
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 10,
    "svg.fonttype": "none",
    "svg.hashsalt": "chart",  # Otherwise its ids are random.
}


def draw(runs: list[dict[str, Any]]) -> Figure:
    """A panel for each peer, with a bar of its time over ours for each case."""
    cases = {name: entries for run in runs for name, entries in run["cases"].items()}
    rows = [
        (model, f"{_MODELS[model]}, {_BATCHES[batch]}", entries)
        for model in _MODELS
        for batch in _BATCHES
        if (entries := cases.get(f"{model}/{batch}"))
        and all("ratio" in entries.get(peer, {}) for peer in _PEERS)
    ]
    if not rows:
        raise SystemExit("No model case in these files was timed beside both JAX and PyTorch.")
    labels = [label for _, label, _ in rows]
    colors = [_TRAINING if model == "train" else _INFERENCE for model, _, _ in rows]

    figure = Figure(figsize=(8.6, 1.2 + 0.26 * len(rows)), layout="constrained")
    ratios = [[entries[peer]["ratio"] for _, _, entries in rows] for peer in _PEERS]
    # Widths in proportion to the ranges give both panels one scale.
    ranges = [max(3.2, max(values) + 0.9) for values in ratios]
    panels = figure.subplots(ncols=len(_PEERS), sharey=True, width_ratios=ranges)
    for panel, title, values, end in zip(panels, _PEERS.values(), ratios, ranges, strict=True):
        bars = panel.barh(labels, values, height=0.68, color=colors)
        panel.bar_label(bars, fmt="%.2f", padding=4)
        panel.axvline(1, color=_INK, linewidth=1, linestyle="--", zorder=0)
        panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
        panel.set(xlim=(0, end), ylim=(len(rows) - 0.4, -0.6), frame_on=False)
        panel.set_xticks([1], ["same speed"])
        panel.tick_params(length=0)
    settings = dict.fromkeys(f"{run['dtype']} on {run['device']}" for run in runs)
    figure.supxlabel(f"The peer's time over ours, in {' and '.join(settings)}", fontsize=9)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    default = Path(__file__).parent.parent / "docs" / "speed.svg"
    parser.add_argument("-o", "--output", type=Path, default=default, help="an .svg or .png file")
    options = parser.parse_args()
    with matplotlib.rc_context(_STYLE):
        figure = draw([json.loads(path.read_bytes()) for path in options.files])
        figure.savefig(options.output, transparent=True, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
