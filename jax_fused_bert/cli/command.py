"""Parses the arguments, runs a command and turns its errors into an exit status."""

import argparse
import signal
import sys
from collections.abc import Sequence

import jax_fused_bert as fb
from jax_fused_bert.cli import embed, info

_NAME = "jax-fused-bert"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=_NAME, description=fb.__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = "embed each line or record of a file as a float32 row of a .npy file"
    embedding = commands.add_parser("embed", help=about, description=about)
    embedding.set_defaults(run=embed.run)
    embed.add_arguments(embedding)
    about = "print versions, devices and the kernels that each op would use"
    commands.add_parser("info", help=about, description=about).set_defaults(run=info.run)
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
