"""Tokenises tasks and prompts once, and packs them for one model."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nightrun.data.eval_tasks import Form, Row, Task
from nightrun.data.tokenizers.chat_template import reveal
from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.errors import InputError
from nightrun.evals.answers.endings import Reasoning, question_label
from nightrun.evals.answers.final_answer import numbers_in
from nightrun.evals.answers.matching import asks_for_order, is_mathematical
from nightrun.evals.packs import NO_TOKENS, Ints, Pack, Packer, Text, shared_length
from nightrun.evals.prompts import Examples, worked_answer
from nightrun.evals.wording import ChatWording, PlainWording, Wording

PROMPTS = -1
"""The `task` of a pack that holds the user's prompts. Its slots count the prompts."""
_ROWS_AT_ONCE = 512
_SPARE_TOKENS = 8  # room beyond the longest answer, to tell whether an answer goes on
_DIRECT_TOKENS, _REASONING_TOKENS = 64, 1024  # the smallest default limits on an answer

_Split = list[tuple[Ints, int]]


@dataclass(frozen=True)
class Request:
    """A task as the user asked for it."""

    name: str
    task: Task
    shots: int
    numbers: Sequence[int]  # the rows to evaluate
    answer_tokens: int | None = None  # the most that the model may write for a row
    chat_template: bool = False  # questions and examples are the turns of a conversation


class Candidate(NamedTuple):
    """One possible answer: its row in the results table, and its length in three units."""

    slot: int
    characters: int
    tokens: int
    bytes: int


@dataclass(frozen=True)
class Question:
    """One row of a task, ready to be scored."""

    number: int  # the row's index in the task
    gold: int
    candidates: tuple[Candidate, ...]
    answers: tuple[str, ...] = ()  # the right answers, if the model is to write one
    cut: bool = False  # its start did not fit the model
    answer_tokens: int = 0  # the task's limit, or less if the model has no room for that
    ordered: bool = False  # it asks for a list in some order
    given: tuple[str, ...] = ()  # the numbers in its text
    category: str = ""


@dataclass(frozen=True)
class SuiteTask:
    """One task of a suite, with the questions that were chosen from it."""

    name: str
    form: Form
    shots: int
    total_rows: int
    questions: tuple[Question, ...]
    # These are for a task whose answers the model writes.
    answer_tokens: int = 0
    reasoning: Reasoning = Reasoning.NONE
    label: str = ""  # such as "Question:", if every question starts with one
    start_of_answer: str = ""  # the part of it that the chat template writes
    chat_template: bool = False


@dataclass(frozen=True)
class Suite:
    """Everything that one evaluation runs."""

    tasks: tuple[SuiteTask, ...] = ()
    prompts: tuple[str, ...] = ()
    packs: tuple[Pack, ...] = ()

    @property
    def slots(self) -> int:
        return self.tasks[-1].questions[-1].candidates[-1].slot + 1 if self.tasks else 0


def named(requests: Sequence[Request]) -> list[Request]:
    """Give the tasks distinct names, by adding their shots, then their folder, then a number."""
    for longer in (
        lambda each, _: f"{each.name}-{each.shots}shot",
        lambda each, _: f"{each.task.path.parent.name}/{each.name}",
        lambda each, index: f"{each.name}-{index + 1}",
    ):
        names = [longer(each, index) for index, each in enumerate(requests)]
        kinds = Counter(name for name, _ in {(each.name, new) for each, new in zip(requests, names, strict=True)})
        requests = [
            replace(each, name=new) if kinds[each.name] > 1 else each for each, new in zip(requests, names, strict=True)
        ]
    return list(requests)


@dataclass(frozen=True)
class SuiteBuilder:
    """Builds suites for one tokenizer, device and limit on length."""

    tokenizer: Tokenizer
    device: str
    seed: int = 0  # chooses the solved examples
    max_length: int | None = None
    reach: int | None = None
    limit_is_soft: bool = False  # the model predicts badly past `max_length`, but accepts an answer that is longer
    brief: bool = False  # by default, an answer may only be as long as the task's own
    chat_template: bool = False  # for the prompts; each task has its own say

    @cached_property
    def wording(self) -> Wording:
        return (ChatWording if self.chat_template else PlainWording)(self.tokenizer)

    def build(self, requests: Sequence[Request], prompts: Sequence[str] = (), prompt_tokens: int = 0) -> Suite:
        tasks, packs, slots = [], list[Pack](), 0
        for index, request in enumerate(requests):
            task, more = replace(self, chat_template=request.chat_template)._task(index, request, slots)
            tasks.append(task)
            packs += more
            slots = task.questions[-1].candidates[-1].slot + 1
        worded = (self.wording.verbatim(text) for text in prompts)
        rows = [(NO_TOKENS, [self._prompt(slot, text, prompt_tokens)[0]]) for slot, text in enumerate(worded)]
        packs += Packer(PROMPTS, self.device, self.reach, prompt_tokens).pack(rows)
        return Suite(tuple(tasks), tuple(prompts), tuple(packs))

    def _task(self, index: int, request: Request, slot: int) -> tuple[SuiteTask, list[Pack]]:
        task, examples = request.task, Examples(request.task, request.shots, self.seed)
        shown = [tuple(examples.rows_before(number)) for number in request.numbers]
        solved = {numbers: [task.rows[number] for number in numbers] for numbers in shown}
        common = [numbers for numbers, count in Counter(shown).items() if count > 1]
        opening = os.path.commonprefix([context for row in task.rows for context in row.contexts])  # noqa: RUF071
        # The last tokens may merge with the question's first.
        encoded = self._encode([self.wording.opening(solved[numbers], opening) for numbers in common])
        trunks = {numbers: ids[:-2] for numbers, ids in zip(common, encoded, strict=True)}
        writes = task.form is Form.GENERATION
        reasoning = _reasoning_of(request) if writes else Reasoning.NONE
        new_tokens, room = self._answer_limits(request, reasoning) if writes else (0, 0)
        questions, scored, written = [], [], []
        splits = self._split(request, [solved[numbers] for numbers in shown])
        for number, before, (split, sizes) in zip(request.numbers, shown, splits, strict=True):
            row, trunk = task.rows[number], trunks.get(before, NO_TOKENS)
            texts = [self._fitted(Text(slot + place, *each), task, row) for place, each in enumerate(split)]
            scored.append((trunk, texts))
            cut = any(len(text.tokens) < len(ids) for text, (ids, _) in zip(texts, split, strict=True))
            question = _question(number, row, texts, sizes, cut)
            if writes:
                prompt, cut = self._prompt(slot, self.wording.prompt(solved[before], row.contexts[0]), room)
                written.append((trunk, [prompt]))
                most = min(new_tokens, self.max_length - len(prompt.tokens)) if self.max_length else new_tokens
                ordered, given = asks_for_order(row.contexts[0]), numbers_in(row.contexts[0])
                question = replace(question, cut=question.cut or cut, answer_tokens=most, ordered=ordered, given=given)
            questions.append(question)
            slot += len(texts)
        packer = Packer(index, self.device, self.reach)
        packs = [*packer.pack(scored), *replace(packer, new_tokens=new_tokens).pack(written)]
        label = question_label([row.contexts[0] for row in task.rows]) if writes else ""
        about = (request.name, task.form, request.shots, len(task.rows), tuple(questions))
        return SuiteTask(*about, new_tokens, reasoning, label, self.wording.start_of_answer, self.chat_template), packs

    def _prompt(self, slot: int, text: str, room: int) -> tuple[Text, bool]:
        """Encode a prompt, cut at its start to leave `room` for the answer. Also return whether it was cut."""
        whole = self._encode([text])[0]
        whole = whole if len(whole) else self._first(whole)
        tokens = whole[-max(1, self.max_length - room) :] if self.max_length else whole
        return Text(slot, tokens, len(tokens)), len(tokens) < len(whole)

    def _answer_limits(self, request: Request, reasoning: Reasoning) -> tuple[int, int]:
        """Return the most tokens in an answer, and the fewest that a prompt must leave room for."""
        if request.answer_tokens:
            most = room = request.answer_tokens
        else:
            answers = self._encode([" " + worked_answer(row, row.answers[0]) for row in request.task.rows])
            longest = max(map(len, answers))
            usual = _DIRECT_TOKENS if reasoning is Reasoning.NONE and not self.wording.may_think else _REASONING_TOKENS
            room = longest + _SPARE_TOKENS
            most = room if self.brief else max(usual, 2 * longest)
        return (min(most, self.max_length - 1), min(room, self.max_length // 2)) if self.max_length else (most, room)

    def _split(self, request: Request, examples: Sequence[Sequence[Row]]) -> Iterator[tuple[_Split, list[int]]]:
        """Yield for each row its candidates' tokens with the position where scoring starts, and the bytes scored."""
        for first in range(0, len(examples), _ROWS_AT_ONCE):
            part = slice(first, first + _ROWS_AT_ONCE)
            rows = [request.task.rows[number] for number in request.numbers[part]]
            pairs = [self._pairs(row, before) for row, before in zip(rows, examples[part], strict=True)]
            texts = list({text: None for row in pairs for pair in row for text in (pair[0], "".join(pair))})
            ids = dict(zip(texts, self._encode(texts), strict=True))
            for row, original in zip(pairs, rows, strict=True):
                # A token that spans the join is scored whole, and the rival candidates from the same place.
                starts: dict[str, int] = {}
                for context, answer in row:
                    start = shared_length(ids[context], ids[context + answer][:-1])
                    starts[context] = min(start, starts.get(context, start))
                split = [(ids[context + answer], starts[context]) for context, answer in row]
                split = [(tokens, start) if start else (self._whole(tokens), 1) for tokens, start in split]
                alone = self._pairs(original, ()) if request.shots and not self.chat_template else row
                yield split, [len(reveal(answer).encode()) for _, answer in alone]

    def _pairs(self, row: Row, examples: Sequence[Row]) -> list[tuple[str, str]]:
        return [self.wording.pair(examples, context, worked_answer(row, answer)) for context, answer in row.candidates]

    def _encode(self, texts: Sequence[str]) -> list[Ints]:
        return self.wording.encode(texts)

    def _first(self, tokens: Ints) -> Ints:
        """Put the end token before a text, because in training a document starts after the one before."""
        return np.concatenate([np.array([self.tokenizer.end_id], np.int32), tokens])

    def _whole(self, tokens: Ints) -> Ints:
        """Prepare a text that is scored from its first token. An empty one is a document that ends at once."""
        return self._first(tokens if len(tokens) else self._first(tokens))

    def _fitted(self, text: Text, task: Task, row: Row) -> Text:
        """Cut the start off a text that is too long for the model."""
        excess = max(0, len(text.tokens) - 1 - self.max_length) if self.max_length else 0
        if self.limit_is_soft:
            excess = min(excess, text.start - 1)
        if excess >= text.start:
            raise InputError(
                f"{task.location}, line {row.line}: its answer alone is longer than the {self.max_length:,} tokens "
                "that the model handles. Remove the row."
            )
        return Text(text.slot, text.tokens[excess:], text.start - excess)


def _reasoning_of(request: Request) -> Reasoning:
    """Decide whether answers follow reasoning. A model may work out mathematics unasked if it has no examples."""
    rows = request.task.rows
    if any(row.reasoning for row in rows):
        return Reasoning.EXPECTED
    sample = rows[:: max(1, len(rows) // _ROWS_AT_ONCE)]
    is_mathematics = 2 * sum(is_mathematical(row.answers[0], reasons=False) for row in sample) > len(sample)
    return Reasoning.ALLOWED if is_mathematics and not request.shots else Reasoning.NONE


def _question(number: int, row: Row, texts: Sequence[Text], sizes: Sequence[int], cut: bool) -> Question:
    candidates = tuple(
        Candidate(text.slot, len(answer.lstrip(" ")), len(text.tokens) - text.start, size)
        for text, (_, answer), size in zip(texts, row.candidates, sizes, strict=True)
    )
    answers = (*row.answers, *row.aliases) if row.form is Form.GENERATION else ()
    return Question(number, row.gold, candidates, answers, cut, category=row.category)
