"""Turns a request into a plan: it chooses the run, and forecasts its time, cost, memory and loss."""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nightrun.config.cluster import MOST_WORKERS
from nightrun.config.units import Amount
from nightrun.config.values import value_at
from nightrun.engine.footprint import Memory
from nightrun.errors import InputError
from nightrun.lm.sizes import flops_per_token, frozen_bytes, memory_of
from nightrun.observe.progress import display_for
from nightrun.plan import layout
from nightrun.plan.calibration import calibrate, calibrated_memory
from nightrun.plan.choosing import Setting, best_preset, has_nominal_length, setting_of, settled
from nightrun.plan.failures import DAY, rehearsed
from nightrun.plan.forecast import Forecast, Range, forecast
from nightrun.plan.ladder import Ladder, check_can_climb, climb
from nightrun.plan.law import PUBLISHED, Law, read_law
from nightrun.plan.request import Request
from nightrun.plan.trace import read_trace
from nightrun.runtime.supervisor.signals import stop_at_once_on_signals
from nightrun.store.run import RunDir
from nightrun.text import count, plural

_KEYS = (
    *("train.duration", "train.batch_size", *layout.KEYS, "optimizer.name"),
    *("checkpoint.every", "cluster.workers", "cluster.spares"),
)
_SHAPE = ("d_model", "n_layers", "n_heads")
_MEMORY_DOUBT = {False: 0.25, True: 0.1}  # by whether it was calibrated
_PUBLISHED_LAW_NEEDS = (30_000_000, 20_000)  # parameters and vocabulary, near those of its runs
_PADDING = 0.02  # by which two sizes of one vocabulary may differ
_FRESH_EPOCHS = 4


@dataclass(frozen=True)
class Plan:
    """A chosen run and all that is forecast for it."""

    setting: Setting
    forecast: Forecast
    memory: Memory
    peak_memory: Range
    law: Law
    loss: Range | None
    ladder: Ladder | None
    calibrated: bool
    remarks: list[str]

    @property
    def settings(self) -> dict[str, Any]:
        """Return the keys that make a config into this plan."""
        subject = self.setting.subject
        keys = _KEYS if subject.device.is_gpu and not subject.fixes("train.device") else (*_KEYS, "train.device")
        values = {key: value_at(subject.config, key) for key in keys}
        return {
            key: str(each) if isinstance(each, Amount) else each for key, each in values.items() if each is not None
        }

    @property
    def mfu(self) -> float:
        """Return the time from the launch to the end."""
        subject, timing = self.setting.subject, self.setting.timing
        peak = timing.workers * timing.world.peak_tflops * 1e12 * timing.threads()
        return subject.tokens * flops_per_token(subject.config) / (peak * self.forecast.seconds.likely)

    def as_json(self) -> dict[str, Any]:
        subject, found = self.setting.subject, self.forecast
        config, figures = subject.config, dict[str, Any]()
        ranges = {
            "days": Range(*(seconds / DAY for seconds in found.seconds)),
            "cost_usd": found.cost,
            "goodput": found.goodput,
            "failures": found.failures,
            "step_seconds": found.step_seconds,
            "memory_bytes": self.peak_memory,
            "loss": self.loss,
        }
        for name, each in ranges.items():
            figures |= {name: each and each.likely, f"{name}_range": each and [each.low, each.high]}
        return {
            "model": config.model.source or config.model.preset,
            "parameters": subject.parameters,
            "trained_parameters": config.model.trained_parameters(config.model.vocab_size),
            "frozen_bytes": round(frozen_bytes(config.model)),
            "tokens": subject.tokens,
            "steps": config.total_steps,
            "gpu": subject.device.name,
            "gpus": config.cluster.workers,
            "spares": config.cluster.spares,
            "sharding": config.train.sharding,
            **figures,
            "mfu": self.mfu,
            "calibrated": self.calibrated,
            "policies": [
                {
                    "policy": each.name,
                    "goodput": each.goodput,
                    "net_goodput": each.net_goodput,
                    "days": _finite(each.seconds / DAY),
                }
                for each in found.policies
            ],
            "losses": found.losses and found.losses._asdict(),
            "settings": self.settings,
            "law": vars(self.law),
            "ladder": self.ladder and {"law": str(self.ladder.law_file), "plot": str(self.ladder.plot)},
            "assumptions": {
                name: vars(each) | {case: _finite(getattr(each, case)) for case in ("best", "likely", "worst")}
                for name, each in self.setting.assumptions.items()
            },
            "remarks": self.remarks,
        }


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def make_plan(request: Request) -> Plan:
    law = read_law(request.law) if request.law else PUBLISHED
    trace = read_trace(request.trace, request.trace_nodes) if request.trace is not None else None
    with closing(display_for(request.progress)) as display, stop_at_once_on_signals():
        preset = request.model or (None if request.config else best_preset(request, law, trace))
        setting, calibration, ladder = setting_of(request, preset, trace, display), None, None
        _check_vocabulary(setting, law)
        if request.ladder:
            check_can_climb(setting)
        if request.calibrate:
            setting, calibration = calibrate(setting, display)
        setting = settled(request, setting, law)
        if request.ladder:
            ladder = climb(setting, request.ladder_scale, display)
            law = ladder.law
    subject = setting.subject
    memory = memory_of(subject.config, setting.timing.shards())
    peak = calibrated_memory(setting, calibration) if calibration else memory.on_device(subject.config)
    doubt = _MEMORY_DOUBT[calibration is not None]
    plan = Plan(
        setting,
        forecast(subject.config, subject.device, setting.assumptions, trace),
        memory,
        Range(peak, (1 - doubt) * peak, (1 + doubt) * peak),
        law,
        _loss(setting, law),
        ladder,
        calibration is not None,
        [],
    )
    return replace(plan, remarks=_remarks(request, plan))


def _check_vocabulary(setting: Setting, law: Law) -> None:
    size = setting.subject.config.model.vocab_size
    if law.vocab_size and abs(size / law.vocab_size - 1) > _PADDING:
        raise InputError(
            f"The law is for a vocabulary of {law.vocab_size:,} tokens, and this run has {size:,}. Plan with the "
            "ladder's `data.tokenizer` and `model.vocab_size`, or leave --law out."
        )


def _loss(setting: Setting, law: Law) -> Range | None:
    subject, (least_parameters, least_vocabulary) = setting.subject, _PUBLISHED_LAW_NEEDS
    model = subject.config.model
    foreign = subject.parameters < least_parameters or model.vocab_size < least_vocabulary
    if model.source or (foreign and law is PUBLISHED):
        return None
    loss = law.loss(subject.parameters, subject.tokens)
    if loss > math.log(model.vocab_size):  # worse than guessing
        return None
    error = law.error_at(subject.parameters, subject.tokens)
    return Range(loss, (1 - error) * loss, (1 + error) * loss)


def _remarks(request: Request, plan: Plan) -> list[str]:
    subject, timing = plan.setting.subject, plan.setting.timing
    config, is_gpu = subject.config, subject.device.is_gpu
    script, ignored = rehearsed(config)
    microbatches = timing.microbatches
    gpus, a_node = timing.workers + config.cluster.spares, subject.device.per_node
    needed = plan.peak_memory.likely * gpus
    epochs = subject.tokens / subject.data.epoch
    remarks = {
        "nightrun has not run on a GPU, so its speed there is an estimate. --calibrate times real steps.": (
            is_gpu and not plan.calibrated
        ),
        "The speed of this CPU is a guess. --calibrate times real steps.": not is_gpu and not plan.calibrated,
        "There is no loss, as the scaling law does not cover so small a model, vocabulary or run. --ladder fits one.": (
            plan.loss is None and not config.model.source
        ),
        f"The run reads its data {count(epochs)} times. A scaling law is for fresh text, so expect a higher loss.": (
            plan.loss and epochs > _FRESH_EPOCHS + 0.5
        ),
        f"The config's own width, layers or heads win over those of {request.model}.": (
            request.config and request.model and any(subject.fixes(f"model.{key}") for key in _SHAPE)
        ),
        f"Fine-tuning is planned for {count(subject.tokens)} tokens. Give --tokens, or a CONFIG with your data.": (
            has_nominal_length(request, subject)
        ),
        "`model.from` has a config and no weights. To train adapters, name the trained model.": subject.lacks_weights,
        f"The forecast is of a drill with the config's {plural(len(script), 'fault')}.": script,
        f"Faults of the kinds {', '.join(ignored)} are not simulated.": ignored,
        f"A step has {microbatches:,} microbatches, so some workers stand idle. Raise `train.batch_size`.": (
            microbatches < timing.workers
        ),
        f"A node's {a_node} GPUs are replaced together, so give --spares a multiple of that.": (
            is_gpu and timing.nodes > 1 and config.cluster.spares % a_node
        ),
        f"A batch of {count(config.tokens_per_step)} tokens is large, and may learn less from each of them.": (
            is_gpu and not subject.fixes("train.batch_size") and config.tokens_per_step > 8_000_000
        ),
        f"The last node has {plural(-gpus % a_node, 'GPU')} left over, which the cost leaves out.": (
            is_gpu and gpus > a_node and gpus % a_node
        ),
        "`run_dir` already holds a run. The plan is for a new one, which needs another `run_dir`.": (
            request.config and RunDir.holds_run(RunDir(Path(config.run_dir)).path)
        ),
        f"A config takes up to {MOST_WORKERS:,} workers, so this plan is a simulation only.": (
            timing.workers > MOST_WORKERS
        ),
        "Together the workers need more memory than this machine has. Lower `cluster.workers`, or shard the model.": (
            not is_gpu and needed > timing.world.memory_gib * 2**30
        ),
        "The trace is taken to have only the nodes that it names. If others never failed, give --trace-nodes.": (
            request.trace and not request.trace_nodes
        ),
    }
    return [remark for remark, applies in remarks.items() if applies]
