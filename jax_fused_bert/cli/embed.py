"""The command `embed`: a file of texts in, a .npy file of their embeddings out."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np

import jax_fused_bert as fb
from jax_fused_bert import atomic
from jax_fused_bert.cli import records
from jax_fused_bert.cli.interruption import Interruption


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub"
    )
    parser.add_argument(
        "file",
        metavar="FILE",
        nargs="?",
        default="-",
        help="lines of text, CSV, TSV or JSON Lines; standard input if - or absent",
    )
    parser.add_argument("-o", "--output", metavar="OUT.npy", type=Path, required=True)
    parser.add_argument(
        "--column", action="append", metavar="NAME", help="the column or the key that has the texts"
    )
    parser.add_argument(
        "--format", choices=records.FORMATS, help="how to read FILE (default: by its extension)"
    )
    parser.add_argument("--encoding", default="UTF-8", help="that of FILE (default: UTF-8)")
    parser.add_argument(
        "--no-quoting", action="store_true", help="read a table's quotation marks as plain text"
    )
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")
    parser.add_argument("--tokenizer", help="another folder or name to take the tokenizer from")
    parser.add_argument(
        "--dtype",
        choices=["float16", "bfloat16", "float32"],
        help="what the model computes in (default: float16 on a GPU, else float32)",
    )
    parser.add_argument("--quantize", choices=["int8", "fp8"], help="run the layers in 8 bits")
    parser.add_argument("--max-seq-length", type=int, metavar="N", help="cut texts to N tokens")
    parser.add_argument("--truncate-dim", type=int, metavar="N", help="cut rows to N numbers")
    parser.add_argument(
        "--ignore-chat-template", action="store_true", help="read texts without the tokenizer's"
    )
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("--prompt", help="what to put before each text")
    prompts.add_argument("--prompt-name", help="the name of one of the model's prompts")
    parser.add_argument("--normalize", action="store_true", help="scale each row to length 1")


def run(options: argparse.Namespace) -> None:
    output = options.output.resolve()
    if not output.parent.is_dir() or (output.exists() and not output.is_file()):
        raise ValueError(f"{options.output} must be a regular file, in a folder that exists.")
    column, *others = options.column or [None]
    if others:
        raise ValueError("--column must be given once, as each record gives one text.")
    piped = options.file == "-"
    with contextlib.ExitStack() as stack:
        source = sys.stdin.buffer if piped else stack.enter_context(open(options.file, "rb"))
        if output.exists() and os.path.samestat(os.fstat(source.fileno()), output.stat()):
            raise ValueError(f"{options.output} is the input, which the output would replace.")
        interruption = stack.enter_context(Interruption())
        name = "standard input" if piped else options.file
        lines = records.decode(source, name, options.encoding)
        texts = records.texts(lines, name, options.format, column, not options.no_quoting)
        stage = stack.enter_context(atomic.staging(output.parent))
        encoder = fb.TextEncoder(
            options.model,
            options.dtype,
            quantize=options.quantize,
            revision=options.revision,
            tokenizer=options.tokenizer,
            max_seq_length=options.max_seq_length,
            truncate_dim=options.truncate_dim,
            ignore_chat_template=options.ignore_chat_template,
        )
        batches = encoder.encode_batches(
            texts,
            prompt=options.prompt,
            prompt_name=options.prompt_name,
            normalize_embeddings=options.normalize,
            show_progress_bar=sys.stderr.isatty(),
        )
        _write_rows(stage / output.name, interruption.watch(batches), encoder.dimension)


def _write_rows(path: Path, batches: Iterable[np.ndarray], width: int) -> None:
    """NumPy leaves room in a header for the first axis to grow, so it can be written again."""
    header = np.lib.format.header_data_from_array_1_0(np.empty((0, width), np.float32))
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        count = 0
        for rows in batches:
            file.write(rows.tobytes())
            count += len(rows)
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (count, width)})
