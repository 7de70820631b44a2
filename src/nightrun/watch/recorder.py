"""The run's files for a script, of which only steps, and perhaps a loss, are known."""

import time
from dataclasses import replace

from nightrun.events.scripts import Vitals
from nightrun.policy import State
from nightrun.rundir import Status
from nightrun.supervisor.logbook_writer import HALTING
from nightrun.supervisor.recorder import Recorder

_LINE_SECONDS = 0.5


class ScriptRecorder(Recorder):
    halting = (*HALTING, "eviction")  # a script cannot lose a rank without being launched again
    _last_line = (0, 0, 0.0)  # its attempt, that one's steps by then, and the time

    def progress(self, state: State, vitals: Vitals, *, is_last: bool) -> None:
        """Writes a line for rank 0's steps since the last one, which stands for `steps` steps of `seconds` each."""
        now, (generation, steps_before, written_at) = time.time(), self._last_line
        is_first = generation != state.group.generation
        steps = vitals.steps - (0 if is_first else steps_before)
        if steps < 1 or state.step < 1 or not (is_first or is_last or now - written_at >= _LINE_SECONDS):
            return
        self._last_line = state.group.generation, vitals.steps, now
        seconds = None if is_first else max(0.0, now - written_at) / steps
        line = {"step": state.step, "time": now, "loss": vitals.loss, "seconds": seconds, "steps": steps}
        if not is_first:  # the policy has just handed over the lines of the outage that a first line ends
            self._logbook_writer.settle()
        self._add_step(line | {"workers": len(state.group.members)})

    def _steps(self, state: State, outcome: str) -> tuple[int, int]:
        """What a script has saved is known only once it has gone on from there."""
        return self.tally.step, self.tally.step

    def _phase(self, state: State) -> str:
        if state.ending:
            return "stopping"
        if any(incident.open for incident in state.incidents):
            return "recovering"
        return "training" if state.attempt.ranks else "starting"

    def _status(self, state: State, outcome: str, reason: str | None) -> Status:
        """A worker's pid is its script's. Between two attempts there is none."""
        status, members = super()._status(state, outcome, reason), state.group.members
        ranks = [(row, state.attempt.ranks[members[row["rank"]]]) for row in status.workers]
        workers = [row | {"pid": rank.pid} for row, rank in ranks if rank.pid and not rank.end]
        return replace(status, workers=workers, seconds_unsaved=0.0)
