"""Reads evaluation tasks in llm-foundry's forms, for scoring and for removing their text from training data."""

import ast
import difflib
import json
import math
import re
import reprlib
import string
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from enum import StrEnum
from functools import lru_cache
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np

from nightrun.data.readers.discovery import find_inputs
from nightrun.data.readers.formats import open_records
from nightrun.data.readers.input_file import InputFile, reading
from nightrun.data.readers.record import BadRecord, folded
from nightrun.data.tokenizers.chat_template import well_formed
from nightrun.errors import InputError
from nightrun.storage import bare_path

_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_PYTHON_LIST = re.compile(rf"\s*\[\s*(?:(?:{_QUOTED})\s*,?\s*)*+\]\s*")
_SURE_DIGITS = 15  # the decimal digits that a float always keeps
MAX_TASK_BYTES = 2**30
MAX_CONTEXT_CHARACTERS = 1_000_000
MAX_ANSWER_CHARACTERS = 20_000
MAX_CANDIDATES = 1000


def is_blank(value: Any) -> bool:
    """Whether a cell is empty. Data frames write NaN for a missing value."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def text_of(name: str, value: Any) -> str:
    """Return a cell as text. A number is written out in plain digits."""
    if type(value) in (str, int):
        return well_formed(str(value))
    if type(value) not in (float, Decimal) or not math.isfinite(value):
        raise BadRecord(f"`{name}` is {reprlib.repr(value)}. Make it text.")
    text = format(value if isinstance(value, Decimal) else _decimal(name, value), "f")
    # A data frame turns a column's 5 into 5.0 if another row has a fraction. Among choices, 5.0 is scored as written.
    return text.removesuffix(".0") if name in ("answer", "aliases", "gold") else text


def _decimal(name: str, number: float) -> Decimal:
    """Convert a float without the noise that arithmetic or a 32-bit column leaves in its last digits."""
    if len(Decimal(repr(number)).normalize().as_tuple().digits) <= _SURE_DIGITS:
        return Decimal(repr(number))
    if abs(number) >= 10**_SURE_DIGITS:
        raise BadRecord(f"`{name}` is {number!r}, which may have lost digits. Write the number in quotes.")
    single = np.float32(number)
    return Decimal(str(single) if float(single) == number else f"{number:.{_SURE_DIGITS}g}")


def list_in(name: str, value: Any) -> list[Any]:
    """Return the list in a cell, which may be text as JSON, Python or numpy prints a list."""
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
    """Return the index of the right choice, given as that index, as a letter or as the choice's text."""
    place = _whole_number(given)
    places = sorted(places_named(given, options)) if place is None else [place] * (place < len(options))
    if len(places) == 1:
        return places[0]
    found = "missing" if given is None else reprlib.repr(given)
    if places:
        found += f", which may mean choice {places[0]} or {places[1]}"
    raise BadRecord(f"`gold` is {found}. Make it the right choice's place in the list, from 0 to {len(options) - 1}.")


def places_named(given: Any, options: Sequence[str]) -> set[int]:
    """Return every choice that a value may stand for, by its index, its letter or its text."""
    place = _whole_number(given)
    text = given.strip() if isinstance(given, str) else "" if place is None else str(place)
    places = {number for number, option in enumerate(options) if text and option.strip() == text}
    if letter := re.fullmatch(r"\(?([A-Za-z])[).]?", text):
        place = string.ascii_uppercase.index(letter[1].upper())
    return places | {place} if place is not None and place < len(options) else places


def _whole_number(given: Any) -> int | None:
    """Read a whole number, which spreadsheets may write as 1.0 or 1E+00. Return None for anything else."""
    if not re.fullmatch(r"\s*\d{1,9}(\.\d*)?([eE]\+?\d\d?)?\s*", str(given)):
        return None
    number = float(given)
    return int(number) if number.is_integer() else None


class Form(StrEnum):
    """The kind of an evaluation task, which the fields of its rows tell."""

    MULTIPLE_CHOICE = "multiple_choice"
    SCHEMA = "schema"
    LANGUAGE_MODELING = "language_modeling"
    GENERATION = "generation"
    PROGRAMMING = "programming"

    @property
    def has_choices(self) -> bool:
        return self in (Form.MULTIPLE_CHOICE, Form.SCHEMA)


_FIELDS = {
    Form.MULTIPLE_CHOICE: ("query", "choices"),
    Form.SCHEMA: ("context_options", "continuation"),
    Form.LANGUAGE_MODELING: ("context", "continuation"),
    Form.GENERATION: ("context", "answer"),
}
_OPTIONAL_FIELDS = {
    Form.MULTIPLE_CHOICE: ("gold", "category"),
    Form.SCHEMA: ("gold", "category"),
    Form.LANGUAGE_MODELING: ("category",),
    Form.GENERATION: ("aliases", "chain_of_thought", "category"),
}
_TASK_FIELDS = tuple(dict.fromkeys(name for names in (*_FIELDS.values(), *_OPTIONAL_FIELDS.values()) for name in names))
# Other datasets keep a part of the question or the answer in these. Any further field is taken for a note.
_QUESTION_FIELDS = ("question", "passage", "paragraph", "article", "story", "instruction", "input", "prompt", "options")
_ANSWER_FIELDS = ("answers", "alias", "cot", "chain of thought", "chain-of-thought")
_NAMES = (*_TASK_FIELDS, *_QUESTION_FIELDS, *_ANSWER_FIELDS)
_PROGRAM_FIELDS = ("prompt", "test", "entry_point")
_COLUMNS = (*_NAMES, *_PROGRAM_FIELDS, "canonical_solution", "language")
_FORM_FIELDS = {**_FIELDS, Form.PROGRAMMING: _PROGRAM_FIELDS}
_SUFFIXES = "jsonl?|ndjson|txt|csv|tsv|parquet|arrow|feather|gz|zst|bz2|xz"
_FORMS = (
    "`query`, `choices` and `gold`; `context_options`, `continuation` and `gold`; "
    "`context` and `continuation`; `context` and `answer`; or `prompt`, `test` and `entry_point`"
)


@dataclass(frozen=True)
class Row:
    """One question of a task. Only a schema has several contexts, and only multiple choice has several answers."""

    form: Form
    contexts: tuple[str, ...]
    answers: tuple[str, ...]
    gold: int = 0
    aliases: tuple[str, ...] = ()
    reasoning: str = ""
    category: str = ""
    line: int = 0
    # In a programming task, `tests` defines `check`, which is called with the function named `entry_point`.
    tests: str = ""
    entry_point: str = ""

    @property
    def candidates(self) -> list[tuple[str, str]]:
        return [(context, answer) for context in self.contexts for answer in self.answers]


@dataclass(frozen=True)
class Task:
    """The rows of one file of an evaluation task."""

    location: str
    rows: tuple[Row, ...]
    named: bool = True  # and not only found in a folder or by a glob

    @property
    def form(self) -> Form:
        return self.rows[0].form

    @property
    def name(self) -> str:
        return re.sub(rf"(?i)(?<=.)(\.({_SUFFIXES}))+$", "", self.path.name)

    @property
    def path(self) -> PurePath:
        return PurePath(bare_path(self.location))


def read_tasks(paths: Sequence[str], *, labelled: bool = True, encoding: str | None = None) -> list[Task]:
    """Read the tasks in files, folders, globs or URLs. Without `labelled`, rows need no `gold`, as in a test set."""
    files = [file for file in find_inputs(list(paths), encoding) if file.named or _is_meant_as_task(file)]
    if not files:
        raise InputError(f"There is no evaluation task in {', '.join(paths)}. Name the tasks' .jsonl files.")
    tasks = [Task(file.location, tuple(_read_rows(file, labelled)), file.named) for file in files]
    for task in tasks:
        if not task.rows:
            raise InputError(f"The task {task.location} is empty. Put rows in it, or leave it out.")
    return tasks


def form_of(fields: dict[str, Any]) -> Form | None:
    forms = (form for form, names in _FORM_FIELDS.items() if all(fields.get(name) is not None for name in names))
    return next(forms, None)


def _is_meant_as_task(file: InputFile) -> bool:
    """Whether a file found in a folder holds rows, and is not one of the notes, scripts or results beside them."""
    if file.format not in ("text", "json"):
        return True
    name = re.sub(r"(?i)\.(gz|zst|bz2|xz)$", "", PurePath(bare_path(file.location)).name)
    if file.format == "text" and PurePath(name).suffix.lower() not in ("", ".txt", ".xlsx", ".xls", ".ods"):
        return False
    with reading(file), open_records(file, _COLUMNS) as content:
        first = [record.content for record in islice(content.records or (), 2)]
    return len(first) > 1 or any(isinstance(each, BadRecord) or set(map(folded, each)) & set(_NAMES) for each in first)


def _read_rows(file: InputFile, labelled: bool) -> Iterator[Row]:
    if file.size > MAX_TASK_BYTES:
        raise InputError(f"{file.location} is too large for an evaluation task (over 1 GiB). Check the path.")
    file = replace(file, format="jsonl") if file.format == "text" else file
    first: Row | None = None
    golds_are_choices, doubtful = labelled, ""
    with reading(file), open_records(file, _COLUMNS) as content:
        for record in content.records or ():
            try:
                fields = _fields(record.content)
                row = _row(fields, record.number, labelled, typed=file.format not in ("csv", "tsv"))
                if row.form != (first := first or row).form:
                    raise BadRecord(f"it is a {row.form} row among {first.form} rows. Give each form its own file.")
            except BadRecord as problem:
                raise InputError(f"{record.place(file.location)}: {problem}") from None
            golds_are_choices = golds_are_choices and _gold_is_a_choice(fields, row)
            if golds_are_choices and row.answers[row.gold] != text_of("gold", fields["gold"]).strip():
                doubtful = doubtful or record.place(file.location)
            yield row
    if golds_are_choices and doubtful:
        raise InputError(
            f"{doubtful}: `gold` may be a place in the list or the answer itself, as in every row it is one of the "
            "choices. Give it as a letter: A for the first choice."
        )


def _gold_is_a_choice(fields: dict[str, Any], row: Row) -> bool:
    """Whether `gold` may be the text of a choice. A number beside choices that are texts is always an index."""
    gold, choices = fields.get("gold"), fields.get("choices")
    if row.form is not Form.MULTIPLE_CHOICE or type(gold) not in (str, int, float) or is_blank(gold):
        return False
    is_alike = isinstance(gold, str) or (isinstance(choices, list) and not isinstance(choices[0], str))
    return is_alike and text_of("gold", gold).strip() in row.answers


def _fields(content: dict[str, Any] | BadRecord) -> dict[str, Any]:
    if isinstance(content, BadRecord):
        raise BadRecord(re.sub(r', such as \{"text".*', ".", str(content)))
    fields: dict[str, Any] = {}
    is_program = set(_PROGRAM_FIELDS) <= set(map(folded, content))
    for key, value in content.items():
        # A table gives every row every column, so a second, empty column of that name is not a duplicate.
        if (name := folded(key)) not in fields or fields[name] is None:
            fields[name] = value
        elif (name in _TASK_FIELDS or (name in _PROGRAM_FIELDS and is_program)) and value is not None:
            raise BadRecord(f"it has `{name}` more than once. Keep one.")
    return fields


def _row(fields: dict[str, Any], line: int, labelled: bool, *, typed: bool) -> Row:
    """Parse one row. In a file that is not `typed`, every cell is text, and a list is written out in a cell."""
    if (form := form_of(fields)) is None:
        raise BadRecord(_what_is_missing(fields))
    category = "" if is_blank(fields.get("category")) else str(fields["category"])
    if form is Form.PROGRAMMING:
        return replace(_program_row(fields, labelled), category=category, line=line)
    context, answer = _FIELDS[form]
    contexts = _texts(fields, context, MAX_CONTEXT_CHARACTERS, several=form is Form.SCHEMA)
    answers = _texts(fields, answer, MAX_ANSWER_CHARACTERS, several=form is Form.MULTIPLE_CHOICE)
    if not any(map(str.strip, answers)):
        raise BadRecord(f"`{answer}` is empty. Fill it in, or remove the row.")
    row = Row(form, contexts, answers, category=category, line=line)
    if form.has_choices:
        name, options = (context, contexts) if form is Form.SCHEMA else (answer, answers)
        if not 2 <= len(options) <= MAX_CANDIDATES:
            raise BadRecord(f"`{name}` has {len(options):,} to choose from. Give it 2 to {MAX_CANDIDATES:,}.")
        row = replace(row, gold=gold_of(fields.get("gold"), options)) if labelled else row
    elif form is Form.GENERATION:
        row = _with_aliases_and_reasoning(row, fields, typed)
    if labelled:
        _refuse_unused(fields, row)
    return row


def _program_row(fields: dict[str, Any], labelled: bool) -> Row:
    """Parse a problem in HumanEval's layout. Its one answer is its own solution, if it has one."""
    prompt, tests, name = (re.sub(r"\r\n?", "\n", text_of(each, fields[each])) for each in _PROGRAM_FIELDS)
    given, language, name = fields.get("canonical_solution"), fields.get("language"), name.strip()
    solution = "" if is_blank(given) else text_of("canonical_solution", given).replace("\r\n", "\n")
    row = Row(Form.PROGRAMMING, (prompt,), (solution,), tests=tests, entry_point=name)
    if not labelled:
        return row
    if not is_blank(language) and str(language).strip().lower() not in ("python", "python3", "py"):
        raise BadRecord(f"`language` is {reprlib.repr(language)}, and only Python can be run. Leave the task out.")
    if not name.isidentifier() or not re.search(rf"(?<!\w){name}(?!\w)", prompt):
        raise BadRecord(
            f"`entry_point` is {reprlib.repr(name)}. Make it the name of the function that `prompt` begins."
        )
    # A prompt or tests that cannot run would fail every sample, and the score would look like the model's.
    if solution:
        _statements("prompt", [prompt, prompt + solution, f"{prompt.rstrip()} pass"])
    if not any(isinstance(each, ast.FunctionDef) and each.name == "check" for each in _statements("test", [tests])):
        raise BadRecord("`test` has no `def check(candidate):`. Put its assertions in that function.")
    return row


def _statements(name: str, sources: Sequence[str]) -> list[ast.stmt]:
    """Parse the first of the sources that is Python."""
    problems = []
    for source in sources:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(source, name).body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            problems.append(error)
    raise BadRecord(f"`{name}` is not valid Python: {problems[0]}. Correct it.")


def _what_is_missing(fields: dict[str, Any]) -> str:
    for names in _FORM_FIELDS.values():
        if all(name in fields for name in names):
            return f"`{next(name for name in names if fields[name] is None)}` is null. Fill it in, or remove the row."
    return f"not a row of an evaluation task. It needs {_FORMS}, and has {reprlib.repr(list(fields))}."


def _with_aliases_and_reasoning(row: Row, fields: dict[str, Any], typed: bool) -> Row:
    if not is_blank(aliases := fields.get("aliases")):
        is_list = isinstance(aliases, str) and re.fullmatch(r"""(?s)\s*\[\s*(['"].*)?\]\s*""", aliases)
        several = isinstance(aliases, list) or bool(is_list) or (not typed and bool(set("[,;|\n") & set(str(aliases))))
        row = replace(row, aliases=_texts(fields, "aliases", MAX_ANSWER_CHARACTERS, several=several))
    if not is_blank(fields.get("chain_of_thought")):
        return replace(row, reasoning=_texts(fields, "chain_of_thought", MAX_ANSWER_CHARACTERS, several=False)[0])
    if worked := re.fullmatch(r"(?s)(.*\S)\s*\n#### ([^\n]+)\s*", row.answers[0]):  # as GSM8K is published
        return replace(row, answers=(worked[2].strip(),), reasoning=worked[1])
    return row


def _refuse_unused(fields: dict[str, Any], row: Row) -> None:
    """Refuse a field that looks like a part of the task but would be ignored, unless it repeats what is used."""
    used = (*_FIELDS[row.form], *_OPTIONAL_FIELDS[row.form])
    for name, value in fields.items():
        if name in used or is_blank(value) or not (meant := _field_meant(name)):
            continue
        if row.form.has_choices and name == "answer":
            if row.gold in places_named(value, row.contexts if row.form is Form.SCHEMA else row.answers):
                continue
            raise BadRecord(f"`answer` is {reprlib.repr(value)}, which is not the choice at `gold`. Correct one.")
        parts = [str(each).strip() for each in (value if isinstance(value, list) else [value])]
        known = "\n".join((*row.contexts, *row.answers, *row.aliases, row.reasoning))
        if not all(part in known for part in parts):
            fix = f"Rename it `{meant}`" if meant in used else f"Make it part of `{used[0]}` or `{used[1]}`"
            raise BadRecord(f"a {row.form} row has no `{name}`, so that would be left out. {fix}, or remove it.")


@lru_cache(maxsize=1024)
def _field_meant(name: str) -> str:
    """Return the field that `name` is or misspells, or the empty string for a note such as `id`."""
    typos = difflib.get_close_matches(name[:40], _OPTIONAL_FIELDS[Form.GENERATION][:2], n=1, cutoff=0.8)
    return typos[0] if typos else name if name in _NAMES else ""


def _texts(fields: dict[str, Any], name: str, longest: int, *, several: bool) -> tuple[str, ...]:
    values = list_in(name, fields[name]) if several else [fields[name]]
    texts = tuple(text_of(name, value) for value in values)
    if any(len(text) > longest for text in texts):
        raise BadRecord(f"`{name}` is longer than {longest:,} characters. Shorten it, or remove the row.")
    return texts
