"""Reads a value as people write it in an answer: with a currency, a unit, emphasis or the working before it."""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

from nightrun.evals.answers.expressions import MAX_CHARACTERS, parse, plain
from nightrun.evals.answers.values import Group, Scalar, Value, equal

# Each unit, and then its other spellings. A plural is read as its singular.
_MEASURES = (
    "% percent pct|° degree deg|dollar usd|cent|euro|rupee|mm millimeter millimetre|cm centimeter centimetre|"
    "m meter metre|km kilometer kilometre|inch inche in|foot feet ft|yard yd|mile mi|mph|kmph kph|mg milligram|"
    "g gram gm|kg kilogram|pound lb|ounce oz|ton tonne|ml milliliter millilitre|l liter litre|gallon|s second sec|"
    "minute min|h hour hr|day|week|month|year yr|am|pm|unit"
)
_UNITS = {name: names.split()[0] for names in _MEASURES.split("|") for name in names.split()}
_MOST_UNIT_STARTS = 8
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBER_WORDS = {
    **{word: number for number, word in enumerate(f"{_SMALL} seventeen eighteen nineteen".split())},
    **{word: 10 * number for number, word in enumerate(_TENS.split(), 2)},
}
# Words after a number that hedge it or change it, and so are no unit.
_NO_UNIT = re.compile(
    r"(?i)\b(?:or|maybe|perhaps|possibly|wrong|incorrect|and a half)\b"
    r"|^(?:plus|minus|squared|cubed|factorial|pi|halves|thirds?|(?:four|fif|six|seven|eigh|nin|ten|hundred)ths?"
    rf"|{'|'.join(_SCALES)}|(?:(?:and|to|in|out of|point|times) )?(?:{'|'.join(NUMBER_WORDS)}))\b"
    r"|^(?:out of \d|to the\b)"
)
_DECORATION = re.compile(r"(?:\bUS)?\\?[$£€¥₹]|\\[()\[\]]|`|\b(?:Rs\.?|USD)(?= ?-?\d)|(?<![\w)])\*\*|\*\*(?![\w(])")
_APPROXIMATELY = re.compile(r"(?i)^(?:(?:about|around|approximately|roughly|exactly|just|only|equal to|a total of) |≈)")
_UNIT_START = re.compile(r"(?<=[\d)\]}π]) ?(?:[^\W\d]|[%°])|(?<=pi) \w")
# Words without a number, and then perhaps a phrase such as "in 3 boxes" that leads to no other result.
_UNIT = re.compile(
    r"(?P<space> ?)(?P<first>%|°|_\{?\d+\}?$|[^\W\d_]++)\.?"
    r"(?P<rest>(?:(?:[ ,/'-]{1,2}|(?<=°))[^\W\d_]++\.?| ?\^\{?[23]\}?)*"
    r"(?: (?:in|for|after|over|per|on|at|with|from|of|each|every) (?!.*(?:=|\bso\b)).*)?)"
)
_ARITHMETIC = re.compile(r"[-( ]*+[\d.][\d.,/]*+(?:[ )]*+(?:[-+*][-( ]*+|x ?)[\d.][\d.,/]*+)++[ )]*+|\d+/\d+/\d+")
_NAME = re.compile(r"[^\W\d](?:[^\W\d]| )*(?:_\{?\w+\}?)?(?:\(\w+\))?")


@dataclass(frozen=True)
class Quantity:
    """A value with its unit."""

    value: Value
    unit: str = ""  # in one spelling, if it is a known measure
    counts: str = ""  # any other words after the value, such as "apples"
    unworked: bool = False  # a sum such as 12+13, which may as well be a range, a date or the question again


def undecorated(text: str) -> str:
    text = re.sub(r"\\\\(?=[(\[])", r"\\\\ ", plain(text))  # a matrix's next row is no `\(`
    text = " ".join(_DECORATION.sub("", text).split())
    return text.strip(' *_"“”').rstrip(".,;: ").strip(' *_"“”')


@lru_cache(maxsize=4096)
def readings(text: str) -> tuple[Quantity, ...]:
    """Return what the text may mean: `5m` is five metres or five times m. Empty if it is not mathematics."""
    if len(text) > MAX_CHARACTERS:
        return ()
    text = _APPROXIMATELY.sub("", undecorated(text)).strip()
    text = re.sub(r"(?i)^(?:minus|negative) ", "-", text)
    text = re.sub(r"(?<=\d) ?/ ?(?=(?:min|hour|hr|day|week|month|year|[a-z]{5,})$)", " per ", text)
    found = _with_units(text)
    *before, result = (side.strip() for side in re.split("[=≈]", text))
    if before and all(map(_leads_to_result, before)):
        found += _with_units(result)
        if text.rfind("≈") > text.rfind("="):  # the exact value, and then its decimal
            found += [each for each in _with_units(before[-1]) if _is_constant(each.value)]
    return tuple(found)


def _leads_to_result(side: str) -> bool:
    """Whether the left of an `=` is a name or a calculation, unlike in `2x = 10` or `x = 1, y = 2`."""
    if re.search(r"[,;] |\b(?:or|and)\b|[<>≤≥!]$", side):
        return False
    value = parse(side)
    return bool(_NAME.fullmatch(side)) or value is None or _is_constant(value)


def _is_constant(value: Value) -> bool:
    return isinstance(value, Scalar) and value.is_constant


def _with_units(text: str) -> list[Quantity]:
    text, found = _in_digits(text), []
    if (value := parse(text)) is not None:
        found.append(Quantity(value, "°" * text.endswith("°"), unworked=_is_unworked(text)))
        if text.endswith("°"):
            return found
    # The unit need not start at the first word, as in "3 pi square inches".
    for match in islice(_UNIT_START.finditer(text), _MOST_UNIT_STARTS):
        words = _UNIT.fullmatch(text, match.start())
        if words and (quantity := _measured(text[: match.start()], words)):
            return [*found, quantity]
    return found


def _measured(number: str, words: re.Match[str]) -> Quantity | None:
    if (value := parse(number)) is None or not _is_all_numbers(value):
        return None
    first, rest = words["first"], words["rest"].strip()
    if first.lower() in _SCALES and isinstance(value, Scalar):
        value = Scalar(tuple(each * _SCALES[first.lower()] for each in value.samples))
        first, _, rest = rest.partition(" ")
    if first in ("square", "sq", "cubic") and rest:
        first, _, rest = rest.partition(" ")
    unit, phrase = _unit_named(first, rest), f"{first} {rest}".strip()
    # Other letters that touch the number are variables, as in 12x, and so is one letter that ends the text.
    is_word = first in ("", "st", "nd", "rd", "th") or (words["space"] and (len(first) > 1 or rest[:1].isalpha()))
    is_symbol = len(first) > 1 and not first.islower()  # such as GB and kWh
    if not (unit or is_word or is_symbol) or _NO_UNIT.search(phrase):
        return None
    counts = phrase if not unit or first.istitle() else ""
    return Quantity(value, unit, counts, _is_unworked(number))


def _unit_named(word: str, rest: str) -> str:
    if word.startswith("_"):  # the base that the digits are in
        return re.sub("[{}]", "", word)
    if word == "in" and rest[:1].isalpha():
        return ""
    word = word.lower() if len(word) > 1 or word == "L" else word
    return _UNITS.get(word.removesuffix("s") if len(word) > 2 else word, "")


def _is_unworked(text: str) -> bool:
    return bool(_ARITHMETIC.fullmatch(text)) and not re.search(r",(?!\d{3})", text)


def _is_all_numbers(value: Value) -> bool:
    return all(map(_is_all_numbers, value.items)) if isinstance(value, Group) else _is_constant(value)


def _in_digits(text: str) -> str:
    """Turn a number under 100 that is written out at the start of the text into digits."""
    match = re.match(r"(-?)([a-z]+)(?:(?<=ty)[- ](one|two|three|four|five|six|seven|eight|nine))?\b", text.lower())
    if not match or match[2] not in NUMBER_WORDS:
        return text
    return f"{match[1]}{NUMBER_WORDS[match[2]] + NUMBER_WORDS.get(match[3], 0)}{text[match.end() :]}"


def same_quantity(given: Quantity, wanted: Quantity, *, ordered: bool = False) -> bool:
    """Whether two quantities are equal. A unit may be left out, but not changed. 50% is both 50 and 0.5."""
    if (given.unworked and not wanted.unworked) or (given.unit and wanted.unit and given.unit != wanted.unit):
        return False
    if equal(given.value, wanted.value, ordered=ordered):
        return True
    percent, other = (given, wanted) if given.unit == "%" else (wanted, given)
    if percent.unit != "%" or other.unit or not isinstance(percent.value, Scalar):
        return False
    return equal(Scalar(tuple(each / 100 for each in percent.value.samples)), other.value)
