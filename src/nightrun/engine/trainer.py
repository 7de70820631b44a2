"""The training loop of one worker in one group, and the ways in which it ends."""

import json
import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace

import xxhash

from nightrun.config import SettledConfig
from nightrun.engine import metrics, numerics
from nightrun.engine.digests import as_text
from nightrun.engine.evaluation.evaluator import EvaluatedModel, Evaluator
from nightrun.engine.evaluation.validation import Validation
from nightrun.engine.guard import remedies
from nightrun.engine.guard.auditor import Auditor
from nightrun.engine.guard.group_ledger import GroupLedger
from nightrun.engine.guard.guard import Guard, Verdict
from nightrun.engine.interruption import Interruption, StopWanted
from nightrun.engine.metrics import peak_memory
from nightrun.engine.optim.schedule import learning_rate
from nightrun.engine.optim.update import update
from nightrun.engine.pace import PaceClock
from nightrun.engine.passes import Passes
from nightrun.engine.recovery.required_checkpoints import BackupCopy, RequiredCheckpoints
from nightrun.engine.recovery.state_manager import StateManager
from nightrun.engine.reference import ReferenceScorer
from nightrun.engine.step import StepResult, StepRunner
from nightrun.engine.storage_wait import give_up_after_saving
from nightrun.engine.task import Task
from nightrun.engine.tasks.after_step import AfterStep
from nightrun.errors import ImpureTask, RunFailed, TaskError
from nightrun.runtime.collectives import Group
from nightrun.runtime.control_client import ControlClient
from nightrun.runtime.faults.injector import FaultInjector
from nightrun.runtime.messages import reports
from nightrun.runtime.messages.actions import Regroup
from nightrun.runtime.messages.reports import Phase, StepDone, finite_or_none
from nightrun.store.checkpoints.folders import CheckpointStore
from nightrun.store.history import Settings


@dataclass
class WorkerContext:
    """What a worker keeps from group to group."""

    config: SettledConfig
    task: Task
    replay_until: int | None
    control: ControlClient
    state_manager: StateManager
    store: CheckpointStore
    injector: FaultInjector
    clock: PaceClock
    evaluator: Evaluator
    after_step: AfterStep
    peak_flops: float
    reports: deque[StepDone] = field(default_factory=lambda: deque(maxlen=4096))  # resent if the leader dies
    out_of_memory_at: int | None = None  # the last step at which an allocation failed
    backups: list[BackupCopy] = field(default_factory=list)
    after_step_error: TaskError | None = None
    task_of_spare: Task | None = None  # another instance, for evaluating checkpoints


class Trainer:
    """The training loop. One is made for each group: it syncs the state, then steps until the group or the run ends."""

    def __init__(self, context: WorkerContext, order: Regroup, group: Group) -> None:
        self._context, self._order, self._group = context, order, group
        self._control, self._state, self._history = (
            context.control,
            context.state_manager.state,
            context.control.history,
        )
        self._signature = (context.control.placement.name, order.generation)
        self._last_step = context.replay_until or self._history.latest.total_steps
        self._fingerprint = numerics.fingerprint(context.config, group.device)
        mine = xxhash.xxh32_intdigest(json.dumps(self._fingerprint).encode())
        rows = group.gather([mine, numerics.machine(group.device)])
        self._fingerprints, machines = [row[0] for row in rows], [row[1] for row in rows]
        feed = context.task.make_feed(self._history)
        self._passes = Passes(context.task, context.control, group, feed, context.injector)
        self._ledger = GroupLedger(context.control, group, order, machines, context.state_manager)
        self._auditor = Auditor(self._passes, order, self._fingerprints, self._ledger)
        self._guard = Guard(self._passes, self._auditor)
        self._evaluates = order.evaluates and context.replay_until is None
        self._schedule = context.evaluator.agree_on_schedule(self._passes)
        flops = (context.task.flops_per_sample() or 0) * feed.batch_size
        self._seconds_at_peak = flops / (group.size * context.peak_flops)  # of a step
        self._sync = context.state_manager.sync_state(group, order)
        self._leads = self._sync.leader == group.rank
        self._required_checkpoints = RequiredCheckpoints(
            self._passes, order, self._sync.leader, context.state_manager, context.backups
        )
        self._step_runner = StepRunner(self._passes, order.shares, context.clock, self._state)

    def run(self) -> None:
        """Train until the run finishes or stops, or the group must be formed again."""
        try:
            if not self._begin():
                return
            if self._order.stop:
                self._stop()
            elif self._train():
                self._finish()
        except StopWanted:
            self._stop()
        except Interruption as interruption:
            print(interruption)
            if self._leads:
                self._control.send(reports.Found(*self._signature, self._history.lineage, interruption.finding))

    def _train(self) -> bool:
        """Take steps until the run or the group ends. Return whether the run's last step is done."""
        state, guard = self._state, self._guard
        while state.step < self._last_step:
            began = time.monotonic()
            self._give_up_if_decided()
            settings = self._history.settings_after(state.step)
            verdict = guard.before_step(state, settings)
            result = self._step_runner.gradients(state, settings, saves=self._will_save())
            guard.judge(state, result, settings, verdict)
            report = self._apply(result, settings, verdict, began)
            stop, pause, saves = result.table.stops.any(), result.table.pauses.any(), result.table.saves.any()
            del result
            self._observe(report, settings, group_ends=bool(pause), saves=bool(saves))
            if state.step < self._last_step and (stop or pause):
                if stop:
                    self._stop()
                return False
        return True

    def _begin(self) -> bool:
        """Tell the supervisor that the group has formed, and finish the audits and saves that the last one left.

        Return whether this group goes on.
        """
        context, state, history, sync = self._context, self._state, self._history, self._sync
        if state.step < (since := context.task.run_context.source_since):
            raise RunFailed(
                f"The run had to go back to step {state.step}, and the steps up to {since} belong to an earlier "
                f"version of the task. Run the same command to go on from there with the present version."
            )
        self._ledger.take_over(state, sync.leader, replays=context.replay_until is not None)
        kept = [each for each in context.reports if each.record.step <= state.step]
        context.reports.clear()
        context.reports.extend(each for each in kept if history.is_on_branch(each.record.step, each.record.lineage))
        print(f"rank {self._group.rank} of {self._group.size} in group {self._order.generation}, at step {state.step}")
        if self._leads:
            spans_machines = context.config.cluster.backend != "local" and len(set(self._order.nodes)) > 1
            transport = self._group.describe_transport(spans_machines=spans_machines)
            self._control.send(
                reports.Joined(*self._signature, state.step, sync.origin, sync.damaged, self._fingerprint, transport)
            )
            for report in context.reports:
                if report.record.step > self._order.reported_step:
                    self._control.send(replace(report, generation=self._order.generation, paces=()))
        if not self._order.stop:  # a stop has little time, so it saves the ledger and leaves the audit to a resume
            self._ledger.redo_if_void(state)
            scorer = ReferenceScorer(self._passes, self._auditor, min(self._fingerprints), self._signature)
            if not scorer.complete(state, max(self._last_step, state.step)):
                if state.is_sharded:  # the next group may lack a shard's worker
                    context.state_manager.after_step(history.settings_after(state.step), group_ends=True)
                return False
            if self._order.audit and state.counters.audited_step < state.step and self._is_guarded():
                self._auditor.audit_between_steps(state)
        if context.state_manager.saves:
            context.state_manager.checkpoint_writer.take_over(self._order, state, sync.origin)
        self._required_checkpoints.write_unfinished_saves()
        if state.step < self._last_step:  # the last group may have broken between validating this step and saving it
            self._required_checkpoints.after_step(context.evaluator.latest, evaluates=True)
        return True

    def _will_save(self) -> bool:
        """Return whether a save is due soon. The leader announces it a step ahead, so the group can audit first."""
        kept, writer = self._context.reports, self._context.state_manager.checkpoint_writer
        is_due = self._leads and writer.is_due_within(2 * kept[-1].record.seconds if kept else 0.0)
        return self._required_checkpoints.is_save_needed() or is_due

    def _is_guarded(self) -> bool:
        return self._history.settings_after(self._state.step).guard

    def _audit_if_needed(self) -> None:
        if self._ledger.has_unaudited_members(self._state):
            self._auditor.audit_between_steps(self._state)

    def _apply(self, result: StepResult, settings: Settings, verdict: Verdict, began: float) -> StepDone:
        """Apply the step. Only this changes the state, and only a sharded state can be left half changed."""
        state, counters, feed = self._state, self._state.counters, self._passes.feed
        lr = learning_rate(settings, state.step + 1)
        measure = (self._leads or state.is_sharded) and (state.step + 1) % metrics.EVERY == 0
        state.copier.wait(self._control)
        peers = None if verdict.audited else self._passes  # in an audit, every replica does all of the update
        changes = update(state, result, settings, lr, measure=measure, peers=peers) if verdict.accept else []
        if not settings.guard:
            counters.audited_step, counters.unaudited = state.step + 1, {}
        elif not (verdict.audited and self._auditor.is_last_of_group(state, result)):
            self._ledger.add_step(state, range(self._group.size) if state.is_sharded else set(result.owners))
        counters.step += 1
        counters.lineage = self._history.lineage
        counters.scales, counters.detector = result.scales, verdict.detector
        counters.skipped_in_a_row = 0 if verdict.accept else counters.skipped_in_a_row + 1
        seconds = time.monotonic() - began
        record = reports.StepRecord(
            step=state.step,
            time=time.time(),
            loss=finite_or_none(result.loss),
            lr=lr,
            grad_norm=finite_or_none(result.grad_norm),
            tokens_per_s=round(feed.batch_size * feed.tokens_per_sample / seconds, 1)
            if feed.tokens_per_sample
            else None,
            seconds=round(seconds, 6),
            workers=self._group.size,
            applied=verdict.accept,
            largest_logit=finite_or_none(round(float(result.table.largest_logits.max()), 3)),
            digest=as_text(counters.digest),
            lineage=counters.lineage,
            mfu=round(self._seconds_at_peak / seconds, 4) if self._seconds_at_peak else None,
            memory=peak_memory(self._group.device),
            samples_per_s=round(feed.batch_size / seconds, 3),
            metrics=result.metrics,
            tries=result.tries,
        )
        norms = {"grad_norm": result.grad_norms, "update_norm": changes} if measure else {}
        layers = {kind: metrics.by_layer(state.weights, values) for kind, values in norms.items()}
        paces = tuple(result.table.paces.tolist())
        return StepDone(*self._signature, record, paces, tuple(verdict.entries), tuple(verdict.remarks), layers)

    def _observe(self, report: StepDone, settings: Settings, *, group_ends: bool, saves: bool) -> None:
        """Report the step, and save and evaluate if that is due. Nothing here changes the state."""
        context, state, every = self._context, self._state, self._schedule.every
        context.reports.append(replace(report, paces=(), layers={}))
        if self._leads:
            self._control.send(report)
        self._ledger.report(state)
        self._call_after_step()
        context.state_manager.after_step(settings, group_ends=group_ends)
        context.evaluator.spending.add_step(report.record.seconds)
        if not (steps_left := self._last_step - state.step):
            return
        due, on_spare = self._evaluates and every is not None and state.step % every == 0, context.config.eval.on_spare
        saves, interval = saves or (due and on_spare), context.config.checkpoint.every
        if saves or (interval.unit == "steps" and state.step % interval.value == 0):
            self._audit_if_needed()  # so that the checkpoint is good on any nodes
        if context.state_manager.saves:
            context.state_manager.checkpoint_writer.save_if_due(state, wanted=saves)
        if due and not on_spare and context.evaluator.is_affordable(self._passes, steps_left):
            with suppress(StopWanted):  # the next step stops the run
                self._evaluate(self._schedule.validation_samples)
        self._required_checkpoints.after_step(context.evaluator.latest, evaluates=due and not on_spare)

    def _call_after_step(self) -> None:
        context = self._context
        if not (self._leads and context.after_step.is_wanted) or context.replay_until or context.after_step_error:
            return
        try:
            context.after_step.call(self._passes, self._state)
        except ImpureTask:
            raise
        except TaskError as error:  # the other ranks have gone on, so the next step ends the run
            context.after_step_error = error
            give_up_after_saving(self._control, error)

    def _evaluate(self, validation_samples: int) -> None:
        state = self._state
        evaluated = EvaluatedModel(
            state.model,
            state.step,
            state.counters.lineage,
            self._signature,
            self._sync.leader,
            state.collective_passes,
            state.forward,
        )
        self._context.evaluator.evaluate(self._passes, evaluated, validation_samples)

    def _save(self, *, final: bool = False) -> None:
        if self._context.state_manager.saves:
            self._context.state_manager.checkpoint_writer.save_and_wait(self._state, final=final)
        self._required_checkpoints.confirm_save(final=final)

    def _stop(self) -> None:
        self._save()
        if self._leads:
            self._control.send(reports.Stopped(*self._signature, self._state.step))

    def _give_up_if_decided(self) -> None:
        remedy = remedies.awaited(self._history, self._state.step)
        if remedy and remedy.kind == "give_up":
            self._save()
            self._group.gather([0])  # nobody reports the end before the save is in
            raise RunFailed(remedies.report(self._history))

    def _finish(self) -> None:
        """Audit, validate and save the final state, and report that the run has finished."""
        state = self._state
        if self._context.replay_until is None:
            self._audit_if_needed()
            if state.counters.unaudited:
                self._ledger.report(state, at_end=True)
                return
        self._control.heartbeat.enter(Phase.EVAL)
        sha256 = state.weights_sha256()
        if self._context.replay_until is None:
            self._verify_final_state(sha256)
            self._save(final=True)
        if self._evaluates and self._context.evaluator.has_suite:
            self._evaluate(validation_samples=0)
            self._required_checkpoints.confirm_save(final=True)
        if self._context.after_step_error:
            self._control.send(reports.Stopped(*self._signature, state.step))
        elif self._leads:
            self._control.send(reports.Finished(*self._signature, state.step, sha256))

    def _verify_final_state(self, sha256: str) -> None:
        state = self._state
        self._guard.at_end(state, self._history.settings_after(state.step))
        self._control.heartbeat.enter(Phase.REDUCE)
        digests = [row[0] for row in self._group.gather([int(sha256[:15], 16)])]
        if len(set(zip(self._fingerprints, digests, strict=True))) > len(set(self._fingerprints)):
            raise RunFailed(
                f"The workers' weights differ at step {state.step}, so the result cannot be trusted. "
                "Train again with `guard.enabled: true`, which finds the node and repairs the run."
            )
        loss = self._validate()
        if state.counters.skipped_in_a_row > 1 or (loss is not None and not math.isfinite(loss)):
            raise RunFailed("The model's loss is not finite at the last step. Lower `optimizer.lr`.")

    def _validate(self) -> float | None:
        validation = Validation(self._passes.feed, self._state.step, sample=self._schedule.validation_samples)
        if not validation.batches:
            return None
        rows = self._passes.losses(self._state, validation.batches, yields_to_stop=True)
        if self._leads:
            self._control.send(validation.report(self._signature, self._state.counters.lineage, rows))
        return validation.losses(rows)[0]
