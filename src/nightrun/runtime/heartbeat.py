"""A worker's heartbeat: its progress, in memory that it shares with its agent."""

import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nightrun.runtime.messages.reports import Phase, Progress

_PHASES = list(Phase)
_INDEX = {phase: index for index, phase in enumerate(_PHASES)}
_STEP, _PHASE, _MOVES, _POLLS, _TIMINGS = range(5)


class Heartbeat:
    """The worker writes its step, phase and timings here, with no system call, and its agent reads them.

    The training loop itself advances the counters, never a timer, so a worker that hangs shows no progress.
    """

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 8 * (_TIMINGS + len(_PHASES)))
        self._cells: Any = memoryview(self._memory).cast("d")
        self._entered = time.monotonic()
        self._reported_timings = [0.0] * len(_PHASES)

    @property
    def phase(self) -> Phase:
        return _PHASES[int(self._cells[_PHASE])]

    def enter(self, phase: Phase, step: int | None = None, *, timed: bool = True) -> None:
        """Begin a phase. `timed` is false if the previous one was cut short, so that its length is not learnt."""
        now, cells = time.monotonic(), self._cells
        if timed:
            cells[_TIMINGS + int(cells[_PHASE])] = now - self._entered
        self._entered = now
        if step is not None:
            cells[_STEP] = step
        cells[_PHASE] = _INDEX[phase]
        cells[_MOVES] += 1

    @contextmanager
    def in_phase(self, phase: Phase) -> Iterator[None]:
        """Spend the block in another phase, and leave its time out of the timing of the current one."""
        interrupted, spent = self.phase, time.monotonic() - self._entered
        self.enter(phase, timed=False)
        try:
            yield
        finally:
            self.enter(interrupted, timed=False)
            self._entered -= spent

    def advance(self) -> None:
        """Show that the worker has got further within a long phase."""
        self._cells[_MOVES] += 1

    def poll(self) -> None:
        """Show that the worker is alive while it waits."""
        self._cells[_POLLS] += 1

    def read(self, worker: str, *, frozen: bool = False) -> Progress:
        """Return the progress, with the timings that are new since the last call. Only the agent calls this."""
        step, phase, moves, polls, *timings = self._cells.tolist()
        took = {
            name: new for name, new, old in zip(_PHASES, timings, self._reported_timings, strict=True) if new != old
        }
        self._reported_timings = timings
        return Progress(worker, int(step), _PHASES[int(phase)], int(moves), int(polls), frozen, took)

    def close(self) -> None:
        self._cells.release()
        self._memory.close()
