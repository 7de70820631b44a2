"""What web pages, chat programs and word processors leave in a config that is pasted from them."""

import re
import unicodedata

_BLANK = r"[\u00a0\u00ad\u1680\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]"
_QUOTE = r"[\u2018\u2019\u201c\u201d\u201e]"
_IN_VALUE = re.compile(rf"^(?:{_BLANK}|{_QUOTE}(?=.*{_QUOTE}$))|(?<=:){_BLANK}|(?<=^-){_BLANK}|{_BLANK}(?=#|$)")
_IN_LINE = re.compile(rf"^[ \w.-]*?(?:({_BLANK}|\uff1a|[\u2013\u2022](?= ))|: *({_BLANK}|{_QUOTE}))|^[^#]*({_BLANK})")
_FENCE = re.compile(r"\s*(```|~~~)")


def stray_in_value(value: str) -> str | None:
    """For text without quotes: what to say of a character in it that only looks like one of YAML's own."""
    match = _IN_VALUE.search(value)
    return f"{_named(match[0])} If it is meant, put the value in plain quotes." if match else None


def stray_near(text: str, line: int) -> tuple[int, str] | None:
    """For text that YAML refuses at this line: the line that is the likelier cause, and what to say of it."""
    lines = text.split("\n")
    for number, each in enumerate(lines, 1):
        if _FENCE.match(each) and (not each.startswith(" ") or number == line):
            return number, "this line is a Markdown code fence. Remove the fence's lines, and any text outside them."
    for number in range(min(line, len(lines)), max(0, line - 3), -1):  # YAML may notice a line or two later
        if match := _IN_LINE.match(lines[number - 1][:1000]):
            return number, _named(match[match.lastindex or 0])
    return None


def _named(character: str) -> str:
    plain = {"\uff1a": "a plain colon and a space", "\u2013": "a hyphen", "\u2022": "a hyphen"}.get(character)
    plain = plain or ('a plain quote (")' if re.match(_QUOTE, character) else "a plain space, or remove it")
    name = unicodedata.name(character).lower()
    return f"it holds the character U+{ord(character):04X} ({name}), which YAML takes for text. Make it {plain}."
