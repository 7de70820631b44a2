"""Simulates a settled run in the best, the likely and the worst case, beside the other ways to survive failures."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from nightrun.config import LanguageModelConfig
from nightrun.config.devices import Device
from nightrun.config.values import with_values
from nightrun.errors import InputError
from nightrun.plan.assumptions import CASES, Assumptions, world_of
from nightrun.plan.baselines import StockTiming, restarting, stock_stack
from nightrun.plan.failures import FailureModel, failures_a_second, random_failures, rehearsed
from nightrun.plan.losses import Losses, losses_of
from nightrun.plan.progress import Outcome
from nightrun.plan.simulation import Simulation
from nightrun.plan.timing import Timing
from nightrun.plan.trace import Trace
from nightrun.runtime.backends.topology import plan_nodes


class Range(NamedTuple):
    likely: float
    low: float
    high: float

    @staticmethod
    def of(best: float, likely: float, worst: float) -> "Range":
        return Range(likely, min(best, likely, worst), max(best, likely, worst))


class Policy(NamedTuple):
    name: str
    goodput: float  # as `nightrun status` counts it
    net_goodput: float  # the speed beside a stock stack that never fails
    seconds: float


@dataclass(frozen=True)
class Forecast:
    """The time, cost and goodput of a run, each with its range."""

    seconds: Range
    cost: Range
    goodput: Range
    failures: Range
    step_seconds: Range
    policies: list[Policy]
    stock: StockTiming | None
    losses: Losses | None


def steady_seconds(timing: Timing) -> float:
    """Return how long the run takes with no failure."""
    return timing.config.total_steps * (timing.step_seconds() + timing.pause_seconds)


def _useful_spares(timing: Timing) -> int:
    """Return how many spares to simulate. Any more would never be called, and would slow the simulation."""
    return min(timing.config.cluster.spares, 4 * timing.workers + 64)


def _simulation(timing: Timing) -> Simulation:
    if not timing.device.is_gpu:
        return Simulation(timing, {node.name: node.slots for node in plan_nodes(timing.config)})
    width = timing.failing_together
    nodes = math.ceil(timing.workers / width) + _useful_spares(timing) // width
    return Simulation(timing, {f"node{number}": 1 for number in range(nodes)}, width)


def _failure_model(timing: Timing, trace: Trace | None) -> FailureModel:
    nodes, gpus = _simulation(timing).nodes, timing.workers + _useful_spares(timing)
    if trace:
        share = timing.failing_together / timing.device.per_node if timing.device.is_gpu else 1.0
        return trace.failure_model(timing.world, nodes, steady_seconds(timing), share)
    return random_failures(timing.world, nodes, gpus, steady_seconds(timing))


def _endured(timing: Timing, failure_model: FailureModel) -> Outcome:
    script, _ = rehearsed(timing.config)
    simulation = _simulation(timing)
    return simulation.rehearse(script) if script or not failure_model.failures else simulation.endure(failure_model)


def _seconds(timing: Timing, outcome: Outcome) -> float:
    if not outcome.steps:
        return math.inf
    return timing.start_seconds + timing.config.total_steps * outcome.seconds / outcome.steps + timing.end_seconds


def likely_cost(config: LanguageModelConfig, device: Device, assumptions: Assumptions, trace: Trace | None) -> float:
    timing = Timing(config, device, world_of(assumptions))
    return _cost(timing, _seconds(timing, _endured(timing, _failure_model(timing, trace))))


def _cost(timing: Timing, seconds: float) -> float:
    return (timing.workers + timing.config.cluster.spares) * seconds / 3600 * timing.world.price


def forecast(config: LanguageModelConfig, device: Device, assumptions: Assumptions, trace: Trace | None) -> Forecast:
    rows, policies, stock, losses = [], [], None, None
    for case in CASES:
        timing = Timing(config, device, world_of(assumptions, case))
        failure_model = _failure_model(timing, trace)
        outcome = _endured(timing, failure_model)
        if math.isinf(seconds := _seconds(timing, outcome)):
            cause = "`faults`" if config.faults else "the trace's times, which are days" if trace else "each --assume"
            raise InputError(
                f"The simulated run never gets a step done between two failures. Check {cause}, or add --spares."
            )
        failures = failures_a_second(timing.world, timing.workers + config.cluster.spares) * seconds
        rows.append((seconds, _cost(timing, seconds), outcome.goodput, failures, timing.step_seconds()))
        if case == "likely" and failure_model.failures and not config.faults:
            stock = stock_stack(timing)
            policies, losses = _policies(timing, stock, failure_model, outcome), losses_of(timing, stock, outcome)
    seconds_range, cost, goodput, failures_range, step_seconds = (Range.of(*each) for each in zip(*rows, strict=True))
    return Forecast(seconds_range, cost, goodput, failures_range, step_seconds, policies, stock, losses)


def _policies(timing: Timing, stock: StockTiming, failure_model: FailureModel, ours: Outcome) -> list[Policy]:
    outcomes = {"nightrun": ours}
    if timing.config.train.reduction == "exact":
        native = replace(timing, config=with_values(timing.config, {"train.reduction": "native"}))
        outcomes["nightrun, native sums"] = _endured(native, failure_model)
    outcomes["restart from a checkpoint"] = restarting(stock, failure_model, by_hand=False)
    outcomes["a person on call"] = restarting(stock, failure_model, by_hand=True)
    ideal = stock.step_seconds() + stock.pause_seconds
    return [
        Policy(name, each.goodput, ideal * each.steps / each.seconds, _seconds(timing, each))
        for name, each in outcomes.items()
    ]
