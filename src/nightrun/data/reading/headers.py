"""Which row of a table is its header, and whether the rows above it are titles or data."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from nightrun.data.reading.record import folded
from nightrun.errors import InputError

_HEADER_ROWS = 50
_NAME = re.compile(r"[^\W\d]\w{0,39}([ .-]\w{1,20}){0,2}")
_LABEL = re.compile(r" ?[\w/-]{0,24}", re.ASCII)
_LABEL_AND_VALUE = re.compile(rf"# .*|{_NAME.pattern}(:|[,;\t|](?! )).{{0,60}}(?<![.?!])")
_NUMBER_OR_DATE = re.compile(r"[-+\d\s.,:/%eETZ]*|true|false|nan|null", re.IGNORECASE)

Rows = list[tuple[int, list[str]]]  # each with the number of its first line


class Header(NamedTuple):
    separator: str
    line: int
    cells: list[str]


def find_header(trials: dict[str, Rows], location: str, names: Collection[str]) -> Header:
    """`trials` has the file's first rows as each separator divides them, the likeliest separator first."""
    header = _named_header(trials, names) or _likely_header(trials, location, names)
    if line := _data_above(header, trials[header.separator], names):
        raise InputError(
            f"{location}, line {line}: this row could be data, but line {header.line} below it reads as the header. "
            "Make the header the first line, or name the column of text with `field` or --field."
        )
    return header


def numeric_columns(rows: Rows) -> set[int]:
    width = max((len(cells) for _, cells in rows), default=0)
    return {n for n in range(width) if all(_NUMBER_OR_DATE.fullmatch(cells[n]) for _, cells in rows if n < len(cells))}


def _named_header(trials: dict[str, Rows], names: Collection[str]) -> Header | None:
    found = []
    for separator, rows in trials.items():
        above: list[list[str]] = []
        for place, (number, cells) in enumerate(rows[:_HEADER_ROWS]):
            named = [column for column, cell in enumerate(cells) if folded(cell) in names]
            if named and _could_be_header(cells, above) and not _is_label(cells, named[0], above, rows[place + 1 :]):
                found.append(Header(separator, number, cells))
            above.append(cells)
    # A title may be one of the names too.
    fitting = [each for each in found if 1 < len(each.cells) == _usual_width(trials[each.separator])[0]]
    return min(fitting or found, key=lambda each: (each.line, -len(each.cells)), default=None)


def _could_be_header(cells: list[str], above: list[list[str]]) -> bool:
    """Further down, a cell that reads `text` is more likely to be data."""
    if any(len(row) == len(cells) > 2 and all(map(_NAME.fullmatch, row)) for row in above):
        return False
    return not above or all(re.fullmatch(r"\s*([^\W\d].{0,59})?\s*", cell) for cell in cells)


def _is_label(cells: list[str], column: int, above: list[list[str]], below: Rows) -> bool:
    """Under a header of its own, a column of labels such as `text` and `image` holds no documents."""
    return any(len(row) == len(cells) > 1 and all(row) for row in above[-1:]) and all(
        _LABEL.fullmatch(row[column]) for _, row in below if column < len(row)
    )


def _likely_header(trials: dict[str, Rows], location: str, names: Collection[str]) -> Header:
    """The first row that is as wide as most, if its cells look like names. A row of data must not be lost as one."""
    widths = {separator: _usual_width(rows) for separator, rows in trials.items()}
    for separator in sorted(trials, key=lambda each: (widths[each][0] == 1, -widths[each][1])):
        width, rows = widths[separator][0], trials[separator][:_HEADER_ROWS]
        if width == 2:  # a spreadsheet pads a title with empty cells
            rows = [row for row in rows if row[1][-1]] or rows
        for number, cells in rows:
            if len(cells) == width and sum(map(bool, cells)) >= width - 1:
                filled = [cell.strip() for cell in cells if cell.strip()]
                if all(map(_NAME.fullmatch, filled)) and (width > 1 or " " not in filled[0]):
                    return Header(separator, number, cells)
                break
    raise InputError(
        f"{location} has no header row with the column {next(iter(names))!r}. Add a first line that names the "
        "columns, or name the column with `field` or --field."
    )


def _usual_width(rows: Rows) -> tuple[int, int]:
    """And the number of rows that have it."""
    return max(Counter(len(cells) for _, cells in rows).items(), key=lambda pair: pair[::-1], default=(1, 0))


def _data_above(header: Header, rows: Rows, names: Collection[str]) -> int | None:
    """The line of the first row above the header that cannot be told from the data below it."""
    if not (above := [row for row in rows if row[0] < header.line]):
        return None
    below = [row for row in rows if row[0] > header.line and row[1] != header.cells]
    width, numeric = len(header.cells), numeric_columns(below)
    numeric = {n for n in numeric if any(cells[n].strip() for _, cells in below if n < len(cells))}
    # A blank row sets titles apart, unless the table has one after every row.
    set_apart = _blank_between(above[-1], header.line) and not (
        len(below) > 1 and _blank_between(below[0], below[1][0]) and below[0][0] > header.line + 1
    )
    above = [row for row in above if width > 1 or not _LABEL_AND_VALUE.fullmatch(header.separator.join(row[1]))]
    if not set_apart and len(above) > 1 and (width == 1 or any(folded(cell) in names for cell in above[0][1])):
        return above[width > 1][0]  # rows under a header of their own, or a column that has none

    def could_be_data(cells: list[str]) -> bool:
        filled = [cell.strip() for cell in cells if cell.strip()]
        if width == 1:
            return not set_apart and filled[-1].endswith((".", "?", "!"))
        if len(filled) == 1 or filled[0].endswith(":") or filled[0].startswith("# "):
            return False
        if set_apart and len(filled) == 2 and _NAME.fullmatch(filled[0]):  # such as `Exported by,Ann`
            return False
        if numbers := [cells[n] for n in numeric if n < len(cells) and cells[n].strip()]:
            return all(map(_NUMBER_OR_DATE.fullmatch, numbers))
        return len(cells) >= width and len(filled) >= min(width - len(numeric), 3)

    return next((number for number, cells in above if could_be_data(cells)), None)


def _blank_between(row: tuple[int, list[str]], next_line: int) -> bool:
    return next_line > row[0] + sum(cell.count("\n") for cell in row[1]) + 1
