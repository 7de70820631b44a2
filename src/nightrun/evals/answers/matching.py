"""Judges whether generated text gives one of a row's answers: by value for mathematics, and otherwise by words."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import NamedTuple

from nightrun.evals.answers.expressions import plain
from nightrun.evals.answers.final_answer import final_answer, first_sentence
from nightrun.evals.answers.quantities import Quantity, readings, same_quantity, undecorated

_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_APOSTROPHES_AND_DOTS = re.compile(r"['\u2019]|(?<=[^\W\d])\.(?=[^\W\d])")
_MINUS = re.compile(r"[-\u2212][$£¥€]?(?=\.?\d)")
_NUMBER = r"(?:(?<!\w)-)?\.?\d+(?:\.\d+)*"  # it keeps its sign and its point
_OPERATOR = r"(?<=\d)[+*/^:](?=\d)|[<>=≤≥≠]|(?<![\w-])-(?=[^\W\d]\b)"
_GRADE = r"\b[^\W\d]{1,2}-(?=\W*$)"  # A- is not A
# An A that no word follows is a letter, as in "vitamin A".
_ARTICLE = re.compile(r"\bthe\b|\ban?(?=\s+\W?(?:\w\w|\d))")
_FORMULA = re.compile(r"\\[a-zA-Z]|[\w)}] ?[\^=<>] ?[-\w({]|^[(\[]-?\d.*,.*[)\]]$")
# Names such as B-52 and AC/DC, and codes such as 007, only look like mathematics.
_NAME = re.compile(r"\(?[^\W\dπ]+\)?|[A-Z]\w*(?:[-/ ]\w+)*|[^\W\d]{2,}[-/ ].*|\d+-[A-Z]\w*|0\d+|\d+0'?s")
_BRACKETED = re.compile(r"(?:\(|\[{1,2})(-?\d{1,3}(?:,\d{3})+)(?:\)|\]{1,2})")
_ASKS_FOR_ORDER = re.compile(r"(?i)(?<!any )\border\b|\bsort(?:ed)?\b|\bsequence\b|\brespectively\b|\breversed?\b")


class Mark(NamedTuple):
    """The verdict on a generated answer."""

    final: str  # the part of the text that was compared
    right: bool


def mark(
    text: str,
    answers: Iterable[str],
    *,
    reasons: bool,
    cut: bool = False,
    ordered: bool = False,
    given: Collection[str] = (),
) -> Mark:
    """Judge a text. With `cut`, it stopped at the limit. With `ordered`, the order of a list counts.

    `given` are the numbers in the question.
    """
    finals: dict[bool, str] = {}
    for answer in answers:
        numeric = is_mathematical(answer, reasons)
        if numeric not in finals:
            finals[numeric] = final_answer(text, numeric=numeric, reasons=reasons, cut=cut, given=given)
        final = finals[numeric]
        if not (numeric or reasons or cut) and text.strip() and normalised(text) == normalised(answer):
            return Mark(text, True)  # even if the words "answer is" are part of it
        if final and answer.endswith("!") and f"{final}!" in text:
            final += "!"  # a factorial, which was taken for the end of the sentence
        if final and (_same_value(final, answer, reasons, ordered) if numeric else _same_words(final, answer)):
            return Mark(final, True)
        if numeric and not _values_of(answer, reasons):  # a formula that cannot be computed may look like words
            final = first_sentence(final_answer(text, numeric=False, reasons=reasons, cut=cut))
            if _spelling(final) == _spelling(answer):
                return Mark(final, True)
    return Mark(next(iter(finals.values()), ""), False)


def asks_for_order(question: str) -> bool:
    return bool(_ASKS_FOR_ORDER.search(question))


@lru_cache(maxsize=4096)
def is_mathematical(answer: str, reasons: bool) -> bool:
    return bool(_values_of(answer, reasons) or _FORMULA.search(undecorated(answer)))


def _values_of(answer: str, reasons: bool) -> list[Quantity]:
    """Return the values that a task's answer may mean. Words after a number may be a title, as in "12 Angry Men"."""
    if _NAME.fullmatch(undecorated(answer)) or re.match(r"(?i)[a-z]{3,}(?:[ -]|$)", undecorated(answer)):
        return []
    found = readings(answer)
    if found and not re.search(r"\\text|\\mbox|\\mathrm", answer):
        # Without LaTeX to say that it is a unit, the s of 3s^2 is a variable.
        found = found[:1] if re.search(r"\d[a-zA-Z]\b", answer) else found
        found = tuple(each for each in found if not each.counts or (reasons and each.counts.islower()))
    return [each for each in found if not each.unworked]


def _same_value(final: str, answer: str, reasons: bool, ordered: bool) -> bool:
    if _spelling(final) == _spelling(answer):
        return True
    given, wanted = readings(final), _values_of(answer, reasons)
    if bracketed := _BRACKETED.fullmatch(undecorated(final)):  # (5,600) is a pair, or one number in brackets
        given += readings(bracketed[1])
    if "=" in final and "=" in answer:  # y = 5 is not x = 5
        given, wanted = given[:1], wanted[:1]
    return any(same_quantity(one, other, ordered=ordered) for one in given for other in wanted)


def _spelling(formula: str) -> str:
    """Normalise a formula whose value cannot be computed, keeping every sign and bracket."""
    formula = re.sub(r"\{(\w)\}", r"\1", undecorated(formula)).casefold().removeprefix("the ")
    return re.sub(r"(?<!\d) | (?!\d)", "", formula)


def _same_words(final: str, answer: str) -> bool:
    """Whether the whole line or its first sentence matches. A prefix does not: "Parisian" is not "Paris"."""
    guesses_again = re.search(r"(?i)[.?] (?:or|maybe|perhaps)\b", final)
    given = {normalised(final), normalised(final if guesses_again else first_sentence(final))}
    return bool(answer.strip()) and normalised(answer) in given


@lru_cache(maxsize=4096)
def normalised(text: str) -> str:
    """Remove case, punctuation and articles, unless nothing would be left."""
    text = unicodedata.normalize("NFKC", plain(text) if "\\" in text else text).casefold().strip()
    # Many scripts write vowels as marks, which `\w` takes for punctuation.
    marks = "".join(sorted(each for each in set(text) if unicodedata.category(each).startswith("M")))
    word = re.compile(rf"{_OPERATOR}|{_NUMBER}[\w{marks}]*|{_GRADE}|\w[\w{marks}]*[+#]*")
    bare = _APOSTROPHES_AND_DOTS.sub("", _THOUSANDS.sub("", _MINUS.sub("-", text)))
    return " ".join(word.findall(_ARTICLE.sub(" ", bare)) or word.findall(bare)) or text
