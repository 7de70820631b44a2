"""All that the policy knows. `decide` changes only its own copy, whose entries are frozen and so can be shared."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from nightrun.runtime.messages.actions import Action, End, Entry, NodeTrust
from nightrun.runtime.messages.reports import LinkResult, Phase
from nightrun.runtime.messages.scripts import Halt, RankStatus, ScriptEnded
from nightrun.runtime.policy.floors import ON_CPUS, ON_GPUS, Floors

_Entry = TypeVar("_Entry")
Pair = tuple[str, str]
OutageKind = Literal["silence", "quiet", "probes", "links"]

LARGE = 64  # workers, beyond which looking at all of them after each one's report would take the whole core


@dataclass(frozen=True)
class Rules:
    """What the run's config tells the policy."""

    workers: int
    max_restarts: int = 10
    reprobe_seconds: float = 30.0
    spare_evaluates_every: int | None = None  # checkpoints whose step is a multiple of this
    runs_script: bool = False  # a script keeps its own state, and needs all `workers`
    hang_seconds: float | None = None  # for a script, in place of the learnt deadlines
    nodes_move: bool = False  # a node that is started again gets another machine
    on_gpus: bool = False
    is_sharded: bool = False
    slowest_pass: float | None = None  # seconds that a microbatch takes at most, going by the model's size


@dataclass(frozen=True)
class Cordon:
    """Keeps the run off a node."""

    reason: str
    retry_at: float | None  # None: set by a person, and only a person lifts it
    network: bool = False  # its links must pass too
    provisional: bool = False  # the fault may be the process's, so the scheduler is not told


@dataclass(frozen=True)
class Doubt:
    """A node has not passed its probes, and it is not yet clear that the fault is its own."""

    since: float
    tries: int
    has_failed: bool  # otherwise they ran out of time
    is_own: bool  # a probe failed that depends on this node's hardware alone


@dataclass(frozen=True)
class Loss:
    """A node was lost, and it is not yet clear that it was the only one."""

    at: float
    cause: str
    was_up: bool


@dataclass(frozen=True)
class Node:
    """A machine, a pod or a local process with an agent. It is the unit of blame."""

    slots: int
    status: Literal["down", "starting", "up"] = "down"
    heard_at: float = 0.0
    health: Literal["unchecked", "probing", "linking", "passed", "failed"] = "unchecked"
    findings: tuple[str, ...] = ()  # of its last probe
    probes: int = 0
    devices: tuple[str, ...] = ()
    cordon: Cordon | None = None
    cordons: int = 0  # sets the back-off
    strikes: tuple[float, ...] = ()  # when it was blamed
    false_starts: int = 0  # of its agent or its workers, since a worker was last ready
    spawn_at: float = 0.0
    retried_at: float | None = None  # when it was last started under a cordon
    standing: NodeTrust = field(default_factory=NodeTrust)
    in_trouble: bool = False  # it has been distrusted for its present cordon or failed probe
    accused_at: float | None = None  # when it last computed wrong numbers
    convicted_at: float | None = None  # when it last did so repeatedly, and its processes were replaced
    queued: str | None = None  # why its scheduler has not started it yet
    probe_ordered_at: float = 0.0
    probed_at: float = 0.0
    doubt: Doubt | None = None
    loss: Loss | None = None

    def is_due_for_retry(self, clock: float) -> bool:
        return bool(self.cordon and self.cordon.retry_at is not None and self.cordon.retry_at <= clock)


@dataclass(frozen=True)
class Worker:
    """A process in a slot of a node: a member of the group, or a spare."""

    node: str
    slot: int
    status: Literal["starting", "ready", "dying"] = "starting"
    pid: int | None = None
    has_state: bool = False
    member_since: int = 0  # a generation
    leave_at: float | None = None  # to be replaced from then on, once that costs no state
    step: int = 0
    phase: Phase = Phase.START
    moves: int = 0
    moved_at: float = 0.0
    polls: int = 0
    alive_at: float = 0.0
    frozen: bool = False
    frozen_at: float = 0.0
    idle_seconds: float = 0.0
    aborting_at: float | None = None  # when it reported an abort that has not returned
    share: float = 1.0
    slow_since: float | None = None
    slow_steps: int = 0
    usual_steps: int = 0  # in a row, since its last slow one
    machine: str = ""  # this and the next are known of a script's workers only
    device: str | None = None


@dataclass(frozen=True)
class Group:
    """The workers that were last ordered to train together."""

    generation: int = 0
    members: tuple[str, ...] = ()
    shares: tuple[float, ...] = ()
    formed_at: float = 0.0
    joined_generation: int = 0  # the newest that has formed
    origin: str = "start"  # where that group got its state
    stepped_generation: int = 0  # the newest that has done a step
    is_urgent: bool = True  # the group before it did not get to end its step
    halted_at: float | None = None  # it cannot go on, though its members live
    broken_at: float | None = None
    error: str = ""


@dataclass(frozen=True)
class Rank:
    """One process of a script."""

    pid: int | None = None
    vitals: RankStatus = field(default_factory=RankStatus)
    busy_at: float = 0.0
    frozen_at: float = 0.0
    end: ScriptEnded | None = None


@dataclass(frozen=True)
class Attempt:
    """One launch of a script, on the group's members."""

    ranks: dict[str, Rank] = field(default_factory=dict)
    after_step: int = 0
    place_to_beat: int = 0  # where the one before ended
    longest_silence: float = 0.0  # that any attempt has come back from
    moved_at: float = 0.0  # this and the next are the latest of any rank
    sign_at: float = 0.0
    begun: bool = False  # its start-up is over
    halted: Halt | None = None
    explained: bool = False  # why it was halted is on record
    over: bool = False


@dataclass(frozen=True)
class Link:
    """The probe of one pair of nodes. It has a name once it has been ordered."""

    name: str = ""
    tries: int = 0  # earlier ones, which lengthen its deadline
    unanswered: int = 0
    due_at: float = 0.0
    answers: Mapping[str, LinkResult] = field(default_factory=dict)  # by node
    result: Literal["passed", "bad", "unknown", "skipped", "void"] | None = None


@dataclass(frozen=True)
class LinkRound:
    """Link probes whose results are judged together."""

    pairs: Mapping[Pair, Link]
    begins_at: float
    step: int  # the last on record when the trouble was seen
    suspects: Mapping[str, Pair] = field(default_factory=dict)  # of an earlier round, each with the pair that tests it
    confirmations: int = 0  # rounds that have tested them, with this one

    def with_result(self, result: str) -> list[Pair]:
        return [pair for pair, link in self.pairs.items() if link.result == result]


@dataclass(frozen=True)
class Outage:
    """A fault that much of the cluster shows at once."""

    since: float
    seen_at: float
    patience: float  # seconds for which the policy waits


@dataclass(frozen=True)
class Incident:
    """A logbook entry that is held until its cost is known."""

    entry: Entry
    seen_at: float
    open: bool = False
    last_step: int = 0
    last_step_at: float = 0.0
    generation: int = 0
    follows_up: bool = False  # on an entry that could wait no longer, and went without its cost


@dataclass(frozen=True)
class Crash:
    """A death that is kept to see whether it repeats."""

    node: str
    step: int
    signature: str
    gpu: int | None = None  # the slot, if a GPU kernel failed
    at: float = 0.0


@dataclass(frozen=True)
class Awaited:
    """A device that left the group while it owed an audit."""

    since: int  # the step after which its unaudited work begins
    seen_at: float


@dataclass(frozen=True)
class Trust:
    """What the policy knows of the workers' ledger of unaudited work."""

    trusted_step: int = 0
    vouched_step: int = 0  # what `trusted_step` was when the settings last changed
    debtors: frozenset[str] = frozenset()  # devices
    awaited: Mapping[str, Awaited] = field(default_factory=dict)
    untold: frozenset[str] = frozenset()  # nodes that were distrusted after the present group was ordered
    ended_at: float | None = None  # when the last step was done, with debts left


@dataclass(frozen=True)
class Shortage:
    """Memory has run out at a step that the run has not got past."""

    step: int
    old: frozenset[str]  # workers that do not count as fresh processes
    retried: frozenset[str] = frozenset()
    replaced: int = 0


@dataclass(frozen=True)
class Ending:
    state: Literal["stopped", "failed"]
    reason: str


@dataclass
class State:
    """Everything that the policy knows of a run."""

    rules: Rules
    nodes: dict[str, Node]
    clock: float = 0.0  # seconds that the supervisor has been awake, over all its lives
    workers: dict[str, Worker] = field(default_factory=dict)
    spawned: int = 0
    group: Group = Group()
    attempt: Attempt = field(default_factory=Attempt)
    link_rounds: Mapping[str | None, LinkRound] = field(default_factory=dict)  # by the cordoned node that it tests
    links_probed: int = 0
    durations: dict[Phase, tuple[float, ...]] = field(default_factory=dict)
    joins: tuple[float, ...] = ()  # seconds that the latest groups took to form
    outages: Mapping[OutageKind, Outage] = field(default_factory=dict)
    step: int = 0  # the last on record
    step_at: float = 0.0
    high_water: int = 0
    reference: tuple[int, int] = (0, 0)  # batches that the starting model has scored, and must have scored
    reference_high_water: int = 0
    saved_step: int = 0
    saved_at: float = 0.0
    saves_failing: bool = False
    evals_failing: bool = False
    eval_deaths: frozenset[str] = frozenset()  # groups and spares that lost a worker to evaluation, since one was done
    data_wait_step: int | None = None  # the last after which a wait for storage was logged
    referee_until: int | None = None  # a step up to which the group needs one more member
    suspects: tuple[int, Mapping[str, str]] | None = None  # a step, and the digests that nodes had of its weights
    trust: Trust = Trust()
    shortage: Shortage | None = None
    too_few: int = 0  # the size of a sharded group that ran out of memory while more nodes were on their way
    stalls: int = 0  # groups that failed with every member alive, since the last step or outage of the links
    failures: int = 0  # since the last new step
    failure_counted_at: float | None = None
    crashes: tuple[Crash, ...] = ()  # at steps that the run has not got past, and every GPU kernel's
    incidents: tuple[Incident, ...] = ()
    ending: Ending | None = None
    ended: bool = False

    @property
    def evaluates(self) -> bool:
        return len(self.eval_deaths) < 2

    @property
    def floors(self) -> Floors:
        return ON_GPUS if self.rules.on_gpus else ON_CPUS

    @property
    def is_regrouping(self) -> bool:
        """Whether the group has broken, or has yet to form or to do its first step."""
        group = self.group
        return group.stepped_generation < group.generation or group.broken_at is not None or group.halted_at is not None

    def is_aborting(self, worker: Worker) -> bool:
        """Whether an abort may be holding the worker up. One that has not kept the group from a step does no harm."""
        return worker.aborting_at is not None and worker.aborting_at >= self.step_at

    @property
    def is_large(self) -> bool:
        return self.rules.workers > LARGE


def initial_state(rules: Rules, slots: Mapping[str, int]) -> State:
    return State(rules, {name: Node(count) for name, count in slots.items()})


def changed(entry: _Entry, changes: Mapping[str, Any]) -> _Entry:
    """Do what `dataclasses.replace` does, at a fifth of the cost: this runs for each heartbeat of each worker."""
    new = object.__new__(type(entry))
    vars(new).update(vars(entry), **changes)
    assert len(vars(new)) == len(vars(entry)), "there is no such field"
    return new


class Turn:
    """One decision in the making: a private copy of the state, and the actions so far."""

    def __init__(self, state: State) -> None:
        self.state = changed(state, {"nodes": state.nodes.copy(), "workers": state.workers.copy()})
        self.actions: list[Action] = []
        self.end: End | None = None  # comes after every other action

    def act(self, action: Action) -> None:
        self.actions.append(action)

    def set_node(self, name: str, **changes: Any) -> None:
        self.state.nodes[name] = changed(self.state.nodes[name], changes)

    def set_worker(self, name: str, **changes: Any) -> None:
        self.state.workers[name] = changed(self.state.workers[name], changes)

    def set_group(self, **changes: Any) -> None:
        self.state.group = replace(self.state.group, **changes)

    def set_trust(self, **changes: Any) -> None:
        self.state.trust = replace(self.state.trust, **changes)

    def set_attempt(self, **changes: Any) -> None:
        self.state.attempt = changed(self.state.attempt, changes)

    def set_rank(self, name: str, **changes: Any) -> None:
        ranks = self.state.attempt.ranks.copy()
        ranks[name] = changed(ranks[name], changes)
        self.set_attempt(ranks=ranks)

    def halt(self, order: Halt, *, explained: bool) -> None:
        self.set_attempt(halted=order, explained=explained)
        self.act(order)

    def title(self, name: str) -> str:
        """Name a worker for the logbook."""
        members, worker = self.state.group.members, self.state.workers[name]
        outside = "a spare" if worker.status == "ready" else "a new worker"
        return f"{f'rank {members.index(name)}' if name in members else outside} on {worker.node}"

    def workers_on(self, node: str) -> list[str]:
        return [name for name, worker in self.state.workers.items() if worker.node == node]

    def live_members(self) -> list[str]:
        workers = self.state.workers
        return [name for name in self.state.group.members if name in workers and workers[name].status == "ready"]

    def holders(self) -> list[str]:
        """Return the workers with a live copy of the state. A replaced one has it until the new group forms."""
        return [name for name, worker in self.state.workers.items() if worker.has_state]

    def holds_every_copy(self, node: str) -> bool:
        return {self.state.workers[name].node for name in self.holders()} == {node}

    def usable_nodes(self) -> list[str]:
        return [name for name, node in self.state.nodes.items() if node.cordon is None and node.slots]

    def possible_nodes(self) -> set[str]:
        """Return the nodes that are usable, or may be again without a person's help."""
        nodes = self.state.nodes.items()
        return {name for name, node in nodes if node.slots and (not node.cordon or node.cordon.retry_at is not None)}

    def has_room(self, without: str | None = None) -> bool:
        """Whether the usable nodes can carry the run. A script cannot shrink."""
        slots = sum(self.state.nodes[name].slots for name in self.usable_nodes() if name != without)
        return slots >= (self.state.rules.workers if self.state.rules.runs_script else 1)

    def is_last_node(self, name: str) -> bool:
        """Whether the run cannot do without this node."""
        node = self.state.nodes[name]
        return node.cordon is None and node.slots > 0 and not self.has_room(without=name)
