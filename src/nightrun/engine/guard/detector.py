"""Watches the loss for spikes and for slow divergence.

An unusual loss may mean hard data or a harmed model, and only the second calls for a remedy. So an unusual loss opens
an *episode*, in which the model is tested now and then on *references*: batches from before, whose loss is on record.
A higher loss on them is harm, unless a change of data or a rate that warms up again accounts for it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

_WINDOW = 64
_RECENT, _TREND = 9, 32  # steps whose median is the level, for a spike and for a slow rise
_SETTLED = 8  # steps after which the noise is known
_SIGMAS = 6.0
_REFERENCES = range(4, 33)  # batches
_CALM = 4  # normal steps that end an episode
_CHECK_EVERY = {False: 8, True: 16}  # by whether the episode is slow
_PATIENCE = 32  # steps that a harmed model gets to recover by itself
_NEW_NORMAL_AFTER = 64
_WATCH_FOR = 512  # steps for which a small harm is watched before it is forgiven
_MOST_SKIPPED = 4  # in a row
_FORGETTING = 3  # times the usual harm that a slow rise may show on data in order
_FORGOTTEN_A_NAT = 3  # nats of harm that are excused for each nat by which the data has shifted
_NOISES_A_NAT = 20  # standard deviations of an unknown loss that count as one nat
MARGIN = 4  # extra steps to go back, as the harmful update comes before the first unusual loss


def reference_count_for(count_per_step: int, least_count: int) -> int:
    """Return how many reference batches it takes to measure harm."""
    return min(max(_REFERENCES[0], least_count // count_per_step), _REFERENCES[-1])


class Reading(Enum):
    """How a step's loss compares with the recent ones. Each value completes "the loss was"."""

    NORMAL = "normal"
    LOW = "far below its level"
    HIGH = "far above its level"
    STEEP = "normal, but the gradient was far above its level"
    EXTREME = "far above its level, and so was the gradient"
    NOT_FINITE = "not finite, or the gradient was not"

    @property
    def is_skipped(self) -> bool:
        """A finite step is always applied: a rare example looks just as extreme as a bad one."""
        return self is Reading.NOT_FINITE


class Point(NamedTuple):
    """One step's recorded loss and gradient norm."""

    step: int
    loss: float
    grad_norm: float


@dataclass(frozen=True)
class Episode:
    """A stretch of steps that began with an unusual loss."""

    onset: int  # the first step under suspicion
    opened: int
    witnesses: tuple[Point, ...]  # the reference batches; checkpoints store them under this name
    slow: bool = False
    odd_steps: int = 0
    calm: int = 0
    skipped_in_a_row: int = 0
    worst: float = 0.0
    harmed_checks: int = 0  # in a row


class HarmContext(NamedTuple):
    """What else may account for a higher loss on the reference batches."""

    shift: float = 0.0  # between their data and the data since, in nats
    is_junk: bool = False  # the data since
    beats_chance: bool = True  # the model beats a blind guess on its latest batches


@dataclass(frozen=True)
class Divergence:
    """The finding that the model has been harmed since the step `onset`."""

    onset: int
    cause: str


@dataclass(frozen=True)
class Detector:
    """The guard's statistics of the loss. It is part of the training state, and its methods return a new one."""

    window: tuple[Point, ...] = ()  # recent normal steps; leaving spikes out keeps them from raising the level
    best: float | None = None  # the lowest trend so far, against which a slow rise is measured
    good: tuple[Point, ...] = ()  # reference batches from when the trend was last near its best
    episode: Episode | None = None
    witnesses: int = _REFERENCES[0]  # the number of reference batches; checkpoints store it under this name
    in_nats: bool = True  # the loss is a cross-entropy, whose scale is known
    first_loss: float | None = None  # the run's first loss, kept only for a loss that is not in nats

    @property
    def unit(self) -> float:
        """The difference in loss that counts as one nat in every threshold.

        For an unknown loss it comes from how far the loss has fallen and from its noise, so that the guard acts alike
        whatever the loss is multiplied by or shifted by, and overlooks ripples in one that is nearly zero.
        """
        if self.in_nats or not self.window or self.best is None:
            return 1.0
        fall = 0.0 if self.first_loss is None else self.first_loss - self.best
        floor = 1e-3 if len(self.window) >= _SETTLED else 1.0
        return max(fall / 2, _NOISES_A_NAT * self.noise, floor * abs(self.best)) or 1.0

    def _allowance(self, nats: float, share: float, level: float) -> float:
        """Return so many nats, or for a cross-entropy this share of its level if that is more."""
        return max(nats, share * level) if self.in_nats else nats * self.unit

    def shown(self, loss: float) -> str:
        return f"{loss:.3f}" if self.in_nats else f"{loss:.4g}"

    @property
    def is_calm(self) -> bool:
        return self.episode is None or self.episode.calm >= _CALM

    @property
    def level(self) -> float:
        return median(point.loss for point in self.window[-_RECENT:])

    @property
    def noise(self) -> float:
        """A standard deviation, from the differences between steps, which a trend hardly moves."""
        jumps = [abs(after.loss - before.loss) for before, after in pairwise(self.window)]
        return 1.048 * median(jumps) if jumps else 0.0

    def safe_step(self, step: int) -> int:
        """Return the earliest step that a divergence found from `step` on could roll back to."""
        onsets = [step + 1, *(point.step + 1 for point in self.good[-1:])]
        return max(0, min(*onsets, self.episode.onset if self.episode else step + 1) - 1 - MARGIN)

    def read(self, loss: float, grad_norm: float = 0.0) -> Reading:
        if not (math.isfinite(loss) and math.isfinite(grad_norm)):
            return Reading.NOT_FINITE
        if not self.window:
            return Reading.NORMAL
        level = self.level
        settled = len(self.window) >= _SETTLED
        steepness = grad_norm / max(median(point.grad_norm for point in self.window[-_TREND:]), 1e-30)
        if settled:
            tolerance = max(_SIGMAS * self.noise, self._allowance(0.05, 0.1, level))
        elif self.in_nats:
            tolerance = 0.5 * level
        else:  # nothing is known of its scale yet, so only an explosion counts
            tolerance = 10 * abs(level) if level and steepness > 3 else math.inf
        if loss > level + tolerance:
            return Reading.EXTREME if settled and steepness > 30 else Reading.HIGH
        if settled and self.in_nats and loss < min(level - tolerance, level / 2):
            return Reading.LOW
        return Reading.STEEP if settled and steepness > 10 else Reading.NORMAL

    def after(self, point: Point, reading: Reading) -> "Detector":
        if reading in (Reading.NORMAL, Reading.STEEP):
            return self._after_normal(point)
        episode = self.episode or Episode(
            point.step, point.step, self.window[-self.witnesses :], worst=min(0.0, self.best or 0.0)
        )
        episode = replace(
            episode,
            odd_steps=episode.odd_steps + 1,
            calm=0,
            skipped_in_a_row=episode.skipped_in_a_row + 1 if reading.is_skipped else 0,
            worst=max(episode.worst, point.loss) if math.isfinite(point.loss) else episode.worst,
        )
        return replace(self, episode=episode)

    def _after_normal(self, point: Point) -> "Detector":
        window = (*self.window[1 - _WINDOW :], point)
        trend = median(each.loss for each in window[-_TREND:])
        best = trend if self.best is None else min(self.best, trend)
        allowed = max(self._allowance(0.05, 0.05, best), 0.6 * self.noise)
        episode = self.episode and replace(self.episode, calm=self.episode.calm + 1, skipped_in_a_row=0)
        good = self.good
        if episode is None and trend <= best + allowed / 2:
            middle = len(window) - min(len(window), _TREND) // 2  # a median describes the middle of its span
            good = window[max(0, middle - self.witnesses) : middle]
        elif episode is None and trend > best + allowed and good:
            episode = Episode(good[-1].step + 1, point.step, good, slow=True, worst=trend)
        first_loss = point.loss if self.first_loss is None and not self.in_nats else self.first_loss
        return replace(self, window=window, best=best, good=good, episode=episode, first_loss=first_loss)

    def references_due(self, step: int, *, last: bool = False) -> tuple[Point, ...]:
        """Return the reference batches to test the model on after `step`, or none if no test is due."""
        episode = self.episode
        if last:
            return episode.witnesses if episode else self.window[-self.witnesses :]
        if episode is None or self._passed_quickly():
            return ()
        return episode.witnesses if (step - episode.opened + 1) % _CHECK_EVERY[episode.slow] == 0 else ()

    def _passed_quickly(self) -> bool:
        episode = self.episode
        if episode is None or episode.slow or episode.calm < _CALM:
            return False
        return episode.odd_steps <= 2 or not episode.witnesses

    def judge(
        self,
        step: int,
        reference_loss: float | None,
        *,
        last: bool = False,
        in_order: bool = False,
        rewarming: bool = False,
        context: Callable[[], HarmContext] = HarmContext,
    ) -> "Detector | Divergence":
        """Decide whether the model is harmed. `reference_loss` is its present loss on `references_due`, if any.

        `in_order` says that the data is not shuffled, so that a healthy model slowly forgets earlier batches.
        `rewarming` says that the references are from a time of lower rates. `context` is called only if harm shows.
        """
        episode = self.episode
        onset = episode.onset if episode else step
        if episode and episode.skipped_in_a_row >= (2 if last else _MOST_SKIPPED):
            cause = f"{episode.skipped_in_a_row} steps in a row had a loss or gradient that was not finite"
            return Divergence(onset, cause)
        if reference_loss is None:
            return replace(self, episode=None) if self._passed_quickly() else self
        before = fmean(point.loss for point in self.references_due(step, last=last))
        harm = reference_loss - before if math.isfinite(reference_loss) else math.inf
        age = step - episode.opened + 1 if episode else 0
        leeway = _FORGETTING if in_order and (episode is None or episode.slow) else 1
        tolerated, grave = leeway * self._allowance(0.1, 0.05, before), self._allowance(1.0, 0.5, before)
        if harm > tolerated:
            found = context()
            if not found.is_junk:
                forgotten = _FORGOTTEN_A_NAT * found.shift * self.unit
                harm -= found.beats_chance * (forgotten + rewarming * grave)
                # A rare example can raise a well-fitted model's loss a lot for a few steps.
                grave = max(2.0 * self.unit, grave) + forgotten
        if harm <= tolerated:
            detector = replace(self, episode=episode and replace(episode, harmed_checks=0))
            # A slow episode keeps its references while any harm shows, or small harms would add up unseen.
            watched = episode and episode.slow and harm > tolerated / 4 and age < _WATCH_FOR
            return detector if watched else detector._unharmed(age, harm)
        if episode and not last and harm <= grave:
            checks = episode.harmed_checks + 1
            if checks * _CHECK_EVERY[episode.slow] < _PATIENCE:
                return replace(self, episode=replace(episode, harmed_checks=checks))
        how = "crept up" if episode and episode.slow else "spiked"
        proof = f"on batches from before, it went from {self.shown(before)} to {reference_loss:.4g}"
        return Divergence(onset, f"the loss {how} from step {onset}; {proof}")

    def suspect_steps(self, step: int) -> range:
        """Return the steps from the onset to the latest unusual one."""
        episode = self.episode
        if episode is None:
            return range(step, step + 1)
        return range(episode.onset, step + 1 - (0 if episode.slow else episode.calm))

    def _unharmed(self, age: int, harm: float) -> "Detector":
        episode = self.episode
        if episode is None:
            return self
        if episode.slow and episode.calm >= _CALM:
            # Forgive only the part of the rise that is the data's.
            trend = median(point.loss for point in self.window[-_TREND:])
            return replace(self, best=max(self.best or 0.0, trend - max(0.0, harm)), episode=None)
        if episode.calm >= _CALM:
            return replace(self, episode=None)
        return replace(self, window=(), best=None, good=(), episode=None) if age >= _NEW_NORMAL_AFTER else self
