"""Format tables and lists of fields for a terminal."""

import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence

import click

from forgestore.base.formatting import escape_controls


def format_table[Row](
    rows: Sequence[Row], columns: Mapping[str, Callable[[Row], object]]
) -> Iterator[str]:
    """Yield aligned lines, without empty columns. A heading that starts with `>` aligns right."""
    padded_columns = []
    for heading, get_cell in columns.items():
        cell_values = list(map(get_cell, rows))
        if any(value is not None for value in cell_values):
            cells = [heading.lstrip(">"), *map(escape_controls, cell_values)]
            padded_columns.append(_pad_cells(cells, align_right=heading.startswith(">")))
    for index, row_cells in enumerate(zip(*padded_columns, strict=True)):
        line = "  ".join(row_cells).rstrip()
        yield line if index else click.style(line, bold=True)


def format_fields(fields: Mapping[str, object]) -> Iterator[str]:
    """Yield a line with the name and the value of each field that is not None."""
    width = max(map(len, fields))
    for name, value in fields.items():
        if value is not None:
            label = click.style(escape_controls(name).ljust(width), bold=True)
            yield f"{label}  {escape_controls(value)}"


def escape_line(line: str) -> str:
    """Escape the control characters in a line of a file, except for tabs."""
    return "\t".join(map(escape_controls, line.split("\t")))


def _pad_cells(cells: Sequence[str], *, align_right: bool) -> list[str]:
    widths = list(map(_measure_width, cells))
    max_width = max(widths)
    cells_with_padding = zip(cells, (" " * (max_width - width) for width in widths), strict=True)
    return [
        padding + cell if align_right else cell + padding for cell, padding in cells_with_padding
    ]


def _measure_width(text: str) -> int:
    if text.isascii():
        return len(text)
    visible_chars = (char for char in text if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in visible_chars)
