"""Settles what the user has left open: the size, the tokens, the GPUs, the layout, the spares and the saves."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

from nightrun.errors import InputError
from nightrun.models.registry import RECOMMENDED
from nightrun.observe.progress import Display
from nightrun.plan import layout
from nightrun.plan.assumptions import YOURS, Assumptions, revised, usual_assumptions, with_users_own, world_of
from nightrun.plan.failures import DAY
from nightrun.plan.forecast import likely_cost, steady_seconds
from nightrun.plan.law import Law
from nightrun.plan.request import Request
from nightrun.plan.reserves import best_spare_nodes, save_interval
from nightrun.plan.subject import Subject, subject_of
from nightrun.plan.timing import Timing
from nightrun.plan.trace import Trace

_PATIENCE = 7 * DAY  # with no --gpus, the fewest are chosen that take no longer
_MOST_CHOSEN_GPUS = 2048
_FEWEST_STEPS = 100
_TUNING_TOKENS = 10_000_000


@dataclass(frozen=True)
class Setting:
    """A run, and what is assumed about the place where it runs."""

    subject: Subject
    assumptions: Assumptions
    trace: Trace | None

    @property
    def timing(self) -> Timing:
        return Timing(self.subject.config, self.subject.device, world_of(self.assumptions))


def setting_of(request: Request, preset: str | None, trace: Trace | None, display: Display | None = None) -> Setting:
    subject = subject_of(request, preset, display or Display())
    cluster, device = subject.config.cluster, subject.device
    assumptions = usual_assumptions(device, subject.config.model.d_model)
    if (price := cluster.gpu_hour_price if request.price is None else request.price) is not None:
        assumptions = revised(assumptions, "price", YOURS, price)
    for name, tokens in (("validation_tokens", subject.data.validation), ("task_tokens", subject.data.tasks)):
        assumptions = revised(assumptions, name, "your data" if request.config else "`eval` in the config", tokens)
    if subject.config.dpo:
        assumptions = revised(assumptions, "reference_tokens", "your data", subject.data.epoch)
    if trace:
        source = f"the trace, taken as {trace.nodes:,} nodes of {device.per_node} GPUs"
        assumptions = revised(assumptions, "failure_rate", source, round(trace.failure_rate(device.per_node), 3))
        assumptions = revised(assumptions, "repair_hours", "the trace", round(max(0.1, trace.repair_hours), 1))
        assumptions = revised(assumptions, "passing_share", "the trace says how long each node was away", 0)
    return Setting(subject, with_users_own(assumptions, request.assume), trace)


def has_nominal_length(request: Request, subject: Subject) -> bool:
    """Whether nothing says how long the fine-tuning is. No scaling law does."""
    is_said = request.tokens or request.budget or request.overtrain or request.config or subject.fixes("train.duration")
    return subject.config.model.is_tuning and not is_said


def settled(request: Request, setting: Setting, law: Law) -> Setting:
    subject = setting.subject
    if request.tokens:
        subject = subject.with_tokens(request.tokens)
    elif has_nominal_length(request, subject):
        subject = subject.with_tokens(_TUNING_TOKENS)
    elif request.overtrain or not (request.config or subject.fixes("train.duration")):
        subject = subject.with_tokens((request.overtrain or 1) * law.best_tokens(subject.parameters))
    setting = replace(setting, subject=subject)
    if not request.budget:
        return _with_workers(request, setting)
    for _ in range(2):  # the layout and the reserves depend on the length, and the length on their cost
        placed = _with_workers(request, setting)
        setting = replace(setting, subject=subject.with_tokens(_affordable_tokens(request.budget, placed)))
    placed = _with_workers(request, setting)
    return replace(placed, subject=placed.subject.with_tokens(_affordable_tokens(request.budget, placed)))


def _affordable_tokens(budget: float, setting: Setting) -> float:
    subject, timing = setting.subject, setting.timing
    if not timing.world.price:
        raise InputError("--budget needs a price. Give a --gpu-hour-price above zero, or a --gpu.")
    hourly = (timing.workers + subject.config.cluster.spares) * timing.world.price
    fixed = hourly * (timing.start_seconds + timing.end_seconds) / 3600
    cost = likely_cost(subject.config, subject.device, setting.assumptions, setting.trace)
    steps = math.floor(subject.config.total_steps * (budget - fixed) / (cost - fixed))
    if steps < _FEWEST_STEPS:
        raise layout.DoesNotFit(
            f"--budget pays for fewer than {_FEWEST_STEPS} steps of this model on {timing.workers} "
            f"{subject.device.name}. Raise it, or give fewer --gpus or a smaller model."
        )
    return steps * subject.config.tokens_per_step


def _with_workers(request: Request, setting: Setting) -> Setting:
    subject, world = setting.subject, world_of(setting.assumptions)

    def on(workers: int) -> Setting:
        spread = subject.on_workers(workers)
        if subject.device.is_gpu:
            spread = replace(
                spread, config=layout.best_layout(spread.config, subject.given.train, subject.device, world)
            )
        return replace(setting, subject=spread)

    if request.gpus or subject.fixes("cluster.workers") or not subject.device.is_gpu:
        return _with_spares_and_saves(request, on(request.gpus or subject.config.cluster.workers))
    workers = 1
    while workers < min(_MOST_CHOSEN_GPUS, subject.config.train.batch_size / 2 + 1):
        with suppress(layout.DoesNotFit):
            if steady_seconds(on(workers).timing) <= _PATIENCE:
                break
        workers *= 2
    return _with_spares_and_saves(request, on(workers))


def _with_spares_and_saves(request: Request, setting: Setting) -> Setting:
    subject, timing = setting.subject, setting.timing
    if request.spares is not None:
        subject = subject.with_values({"cluster.spares": request.spares})
    elif subject.device.is_gpu and timing.nodes > 1 and not subject.fixes("cluster.spares"):
        spares = best_spare_nodes(timing, steady_seconds(timing)) * subject.device.per_node
        subject = subject.with_values({"cluster.spares": spares})
    if subject.device.is_gpu and not subject.fixes("checkpoint.every"):
        interval = save_interval(timing, 1 / (timing.world.outage_days * DAY))
        subject = subject.with_values({"checkpoint.every": interval})
    return replace(setting, subject=subject)


def best_preset(request: Request, law: Law, trace: Trace | None) -> str:
    """Returns the preset with the lowest loss for the budget, or with --overtrain the one nearest to that ratio."""
    assert request.budget
    scores, refusal = {}, None
    for preset in reversed([*RECOMMENDED.presets]):
        try:
            setting = setting_of(request, preset, trace)
            calm = revised(revised(setting.assumptions, "failure_rate", "", 0), "outage_days", "", math.inf)
            subject = settled(request, Setting(setting.subject, calm, None), law).subject
        except layout.DoesNotFit as error:
            refusal = error
            continue
        if request.overtrain:
            scores[preset] = abs(math.log(subject.tokens / law.best_tokens(subject.parameters) / request.overtrain))
        else:
            scores[preset] = law.loss(subject.parameters, subject.tokens)
    if refusal and not scores:
        raise refusal
    return min(scores, key=scores.__getitem__)
