"""What to do about a divergence, mildest first. The course is the only memory of what has been tried."""

from collections.abc import Callable
from dataclasses import dataclass

from nightrun.course import Amendment, Course
from nightrun.guard.detector import MARGIN, Divergence

_SAME_TROUBLE = 200  # steps between one remedy and the next onset
_MOST_LOWERINGS = 4
_MOST_RETURNS = 3  # to the same step or an earlier one, after which odd batches are not the cause
_CLEAR_BATCHES = 8  # normal ones in a row, which end a stretch of bad data


def _tried(course: Course, onset: int) -> list[Amendment]:
    """The unbroken chain of remedies that leads up to this onset. A person's change starts afresh."""
    chain = []
    for amendment in reversed(course.amendments):
        if amendment.kind == "config" or (amendment.is_remedy and amendment.seen_at + _SAME_TROUBLE < onset):
            break
        if amendment.is_remedy:
            chain.append(amendment)
            onset = min(onset, amendment.step)
    return chain


def go_back(divergence: Divergence, step: int) -> Amendment:
    """The remedy itself is chosen by `review`, once the run is there."""
    return Amendment(max(0, divergence.onset - 1 - MARGIN), kind="rollback", seen_at=step)


def awaited(course: Course, step: int) -> Amendment | None:
    """A remedy that is completed from the state at `step`, now that the run is back there."""
    last = next((each for each in reversed(course.amendments) if each.is_remedy or each.kind == "config"), None)
    return last if last and last.kind in ("rollback", "give_up") and last.step == step else None


@dataclass(frozen=True)
class Review:
    amendment: Amendment
    first_batch: int  # of those involved
    batches: int
    kind: str  # this and the rest are for the logbook
    cause: str
    action: str


def review(
    course: Course, rollback: Amendment, is_odd: Callable[[int], bool], lr_at: Callable[[int], float], usual_lr: float
) -> Review:
    """Choose the mildest remedy that has not failed yet, reading ahead with the unharmed model.

    `is_odd` tests the batch of a step. `lr_at` is the rate of a step before any decay, and `usual_lr` the default for
    a model of this width.
    """
    target, seen_at = rollback.step, rollback.seen_at
    tried = _tried(course, target)
    kinds = [amendment.kind for amendment in tried]
    returns = sum(each.kind == "rollback" and each.step >= target for each in tried)
    odd, ends = _odd_steps(course, rollback, is_odd) if returns <= _MOST_RETURNS else ([], True)
    start, end = (odd[0], odd[-1]) if odd else (target + 1, max(target + 1, seen_at))
    batch = course.batch_of(start)
    count = course.batch_of(end) + 1 - batch
    span, skip = (
        f"batches {batch} to {batch + count - 1}",
        {"skipped": sorted([*course.latest.skipped, [batch, count]])},
    )
    if not ends:
        amendment, cause = Amendment(target, {}, "new_data", start - 1), f"the data changes for good at batch {batch}"
        return Review(amendment, batch, 1, "new_data", cause, "trained on it")
    if odd:
        amendment, cause = (
            Amendment(target, skip, "skip_bad", seen_at),
            "give an unusual loss on the unharmed model too",
        )
        return Review(amendment, batch, count, "skip_batches", f"{span} {cause}", "skipped them")
    if "skip" not in kinds:  # a spike often comes from how ordinary batches meet one particular state
        amendment, cause = Amendment(target, skip, "skip", seen_at), "look normal, but the divergence began in them"
        return Review(amendment, batch, count, "skip_batches", f"{span} {cause}", "skipped them")
    if kinds.count("lower_lr") >= _MOST_LOWERINGS:
        amendment = Amendment(target, {}, "give_up", seen_at)
        return Review(amendment, batch, count, "no_remedy", "every remedy has failed", "saved the last good model")
    was = lr_at(min(target + 1 + MARGIN, end))
    ceiling = min(was / 2, usual_lr)
    action = f"held the learning rate under {ceiling:.3g}; it was {was:.3g} at the onset"
    amendment = Amendment(target, {"lr_ceiling": ceiling}, "lower_lr", seen_at)
    return Review(amendment, batch, count, "lower_lr", "skipping batches did not help", action)


def _odd_steps(course: Course, rollback: Amendment, is_odd: Callable[[int], bool]) -> tuple[list[int], bool]:
    """The steps of a stretch of bad data, and whether it has an end."""
    limit = rollback.seen_at + min(2000, max(64, course.latest.total_steps // 4))
    odd: list[int] = []
    step = rollback.step + 1
    while step <= max([rollback.seen_at, *(last + _CLEAR_BATCHES for last in odd[-1:])]):
        if step > limit:
            return odd, False
        if is_odd(step):
            odd.append(step)
        step += 1
    return odd, True


def starts_afresh(course: Course, step: int) -> bool:
    """Whether the loss may rightly change its level after `step`."""
    return any(start == step for start, _ in course.mixes[1:]) or any(
        (each.kind == "config" and each.step == step) or (each.kind == "new_data" and each.seen_at == step)
        for each in course.amendments[1:]
    )


def report(course: Course) -> str:
    """Why the guard gave up, and what a person can try."""
    last = next(amendment for amendment in reversed(course.amendments) if amendment.kind == "give_up")
    tried = _tried(course, last.step)
    skips = sum(amendment.kind.startswith("skip") for amendment in tried)
    ceilings = [f"{each.changes['lr_ceiling']:.3g}" for each in reversed(tried) if each.kind == "lower_lr"]
    lowered = f" and with the learning rate held under {', then '.join(ceilings)}" if ceilings else ""
    return (
        f"The loss kept diverging after step {last.step}, with {skips} stretch(es) of data skipped{lowered}. "
        f"Step {last.step}, the last good model, is saved. `nightrun logbook` names the samples; look at them, or try "
        "`optimizer.z_loss`, another `optimizer.lr` or, with AdamW, `optimizer.update_clip`, here or in a "
        "`nightrun fork`."
    )
