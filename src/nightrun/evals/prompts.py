"""Chooses the solved examples that a model is shown before each row, and joins a context to its answer."""

import random
from collections import defaultdict

from nightrun.data.eval_tasks import Row, Task
from nightrun.errors import InputError

BETWEEN_EXAMPLES = "\n\n"
BEFORE_ANSWER = "The answer is"


def joined(context: str, answer: str) -> tuple[str, str]:
    """Return the context and the text scored after it, with one space between them wherever the file had it.

    Other white space at the context's end is scored too, as tokenizers attach it to what follows.
    """
    context, answer = context.rstrip(" "), answer.lstrip(" ")
    if not context:
        return "", answer
    kept = context.rstrip()
    return kept, f"{context[len(kept) :]} {answer}"


def worked_answer(row: Row, answer: str) -> str:
    return f"{row.reasoning.strip()} {BEFORE_ANSWER} {answer.strip()}" if row.reasoning else answer


def shuffled(count: int, seed: int | str) -> list[int]:
    """Shuffle range(count) using only `random()`, whose results Python keeps the same in every release."""
    draw = random.Random(seed).random
    keys = [draw() for _ in range(count)]
    return sorted(range(count), key=keys.__getitem__)


def check_shots(task: Task, shots: int) -> None:
    if shots >= len(task.rows):
        raise InputError(
            f"{task.location} has {len(task.rows):,} row(s), too few to give each {shots} others as examples. "
            f"Lower the shots to {len(task.rows) - 1} or fewer."
        )


class Examples:
    """Chooses the solved examples. A category's questions share them, so they are computed once. None shows itself."""

    def __init__(self, task: Task, shots: int, seed: int) -> None:
        check_shots(task, shots)
        self._rows, self._shots = task.rows, shots
        self._drawn = shuffled(len(task.rows), seed)
        self._by_category: dict[str, list[int]] = defaultdict(list)
        for number in self._drawn:
            self._by_category[task.rows[number].category].append(number)

    def rows_before(self, number: int) -> list[int]:
        alike = self._by_category[self._rows[number].category]
        drawn = (alike if len(alike) > self._shots else self._drawn)[: self._shots + 1]
        return [other for other in drawn if other != number][: self._shots]
