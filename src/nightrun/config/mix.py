"""Turns weights, epochs and phases as the user wrote them into a weight for each source in each phase."""

import math
from collections.abc import Collection, Mapping
from itertools import accumulate, pairwise

from nightrun.config.data import DataConfig, PhaseConfig, SourceConfig
from nightrun.config.settled import SettledData, SettledSource, narrowed
from nightrun.config.units import Amount
from nightrun.errors import InputError


def first_weights(data: DataConfig, samples: Mapping[str, int]) -> dict[str, float]:
    """Return relative weights before the duration is known. Normalising them would spoil exact epochs by rounding."""
    by_size = all(source.weight is None for source in data.sources.values())

    def weight(name: str, source: SourceConfig) -> float:
        if source.epochs is not None:
            return float(max(1, math.ceil(round(source.epochs * samples[name], 6))))
        return float(samples[name]) if by_size else 1.0 if source.weight is None else source.weight

    return {name: weight(name, source) for name, source in data.sources.items()}


def samples_by_epochs(data: DataConfig, samples: Mapping[str, int]) -> float | None:
    """Return the run's length in samples if every source that is used has `epochs`, and otherwise None."""
    used = {name: source for name, source in data.sources.items() if source.weight != 0}
    if any(source.epochs is None for source in used.values()):
        return None
    return sum(first_weights(data, samples).values())


def settle_mix(
    data: DataConfig, samples: Mapping[str, int], *, seq_len: int, batch_size: int, tokens_per_step: int, steps: int
) -> SettledData:
    """Return the `data` section with a weight for every source and a first step for every phase."""
    total = steps * batch_size
    weights = first_weights(data, samples)
    counted = {name for name, source in data.sources.items() if source.epochs is not None}
    if counted and samples_by_epochs(data, samples) is None:
        rest = total - sum(weights[name] for name in counted)
        if rest <= 0:
            raise InputError(
                f"The `epochs` of {', '.join(sorted(counted))} take {total - rest:,.0f} samples, and the whole run has "
                f"{total:,}. Raise `train.duration`, or lower them."
            )
        weights |= _shared_out(rest, {name: weight for name, weight in weights.items() if name not in counted})
    sources = {
        name: narrowed(SettledSource, each, weight=weights[name], epochs=None) for name, each in data.sources.items()
    }
    phases = [phase.model_copy(update={"after": _step_of(phase, tokens_per_step, steps)}) for phase in data.phases]
    for index, (earlier, phase) in enumerate(zip([None, *phases], phases, strict=False)):
        if earlier and phase.after.value <= earlier.after.value:
            raise InputError(
                f"`data.phases.{index}` starts after {phase.after}, and the one before it after {earlier.after}. "
                "List them in order, each with a start of its own."
            )
    return narrowed(SettledData, data, sources=sources, phases=phases, seq_len=seq_len)


def weights_for_the_rest(
    weights: Mapping[str, float], counted: Collection[str], drawn: Mapping[str, int], total: int
) -> dict[str, float]:
    """Return weights for the rest of a run of `total` samples, under which the `counted` sources meet their epochs."""
    whole = _shared_out(total, weights)
    owed = {name: max(0.0, whole[name] - drawn.get(name, 0)) for name in sorted(counted)}
    others = {name: weight for name, weight in weights.items() if name not in counted}
    if not any(others.values()):
        return others | owed
    left = total - sum(drawn.values())
    if sum(owed.values()) > left:
        raise InputError(
            f"The `epochs` of {', '.join(sorted(counted))} take {sum(owed.values()):,.0f} more samples, and the run "
            f"has {left:,} left. Raise `train.duration`, or lower them."
        )
    return _shared_out(left - sum(owed.values()), others) | owed


def _shared_out(samples: float, weights: Mapping[str, float]) -> dict[str, float]:
    """Divide samples by weight in whole numbers. As weights, those give each source exactly its count."""
    names = sorted(weights)
    sums = list(accumulate(weights[name] for name in names))
    ends = [round(samples * (each / sums[-1])) if each else 0 for each in sums]
    return {name: float(end - start) for name, (start, end) in zip(names, pairwise([0, *ends]), strict=True)}


def _step_of(phase: PhaseConfig, tokens_per_step: int, steps: int) -> Amount:
    value, unit = phase.after
    step = {"steps": value, "tokens": value / tokens_per_step, "%": value * steps / 100}[unit]
    return Amount(max(1, math.ceil(round(step, 6))), "steps")
