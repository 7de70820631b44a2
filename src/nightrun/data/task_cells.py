"""The values in a task's row, as JSON, spreadsheets and data frames write them."""

import ast
import json
import math
import re
import reprlib
import string
import warnings
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from nightrun.data.reading.record import BadRecord
from nightrun.data.tokenizer import well_formed

_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_PYTHON_LIST = re.compile(rf"\s*\[\s*(?:(?:{_QUOTED})\s*,?\s*)*+\]\s*")
_SURE_DIGITS = 15  # of a float


def is_blank(value: Any) -> bool:
    """Data frames write NaN for a missing value."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def text_of(name: str, value: Any) -> str:
    if type(value) in (str, int):
        return well_formed(str(value))
    if type(value) not in (float, Decimal) or not math.isfinite(value):
        raise BadRecord(f"`{name}` is {reprlib.repr(value)}. Make it text.")
    text = format(value if isinstance(value, Decimal) else _decimal(name, value), "f")
    # A data frame turns a column's 5 into 5.0 if another row has a fraction. Among choices, 5.0 is scored as written.
    return text.removesuffix(".0") if name in ("answer", "aliases", "gold") else text


def _decimal(name: str, number: float) -> Decimal:
    """Without the noise in the last digits that arithmetic or a 32-bit column leaves."""
    if len(Decimal(repr(number)).normalize().as_tuple().digits) <= _SURE_DIGITS:
        return Decimal(repr(number))
    if abs(number) >= 10**_SURE_DIGITS:
        raise BadRecord(f"`{name}` is {number!r}, which may have lost digits. Write the number in quotes.")
    single = np.float32(number)
    return Decimal(str(single) if float(single) == number else f"{number:.{_SURE_DIGITS}g}")


def list_in(name: str, value: Any) -> list[Any]:
    """A cell of text may hold the list as JSON, Python or numpy prints it."""
    items = value
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            items = json.loads(value, parse_float=str)
        if not isinstance(items, list) and _PYTHON_LIST.fullmatch(value):
            # One at a time, as Python would join the texts that numpy prints without commas.
            with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
                items = [ast.literal_eval(each) for each in re.findall(_QUOTED, value)]
    if not isinstance(items, list):
        raise BadRecord(f'`{name}` is {reprlib.repr(value)}. Make it a list of texts, such as ["yes", "no"].')
    return items


def gold_of(given: Any, options: Sequence[str]) -> int:
    """A whole number is a place in the list. Other text is the right choice's letter, or the choice itself."""
    place = _whole_number(given)
    places = sorted(places_named(given, options)) if place is None else [place] * (place < len(options))
    if len(places) == 1:
        return places[0]
    found = "missing" if given is None else reprlib.repr(given)
    if places:
        found += f", which may mean choice {places[0]} or {places[1]}"
    raise BadRecord(f"`gold` is {found}. Make it the right choice's place in the list, from 0 to {len(options) - 1}.")


def places_named(given: Any, options: Sequence[str]) -> set[int]:
    """Every choice that a value may stand for: by its place, its letter or its text."""
    place = _whole_number(given)
    text = given.strip() if isinstance(given, str) else "" if place is None else str(place)
    places = {number for number, option in enumerate(options) if text and option.strip() == text}
    if letter := re.fullmatch(r"\(?([A-Za-z])[).]?", text):
        place = string.ascii_uppercase.index(letter[1].upper())
    return places | {place} if place is not None and place < len(options) else places


def _whole_number(given: Any) -> int | None:
    """Spreadsheets also write 1 as 1.0 and as 1E+00."""
    if not re.fullmatch(r"\s*\d{1,9}(\.\d*)?([eE]\+?\d\d?)?\s*", str(given)):
        return None
    number = float(given)
    return int(number) if number.is_integer() else None
