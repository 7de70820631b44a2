"""Describes a plan in the lines and tables that `nightrun plan` prints."""

import math
from collections.abc import Callable

from nightrun.config.settled import SettledModel
from nightrun.lm.sizes import frozen_bytes
from nightrun.plan.assumptions import YOURS, Assumption
from nightrun.plan.failures import DAY
from nightrun.plan.forecast import Forecast, Range
from nightrun.plan.losses import MEANINGS
from nightrun.plan.planner import Plan
from nightrun.plan.timing import Timing
from nightrun.text import columns, count, duration, on_one_line, plural

_ON_A_CPU = (
    *("peak_tflops", "memory_gib", "mfu", "kernel_speed", "memory_gbytes", "link_gbytes", "host_gbytes", "price"),
    *("failure_rate", "start_seconds", "end_seconds", "validation_tokens", "task_tokens", "reference_tokens"),
)
_IN_A_DRILL = ("node_start_seconds", "probe_seconds", "spawn_seconds", "regroup_seconds", "warm_up_seconds")


def _time(seconds: float) -> str:
    if math.isinf(seconds):
        return "never"
    return f"{seconds / DAY:,.1f} days" if seconds >= 2 * DAY else duration(seconds)


def _dollars(amount: float) -> str:
    return f"${amount:.2f}" if amount < 100 else f"${float(f'{amount:.3g}'):,.0f}"


def _gib(size: float) -> str:
    return f"{size / 2**30:.3g} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def _number(value: float) -> str:
    return "never" if math.isinf(value) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _ranged(found: Range, say: Callable[[float], str]) -> str:
    likely, low, high = map(say, found)
    return likely if low == high else f"{likely} ({low} to {high})"


def _assumed(each: Assumption) -> str:
    return _ranged(Range.of(each.best, each.likely, each.worst), _number)


def _layout(timing: Timing) -> str:
    train = timing.config.train
    sharding = {"none": "no sharding", "full": "full sharding", "hybrid": f"hybrid sharding over {timing.shards()}"}
    recompute = ", activation checkpointing" if timing.config.recomputes_blocks else ""
    return f"{sharding[train.sharding]}, microbatches of {train.microbatch_size}{recompute}"


def _lora(model: SettledModel) -> str | None:
    if model.lora is None:
        return None
    trained = f"rank {model.lora.rank}, with {count(model.trained_parameters(model.vocab_size))} parameters"
    return f"{trained}; the frozen ones take {_gib(frozen_bytes(model))} in {model.lora.base}"


def _comparison(found: Forecast) -> list[str]:
    if not (found.stock and found.losses):
        return []
    table = [("Simulated, in the likely case", "goodput", "net", "time")]
    table += [
        (f"  {each.name}", f"{each.goodput:.1%}", f"{each.net_goodput:.1%}", _time(each.seconds))
        for each in found.policies
    ]
    losses = sorted(found.losses._asdict().items(), key=lambda each: -each[1])
    return [
        "",
        *columns(table),
        "Net goodput is the speed beside a stock stack that never fails, and the last two rows are for that stack.",
        f"Its steps take {found.stock.step_seconds():.3g} s, with {_layout(found.stock)}. Beside it, nightrun loses:",
        *(f"  {share:5.1%}  {MEANINGS[name]}" for name, share in losses if abs(share) >= 0.0005),
    ]


def summary(plan: Plan) -> list[str]:
    subject, timing, found = plan.setting.subject, plan.setting.timing, plan.forecast
    config, device, train = subject.config, subject.device, subject.config.train
    name = on_one_line(config.model.source or config.model.preset or config.model.family.title.partition(",")[0])
    spares = f", and {plural(config.cluster.spares, 'spare')}" if config.cluster.spares else ""
    workers = (
        f"{timing.workers:,} {device.name}" if device.is_gpu else f"{plural(timing.workers, 'worker')} on this CPU"
    )
    room = f" of {_gib(timing.world.memory_gib * 2**30)}, and {_gib(plan.memory.host)} on the host"
    every = config.checkpoint.every
    rows = {
        "Model": f"{name}, {count(subject.parameters)} parameters, trained with {config.optimizer.name}",
        "LoRA": _lora(config.model),
        "Tokens": f"{count(subject.tokens)}, or {_number(subject.tokens / subject.parameters)} a parameter",
        "Steps": f"{config.total_steps:,} of {train.batch_size:,} x {config.sample_length:,} tokens, "
        f"each {_ranged(found.step_seconds, '{:.3g} s'.format)}",
        "Hardware": workers + spares,
        "Layout": _layout(timing),
        "Memory": f"{_ranged(plan.peak_memory, _gib)} a worker{room if device.is_gpu else ''}",
        "Time": _ranged(found.seconds, _time) + (f", at an MFU of {plan.mfu:.0%}" if device.is_gpu else ""),
        "Cost": found.cost.high and _ranged(found.cost, _dollars),
        "Loss": plan.loss and _ranged(plan.loss, "{:.3f}".format if plan.law.error < 0.05 else "{:.2f}".format),
        "Failures": found.failures.high and _ranged(found.failures, lambda value: _number(float(f"{value:.2g}"))),
        "Goodput": _ranged(found.goodput, "{:.1%}".format),
        "Checkpoint": f"every {every if every.unit == 'steps' else f'{every.value / 60:g} minutes'}",
    }
    return [f"{label:<12}{text}" for label, text in rows.items() if text]


def describe_plan(plan: Plan) -> str:
    subject, lines = plan.setting.subject, summary(plan)
    if plan.remarks:
        lines += ["", *plan.remarks]
    lines += _comparison(plan.forecast)
    lines += ["", "Assumptions (change one with --assume NAME=VALUE)"]
    for name, each in plan.setting.assumptions.items():
        matters = name in _ON_A_CPU or (subject.config.faults and name in _IN_A_DRILL)
        if subject.device.is_gpu or plan.forecast.policies or matters or each.source == YOURS:
            lines.append(f"  {name} = {_assumed(each)}: {each.meaning} [{each.source}]")
    if plan.loss:
        lines.append(f"  loss = {plan.law.formula} [{on_one_line(plan.law.source)}]")
    if plan.ladder:
        law, plot = (on_one_line(str(path)) for path in (plan.ladder.law_file, plan.ladder.plot))
        lines += ["", f"The ladder's plot is {plot}. To plan with its law again: --law {law}"]
    return "\n".join(lines)
