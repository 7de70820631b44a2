"""The supervisor's loop: hear, decide, act."""

import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, Protocol

from nightrun.cluster.backends import Backend, Scheduler, scheduler_for
from nightrun.cluster.topology import plan_nodes
from nightrun.config import Config, chosen
from nightrun.errors import RunFailed
from nightrun.events import actions, reports
from nightrun.events.wire import CourseUpdate, Output, Rendezvous, Welcome
from nightrun.guard.out_of_memory import smaller_microbatch
from nightrun.policy import Rules, State, decide, initial_state
from nightrun.policy.decide import is_heard
from nightrun.policy.incidents import release_entries
from nightrun.policy.memory import Memory, recall
from nightrun.policy.progress import is_news
from nightrun.policy.state import Turn
from nightrun.rundir import RunDir, Status
from nightrun.rundir.held_folder import HeldFolder
from nightrun.rundir.layout import RunRecord
from nightrun.rundir.requests import take_requests
from nightrun.supervisor.keeper import Keeper
from nightrun.supervisor.memory_file import read_memory
from nightrun.supervisor.recorder import Recorder
from nightrun.supervisor.repairs import Remake, Repairs
from nightrun.supervisor.signals import StopSignals, stop_signals
from nightrun.supervisor.switchboard import Switchboard
from nightrun.supervisor.uploader import Uploader

TICK_SECONDS = 0.1
_STATUS_SECONDS = 0.25


class Watcher(Protocol):
    """Told of the run as it goes. It must not block."""

    def status(self, status: Status) -> None: ...

    def entry(self, line: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class Assignment:
    run: RunDir
    record: RunRecord
    config: Config  # resolved
    entry: str  # `module:function`, run in each worker
    job: dict[str, Any]
    fresh_budget: bool  # a person has started a run again that had given up
    uploader: Uploader | None = None
    scheduler: Scheduler | None = None  # the command's, if it has one
    libraries: tuple[str, ...] = ()  # imported with the entry's module, before any worker is forked
    remake: Remake | None = None  # makes a damaged entry of the token cache again


def policy_state(config: Config, memory: Memory, *, step: int = 0, saved_step: int = 0) -> State:
    cluster = config.cluster
    on_spare = (int(config.eval.every.value) if config.eval.every else 1) if config.eval.on_spare else None
    rules = Rules(chosen(cluster.workers), cluster.max_restarts, cluster.reprobe_after.value, on_spare)
    rules = replace(rules, nodes_move=cluster.backend == "kubernetes")
    state = initial_state(rules, {node.name: node.slots for node in plan_nodes(config)})
    return recall(state, memory, step=step, saved_step=saved_step)


def supervise(assignment: Assignment, watcher: Watcher, kind: "type[Supervisor] | None" = None) -> Status:
    """Runs to the end, and returns the last status once no worker is left. The caller holds the run's lock."""
    run, config, kind = assignment.run, assignment.config, kind or Supervisor
    scheduler = assignment.scheduler or scheduler_for(config.cluster, run.path)
    preload = [assignment.entry.partition(":")[0], *assignment.libraries]
    with ExitStack() as stack:
        signals = stack.enter_context(stop_signals())
        recorder = stack.enter_context(closing(kind.new_recorder(run, assignment.record, watcher.entry)))
        keeper = stack.enter_context(closing(kind.new_keeper(run, config.checkpoint)))
        with (
            closing(Switchboard(config.cluster.address)) as switchboard,
            closing(scheduler.backend(plan_nodes(config), preload, run.logs)) as backend,
        ):
            supervisor = kind(assignment, recorder, keeper, switchboard, backend, watcher)
            with closing(supervisor.repairs), closing(HeldFolder(run)) as folder:
                end = supervisor.run(signals, folder)
        supervisor.take_repairs()
        recorder.keep_memory(supervisor.state)
        return recorder.publish(supervisor.state, end.state, end.reason)


class Supervisor:
    new_recorder: type[Recorder] = Recorder
    new_keeper: type[Keeper] = Keeper

    def __init__(
        self,
        assignment: Assignment,
        recorder: Recorder,
        keeper: Keeper,
        switchboard: Switchboard,
        backend: Backend,
        watcher: Watcher,
    ) -> None:
        self._assignment, self._recorder, self._keeper = assignment, recorder, keeper
        self._switchboard, self._backend, self._watcher = switchboard, backend, watcher
        self._devices = {node.name: node.devices for node in plan_nodes(assignment.config)}
        self._end: actions.End | None = None
        self._status_at = 0.0
        self._cordoned: set[str] = set()  # as the backend knows them
        memory = read_memory(assignment.run, lambda entry: recorder.log(replace(entry, step=recorder.tally.step)))
        if assignment.fresh_budget:
            memory = replace(memory, failures=0, crashes=())
        course, tally = assignment.record.course, recorder.tally
        voided = (each.step for each in course.amendments[tally.lineage :] if each.kind != "redo")
        step, saved_step = min([tally.step, *voided]), keeper.saved_step(course)
        self.state = policy_state(assignment.config, memory, step=step, saved_step=saved_step)
        self.repairs = Repairs(assignment.run, assignment.remake)

    def run(self, signals: StopSignals, folder: HeldFolder) -> actions.End:
        ticked_at = time.monotonic()
        self._tick(0.0)
        while self._end is None:
            for node, message in self._switchboard.receive(max(0.0, ticked_at + TICK_SECONDS - time.monotonic())):
                self._hear(node, message)
            if self.state.ending is None and (notice := self._backend.notice() or signals.reason):
                self._decide(reports.StopRequested(notice))
            if signals.insistent and self._end is None:
                self._abandon()
            if (now := time.monotonic()) >= ticked_at + TICK_SECONDS:
                if not self._assignment.record.is_watched:  # a script saves where it likes
                    folder.check()
                self._tick(now - ticked_at)
                ticked_at = now
            if now >= self._status_at and self._end is None:
                self._status_at = now + _STATUS_SECONDS
                self._watcher.status(self._recorder.publish(self.state))
        self._pass_on_cordons()
        return self._end

    def _pass_on_cordons(self) -> None:
        cordons = {name: node.cordon for name, node in self.state.nodes.items() if node.cordon and node.slots}
        for name in sorted(cordons.keys() - self._cordoned):
            self._backend.cordon(name, cordons[name].reason)
        for name in sorted(self._cordoned - cordons.keys()):
            self._backend.uncordon(name)
        self._cordoned = set(cordons)

    def _abandon(self) -> None:
        turn = Turn(self.state)
        release_entries(turn, ending="the run was stopped")
        self.state = turn.state
        for action in (*turn.actions, actions.End("stopped", reason="it got a second Ctrl-C and did not wait to save")):
            self._act(action)

    def _tick(self, seconds: float) -> None:
        for event in (*self._backend.failures(), *self._backend.news()):
            self._decide(event)
        for node, verb in take_requests(self._assignment.run):
            self._decide(reports.NodeRequest(node, verb))
            self._status_at = 0.0
        for entry in self._assignment.uploader.news() if self._assignment.uploader else ():
            self._recorder.log(entry)
        self.take_repairs()
        self._decide(reports.Tick(seconds))
        self._admit_members()
        self._pass_on_cordons()
        self._recorder.keep_memory(self.state)

    def take_repairs(self) -> None:
        self.repairs.mend_record(lambda: self._recorder.update_record(self._recorder.record))
        for news in self.repairs.news(self.state.step):
            if isinstance(news, actions.Entry):
                self._recorder.log(news)
            else:
                self._decide(news)

    def _hear(self, node: str, message: object) -> None:
        match message:
            case Rendezvous():
                self._switchboard.send(message)
            case Output(worker, text) if worker in self.state.workers:
                self._recorder.output(worker, text)
            case reports.NodeEvent() | reports.WorkerEvent() if is_heard(self.state, message):
                self._record(message)
                self._decide(message)

    def _record(self, event: reports.Event) -> None:
        recorder = self._recorder
        match event:
            case reports.NodeUp(node):
                config = self._assignment.config.model_dump(mode="json")
                welcome = Welcome(self._assignment.entry, config, self._assignment.job, self._devices[node])
                self._switchboard.send(welcome, [node])
                self._switchboard.send(CourseUpdate(recorder.record.course), [node])
            case reports.StepDone() if is_news(self.state, event):
                recorder.step(event, first_time=event.record.step > self.state.high_water)
            case reports.Found() if event.lineage == recorder.record.course.lineage:
                self._intervene(event.finding)
            case reports.ShardDamaged():
                recorder.waits_for_shard(event.location)
                self.repairs.take_bad_shard(event.location, event.problem, is_fetched=event.is_fetched)
            case reports.Validated():
                recorder.validated(event)
            case reports.Evaluated():
                recorder.evaluated(event)
            case reports.Joined() if event.generation > self.state.group.joined_generation:
                self._keeper.set_aside(list(event.damaged))
                recorder.joined(event)
            case reports.Staged():
                if outcome := self._keeper.commit(event, recorder.record.course):
                    self._decide(outcome)
                if isinstance(outcome, reports.Saved) and (uploader := self._assignment.uploader):
                    uploader.offer(self._keeper.store.at(event.step), recorder.record, event.safe_step)
            case reports.Finished():
                recorder.weights_sha256 = event.weights_sha256

    def _intervene(self, finding: reports.Finding) -> None:
        """The course is on record before anyone follows it."""
        record = self._recorder.record
        if finding.amendment:
            record = replace(record, course=record.course.amended(finding.amendment))
            self._recorder.update_record(record)
            self._switchboard.send(CourseUpdate(record.course))
        self._decide(reports.Intervened(finding, self._keeper.saved_step(record.course)))

    def _shrink_microbatch(self) -> None:
        step = self.state.step
        try:
            self._intervene(smaller_microbatch(step, self._recorder.record.course.settings_after(step).microbatch_size))
        except RunFailed as error:
            self._decide(reports.Hopeless(str(error)))

    def _decide(self, event: reports.Event) -> None:
        self.state, decided = decide(self.state, event)
        for action in decided:
            self._act(action)
        if actions.ShrinkMicrobatch() in decided:  # last, as it leads to a decision of its own
            self._shrink_microbatch()
        if decided or isinstance(event, reports.Ready | reports.Probed):
            self._status_at = 0.0
            self._recorder.keep_memory(self.state)

    def _admit_members(self) -> None:
        workers = self.state.workers
        self._keeper.admit({name for name, worker in workers.items() if worker.status == "ready"})

    def _act(self, action: actions.Action) -> None:
        send, workers = self._switchboard.send, self.state.workers
        match action:
            case actions.StartNode(node):
                if self.state.nodes[node].cordon and node not in self._cordoned:
                    self._pass_on_cordons()  # any later, and the backend would lay it on the new machine
                self._backend.start(node, self._switchboard.address, self._switchboard.invite(node))
            case actions.StopNode(node):
                self._switchboard.hang_up(node)
                self._backend.stop(node)
            case actions.Probe(node) | actions.Spawn(node):
                send(action, [node])
            case actions.ProbeLink(nodes=nodes):
                send(action, nodes)
            case actions.Kill(worker) | actions.Evaluate(worker) if worker in workers:
                send(action, [workers[worker].node])
            case actions.Regroup(members):
                self._admit_members()
                send(action, {workers[member].node for member in members if member in workers})
            case actions.Stop():
                send(action)
            case actions.Log(entry, seconds_ago):
                self._recorder.log(entry, seconds_ago)
            case actions.End():
                self._end = action
