"""What the user asks of the planner."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nightrun.config.units import parse_amount
from nightrun.errors import InputError
from nightrun.models.registry import PRESETS

MOST_GPUS = 65_536
_SET_BY_A_TRACE = {"failure_rate", "repair_hours", "passing_share"}


@dataclass(frozen=True)
class Request:
    """The arguments of `nightrun plan`, checked against each other."""

    config: Path | None = None
    overrides: Sequence[str] = ()
    model: str | None = None
    tokens: int | None = None
    budget: float | None = None
    overtrain: float | None = None
    gpu: str | None = None
    gpus: int | None = None
    spares: int | None = None
    price: float | None = None
    assume: Sequence[str] = ()
    trace: str | None = None
    trace_nodes: int | None = None
    calibrate: bool = False
    ladder: bool = False
    ladder_scale: float | None = None
    law: Path | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        if not (self.config or self.model or self.budget):
            raise InputError("Say what to plan: a CONFIG, a preset such as --model llama-1b, or --budget in dollars.")
        if self.model and self.model not in PRESETS and "/" not in self.model and not _is_path(self.model):
            raise InputError(
                f"--model is {self.model[:100]!r}, which is no preset and no path. Give a Hugging Face name with its "
                "owner, such as openai-community/gpt2, a model's folder or config.json, or one of "
                f"{', '.join(PRESETS)}."
            )
        limits = {"--gpu-hour-price": (self.price, 0, 1e6), "--overtrain": (self.overtrain, 0.01, 1e6)}
        for flag, (value, least, most) in (limits | {"--ladder-scale": (self.ladder_scale, 0.05, 1)}).items():
            if value is not None and not least <= value <= most:
                raise InputError(f"{flag} is {value:g}. Give a number from {least:g} to {most:g}.")
        traced = {each.partition("=")[0].strip() for each in self.assume} & _SET_BY_A_TRACE
        mistakes = {
            "--budget and --tokens each set the run's length. Leave one out.": self.budget and self.tokens,
            "--overtrain and --tokens each set the run's length. Leave one out.": self.overtrain and self.tokens,
            "With a model given, --budget and --overtrain each set the run's length. Leave one out.": (
                self.budget and self.overtrain and (self.model or self.config)
            ),
            "--calibrate and --ladder train on your data, so they need a CONFIG. --out writes one.": (
                (self.calibrate or self.ladder) and not self.config
            ),
            "--ladder fits a law and --law reads one. Leave one out.": self.ladder and self.law,
            "--ladder-scale needs --ladder. Add it.": self.ladder_scale and not self.ladder,
            "--trace is empty. Give it a file.": self.trace is not None and not self.trace.strip(),
            f"--trace and --assume each set {' and '.join(sorted(traced))}. Leave one out.": self.trace and traced,
            "--trace-nodes needs --trace. Add it.": self.trace_nodes and not self.trace,
        }
        if mistake := next((message for message, made in mistakes.items() if made), None):
            raise InputError(mistake)


def _is_path(name: str) -> bool:
    """`RUN@STEP` counts as one."""
    return os.path.exists(name) or os.path.isdir(name.rpartition("@")[0])


def parse_number(flag: str, text: str, example: str) -> float:
    """Reads a number such as `1T`, `1.5B tokens`, `2e11` or `$200,000`."""
    spaced = re.sub(r"(?i)(?<=\d)\s*([kmbt])$", r"\1", re.sub(r"(?i)\s*tokens$", "", text.strip().removeprefix("$")))
    try:
        value = parse_amount(f"{spaced} epochs", ("epochs",)).value  # the one unit that need not be whole
    except ValueError:
        value = math.nan
    if not value > 0:
        raise InputError(f"{flag} is {text[:100]!r}. Give a number above zero and up to 1e18, such as {example}.")
    return value
