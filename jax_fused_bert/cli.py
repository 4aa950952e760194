"""The command `jax-fused-bert`."""

import argparse
import contextlib
import functools
import importlib.metadata
import io
import os
import platform
import re
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jax_fused_bert as fb
from jax_fused_bert import atomic, registry
from jax_fused_bert.interruption import Interruption

_NAME = "jax-fused-bert"
# Bytes that are not UTF-8, as surrogateescape marks them, and the zeros that UTF-16 is full of.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=_NAME, description=fb.__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = "embed each line of a text file, blank ones too, as a float32 row of a .npy file"
    embed = commands.add_parser("embed", help=about, description=about)
    embed.set_defaults(run=_embed)
    embed.add_argument("model", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    embed.add_argument(
        "file",
        metavar="FILE",
        nargs="?",
        default="-",
        help="UTF-8 text; standard input if - or absent",
    )
    embed.add_argument("-o", "--output", metavar="OUT.npy", type=Path, required=True)
    embed.add_argument("--revision", help="a branch, tag or commit on the Hub")
    embed.add_argument("--tokenizer", help="another folder or name to take the tokenizer from")
    embed.add_argument(
        "--dtype",
        choices=["float16", "bfloat16", "float32"],
        help="what the model computes in (default: float16 on a GPU, else float32)",
    )
    embed.add_argument("--quantize", choices=["int8", "fp8"], help="run the layers in 8 bits")
    prompts = embed.add_mutually_exclusive_group()
    prompts.add_argument("--prompt", help="what to put before each line")
    prompts.add_argument("--prompt-name", help="the name of one of the model's prompts")
    embed.add_argument("--normalize", action="store_true", help="scale each row to length 1")
    about = "print versions, devices and the kernels that each op would use"
    commands.add_parser("info", help=about, description=about).set_defaults(run=_info)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except (OSError, ValueError, TypeError, ImportError) as error:
        print(f"{_NAME}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _embed(options: argparse.Namespace) -> None:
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


def _info(_: argparse.Namespace) -> None:
    for package in (_NAME, "jax", "jaxlib"):
        print(package, importlib.metadata.version(package))
    print("Python", platform.python_version())
    print(
        "Kernels in this install:", len(fb.list_kernels()) or "none, as it was built without CUDA"
    )
    print("\nDevices:")
    for device in jax.local_devices():
        capability = getattr(device, "compute_capability", None)
        print(
            f"  {device}: {device.device_kind}"
            + f", compute capability {capability}" * bool(capability)
        )
    for dtype in (jnp.float16, jnp.bfloat16, jnp.float32):
        print(f"\nIn {np.dtype(dtype)}, on 32 sequences of 128 tokens at BERT-base's sizes:")
        for op, kernels, cause in dict.fromkeys(
            registry.choices(functools.partial(_every_op, dtype))
        ):
            names = ", ".join(dict.fromkeys(kernels))
            print(f"  {op}: {names or f'the jax.numpy reference, since {cause}'}")


def _every_op(dtype: DTypeLike) -> None:
    ids, x = jnp.zeros((32, 128), int), jnp.zeros((4096, 768), dtype)
    weight, vector, qkv = x[:768], x[0], jnp.zeros((32, 128, 3, 12, 64), dtype)

    def differentiate(op: Any, *arrays: jax.Array) -> None:
        out, pull = jax.vjp(op, *arrays)
        pull(out)

    packed = functools.partial(fb.packed_attention, cu_seqlens=np.arange(33) * 128)
    differentiate(fb.layer_norm, x, vector, vector)
    # Products with nothing to fuse would go to XLA.
    differentiate(functools.partial(fb.linear, activation="gelu"), x, weight)
    fb.gemm(x, weight, x, beta=1.0)
    differentiate(packed, qkv.reshape(4096, 3, 12, 64))
    differentiate(fb.padded_attention, qkv)
    fb.quantize(x, jnp.int8)
    model = fb.Bert.init(fb.BertConfig(num_hidden_layers=1), jax.random.key(0), dtype)
    model(ids, ids)
    jax.grad(lambda model: model(ids).last_hidden_state.sum())(model)
