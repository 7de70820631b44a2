"""Writes the run's files. The supervisor is their only writer, and a full disk never stops it."""

import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from nightrun.config.evaluation import EvalConfig
from nightrun.runtime.messages.actions import Entry
from nightrun.runtime.messages.reports import DataInDoubt, Evaluated, Joined, StepDone, Validated
from nightrun.runtime.policy import State
from nightrun.runtime.policy.memory import gist, remember
from nightrun.runtime.supervisor.logbook_writer import HALTING, LogbookWriter, logbook_line
from nightrun.runtime.supervisor.memory_file import write_memory
from nightrun.store.run import RunDir, Status
from nightrun.store.run.account import Account
from nightrun.store.run.disk_reserve import DiskReserve
from nightrun.store.run.journal import Journal
from nightrun.store.run.layout import RunRecord
from nightrun.store.run.status import last_written_status, present_holder, saved_step, write_status
from nightrun.store.run.time_use import DIGITS

_LARGEST_LOG_BYTES = 64 << 20
_STATUS_SHARE = 0.02  # the most of a core to spend on writing a large cluster's status
_ASLEEP_SECONDS = 10.0  # a longer gap in the supervisor's loop counts as a freeze
_MOST_OPEN_SHOWN = 8


def add_to_logbook(run: RunDir, entries: Iterable[Entry], on_entry: Callable[[dict[str, Any]], None]) -> None:
    """Append entries to the logbook while there is no `Recorder`. The caller must hold the run's lock."""
    with closing(Journal(run.logbook, durable=True)) as logbook:
        for line in map(logbook_line, entries):
            logbook.append(line)
            on_entry(line)


class Recorder:
    """Turns the supervisor's events into the run's journals and its status."""

    halting: tuple[str, ...] = HALTING

    def __init__(self, run: RunDir, record: RunRecord, on_entry: Callable[[dict[str, Any]], None]) -> None:
        self.run = run
        self.weights_sha256: str | None = None
        self._on_entry = on_entry
        self._reserve = DiskReserve(run)
        self._metrics = Journal(run.metrics)
        self._validation = Journal(run.validation)
        self._logbook = Journal(run.logbook, durable=True)
        self._layers, self._remarks = Journal(run.layers), Journal(run.remarks)
        self._evals, self._answers = Journal(run.evals), Journal(run.answers)
        self._journals = [journal for journal in vars(self).values() if isinstance(journal, Journal)]
        self._account = Account.read(run, record)
        self.time_use = self._account.time_use
        self._logbook_writer = LogbookWriter(self._account, self._append_to_logbook)
        self._lineage = record.history.lineage  # the lineage of the last step that was computed
        self._has_stepped = False
        self._doubts: set[str] = set()
        every = EvalConfig.model_validate(record.config.get("eval", {})).every
        self._evaluates_every = int(every.value) if every else None
        self._holder = present_holder(run)
        last = last_written_status(run)
        # A run that came from a bucket has no status, and only its steps tell what it has cost.
        self._worker_hours = max(last.worker_hours, self.time_use.worker_seconds / 3600)
        self._billed_at = time.monotonic()
        self._gist: object = None
        self._published: Status | None = None
        self._publish_at = self._renewal_seconds = 0.0
        self._awake_at = time.time()
        self._record_is_written = True
        self._syncer = ThreadPoolExecutor(1, "memory")  # a slow fsync must not delay a recovery
        self._memory_write: Future[None] | None = None
        self._logbook_writer.begin(last, saved_step(run, record) or 0)

    @property
    def record(self) -> RunRecord:
        return self._account.record

    def step(self, event: StepDone, *, first_time: bool) -> None:
        """Record a finished step. The guard's remarks are written only the `first_time` that it is computed."""
        self._logbook_writer.settle()
        line = {key: value for key, value in vars(event.record).items() if key != "metrics" or value}
        self._add_step(line, is_new=bool(event.paces))  # a report that is only repeated has none
        stamp = {"step": event.record.step, "time": event.record.time}
        if event.layers:
            self._layers.append(stamp | event.layers)
        for remark in event.remarks if first_time else ():
            self._remarks.append({**stamp, "remark": remark})

    def _add_step(self, line: dict[str, Any], *, is_new: bool = True) -> None:
        self._notice_sleep()
        self._metrics.append(line)
        self._account.add_step(line, after_pause=self._logbook_writer.is_after_pause)
        if is_new:
            self._lineage, self._has_stepped = self.record.history.lineage, True
            self._logbook_writer.stepped()

    def _notice_sleep(self) -> None:
        """Notice a long gap since the last call. It uses the wall clock, which also runs while the machine is
        suspended.
        """
        now = time.time()
        if now - self._awake_at > _ASLEEP_SECONDS + self._renewal_seconds:
            self._logbook_writer.woke_up(now - self._awake_at)
        self._awake_at = now

    def validated(self, event: Validated) -> None:
        line = _stamp(event) | event.line()
        self._validation.append(line)
        self._account.add_validation(line)

    def evaluated(self, event: Evaluated) -> None:
        self._account.add_evaluation(event.step)
        if event.scores:
            self._evals.append(_stamp(event) | {"seconds": round(event.seconds, 3), **event.scores})
        for prompt, answer in event.answers:
            self._answers.append(_stamp(event) | {"prompt": prompt, "answer": answer})

    def log(self, entry: Entry, seconds_ago: float = 0.0) -> None:
        """Add an entry to the logbook, now or once its cost is known."""
        halts = entry.kind in self.halting or self._lineage != self.record.history.lineage
        self._logbook_writer.add(logbook_line(entry, seconds_ago), halts=halts, is_fresh=not seconds_ago)
        self._publish_at = 0.0 if halts else self._publish_at  # a held line is stored only there

    def data_in_doubt(self, event: DataInDoubt, step: int) -> None:
        """Log each doubt once, as every node with a copy of the data has the same."""
        if event.cause not in self._doubts:
            self._doubts.add(event.cause)
            cause = f"the task's data may be another on this node: {event.cause}"
            action = "went on; the weights are those of an undisturbed run only if the data is the same"
            self.log(Entry(step, "task_data", event.node, cause, action))

    def waits_for_shard(self, location: str) -> None:
        self._logbook_writer.waits_for_shard(location)

    def _append_to_logbook(self, line: dict[str, Any]) -> None:
        self._logbook.append(line)
        self._reserve.write(self._logbook.write_waiting)
        self._on_entry(line)

    def output(self, worker: str, text: str) -> None:
        """Append a worker's output to its log, up to a limit on the log's size."""
        with suppress(OSError), (self.run.logs / f"{worker}.log").open("a", encoding="utf-8") as log:
            if log.tell() < _LARGEST_LOG_BYTES:
                log.write(text)

    def joined(self, event: Joined) -> None:
        before, now = self.record.fingerprint, event.fingerprint
        if now != before:
            self.update_record(replace(self.record, fingerprint=now))
        self._note_transport(event)
        # A part that an older release did not record is not known to have changed.
        if changes := {key: [old, now.get(key)] for key, old in before.items() if old != now.get(key)}:
            cause = ", ".join(f"{key} from {old} to {new}" for key, (old, new) in changes.items())
            action = "went on; from here the bits differ from those of a run that kept the old fingerprint"
            line = logbook_line(
                Entry(event.step, "fingerprint", None, f"the numerics fingerprint changed: {cause}", action)
            )
            self._logbook_writer.add(line | {"changes": changes}, halts=False, is_fresh=True)

    def _note_transport(self, event: Joined) -> None:
        earlier = self.record.transport
        if event.transport in ("", earlier):
            return
        self.update_record(replace(self.record, transport=event.transport))
        if "NET/Socket" in event.transport and "NET/Socket" not in earlier:
            cause = "NCCL connects the nodes by TCP sockets, which is much slower than InfiniBand, RoCE or EFA"
            action = "went on; if the nodes have such a network, check that libibverbs or its NCCL plugin is installed"
            self.log(Entry(event.step, "transport", None, cause, action), 0.0)

    def update_record(self, record: RunRecord) -> None:
        self._account.record, self._record_is_written = record, False
        self._write_record()

    def _write_record(self) -> bool:
        if not self._record_is_written:
            self._record_is_written = self._reserve.write(lambda: self.run.write_record(self.record))
        return self._record_is_written

    def keep_memory(self, state: State) -> None:
        """Write watchdog.json in the background, if the policy's memory has changed or the file is lost."""
        write = self._memory_write
        is_lost = write and write.done() and (write.exception() or not os.path.exists(self.run.watchdog))
        if (now := gist(state)) != self._gist or is_lost:
            if self._memory_write:
                self._memory_write.cancel()  # if it has not begun, it is out of date
            self._gist = now
            self._memory_write = self._syncer.submit(write_memory, self.run, remember(state))

    def publish(self, state: State, outcome: str = "running", reason: str | None = None) -> Status:
        """Write the status, and whatever a full disk has held back."""
        self._notice_sleep()
        if outcome == "running":
            self._logbook_writer.write_due(policy_holds_lines=bool(state.incidents))
        else:
            self._logbook_writer.end(self._steps(state, outcome)[1], self._what_is_saved(state))
        if self._published and outcome == "running" and time.monotonic() < self._publish_at:
            return self._published
        began = time.thread_time()
        status = self._published = self._status(state, outcome, reason)
        self._write_record()
        if not self._reserve.write(lambda: write_status(self.run, status), routine=outcome == "running"):
            with suppress(OSError):
                os.utime(self.run.status)  # or readers would take a full disk for a frozen supervisor
        if outcome == "finished":
            self._reserve.release()
        for journal in self._journals:
            journal.flush()
        if state.is_large:
            self._renewal_seconds = (time.thread_time() - began) / _STATUS_SHARE
            self._publish_at = time.monotonic() + self._renewal_seconds
        return status

    def _what_is_saved(self, state: State) -> str | None:
        if self.record.is_watched:
            return None
        return f"step {state.saved_step} is saved" if state.saved_step else "nothing is saved"

    def _steps(self, state: State, outcome: str) -> tuple[int, int]:
        """Return the run's step on its current branch, and the step that it would resume from."""
        step = max(state.saved_step, int(min(state.step, self._account.void_after())))
        if outcome == "running":
            step = step if any(worker.has_state for worker in state.workers.values()) else state.saved_step
        return step, step if outcome in ("running", "finished") else state.saved_step

    def _phase(self, state: State) -> str:
        if state.ending:
            return "stopping"
        if not self._has_stepped:
            return "resuming" if self.time_use.step or state.saved_step else "starting"
        if self._lineage != self.record.history.lineage:
            return "going_back" if self._account.void_after() < self.time_use.step else "recovering"
        is_held_up = self._logbook_writer.is_halted or any(incident.open for incident in state.incidents)
        return "recovering" if is_held_up else "training"

    def _open_incidents(self, state: State) -> list[dict[str, Any]]:
        """List the logbook lines that wait for their cost, here or in the policy."""
        shown = state.incidents[:_MOST_OPEN_SHOWN]
        waiting = (logbook_line(each.entry) | {"time": None} for each in shown if not each.follows_up)
        return [*self._logbook_writer.open_lines, *waiting]

    def _status(self, state: State, outcome: str, reason: str | None) -> Status:
        running = outcome == "running"
        ready = {name: worker for name, worker in state.workers.items() if running and worker.status == "ready"}
        ranks = {name: rank for rank, name in enumerate(state.group.members) if name in ready}
        (step, kept_step), phase = self._steps(state, outcome), self._phase(state) if running else None
        figures, open_incidents = self._account.figures(step, kept_step), self._open_incidents(state)
        figures["distinct_incidents"] = self._account.incidents.total_with(open_incidents)
        if phase == "training":
            figures |= self._account.forecast(step, every=self._evaluates_every, evaluates=state.evaluates)
        seconds_left, (scored, to_score) = figures.get("seconds_left"), state.reference
        slots = sum(node.slots for node in state.nodes.values())
        price = self.record.config["cluster"].get("gpu_hour_price")
        now = time.monotonic()
        self._worker_hours += slots * (now - self._billed_at) / 3600
        self._billed_at = now
        return Status(
            state=outcome,
            phase=phase,
            reference_scored=scored / to_score if running and scored < to_score and not state.ending else None,
            **figures,
            seconds_unsaved=round(
                self.time_use.seconds_lost(min(state.saved_step, step)) - figures["seconds_lost"], DIGITS
            ),
            open_incidents=open_incidents,
            holder=self._holder if running else None,
            renewal_seconds=self._renewal_seconds if running else 0.0,
            weights_sha256=self.weights_sha256 if outcome == "finished" else None,
            workers=[{"rank": rank, "node": ready[name].node, "pid": ready[name].pid} for name, rank in ranks.items()],
            spares=[{"rank": None, "node": w.node, "pid": w.pid} for name, w in ready.items() if name not in ranks],
            cordoned=[name for name, node in state.nodes.items() if node.cordon and node.slots],
            checkpoint_step=state.saved_step or None,
            reason=reason if outcome in ("stopped", "failed") else None,
            nodes=describe_nodes(state),
            worker_hours=self._worker_hours,
            cost_usd=None if price is None else price * self._worker_hours,
            cost_left_usd=None if price is None or seconds_left is None else price * slots * seconds_left / 3600,
        )

    def close(self) -> None:
        self._syncer.shutdown()
        for journal in self._journals:
            journal.close()


def _stamp(event: Validated | Evaluated) -> dict[str, Any]:
    return {"step": event.step, "time": time.time(), "lineage": event.lineage}


def describe_nodes(state: State) -> list[dict[str, Any]]:
    """List each node's health, as the status shows it."""
    return [
        {
            "name": name,
            "slots": node.slots,
            "agent": node.status,
            "queued": node.queued,
            "health": node.health,
            "findings": list(node.findings),
            "probes": node.probes,
            "failures": len(node.strikes),
            "cordon": node.cordon.reason if node.cordon else None,
        }
        for name, node in state.nodes.items()
        if node.slots
    ]
