"""Events: everything that the policy can learn. Most come from a node, over the control channel."""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from nightrun.runtime.messages.actions import Entry
from nightrun.store.history import SettingsChange


class Phase(StrEnum):
    """What a worker is doing. Each phase has its own deadline."""

    START = "start"
    IDLE = "idle"
    JOIN = "join"
    LOAD = "load"
    WARMUP = "warm-up"  # a process's first step, which may compile
    COMPUTE = "compute"
    REDUCE = "reduce"
    UPDATE = "update"
    EVAL = "eval"  # losses that the run depends on
    LIVE_EVAL = "live-eval"  # losses and scores that the run can do without
    SAVE = "save"
    STORAGE = "storage"  # waits for its data

    @property
    def waits(self) -> bool:
        """Whether a worker in this phase waits for others, and shows that it is alive by polling."""
        return self in _WAITS


_WAITS = frozenset((Phase.IDLE, Phase.JOIN, Phase.REDUCE))


@dataclass(frozen=True)
class Progress:
    """One worker's heartbeat. Both counters are advanced by the training loop itself, never by a timer."""

    worker: str
    step: int = 0  # the step being computed
    phase: Phase = Phase.START
    moves: int = 0  # goes up with each piece of work
    polls: int = 0  # goes up while it waits
    frozen: bool = False  # stopped by a signal
    took: dict[Phase, float] = field(default_factory=dict)  # seconds, for phases that ended since the last beat
    idle_seconds: float = 0.0  # how long it has used no core and done no I/O


@dataclass(frozen=True)
class StepRecord:
    """A line of `metrics.jsonl`. A value that is not finite is None."""

    step: int
    time: float
    loss: float | None
    lr: float
    grad_norm: float | None
    tokens_per_s: float | None  # None for a task that has no tokens
    seconds: float
    workers: int
    applied: bool = True
    largest_logit: float | None = None
    digest: str = ""  # of the weights after it
    lineage: int = 1
    mfu: float | None = None
    memory: int | None = None  # the leader's peak so far, in bytes
    samples_per_s: float | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)  # the task's own, averaged over the step
    tries: int = 1  # 2 if the step's sum did not fit its scales, and was done again


def finite_or_none(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


@dataclass(frozen=True)
class Finding:
    """Something that the guard found, and what must follow."""

    entry: Entry
    change: SettingsChange | None = None
    culprits: tuple[str, ...] = ()  # nodes that computed wrong numbers
    lasting: bool = False  # the culprits were wrong again when they repeated the work
    needs_referee: bool = False  # two nodes disagree, and there is no third in the group
    suspects: dict[str, str] = field(default_factory=dict)  # each node's digest of weights that will be recomputed


@dataclass(frozen=True)
class Debt:
    """A device has computed steps after step `since`, and has passed no audit since then."""

    since: int
    term: int = 0  # of its node, at that time
    machine: int = 0  # changes with the hardware behind the device's name, and with a reboot


@dataclass(frozen=True)
class Event:
    pass


@dataclass(frozen=True)
class Tick(Event):
    """Time has passed."""

    seconds: float  # since the last tick


@dataclass(frozen=True)
class StopRequested(Event):
    reason: str


@dataclass(frozen=True)
class Unrecoverable(Event):
    """The supervisor has met a fault that no restart can cure."""

    reason: str


@dataclass(frozen=True)
class NodeRequest(Event):
    """A request from `nightrun nodes`."""

    node: str
    verb: str  # check, cordon or uncordon


@dataclass(frozen=True)
class MachineReport(Event):
    """A backend whose nodes move between machines says what it did about a node's machine."""

    node: str
    cause: str
    action: str


@dataclass(frozen=True)
class NodeEvent(Event):
    node: str


@dataclass(frozen=True)
class NodeUp(NodeEvent):
    pass


@dataclass(frozen=True)
class NodeDown(NodeEvent):
    evidence: str


@dataclass(frozen=True)
class NodeQueued(NodeEvent):
    """A starting node waits for its scheduler, which is no failure. The backend repeats this while the wait lasts."""

    reason: str


@dataclass(frozen=True)
class NodeHeartbeat(NodeEvent):
    """An agent sends this several times a second, with the progress of each of its workers."""

    workers: tuple[Progress, ...] = ()


@dataclass(frozen=True)
class Probed(NodeEvent):
    """The results of a node's probes. Each probe has passed, failed, or given no answer."""

    passed: tuple[str, ...] = ()
    failed: tuple[str, ...] = ()  # each is "probe: what it found"
    devices: tuple[str, ...] = ()  # GPU UUIDs
    unknown: tuple[str, ...] = ()  # each is "probe: why", such as a timeout, a kill, or a busy or full device
    timed_out: bool = False  # one of those ran out of time on every try


# `failed`: the collective raised an error or gave a wrong sum. `stalled`: the probe had its device and was in the
# connection or the collective when time ran out. `unknown`: it did not get that far, or was killed or stopped.
LinkResult = Literal["passed", "failed", "stalled", "unknown"]


@dataclass(frozen=True)
class LinkProbed(NodeEvent):
    """One end's result of a link probe."""

    link: str
    result: LinkResult


@dataclass(frozen=True)
class WorkerEvent(Event):
    worker: str


@dataclass(frozen=True)
class Ready(WorkerEvent):
    """The worker has started, and can join a group."""

    pid: int


@dataclass(frozen=True)
class Exited(WorkerEvent):
    status: int  # negative for a signal
    step: int = 0
    output: str = ""  # the end of what it printed
    kernel: tuple[str, ...] | None = ()  # lines since the worker started; None if the log cannot be read
    phase: Phase | None = None


@dataclass(frozen=True)
class Evicted(WorkerEvent):
    """The worker got SIGTERM. A scheduler may have sent it to the whole job, so it goes on until told otherwise."""


@dataclass(frozen=True)
class Aborting(WorkerEvent):
    """The abort of the worker's last communicator is taking long (`pending`), or has returned after all."""

    pending: bool


@dataclass(frozen=True)
class DataWait(WorkerEvent):
    location: str
    seconds: float
    trouble: str = ""  # why the last try failed


@dataclass(frozen=True)
class ShardDamaged(WorkerEvent):
    """A file of the cache is damaged or gone. The worker fetches it again, or else waits for the supervisor."""

    location: str
    problem: str
    is_fetched: bool


@dataclass(frozen=True)
class DataInDoubt(WorkerEvent):
    """A new worker cannot tell that its task's data is what the command began with."""

    node: str
    cause: str


@dataclass(frozen=True)
class DataLost(WorkerEvent):
    message: str


@dataclass(frozen=True)
class GroupEvent(WorkerEvent):
    generation: int


@dataclass(frozen=True)
class Joined(GroupEvent):
    """The leader sends this once every member holds the state."""

    step: int
    origin: str = "memory"  # or snapshot, checkpoint or start
    damaged: dict[int, str] = field(default_factory=dict)  # checkpoints that were passed over
    fingerprint: dict[str, str] = field(default_factory=dict)
    transport: str = ""  # such as `gloo` or `nccl: NET/IB, P2P`; empty for a group of one


@dataclass(frozen=True)
class ReferenceScored(GroupEvent):
    """The starting model has scored `done` of the `total` batches that must be scored before the next step."""

    done: int
    total: int


@dataclass(frozen=True)
class GroupBroken(GroupEvent):
    """A collective failed, or its result had a wrong checksum. This accuses nobody."""

    error: str


@dataclass(frozen=True)
class StepDone(GroupEvent):
    record: StepRecord
    paces: tuple[float, ...] = ()  # seconds a sequence, by rank; 0 for a rank with nothing to do
    entries: tuple[Entry, ...] = ()
    remarks: tuple[str, ...] = ()
    layers: dict[str, dict[str, float | None]] = field(default_factory=dict)


@dataclass(frozen=True)
class Found(GroupEvent):
    """The guard has found something. The group has stopped, and its members wait for a new one."""

    lineage: int
    finding: Finding


@dataclass(frozen=True)
class Unaudited(GroupEvent):
    """The ledger of unaudited work. The leader sends it when a group forms, and whenever it changes."""

    trusted_step: int  # all the work up to it has passed an audit
    debts: dict[str, int] = field(default_factory=dict)  # by device, the step after which its unaudited work begins
    absent: tuple[str, ...] = ()  # those of them that are not in the group
    at_end: bool = False  # the last step is done, and the group waits for a new one that can settle the debts


@dataclass(frozen=True)
class OutOfMemory(GroupEvent):
    """An allocation failed. The worker has left the group, and waits for a new one."""

    step: int
    error: str


@dataclass(frozen=True)
class FindingRecorded(Event):
    """A finding's change of settings, if it has one, is now in the run's history."""

    finding: Finding
    saved_step: int  # of the newest checkpoint that still holds


@dataclass(frozen=True)
class Validated(GroupEvent):
    step: int
    loss: float | None
    by_source: dict[str, float | None] = field(default_factory=dict)
    lineage: int = 1
    basis: str = ""  # names the tokens that were read
    on_sample: dict[str, Any] | None = None  # `loss`, `sources` and `basis` of the part that earlier steps read
    metrics: dict[str, float | None] = field(default_factory=dict)  # the task's own, over all the samples read

    def line(self) -> dict[str, Any]:
        """Return this result as a line of `validation.jsonl`."""
        line = {"step": self.step, "lineage": self.lineage, "loss": self.loss, "sources": self.by_source}
        return line | {key: value for key in ("basis", "on_sample", "metrics") if (value := getattr(self, key))}


@dataclass(frozen=True)
class Evaluated(GroupEvent):
    """An evaluation is over, and every worker has lived through it."""

    step: int
    lineage: int = 1
    seconds: float = 0.0
    scores: dict[str, Any] = field(default_factory=dict)
    answers: tuple[tuple[str, str], ...] = ()  # pairs of a prompt and its answer
    failed: bool = False  # some part of it failed


@dataclass(frozen=True)
class EvalFailed(WorkerEvent):
    step: int
    error: str


@dataclass(frozen=True)
class Staged(WorkerEvent):
    """A sealed checkpoint waits in the worker's staging folder."""

    step: int
    lineage: int
    safe_step: int = 0  # the run may yet have to go back as far as this
    handed_back: bool = False  # a spare has evaluated it and staged it again


@dataclass(frozen=True)
class Saved(Event):
    step: int


@dataclass(frozen=True)
class SaveFailed(WorkerEvent):
    step: int
    error: str


@dataclass(frozen=True)
class Finished(GroupEvent):
    step: int
    weights_sha256: str


@dataclass(frozen=True)
class Stopped(GroupEvent):
    step: int


@dataclass(frozen=True)
class Fatal(GroupEvent):
    """The worker has met an error that any other worker would meet too."""

    message: str
