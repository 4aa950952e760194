"""The command `embed`: a file of texts in, a .npy file of their embeddings out."""

import argparse
import contextlib
import io
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

import jax_fused_bert as fb
from jax_fused_bert import atomic
from jax_fused_bert.cli.interruption import Interruption

# Bytes that are not UTF-8, as surrogateescape marks them, and the zeros that UTF-16 is full of.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub"
    )
    parser.add_argument(
        "file",
        metavar="FILE",
        nargs="?",
        default="-",
        help="UTF-8 text; standard input if - or absent",
    )
    parser.add_argument("-o", "--output", metavar="OUT.npy", type=Path, required=True)
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")
    parser.add_argument("--tokenizer", help="another folder or name to take the tokenizer from")
    parser.add_argument(
        "--dtype",
        choices=["float16", "bfloat16", "float32"],
        help="what the model computes in (default: float16 on a GPU, else float32)",
    )
    parser.add_argument("--quantize", choices=["int8", "fp8"], help="run the layers in 8 bits")
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("--prompt", help="what to put before each line")
    prompts.add_argument("--prompt-name", help="the name of one of the model's prompts")
    parser.add_argument("--normalize", action="store_true", help="scale each row to length 1")


def run(options: argparse.Namespace) -> None:
    output = options.output.resolve()
    if not output.parent.is_dir() or (output.exists() and not output.is_file()):
        raise ValueError(f"{options.output} must be a regular file, in a folder that exists.")
    piped = options.file == "-"
    with contextlib.ExitStack() as stack:
        source = sys.stdin.buffer if piped else stack.enter_context(open(options.file, "rb"))
        if output.exists() and os.path.samestat(os.fstat(source.fileno()), output.stat()):
            raise ValueError(f"{options.output} is the input, which the output would replace.")
        interruption = stack.enter_context(Interruption())
        stage = stack.enter_context(atomic.staging(output.parent))
        encoder = fb.TextEncoder(
            options.model,
            options.dtype,
            quantize=options.quantize,
            revision=options.revision,
            tokenizer=options.tokenizer,
        )
        batches = encoder.encode_batches(
            _lines(source, "standard input" if piped else options.file),
            prompt=options.prompt,
            prompt_name=options.prompt_name,
            normalize_embeddings=options.normalize,
            show_progress_bar=sys.stderr.isatty(),
        )
        _write_rows(stage / output.name, interruption.watch(batches), encoder.dimension)


def _lines(source: BinaryIO, name: str) -> Iterator[str]:
    for number, line in enumerate(io.TextIOWrapper(source, "utf-8-sig", "surrogateescape"), 1):
        if found := _NOT_TEXT.search(line):
            raise ValueError(
                f"{name} is not UTF-8 text: line {number} has the byte "
                f"0x{ord(found[0]) & 0xFF:02x}. Save it as UTF-8."
            )
        yield line.removesuffix("\n")


def _write_rows(path: Path, batches: Iterable[np.ndarray], width: int) -> None:
    """NumPy leaves room in a header for the first axis to grow, so it can be written again."""
    with path.open("wb") as file:

        def write_header(rows: int) -> None:
            header = {
                "descr": np.dtype(np.float32).str,
                "fortran_order": False,
                "shape": (rows, width),
            }
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, header)

        write_header(count := 0)
        for rows in batches:
            file.write(rows.tobytes())
            count += len(rows)
        write_header(count)
