"""Everything that a forecast takes on trust: each figure with its range and its source."""

import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from nightrun.config.devices import Device, Speeds
from nightrun.errors import InputError

Case = Literal["best", "likely", "worst"]
CASES: tuple[Case, ...] = ("best", "likely", "worst")

YOURS = "yours"
_GUESS = "our guess"
_SHEET = "NVIDIA's data sheet"
_TABLES = "llm-foundry's benchmark tables"
_ROUGH = "a rough figure for two CPU cores"
_SHARES = ("mfu", "speed_at_scale", "overlap", "wire_share", "hang_share", "silent_share", "passing_share")
_MAY_BE_ZERO = ("price", "failure_rate", "overlap", "_tokens", "hop_microseconds", "_share", "_seconds", "_minutes")


@dataclass(frozen=True)
class Assumption:
    meaning: str
    best: float
    likely: float
    worst: float
    source: str


@dataclass(frozen=True, kw_only=True)
class World(Speeds):
    """One value for each assumption."""

    memory_gib: float
    storage_gbytes: float
    price: float
    failure_rate: float
    repair_hours: float
    hang_share: float
    silent_share: float
    passing_share: float
    outage_days: float
    start_seconds: float
    end_seconds: float
    validation_tokens: float
    task_tokens: float
    reference_tokens: float
    node_start_seconds: float
    probe_seconds: float
    spawn_seconds: float
    regroup_seconds: float
    warm_up_seconds: float
    timeout_seconds: float
    human_minutes: float


Assumptions = Mapping[str, Assumption]


def world_of(assumptions: Assumptions, case: Case = "likely") -> World:
    return World(**{name: getattr(each, case) for name, each in assumptions.items()})


def usual_assumptions(device: Device, width: int) -> Assumptions:
    usual = device.speeds(width)
    mfu, network, price = usual.mfu, usual.network_gbits, device.price

    def known(meaning: str, value: float, source: str) -> Assumption:
        return Assumption(meaning, value, value, value, source)

    table = {
        "peak_tflops": known("TFLOP/s of one worker's hardware at best", usual.peak_tflops, _SHEET),
        "memory_gib": known("memory of one device, in GiB", device.memory_gib, _SHEET),
        "mfu": known("share of that peak that a stock stack reaches at this width", mfu, f"{_TABLES}, for one node"),
        "speed_at_scale": Assumption(
            "share of one node's speed that any stack keeps on 512 GPUs or more", 1, usual.speed_at_scale, 0.87, _TABLES
        ),
        "kernel_speed": Assumption(
            "nightrun's speed beside that stack's, apart from the costs that are counted",
            *(1, usual.kernel_speed, 0.7),
            f"{_GUESS}; no GPU has run it",
        ),
        "attention_speed": Assumption(
            "speed of deterministic attention beside FlashAttention's",
            *(0.9, usual.attention_speed, 0.7),
            "PyTorch's figures for flex attention; at worst, arXiv 2601.21824",
        ),
        "half_speed_tokens": known("a microbatch of so few tokens runs at half speed", usual.half_speed_tokens, _GUESS),
        "recompute_cost": Assumption(
            "time with activation checkpointing over time without", 1.15, usual.recompute_cost, 1.33, _TABLES
        ),
        "memory_gbytes": known("GB/s of a device's memory", usual.memory_gbytes, _SHEET),
        "link_gbytes": known("GB/s between two devices of a node", usual.link_gbytes, _SHEET),
        "network_gbits": Assumption(
            "Gbit/s of a node's network", network, network, network / 2, "usual nodes for rent"
        ),
        "wire_share": Assumption(
            "share of a link's rate that a collective reaches", 0.9, usual.wire_share, 0.7, _GUESS
        ),
        "overlap": Assumption("share of the traffic beside a pass that costs no time", 1, usual.overlap, 0.7, _GUESS),
        "hop_microseconds": Assumption(
            "latency that each node adds to a collective", 3, usual.hop_microseconds, 10, _GUESS
        ),
        "host_gbytes": Assumption("GB/s of a copy to host memory", 20, usual.host_gbytes, 5, _GUESS),
        "storage_gbytes": Assumption("GB/s at which checkpoints are read and written", 4, 2, 1, _GUESS),
        "price": Assumption(
            "dollars a GPU-hour", 0.7 * price, price, 1.5 * price, "rough rents; give --gpu-hour-price"
        ),
        "failure_rate": Assumption(
            "failures in 1,000 GPU-days", 0.47, 0.52, 1.0, "Llama 3's run; the InfiniteHBD trace; MosaicML's estimate"
        ),
        "repair_hours": Assumption("mean time that a broken node is away", 2, 20, 76, "quartiles of that trace"),
        "hang_share": known("share of failures that show as a hang", 0.25, _GUESS),
        "silent_share": known("share in which the whole node goes silent", 0.1, _GUESS),
        "passing_share": known("share that leave the node healthy", 0.13, "software's share in Llama 3's run"),
        "outage_days": Assumption("days between two losses of the whole job, or `never`", 90, 30, 10, _GUESS),
        "start_seconds": Assumption("from a job's launch until its processes run", 60, 180, 600, _GUESS),
        "end_seconds": known("the last audit and save, and the exit", 120, _GUESS),
        "validation_tokens": known("held-out tokens that a whole validation reads", 0, "counted"),
        "task_tokens": known("tokens that one evaluation of the tasks and prompts reads", 0, "counted"),
        "reference_tokens": known("tokens in an epoch of preference pairs, which DPO scores first", 0, "counted"),
        "node_start_seconds": known("to start a node's agent", 30, _GUESS),
        "probe_seconds": Assumption("to probe a node or a link, which starts CUDA", 5, 15, 60, _GUESS),
        "spawn_seconds": known("to start a worker on a running node", 10, _GUESS),
        "regroup_seconds": Assumption("to abort one group and connect the next", 5, 30, 120, _GUESS),
        "warm_up_seconds": Assumption("a new worker's first pass, which compiles", 20, 45, 120, _GUESS),
        "timeout_seconds": known("the wait before other stacks notice a hang", 600, "PyTorch's default for NCCL"),
        "human_minutes": Assumption("the time that a person on call takes to relaunch", 15, 60, 240, _GUESS),
    }
    if device.is_gpu:
        return table
    on_a_cpu = {
        "peak_tflops": ((0.2, 0.09, 0.03), f"{_GUESS} for one thread; give --calibrate"),
        "memory_gib": (device.memory_gib, "this machine"),
        "mfu": (mfu, _ROUGH),
        "kernel_speed": (1, _ROUGH),
        "speed_at_scale": (1, _ROUGH),
        "attention_speed": (1, _ROUGH),
        "half_speed_tokens": (0, _ROUGH),
        "overlap": (0, "the cores that compute also do the sending"),
        "memory_gbytes": (device.memory_gbytes, _GUESS),
        "link_gbytes": (device.link_gbytes, _GUESS),
        "host_gbytes": (3, _GUESS),
        "storage_gbytes": (0.5, _GUESS),
        "price": (0, "your own machine; give --gpu-hour-price"),
        "failure_rate": (0, "a machine of your own is taken not to fail"),
        "outage_days": (math.inf, "a machine of your own is taken not to fail"),
        "start_seconds": ((4, 6, 12), _ROUGH),
        "end_seconds": ((0.5, 1, 5), _ROUGH),
        "node_start_seconds": (4, _ROUGH),
        "probe_seconds": (0.1, _ROUGH),
        "spawn_seconds": (0.1, _ROUGH),
        "regroup_seconds": (0.08, _ROUGH),
        "warm_up_seconds": (0.03, _ROUGH),
        "timeout_seconds": (1800, "PyTorch's default for gloo"),
    }
    for name, (values, source) in on_a_cpu.items():
        table = revised(table, name, source, *(values if isinstance(values, tuple) else (values,)))
    return table


def revised(assumptions: Assumptions, name: str, source: str, *values: float) -> dict[str, Assumption]:
    """Return the assumptions with one changed, to one value or to its best, likely and worst."""
    best, likely, worst = values if len(values) == 3 else values * 3
    return {**assumptions, name: replace(assumptions[name], best=best, likely=likely, worst=worst, source=source)}


def with_users_own(assumptions: Assumptions, given: Sequence[str]) -> Assumptions:
    for text in given:
        name, _, number = (part.strip() for part in text.partition("="))
        if name not in assumptions:
            near = difflib.get_close_matches(name, assumptions, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"The names are {', '.join(assumptions)}."
            raise InputError(f"--assume {text!r} names no assumption. {hint}")
        if (name, number.lower()) == ("outage_days", "never"):
            assumptions = revised(assumptions, name, YOURS, math.inf)
            continue
        try:
            value = float(number)
        except ValueError:
            value = math.nan
        may_be_zero = name.endswith(_MAY_BE_ZERO) and name != "wire_share"
        least = 0 if may_be_zero else 1e-6
        most = 1 if name in _SHARES else 1e12 if name.endswith("_tokens") else 1e6
        if not least <= value <= most:
            raise InputError(f"--assume {text!r} needs a number from {least:g} to {most:g} after the `=`.")
        assumptions = revised(assumptions, name, YOURS, value)
    return assumptions
