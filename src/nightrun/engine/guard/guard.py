"""The guard in the loop: it asks the detector, has the auditor rule out hardware, and proposes remedies."""

from dataclasses import dataclass, field
from typing import NoReturn

from nightrun.engine.feed import spread
from nightrun.engine.guard import remedies
from nightrun.engine.guard.auditor import Auditor
from nightrun.engine.guard.batch_inspector import BatchInspector
from nightrun.engine.guard.detector import Detector, Divergence, HarmContext, Point, Reading, reference_count_for
from nightrun.engine.interruption import Interruption
from nightrun.engine.optim.schedule import rate_before_decay
from nightrun.engine.passes import Passes
from nightrun.engine.state import TrainState
from nightrun.engine.step import StepResult
from nightrun.errors import RunFailed
from nightrun.runtime.messages.actions import Entry
from nightrun.runtime.messages.reports import Finding
from nightrun.store.history import Settings, SettingsChange

_MOST_SKIPPED_UNGUARDED = 20


@dataclass
class Verdict:
    """What a step adds to the state. Nothing is changed until the step ends, as a new group may cut it short."""

    detector: Detector
    accept: bool = True
    audited: bool = False
    entries: list[Entry] = field(default_factory=list)  # for the logbook
    remarks: list[str] = field(default_factory=list)  # observations that led to no action


class Guard:
    """Judges each step, and interrupts the group when the loss has diverged."""

    def __init__(self, passes: Passes, auditor: Auditor) -> None:
        self._passes, self._auditor = passes, auditor
        self._feed, self._history = passes.feed, passes.feed.history
        self._reference_count = reference_count_for(passes.feed.count_per_step, passes.feed.least_reference_count)
        self._chance_loss = passes.task.chance_loss()

    def before_step(self, state: TrainState, settings: Settings) -> Verdict:
        if not settings.guard:
            if state.counters.skipped_in_a_row >= _MOST_SKIPPED_UNGUARDED:
                raise RunFailed(
                    f"{state.counters.skipped_in_a_row} steps in a row had a loss or a gradient that was not finite. "
                    "Lower `optimizer.lr`, or set `guard.enabled: true`."
                )
            return Verdict(self._fresh_detector(state))
        if (remedy := remedies.awaited(self._history, state.step)) and remedy.kind == "rollback":
            self._review(state, remedy)
        if state.step == 0 or remedies.starts_afresh(self._history, state.step):
            return Verdict(self._fresh_detector(state))
        before = state.counters.detector
        verdict = Verdict(self._examine(state, last=False))
        if (episode := before.episode) and not verdict.detector.episode:
            verdict.remarks.append(
                f"the loss was unusual from step {episode.onset} (up to {before.shown(episode.worst)}), "
                "with no lasting harm"
            )
        return verdict

    def judge(self, state: TrainState, result: StepResult, settings: Settings, verdict: Verdict) -> None:
        step = state.step + 1
        verdict.audited = self._auditor.check_step(state, result, settings)
        dropped = remedies.was_dropped(self._history, step)
        reading = verdict.detector.read(result.loss, result.grad_norm)
        if settings.guard:
            first_sign = reading is not Reading.NORMAL and verdict.detector.is_calm
            if first_sign or reading in (Reading.EXTREME, Reading.NOT_FINITE) or result.disputed:
                self._auditor.confirm(state, result)
            verdict.detector = verdict.detector.after(Point(step, result.loss, result.grad_norm), reading)
        verdict.accept = not (reading.is_skipped or dropped)
        if reading.is_skipped and not dropped and not state.counters.skipped_in_a_row:
            evidence = self._feed.describe(self._history.batch_of(step), 1)
            if settings.guard:
                evidence = ("computing it again gave the same bits, so it is not the hardware", *evidence)
            cause = f"the loss ({result.loss:.4g}) was {reading.value}"
            verdict.entries.append(Entry(step, "skipped_step", None, cause, "did not apply the step", None, evidence))

    def at_end(self, state: TrainState, settings: Settings) -> None:
        """Test the last update for harm, as there is no later step to show it."""
        if settings.guard:
            self._auditor.at_end(state)
            self._examine(state, last=True)

    def _fresh_detector(self, state: TrainState) -> Detector:
        first_loss = state.counters.detector.first_loss
        return Detector(witnesses=self._reference_count, in_nats=self._chance_loss is not None, first_loss=first_loss)

    def _examine(self, state: TrainState, *, last: bool) -> Detector:
        detector, inspector = state.counters.detector, BatchInspector(self._passes, state)
        references = [point.step for point in detector.references_due(state.step, last=last)]
        outcome = detector.judge(
            state.step,
            inspector.mean_loss(references) if references else None,
            last=last,
            in_order=not self._feed.is_shuffled,
            rewarming=bool(references) and remedies.is_rewarming(self._history, references[0]),
            context=lambda: self._context(state, inspector, references),
        )
        if isinstance(outcome, Divergence):
            if remedies.is_settled(self._history, state.step):
                return self._fresh_detector(state)
            self._auditor.cross_check(state)
            self._go_back(state, inspector, outcome)
        return outcome

    def _context(self, state: TrainState, inspector: BatchInspector, references: list[int]) -> HarmContext:
        suspects = state.counters.detector.suspect_steps(state.step)
        latest = range(suspects[0], state.step + 1)[-self._reference_count :]
        # New data may have come and gone, or may have come late in the episode.
        shifts = [inspector.shift(references, steps) for steps in dict.fromkeys((suspects, latest))]
        blind_guess = self._chance_loss or state.counters.detector.first_loss
        beats_chance = blind_guess is not None and inspector.mean_loss(latest) < blind_guess
        return HarmContext(max(each.nats for each in shifts), any(each.is_junk for each in shifts), beats_chance)

    def _go_back(self, state: TrainState, inspector: BatchInspector, divergence: Divergence) -> NoReturn:
        steps = spread(range(divergence.onset, state.step + 1), 2 * self._reference_count)
        losses, since = [(step, inspector.loss(step)) for step in steps], self._passes.task.run_context.source_since
        rollback = remedies.go_back(self._history, divergence, state.step, losses, not_before=since)
        first = self._history.batch_of(divergence.onset)
        evidence = self._feed.describe(first, self._history.batch_of(max(state.step, divergence.onset)) + 1 - first)
        entry = Entry(
            state.step, "rollback", None, divergence.cause, f"went back to step {rollback.step}", None, evidence
        )
        raise Interruption(Finding(entry, rollback))

    def _review(self, state: TrainState, rollback: SettingsChange) -> NoReturn:
        history = self._history
        found = remedies.review(
            history,
            rollback,
            BatchInspector(self._passes, state),
            lr_at=lambda step: rate_before_decay(history.settings_after(step - 1), step),
            usual_lr=self._passes.task.usual_learning_rate(),
            in_order=not self._feed.is_shuffled,
        )
        evidence = self._feed.describe(found.first_batch, found.batches)
        entry = Entry(state.step, found.kind, None, found.cause, found.action, None, evidence)
        raise Interruption(Finding(entry, found.change))
