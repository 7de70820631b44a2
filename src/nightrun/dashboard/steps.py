"""Every step that a run has computed, in memory, and which of them lie on its present course."""

import math
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nightrun.course import Course
from nightrun.dashboard.columns import FIELDS, Floats, parse
from nightrun.dashboard.tail import Tail, sample

Rows: TypeAlias = NDArray[np.intp]

SAMPLE_FROM_BYTES = 32 << 20
_SAMPLE_LINES = 1000
_SHORT_LINE_BYTES = 200
_MOST_THREADS = 4


@dataclass(frozen=True)
class Branches:
    """Line numbers, in the order of their steps and with only the last line of each step."""

    kept: Rows
    abandoned: list[Rows]  # oldest first
    lost: Rows  # on the course, but past where the run stands, so they are to be computed again


class Steps:
    def __init__(self, path: Path) -> None:
        self.damaged = 0
        self._tail = Tail(path)
        self._table: Floats = np.empty((len(FIELDS), 0))
        self._lines = 0
        self._branches: tuple[tuple[Course | None, float], Branches] | None = None

    def __getitem__(self, field: str) -> Floats:
        return self._table[FIELDS.index(field), : self._lines]

    @classmethod
    def sampled(cls, path: Path) -> Self | None:
        """Something to show while a long run is read. None if reading it takes no time anyway."""
        if not (block := sample(path, _SAMPLE_LINES, from_bytes=SAMPLE_FROM_BYTES)):
            return None
        steps = cls(path)
        steps._append(parse(block, few_lines=True)[0])
        return steps

    def refresh(self) -> None:
        with self._tail.appended() as (replaced, blocks):
            if replaced:
                self._lines, self.damaged, self._branches = 0, 0, None
            for table, damaged in _parse_all(blocks):
                self._append(table)
                self.damaged += damaged

    def _append(self, table: Floats) -> None:
        lines = self._lines + table.shape[1]
        if lines > self._table.shape[1]:
            # Room for the whole file at once, which takes no memory until it is filled.
            grown = np.empty((len(FIELDS), max(2 * lines, self._tail.size // _SHORT_LINE_BYTES)))
            grown[:, : self._lines] = self._table[:, : self._lines]
            self._table = grown
        self._table[:, self._lines : lines] = table
        self._lines, self._branches = lines, None

    def branches(self, course: Course | None, kept_step: float = math.inf) -> Branches:
        if self._branches is None or self._branches[0] != (course, kept_step):
            self._branches = (course, kept_step), self._sort(course, kept_step)
        return self._branches[1]

    def _sort(self, course: Course | None, kept_step: float) -> Branches:
        """`Course.holds` for all lines at once. A lineage that is missing, or newer than the record, counts as held."""
        later = [amendment.step for amendment in course.amendments] if course else []
        last_held = np.minimum.accumulate(np.array([*later, np.inf])[::-1])[::-1]
        lineages = np.fmax(np.fmin(self["lineage"], len(later)), 1 if later else 0).astype(np.intp)
        held = self["step"] <= last_held[lineages]
        left, rows = np.flatnonzero(~held), self._last_of_each_step(np.flatnonzero(held))
        abandoned = [self._last_of_each_step(left[lineages[left] == each]) for each in sorted(set(lineages[left]))]
        # Steps past the newest line were lost when the run went back to that one.
        reached = min(kept_step, self["step"][rows.max()]) if len(rows) else 0
        kept = np.searchsorted(self["step"][rows], reached, side="right")
        return Branches(rows[:kept], abandoned, rows[kept:])

    def _last_of_each_step(self, rows: Rows) -> Rows:
        steps = self["step"][rows]
        if (steps[1:] > steps[:-1]).all():
            return rows
        order = np.argsort(steps, kind="stable")
        steps = steps[order]
        return rows[order[np.append(steps[1:] != steps[:-1], True)]]


def _parse_all(blocks: Iterator[memoryview]) -> Iterator[tuple[Floats, int]]:
    """In order, with only a few blocks in memory at a time."""
    threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(threads, "parse") as pool:
        parsing: deque[Future[tuple[Floats, int]]] = deque()
        try:
            for block in blocks:
                parsing.append(pool.submit(parse, block))
                if len(parsing) > threads:
                    yield parsing.popleft().result()
        except OSError:  # the next read goes on after the blocks that are under way
            yield from (each.result() for each in parsing)
            raise
        yield from (each.result() for each in parsing)
