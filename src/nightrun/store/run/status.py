"""`status.json`: a run's state and figures, which the supervisor keeps fresh so that readers need not scan journals.

Readers correct it when its supervisor has died or frozen, and rebuild it from the journals when it is damaged.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nightrun.errors import InputError
from nightrun.files import access, is_stale, read_versioned, write_versioned
from nightrun.store.run import leases
from nightrun.store.run.account import Account
from nightrun.store.run.layout import RunDir, RunRecord
from nightrun.store.run.lock import is_live
from nightrun.store.run.time_use import DIGITS

if TYPE_CHECKING:
    from nightrun.store.checkpoints.folders import Checkpoint

STATUS_FORMAT = 1
STALLED_SECONDS = 5.0

_WATCH_SECONDS = 1.5
_KINDS: dict[str, Any] = {"str": str, "int": int, "float": int | float, "list": list, "dict": dict}
_QUICK_BYTES = 32 << 20  # this much of metrics.jsonl takes about a second to read
_FIELDS_OF_FIRST_RELEASE = (
    "step",
    "total_steps",
    "loss",
    "tokens_per_s",
    "mfu",
    "goodput",
    "steps_redone",
    "incidents",
)
Stamp = tuple[tuple[int, int, int] | None, ...]


@dataclass(frozen=True)
class Status:
    """A run's state and figures. `docs/records.md` explains each field."""

    state: str = "running"  # or finished, stopped or failed. Readers may also report stalled or queued.
    step: int = 0
    total_steps: int = 0
    loss: float | None = None
    val_loss: float | None = None
    weights_sha256: str | None = None
    workers: list[dict[str, Any]] = field(default_factory=list)
    spares: list[dict[str, Any]] = field(default_factory=list)
    cordoned: list[str] = field(default_factory=list)
    steps_redone: int = 0
    goodput: float | None = None
    tokens_per_s: float | None = None
    seconds_left: float | None = None
    checkpoint_step: int | None = None
    incidents: int = 0  # lines in the logbook
    reason: str | None = None  # why it is not running
    nodes: list[dict[str, Any]] = field(default_factory=list)
    mfu: float | None = None
    worker_hours: float = 0.0  # with spares, over every command that has trained the run
    cost_usd: float | None = None
    cost_left_usd: float | None = None
    phase: str | None = None  # while running: starting, resuming, going_back, recovering, training or stopping
    mean_loss: float | None = None
    val_step: int | None = None  # with no `val_loss`, that loss was not finite
    next_eval_step: int | None = None
    seconds_to_eval: float | None = None
    seconds_total: float | None = None  # the sum of the next three
    seconds_in_steps: float | None = None
    seconds_overhead: float | None = None
    seconds_lost: float | None = None
    seconds_pending: float = 0.0  # the part of `seconds_lost` that no logbook line has yet
    seconds_unsaved: float = 0.0  # what a kill of the supervisor would add to it
    steps_lost: int = 0
    steps_abandoned: int = 0
    distinct_incidents: int = 0
    open_incidents: list[dict[str, Any]] = field(default_factory=list)  # logbook lines that wait for their cost
    differences: list[str] = field(default_factory=list)  # why the weights are not an undisturbed run's
    holder: str | None = None  # the id of the lease that held the run when this was written
    renewal_seconds: float = 0.0  # the pause between two writes, in a large cluster
    samples_per_s: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # the task's own, as means over recent steps
    val_metrics: dict[str, float] = field(default_factory=dict)  # the task's own, from the validation at `val_step`
    reference_scored: float | None = None  # the share that is done, while DPO's reference model scores the pairs

    @property
    def kept_step(self) -> int:
        """The step that the run goes on from, which for one that has ended early is that of its checkpoint."""
        keeps_all = self.state in ("running", "stalled", "finished") or not self.total_steps
        return self.step if keeps_all else min(self.step, self.checkpoint_step or 0)


def write_status(run: RunDir, status: Status) -> None:
    write_versioned(run.status, STATUS_FORMAT, vars(status), durable=status.state != "running")


def _fits(value: object, annotation: object) -> bool:
    """Whether a value from the file has the type of its field."""
    name = getattr(annotation, "__name__", str(annotation)).partition(" ")[0]
    return "None" in str(annotation) if value is None else isinstance(value, _KINDS[name])


def _written_status(run: RunDir) -> Status | None:
    """Read status.json, or return None if it is missing or damaged."""
    try:
        content = read_versioned(run.status, STATUS_FORMAT)
    except (FileNotFoundError, ValueError, RecursionError):
        return None
    except OSError as error:
        if is_stale(error):  # even after retries
            return None
        raise
    known = [each for each in fields(Status) if each.name in content]
    if not ({"state", "step"} <= content.keys() and all(_fits(content[each.name], each.type) for each in known)):
        return None
    return Status(**{each.name: content[each.name] for each in known})


def last_written_status(run: RunDir) -> Status:
    """Return what the last supervisor wrote, even if that is out of date. Use `read_status` to show it to people."""
    return _written_status(run) or Status(total_steps=run.read_history().latest.total_steps)


def read_status(run: RunDir) -> Status:
    """Return the run's true status, even if its supervisor is gone or frozen, or status.json is damaged."""
    live = is_live(run)  # first: a supervisor writes its last status before it lets go of the lock
    if not RunDir.holds_run(run.path) and is_starting(run):
        return Status(phase="starting")
    status = _written_status(run)
    if status is None:
        status = Status(**_rebuilt_figures(run))
        return _about_to_resume(status) if live and status.state != "finished" else status
    if status.state == "running":
        if live and not _has_outlived_its_writer(run, status):
            return with_stall(run, status)
        if (now := _written_status(run)) and now != status:  # a supervisor has begun or ended just now
            return now
        return _about_to_resume(_killed(run, status)) if is_starting(run) else _killed(run, status)
    if status.holder:  # `--detach` has given up on a supervisor that kept dying
        return replace(_killed(run, status), state=status.state, reason=status.reason)
    return status if status.seconds_lost is not None else replace(status, **_added_figures_if_quick(run, status.step))


def is_starting(run: RunDir) -> bool:
    """Whether a command is working on the folder, which may not be a run yet."""
    return is_live(run) or leases.running_here(run, leases.Role.STARTER) is not None


def present_holder(run: RunDir) -> str | None:
    """Return the id of the lease that holds the run, unless its process is known to be dead."""
    found = leases.read(run)
    return found.holder if found and (found.runs_here or not found.is_visible) else None


def _has_outlived_its_writer(run: RunDir, status: Status) -> bool:
    if not status.holder:
        return False
    if holder := present_holder(run):
        return holder != status.holder
    return leases.read(run) is not None  # without that file, nothing shows who holds the lock


def _killed(run: RunDir, last: Status) -> Status:
    """Correct the last status of a killed supervisor: the run has stopped, and its unsaved steps are lost."""
    saved = saved_step(run, run.read_record()) if last.total_steps else None
    unsaved = max(0, last.step - (saved or 0)) if last.total_steps else 0
    seconds = last.seconds_unsaved if unsaved else 0.0
    resume = f"the same command resumes it from step {saved:,}" if saved else "the same command resumes it"
    line = {"time": None, "step": last.step, "kind": "killed", "node": None, "cause": "the supervisor was killed"}
    status = replace(
        last,
        state="stopped",
        reason=f"its supervisor was killed; {resume}",
        checkpoint_step=saved,
        phase=None,
        workers=[],
        spares=[],
        seconds_left=None,
        cost_left_usd=None,
        next_eval_step=None,
        seconds_to_eval=None,
        seconds_unsaved=0.0,
        steps_lost=last.steps_lost + unsaved,
        distinct_incidents=last.distinct_incidents + (last.phase != "resuming"),
        open_incidents=[*(each for each in last.open_incidents if each["kind"] != "resumed"), line | {"action": ""}],
    )
    if not (last.seconds_total and last.seconds_lost is not None):
        return status
    lost = round(last.seconds_lost + seconds, DIGITS)
    in_steps = round(
        (last.seconds_in_steps or 0.0) * (1 - seconds / (last.seconds_total - last.seconds_lost or 1)), DIGITS
    )
    return replace(
        status,
        goodput=1 - lost / last.seconds_total,
        seconds_in_steps=in_steps,
        seconds_overhead=round(last.seconds_total - lost - in_steps, DIGITS),
        seconds_lost=lost,
        seconds_pending=round(last.seconds_pending + seconds, DIGITS),
    )


def _about_to_resume(ended: Status) -> Status:
    """Return the status of a run that a new command has taken, and has not written a status for yet."""
    status = replace(ended, state="running", reason=None, phase="resuming" if ended.step else "starting")
    if (step := ended.kept_step) < ended.step:
        status = replace(status, step=step, loss=None, mean_loss=None, metrics={})
    return replace(status, val_step=None, val_loss=None, val_metrics={}) if (status.val_step or 0) > step else status


_sightings: dict[Path, tuple[int, float, float]] = {}  # a status file's time, and when it was first and last seen


def _modified_at(path: Path) -> int:
    with path.open("rb") as file:  # NFS may answer a plain stat from its cache, but not one on a newly opened file
        return os.fstat(file.fileno()).st_mtime_ns


def with_stall(run: RunDir, status: Status) -> Status:
    """Mark a running status as stalled if its file is no longer being renewed.

    The file's time may come from another machine's clock. So an old time only raises the suspicion, and watching the
    file by this machine's clock decides.
    """
    patience = max(STALLED_SECONDS, 4 * status.renewal_seconds)
    enough = max(_WATCH_SECONDS, 2 * status.renewal_seconds)
    while True:
        try:
            written = access(run.status, _modified_at)
        except OSError:
            return status
        now, age = time.monotonic(), time.time() - written / 1e9
        before, since, looked = _sightings.get(run.status, (0, now, -patience))
        since = since if written == before else now
        _sightings[run.status] = written, since, now
        is_odd, is_alive = abs(age) > patience, written != before and now - looked < patience
        if now - since > patience or (is_odd and now - since >= enough):
            reason = f"its supervisor has given no sign of life for {max(age, now - since):.0f} s"
            unknown: dict[str, Any] = dict.fromkeys(("phase", "seconds_left", "cost_left_usd"))
            return replace(status, state="stalled", reason=reason, next_eval_step=None, seconds_to_eval=None, **unknown)
        if is_alive or not is_odd:
            return status
        time.sleep(0.05)


def _stamp(run: RunDir) -> Stamp:
    """Return a cache key that changes with any file that the figures come from. The dashboard asks every second."""
    stamps: list[tuple[int, int, int] | None] = []
    for path in (run.metrics, run.validation, run.logbook, run.record, run.checkpoints):
        try:
            found = path.stat()
            stamps.append((found.st_ino, found.st_size, found.st_mtime_ns))
        except OSError:
            stamps.append(None)
    return tuple(stamps)


def _newest_checkpoint(run: RunDir, record: RunRecord) -> "Checkpoint | None":
    from nightrun.store.checkpoints.folders import CheckpointStore

    return None if record.is_watched else next(iter(CheckpointStore(run.checkpoints).on_branch(record.history)), None)


def saved_step(run: RunDir, record: RunRecord) -> int | None:
    """Return the step of the newest checkpoint on the current branch, if there is one."""
    checkpoint = _newest_checkpoint(run, record)
    return checkpoint.step if checkpoint else None


def _added_figures_if_quick(run: RunDir, step: int) -> dict[str, Any]:
    """Compute the figures that the first release's status lacks, unless the run is too long to read quickly."""
    with suppress(OSError, InputError, TypeError):
        if run.metrics.stat().st_size <= _QUICK_BYTES:
            return dict(_cached_added_figures(run, step, _stamp(run)))
    return {}


@lru_cache(maxsize=64)
def _cached_added_figures(run: RunDir, step: int, _: Stamp) -> dict[str, Any]:
    figures = Account.read(run, run.read_record()).figures(step, step)
    if figures["val_step"] is None:
        del figures["val_loss"]
    return {name: value for name, value in figures.items() if name not in _FIELDS_OF_FIRST_RELEASE}


def _rebuilt_figures(run: RunDir) -> dict[str, Any]:
    """Compute every field that can be known of a run whose status is missing or damaged."""
    return dict(_cached_rebuilt_figures(run, _stamp(run)))


@lru_cache(maxsize=64)
def _cached_rebuilt_figures(run: RunDir, _: Stamp) -> dict[str, Any]:
    from nightrun.store.checkpoints.folders import Damaged
    from nightrun.store.checkpoints.weights_digest import weights_sha256

    record = run.read_record()
    account, checkpoint = Account.read(run, record), _newest_checkpoint(run, record)
    saved = checkpoint.step if checkpoint else 0
    step = max(saved, int(min(account.time_use.step, account.void_after())))
    hours, price = account.time_use.worker_seconds / 3600, record.config.get("cluster", {}).get("gpu_hour_price")
    figures = account.figures(step, step if record.is_watched else saved) | {
        "state": "stopped",
        "reason": "it has no supervisor, and status.json is missing or damaged; the same command resumes it",
        "checkpoint_step": saved or None,
        "worker_hours": hours,
        "cost_usd": None if price is None else price * hours,
    }
    last = account.logbook[-1] if account.logbook else {}
    if last.get("kind") == "gave_up" and last["step"] >= step:
        figures |= {"state": "failed", "reason": str(last.get("cause"))}
    elif checkpoint and saved == record.history.latest.total_steps:
        with suppress(Damaged):
            figures |= {"weights_sha256": weights_sha256(checkpoint), "state": "finished", "reason": None}
    return figures
