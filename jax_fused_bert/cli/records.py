"""Reads the texts of a file: its lines, a column of a table, or a key of JSON Lines."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import BinaryIO

from jax_fused_bert.cli import table

FORMATS = "lines", "csv", "tsv", "jsonl"
_FORMATS_BY_EXTENSION = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
}
# Bytes that did not decode, as surrogateescape marks them, and the zeros that UTF-16 is full of.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def decode(source: BinaryIO, name: str, encoding: str) -> Iterator[str]:
    """The lines with their ends, and without a byte-order mark."""
    try:
        lines = io.TextIOWrapper(source, encoding, "surrogateescape", newline="")
    except LookupError:
        raise ValueError(f"--encoding must name a text encoding, got {encoding!r}.") from None
    for number, line in enumerate(lines, 1):
        if found := _NOT_TEXT.search(line):
            raise ValueError(
                f"{name} is not {encoding} text: line {number} has the byte "
                f"0x{ord(found[0]) & 0xFF:02x}. Save it as UTF-8, or pass --encoding, such as "
                "cp1252 or utf-16."
            )
        if line := line.removeprefix("\ufeff") if number == 1 else line:
            yield line


def texts(
    lines: Iterator[str], name: str, form: str | None, column: str | None, quoting: bool
) -> Iterator[str]:
    """One text for each record. Without a `form`, the name's extension tells it."""
    form = form or _FORMATS_BY_EXTENSION.get(PurePath(name).suffix.lower())
    if form == "jsonl":
        return _json_values(lines, name, column)
    # Spreadsheets also save tables as .txt.
    if form in ("csv", "tsv") or (form is None and column is not None):
        return table.read_column(lines, name, column, quoting)
    if column is not None:
        raise ValueError("--column is for tables and JSON Lines, but --format is lines.")
    return (line.rstrip("\r\n") for line in lines)


def _json_values(lines: Iterator[str], name: str, key: str | None) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        place = f"{name}, line {number}"
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise ValueError(
                f"{place} is not JSON: {reason}. JSON Lines has one whole record on each line."
            ) from None
        if isinstance(value, dict):
            if key not in value:
                lack = "" if key is None else f" has no key {key!r}"
                raise ValueError(f"{place}{lack}: pass --column with one of {list(value)}.")
            place, value = f"{place}: {key!r}", value[key]
        elif key is not None:
            raise ValueError(f"{place} must be one JSON object, got {line.strip():.60}.")
        if not isinstance(value, str):
            raise ValueError(f"{place} must be a string, got {json.dumps(value):.60}.")
        yield value
