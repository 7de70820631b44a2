"""Finds the one answer that a generated text settles on. The right answer plays no part in the choice."""

import re
from collections.abc import Collection, Iterator
from itertools import product
from typing import NamedTuple

from nightrun.evals.answers.expressions import MAX_CHARACTERS, plain
from nightrun.evals.answers.quantities import NUMBER_WORDS, readings, same_quantity

_MOST_MARKERS = 16  # only the last ones are read, which bounds the work
_MARKER = re.compile(
    r"(?P<box>(?:(?<![\w})])[-\u2212]\$?)?\\(?:boxed|fbox)\b ?)"
    r"|(?P<phrase>\banswers?(?: to [^.\n]{1,40}?)?[*_ ]{1,4}(?:is|are|was|(?:would|will|should|must) be)\b|<answer>"
    r"|答案[是为])"
    r"|(?P<label>\banswer[*_ \"']{0,3}(?:[:=]|(?<= )[-\u2013\u2014](?= ))|\bfinal answer[*_ ]{0,3}$|答案[:\uff1a])"
    r"|(?P<hashes>(?<!#)####(?!#))",
    re.IGNORECASE | re.MULTILINE,
)
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;*]|\\[()]|\\q?quad|\\text\{|\}|\b(?:and|or|maybe|perhaps)\b|\w ?=){0,30}")
_SENTENCE_END = re.compile(r"(?<!\b[Rr]s)(?<!\bsq)[.!?](?<!\\!)(?<!\\right\.)[*$\"]{0,2}(?=\s)|。|\n")
_EXPLANATION = re.compile(
    r",? (?:because|since|as|which|so|when|not|i\.e)\b| \((?![^()]*\)\S)"
    r"| [\u2013\u2014-] (?=[A-Za-z]{3})"
)
_HEDGE = re.compile(r"(?i)\b(?:or|maybe|perhaps|possibly|either|could (?:also )?be|might be)\b")
_SECOND_GUESS = re.compile(r"(?i)[\s$*.,?(]{0,8}(?:or|maybe|perhaps|it (?:could|might) (?:also )?be)\b|\? ?(?=\W?\d)")
_NO_ANSWER = re.compile(r"(?i)\W*(?:unknown|unclear|undefined|none|impossible|not)\b")
_PART_OF_MORE = re.compile(r"(?:[-+/^]|\w \*|\w\() ?$")  # as in x + 12 and sqrt(12)
_BULLET = r"\n *- (?![\d.,]+ *(?:\n|$))"  # before a bare number it may be a minus sign
_RETRACTION = re.compile(r"(?i)\b(?:actually|no,|oops|correction|mistake|wrong|instead|sorry)")
_AMOUNT = r"(?:\\?[$£€¥₹] ?)?-?(?:\d{1,3}(?: \d{3})+(?![,.]?\d|-)|\d+(?:[,.]\d+)*|\.\d+)(?:e[-+]?\d+)?"
# A formula between LaTeX's delimiters, in which `$5 and $6` is none; a fraction; or a number with what is joined to it.
_VALUE = re.compile(
    r"\$\$[^$]+\$\$|(?<![\\\w])\$(?![^$]*\b[a-z]{2,} )[^$\n]+\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\]|\*\*[^*\n]*\d[^*\n]*\*\*"
    r"|(?<![A-Za-z\d_.])[-(\[]*(?:\d+ ?)?(?:\\frac|\\sqrt|π)(?:\S*[\w}π)\]])?"
    r"|(?<![A-Za-z\d_.])-?[(\[][-\d./ ]+,[-\d./, ]+[)\]]"
    rf"|(?<![A-Za-z\d_.])(?:-|minus |negative )?{_AMOUNT}(?: \d+/\d+)?(?:(?: ?[-+*/^] ?| x |:){_AMOUNT})*"
    r"(?:[\w\\^{}π]+|%| (?:percent|hundred|thousand|[mb]illion|and a half|pi|squared)\b)?"
)
# What stands between two values of a list.
_LISTED = re.compile(r"\s*|(?: [a-z]+)?(?:(?P<comma>[,;]|/(?![a-z])) ?|,? (?:and|to|out of) )(?:[a-z] ?= ?)?")
_NEW_CLAUSE = re.compile(r"[,;:] |\b(?:so|and|then|or|but|which|leav\w+|giv\w+|mak\w+|is|are|means)\b", re.I)
_REASON = re.compile(r",? (?:because|since) ")
_RESULT = re.compile(rf"(?:=|\bequals) ?({_AMOUNT})")
_ASIDE = re.compile(
    r"\b(?:in|after|for|over|within|during|across|from|on|with|of|among|at|to [a-z]+)(?: all| the| those| these)* $"
)
_DENIED = re.compile(
    r"(?i)(?:\bnot|n't|\bnever|\bcannot|\bthan|\bat (?:least|most)|[<>≤≥≠]|!=)"
    r"(?: (?:be|equal|to|have|has|exactly))* ?$"
)


class Statement(NamedTuple):
    """An answer that the text marks as one."""

    answer: str
    start: int
    end: int
    clear: bool  # it is an answer as it stands, and not words such as "the answer is found by adding"


def statements(text: str, *, numeric: bool) -> Iterator[Statement]:
    """Yield the marked answers from the last to the first. `numeric` says that the question asks for mathematics."""
    markers = list(_MARKER.finditer(text))[-_MOST_MARKERS:]
    while markers:
        marker = markers.pop()
        if not marker["box"]:
            yield _after_marker(text, marker, numeric)
        elif box := _box(text, marker):
            # Boxes side by side are one answer: all the solutions, or several guesses.
            while markers and markers[-1]["box"] and (before := _box(text, markers[-1])):
                if not _BETWEEN_BOXES.fullmatch(text, before.end, box.start) or "\n\n" in text[before.end : box.start]:
                    break
                markers.pop()
                answer = box.answer if _is_restated(before.answer, box.answer) else f"{before.answer}, {box.answer}"
                box = Statement(answer, before.start, box.end, True)
            yield box


def _is_restated(one: str, other: str) -> bool:
    return one == other or any(same_quantity(*pair) for pair in product(readings(one), readings(other)))


def _box(text: str, marker: re.Match[str]) -> Statement | None:
    start, depth, sign = marker.end(), 0, "" if marker[0].startswith("\\") else "-"
    if not text.startswith("{", start):
        bare = re.match(r"[^\s$]+", text[start : start + MAX_CHARACTERS])
        return Statement(sign + bare[0], marker.start(), start + bare.end(), True) if bare else None
    for brace in re.finditer(r"\\.|[{}]", text[start : start + MAX_CHARACTERS]):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return Statement(sign + text[start + 1 : start + brace.start()], marker.start(), start + brace.end(), True)
    return None


def _after_marker(text: str, marker: re.Match[str], numeric: bool) -> Statement:
    rest = text[marker.end() : marker.end() + 2 * MAX_CHARACTERS].partition("</answer>")[0]
    lead = re.match(rf"(?:{_BULLET}|[\s:]|\*\*(?=[\s:])|(?:\$\$|\\\[)(?=\s*\n))*", rest)
    assert lead
    line = rest[lead.end() :].partition("\n")[0].rstrip()
    if marker[0].rstrip(": ").endswith(('"', "'")):  # a key of JSON, whose value ends before the next
        line = re.split(r""", *["']|[,} ]*$""", line, maxsplit=1)[0] if "{" not in line else line
    # A heading such as "#### 1. Add them" is no answer, so there the whole line is read.
    sentence = line if marker["hashes"] else first_sentence(line)
    if numeric:
        answer = _without_explanation(sentence)
        clear = is_value(answer) if marker["label"] and sentence != line else _is_mathematics(answer)
    else:
        answer, most_words = line, 12 if marker["phrase"] else 6
        clear = 0 < len((sentence if marker["phrase"] else line).split()) <= most_words and not line.endswith(":")
    return Statement(answer, marker.start(), marker.end() + lead.end() + len(sentence), clear)


def first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text + " ", maxsplit=1)[0].strip()


def _without_explanation(sentence: str) -> str:
    """Cut "12, because there are 3 rows of 4" down to "12". A hedge such as "12 (or 13)" is kept whole."""
    if (reason := _EXPLANATION.search(sentence)) and not readings(sentence):
        is_hedged = _HEDGE.search(sentence) and not reason[0].endswith(("because", "since"))
        return sentence if is_hedged else sentence[: reason.start()]
    # Brackets after a space may hold the working, which would read as a product: "12 (3 * 4)".
    working = re.fullmatch(r"([$*]*-?[\d.,]+[$*]*) \([^()]*\d ?[-+*/x\u00d7] ?[\d$][^()]*\)", sentence)
    return working[1] if working and not _HEDGE.search(sentence) else sentence


def _is_mathematics(answer: str) -> bool:
    """Whether the answer is a value. A short word such as "the" is not, though it parses as a product."""
    if re.fullmatch(r"[A-Za-z]{2,3}", answer) and answer.lower() not in ("one", "two", "six", "ten", "pi"):
        return False
    is_latex = re.fullmatch(r"\$.+\$|\\(?!begin|\[$)\S.*", answer)
    return bool(is_latex) or any(not each.unworked for each in readings(answer))


def is_value(text: str) -> bool:
    """Whether it is a result alone, with at most a short unit, and not a step of some working."""
    if not re.search(r"\d|\\", text) or re.search(r"\S\S ?=|\d ?=", text):
        return False
    return any(not each.unworked and len(each.counts.split()) <= 2 for each in readings(text))


def opens_with_value(text: str) -> bool:
    """Whether the text starts with a result. The number of a list's first step is not one."""
    line = text.lstrip().partition("\n")[0]
    return is_value(first_sentence(line)) and not re.match(r"\W*1\.\W* +\w", line)


def _without_markup(text: str) -> str:
    """Remove what only dresses an answer: HTML's emphasis, a quote's or an arrow's `>`, and a second name for it."""
    text = re.sub(r"</?(?:b|strong|em|u)>|(?m:^ *[-=]*> )", "", text)
    return re.sub(r"(?i)\bfinal_answer\b", "answer", text)


def numbers_in(text: str) -> tuple[str, ...]:
    """Return the numbers that a text gives, in plain digits."""
    digits = [re.sub(r",|\.0+$", "", each) for each in re.findall(r"\d+(?:[,.]\d+)*", text)]
    words = [str(NUMBER_WORDS[word]) for word in re.findall("[a-z]+", text.lower()) if word in NUMBER_WORDS]
    return tuple(dict.fromkeys([*digits, *words]))


def final_answer(text: str, *, numeric: bool, reasons: bool, cut: bool = False, given: Collection[str] = ()) -> str:
    """Return the final answer, or the empty string. Text that was `cut` has one only if it stated it in full.

    `given` are the question's numbers, which a closing sentence often repeats after its result.
    """
    text = text.rpartition("</think>")[2].strip()
    if "<think>" in text:
        return ""
    text = re.sub(r"<<[^<>\n]{0,100}>>", "", text)  # GSM8K's notes for a calculator
    text = _without_markup(text) if numeric else text
    finished = max((end.end() for end in _SENTENCE_END.finditer(text)), default=0) if cut else len(text)
    for statement in statements(text, numeric=numeric):
        if statement.end > finished and text[statement.end - 1] != "}":
            continue
        after = text[statement.end : finished]
        if statement.clear or (statement.answer and not numeric):
            guess = _SECOND_GUESS.match(after)
            if guess and (not numeric or re.match(r"\D{0,16}\d", after[guess.end() :])):
                return ""
            retraction = _RETRACTION.search(after) if numeric else None
            if retraction and re.search(r"\d", after[retraction.end() :]):
                return _conclusion(after[retraction.end() :], given)
            return statement.answer
        if _NO_ANSWER.match(statement.answer) and not re.search(r"\d", text[statement.end :]):
            return ""
        if numeric and re.search(r"\d", statement.answer):
            return "" if cut else _conclusion(text[statement.start :], given)
    text = text[:finished].strip()
    if reasons:
        return "" if cut else _conclusion(text, given) if numeric else text.rpartition("\n")[2]
    sentence = first_sentence(text)
    if _SECOND_GUESS.match(text, len(sentence)) and text[len(sentence) :][:1] in (".", "?"):
        return text
    if not numeric:
        return text
    return answer if _is_mathematics(answer := _without_explanation(sentence)) else _conclusion(sentence, given) or text


def _conclusion(text: str, given: Collection[str]) -> str:
    """Return the last value in the text, unless its sentence denies it or offers others beside it."""
    # A displayed formula is put on one line, which stays apart from the text around it.
    text = re.sub(r"\$\$([^$]+)\$\$", lambda formula: f"$${formula[1].strip()}$$", text[-8 * MAX_CHARACTERS :])
    text = re.sub(r"(\\\[)\s+|\s+(\\\])", r"\1\2", text)
    sentences = [each.strip() for each in _SENTENCE_END.split(text + " ") if each.strip()]
    for place in reversed(range(len(sentences))):
        if _is_mathematics(sentence := sentences[place]) and not any(each.counts for each in readings(sentence)):
            before = sentences[place - 1] if place else ""
            is_listed = "=" not in before and is_value(before) and is_value(sentence)
            return "" if is_listed and not _is_restated(before, sentence) else sentence
        sentence = _without_reason(plain(sentence[-MAX_CHARACTERS:]), given)
        if values := list(_VALUE.finditer(sentence)):
            values = _without_asides(sentence, values, given)
            # The working's last result is new even if the question has the same number, and earlier results are not.
            *earlier, result = [(), *map(numbers_in, _RESULT.findall(plain(" . ".join(sentences[: place + 1]))))]
            if any(numbers_in(value[0]) == result for value in values):
                values = _without_asides(sentence, values, set(given).union(*earlier) - set(result))
            return _last_value(sentence, values, first=place == 0)
    return ""


def _without_reason(sentence: str, given: Collection[str]) -> str:
    """Cut "He pays 50 because 50 < 52" down to its claim, if that has a new number and the reason no result."""
    claim, *reason = _REASON.split(sentence, maxsplit=1)
    is_new = any(not set(numbers_in(value[0])) <= set(given) for value in _VALUE.finditer(claim))
    return claim if reason and is_new and not re.search(r"=|, |\bso\b", reason[0]) else sentence


def _without_asides(sentence: str, values: list[re.Match[str]], known: Collection[str]) -> list[re.Match[str]]:
    """Drop the last values if they are known and follow a new one, as the 2 in "She earns 18 in 2 weeks" may."""
    new = [place for place, value in enumerate(values) if not set(numbers_in(value[0])) <= set(known)]
    if not new or new[-1] == len(values) - 1:
        return values
    first, *others = (sentence[: value.start()] for value in values[new[-1] + 1 :])
    is_aside = _ASIDE.search(first) and all(_ASIDE.search(each) or each.endswith(" and ") for each in others)
    rest = sentence[values[new[-1]].end() :]
    return values[: new[-1] + 1] if is_aside and not (_HEDGE.search(rest) or re.search("[;:=]|, ", rest)) else values


def _last_value(sentence: str, values: list[re.Match[str]], *, first: bool) -> str:
    """Return a sentence's result: a value in bold, the 9 of "4 + 5 = 9 points in 40 minutes", or else the last."""
    marked = [value for value in values if value[0].startswith("**")] or [
        value
        for value in values
        if sentence[: value.start()].rstrip().endswith("=") and not _NEW_CLAUSE.search(sentence, value.end())
    ]
    last = (marked or values)[-1]
    before, after = sentence[: last.start()], sentence[last.end() :]
    if _DENIED.search(before.rstrip("$* ")) or re.match(r" (?:is not|is wrong|or\b(?! so\b))", after):
        return ""
    if _PART_OF_MORE.search(before) or (not first and re.match(r"(?i)or\b", sentence)):
        return ""
    if last is not values[0]:
        between = before[values[values.index(last) - 1].end() :]
        listed = _LISTED.fullmatch(between)
        # A comma may only start the main clause: "After she eats 3, 9 are left."
        if _HEDGE.search(between) or (listed and not (listed["comma"] and len(after.split()) > 1)):
            return ""
    if last[0].startswith("**") and not readings(last[0]):
        return _conclusion(last[0].strip("*"), ())
    return last[0]
