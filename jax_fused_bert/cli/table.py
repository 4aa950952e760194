"""Reads one column of a CSV or TSV file. Its header tells how its cells are separated."""

import contextlib
import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

# No line holds the first, so it serves for a table of one column, whose texts may hold the others.
_DELIMITERS = "\0", ",", "\t", ";", "|"
# The lines in which to look for the header, below any title.
_HEADER_LINES = 32
# The csv module's own limit, of 131,072 characters, is less than a long document.
_LONGEST_CELL = 2**31 - 1


class _Header(NamedTuple):
    """A row that may name the columns, with the rows above it and the options that read it."""

    cells: list[str]
    rows_above: int
    dialect: dict[str, Any]

    def places(self, column: str) -> list[int]:
        """The cells with this name, or else with one that differs only in case and spaces."""
        exact = [i for i, cell in enumerate(self.cells) if cell == column]
        plain = column.strip().casefold()
        return exact or [i for i, cell in enumerate(self.cells) if cell.strip().casefold() == plain]


def read_column(
    lines: Iterator[str], name: str, column: str | None, quoting: bool
) -> Iterator[str]:
    """The cells below a column's name. The header is checked at once, the rest when read."""
    csv.field_size_limit(_LONGEST_CELL)
    start = list(itertools.islice(lines, _HEADER_LINES))
    headers = [x for delimiter in _DELIMITERS for x in _headers(start, delimiter, quoting)]
    if not headers:
        raise ValueError(f"{name} has no header that names its columns.")
    headers.sort(key=lambda x: (x.rows_above, -len(x.cells)))
    fitting = [x for x in headers if column is not None and x.places(column)]
    if column is None or not fitting:
        lack = "is a table" if column is None else f"has no column {column!r}"
        raise ValueError(
            f"{name} {lack}, and starts with {headers[0].cells!r:.400}. Pass --column with a "
            "name from its header, or --format lines or jsonl if it has none. A table of one "
            "column must start with its header."
        )
    header, *others = fitting
    if _filled(header.cells) == 1 and any(x.rows_above > header.rows_above for x in others):
        raise ValueError(
            f"{name}: either {header.cells} or {others[-1].cells} may be the header. Delete the "
            "first if it is a title, or put the second in quotes if it is a text."
        )
    if len(places := header.places(column)) > 1:
        raise ValueError(f"{name} has {len(places)} columns named {column!r}. Rename the others.")
    return _cells(itertools.chain(start, lines), name, header, places[0])


def _headers(lines: Iterable[str], delimiter: str, quoting: bool) -> Iterator[_Header]:
    """The rows with more filled cells than any above, which would then be titles or blank."""
    dialect: dict[str, Any] = {
        "delimiter": delimiter,
        "quoting": csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
    }
    most = 0
    with contextlib.suppress(csv.Error):
        for index, row in enumerate(csv.reader(lines, strict=True, **dialect)):
            if (filled := _filled(row)) > most:
                most = filled
                spaced = len(row) > 1 and all(cell.startswith(" ") for cell in row[1:])
                cells = [cell.strip(' "') for cell in row] if spaced else row
                yield _Header(cells, index, dialect | {"skipinitialspace": spaced})


def _cells(lines: Iterator[str], name: str, header: _Header, place: int) -> Iterator[str]:
    reader, width = csv.reader(lines, strict=True, **header.dialect), len(header.cells)
    line = 1
    try:
        for index, row in enumerate(reader):
            # In a table of one column, "" is how writers tell an empty text from a blank line.
            if index > header.rows_above and (_filled(row) or len(row) == width == 1):
                if len(row) <= place or _filled(row[width:]):
                    raise ValueError(
                        f"{name}, line {line} has {len(row)} cells, but the header has {width}. A "
                        f"text that holds {reader.dialect.delimiter!r} or a line break needs "
                        "quotes."
                    )
                yield row[place]
            line = reader.line_num + 1
    except csv.Error:
        raise ValueError(
            f"{name}, line {line}: a cell opens with a quotation mark, but does not end with one. "
            "If such marks are plain text, pass --no-quoting."
        ) from None


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
