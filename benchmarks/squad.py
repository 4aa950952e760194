"""Measures exact match and F1 of `TextEncoder.answer` on a file in the format of SQuAD.

Answers are compared as SQuAD's own script does it: without case, punctuation, articles and extra
whitespace, against the best of a question's references. transformers 5 has no pipeline for this, so
its row takes its tokenizer's windows and offsets and its model's logits, and searches all spans.
"""

import argparse
import collections
import importlib
import importlib.util
import json
import random
import re
import string
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import jax_fused_bert as fb

_WINDOW, _OVERLAP, _LONGEST = 384, 128, 30
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Question(NamedTuple):
    text: str
    context: str
    references: list[str]


def read(path: Path) -> list[Question]:
    """A question that has no answer gets the empty reference."""
    return [
        Question(x["question"], paragraph["context"], [y["text"] for y in x["answers"]] or [""])
        for article in json.loads(path.read_bytes())["data"]
        for paragraph in article["paragraphs"]
        for x in paragraph["qas"]
    ]


def _words(answer: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(_NO_PUNCTUATION)).split()


def _f1(found: list[str], wanted: list[str]) -> float:
    shared = (collections.Counter(found) & collections.Counter(wanted)).total()
    return 2 * shared / (len(found) + len(wanted)) if found or wanted else 1.0


def figures(answers: list[str], questions: list[Question]) -> tuple[float, float]:
    """Exact match and F1, in percent."""
    pairs = [
        (_words(answer), list(map(_words, question.references)))
        for answer, question in zip(answers, questions, strict=True)
    ]
    exact = np.mean([found in references for found, references in pairs])
    f1 = np.mean([max(_f1(found, x) for x in references) for found, references in pairs])
    return 100 * exact, 100 * f1


def peer_answers(name: str, pairs: list[tuple[str, str]], may_be_empty: bool) -> list[str]:
    """The answer to each pair of a question and its context."""
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name, dtype="float32")

    def answer(question: str, context: str) -> str:
        options = {"max_length": _WINDOW, "stride": _OVERLAP, "return_overflowing_tokens": True}
        windows = tokenizer(question, context, truncation="only_second", **options)
        spans, empty = [], []
        for index, encoding in enumerate(windows.encodings):
            inputs = {x: torch.tensor([windows[x][index]]) for x in tokenizer.model_input_names}
            with torch.no_grad():
                result = model(**inputs)
            starts, ends = result.start_logits[0].tolist(), result.end_logits[0].tolist()
            own, offsets = np.flatnonzero(np.equal(encoding.sequence_ids, 1)), encoding.offsets
            empty.append(starts[0] + ends[0])
            spans += [
                (starts[a] + ends[b], offsets[a][0], offsets[b][1])
                for a in own.tolist()
                for b in range(a, min(a + _LONGEST, own[-1] + 1))
            ]
        total, start, end = max(spans)
        return "" if may_be_empty and min(empty) > total else context[start:end]

    return [answer(*pair) for pair in pairs]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.squad", description=__doc__)
    add = parser.add_argument
    add("file", type=Path, metavar="FILE.json")
    add("model", nargs="?", default="distilbert/distilbert-base-cased-distilled-squad")
    add("--count", type=int, help="of questions, drawn with seed 0 (default: all)")
    add("--dtype", help="that of the models that are quantised (default: TextEncoder's)")
    return parser


def main() -> None:
    options = _parser().parse_args()
    questions = read(options.file)
    may_be_empty = any(question.references == [""] for question in questions)
    if options.count:
        questions = random.Random(0).sample(questions, min(options.count, len(questions)))
    texts, contexts, _ = zip(*questions, strict=True)
    print(f"{options.model} on {jax.devices()[0].device_kind}, {len(questions)} questions")
    print(f"{'':<24}{'Exact match':>12}{'F1':>8}{'As in float32':>16}")

    def ours(dtype: str | None, quantize: str | None = None) -> list[str]:
        encoder = fb.TextEncoder(options.model, dtype, quantize=quantize)
        found = encoder.answer(texts, contexts, handle_impossible_answer=may_be_empty)
        return [x["answer"] for x in found]

    def report(label: str, answers: list[str]) -> None:
        match, f1 = figures(answers, questions)
        same = sum(a == b for a, b in zip(answers, exact, strict=True))
        print(f"{label:<24}{match:12.2f}{f1:8.2f}{same:16}", flush=True)

    with jax.default_matmul_precision("highest"):
        report("float32", exact := ours("float32"))
    for mode in ("int8", "fp8"):
        report(mode, ours(options.dtype, mode))
    if importlib.util.find_spec("transformers"):
        pairs = list(zip(texts, contexts, strict=True))
        report("transformers, float32", peer_answers(options.model, pairs, may_be_empty))


if __name__ == "__main__":
    main()
