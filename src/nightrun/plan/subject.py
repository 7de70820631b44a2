"""The run that is being planned: a config with every choice settled, and the record of which were the user's."""

import json
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from nightrun.api.train import as_config
from nightrun.config import Config, LanguageModelConfig
from nightrun.config.devices import DEFAULT_GPU, Device, cpu, gpu_named
from nightrun.config.hardware import Gpu, Machine
from nightrun.config.units import Amount
from nightrun.config.values import is_set, value_at, with_values
from nightrun.data.dataset import whole_samples
from nightrun.errors import InputError
from nightrun.evals.live_suite import prepare_suite, read_cost
from nightrun.lm.defaults import settle_new_model
from nightrun.lm.job import LanguageModelJob, prepare_language_model_job
from nightrun.lm.starting_model import model_section
from nightrun.models.registry import PRESETS
from nightrun.observe.progress import Display
from nightrun.plan.outlined_model import outlined_model
from nightrun.plan.request import MOST_GPUS, Request
from nightrun.runtime.backends.topology import this_machine

# For a preset with no config: GPT-NeoX's tokenizer, with its vocabulary padded to a multiple of 128.
_TOKENIZER, _VOCAB_SIZE, _BYTES_VOCAB_SIZE = "EleutherAI/gpt-neox-20b", 50_432, 257
PLACEHOLDER = "data"  # for the user's files
_ANY_CLUSTER = Machine(cores=1, memory=2**80, gpus=MOST_GPUS, gpu=Gpu("any GPU", 2**80))


class DataSizes(NamedTuple):
    """The sizes of one epoch, of a validation and of the evaluation tasks, in tokens."""

    epoch: float
    validation: int
    tasks: int


@dataclass(frozen=True)
class Subject:
    """The run that is being planned, as the user gave it and as it has been settled."""

    given: Config
    config: LanguageModelConfig
    device: Device
    data: DataSizes
    lacks_weights: bool = False
    """Whether LoRA is planned on a config.json alone, which `train` would refuse."""

    def fixes(self, key: str) -> bool:
        return is_set(self.given, key) and value_at(self.given, key) is not None

    def with_values(self, values: dict[str, Any]) -> "Subject":
        return replace(self, config=with_values(self.config, values))

    @property
    def parameters(self) -> int:
        return self.config.model.parameters(self.config.model.vocab_size)

    @property
    def tokens(self) -> int:
        return self.config.total_steps * self.config.tokens_per_step

    def with_tokens(self, tokens: float) -> "Subject":
        steps = max(1, math.ceil(tokens / self.config.tokens_per_step))
        return self.with_values({"train.duration": Amount(steps, "steps")})

    def on_workers(self, workers: int) -> "Subject":
        """A batch that was left open becomes the nearest that gives each GPU as many sequences."""
        values = {"cluster.workers": workers}
        if self.device.is_gpu and not self.fixes("train.batch_size"):
            values["train.batch_size"] = workers * max(1, round(self.config.train.batch_size / workers))
        subject = self.with_values(values)
        return (
            subject
            if value_at(self.given, "train.duration") == self.config.train.duration
            else (subject.with_tokens(self.tokens))
        )


def _given(request: Request, preset: str | None) -> Config:
    """`preset` may also be what `model.from` takes."""
    key = "preset" if preset in PRESETS else "from"
    if request.config:
        named = [f"model.{key}={json.dumps(preset, ensure_ascii=False)}"] if preset else []
        return as_config(request.config, [*named, *request.overrides])
    has_sources = any(each.lstrip().startswith("data.sources") for each in request.overrides)
    data = {"sources": {} if has_sources else {"text": PLACEHOLDER}}
    if key == "from":
        name = Path(str(preset).removesuffix("/config.json")).name.removesuffix(".json").replace("@", "-").strip(".")
        run_dir = f"runs/{name or 'model'}"
        run_dir += "-tuned" if os.path.exists(run_dir) else ""
        return as_config({"run_dir": run_dir, "model": {"from": preset}, "data": data}, request.overrides)
    content = {"run_dir": f"runs/{preset}", "model": {"preset": preset}, "data": {"tokenizer": _TOKENIZER, **data}}
    overridden = as_config(content, request.overrides)
    content["run_dir"] = f"runs/{overridden.model.preset or preset}"
    padded = [f"model.vocab_size={_VOCAB_SIZE}"] if overridden.data.tokenizer == _TOKENIZER else []
    return as_config(content, [*padded, *request.overrides])


def _device(request: Request, given: Config, machine: Machine) -> Device:
    this_cpu = cpu(machine.memory, machine.cores if given.cluster.backend == "local" else None)
    if request.gpu is not None:
        return this_cpu if request.gpu.strip().lower() == "cpu" else gpu_named(request.gpu)
    if given.train.device == "cpu":
        return this_cpu
    if not request.config:
        return gpu_named(DEFAULT_GPU)
    on_gpus = given.cluster.slurm.gpus_per_node or given.cluster.kubernetes.gpus or machine.gpus or request.gpus
    if on_gpus or given.train.device == "cuda":
        raise InputError("This run would be on GPUs. Say which, as in --gpu h100, or give --gpu cpu.")
    return this_cpu


def _sizes_of(job: LanguageModelJob) -> DataSizes:
    config, seq_len, tasks = job.config, job.config.data.seq_len, 0
    splits = {name: job.corpus.split(name, seq_len, config.data.holdout) for name in config.data.sources}
    used = {name for name, source in config.data.sources.items() if source.weight}
    used |= {name for phase in config.data.phases for name, weight in phase.weights.items() if weight}
    most = max(1, config.eval.validation_tokens // config.sample_length)
    if config.eval.tasks or config.eval.prompts:
        with TemporaryDirectory() as folder:
            suite = Path(folder) / "suite.npz"
            prepare_suite(suite, config, job.tasks, job.tokenizer, job.start.info if job.start else None, job.harness)
            tasks = read_cost(suite)
    validation = sum(min(most, split.validation) for split in splits.values())
    if apart := job.corpus.validation:
        validation += sum(whole_samples(apart, name, seq_len) for name in apart.sources)
    length = config.sample_length
    return DataSizes(length * sum(splits[name].training for name in used), length * validation, tasks)


def subject_of(request: Request, preset: str | None, display: Display) -> Subject:
    given, machine = _given(request, preset), this_machine()
    device = _device(request, given, machine)
    if a_node := device.is_gpu and (given.cluster.slurm.gpus_per_node or given.cluster.kubernetes.gpus):
        device = replace(device, per_node=a_node)
    machine = _ANY_CLUSTER if device.is_gpu else replace(machine, gpus=0)
    config = with_values(given, {"train.device": "cuda" if device.is_gpu else "cpu", "cluster.gpu_memory": None})
    with TemporaryDirectory() as folder:
        trains = request.calibrate or request.ladder  # which needs the weights
        start = None if trains else outlined_model(config, Path(folder), with_tokenizer=bool(request.config))
        lacks_weights = bool(start and start.info.seed is not None and config.model.lora)
        if request.config:
            job = prepare_language_model_job(config, None, display.preparing, machine, start=start)
            return Subject(given, job.config, device, _sizes_of(job), lacks_weights)
    if start:
        config = config.model_copy(update={"model": model_section(config, start, 0)})
    vocab_size = config.model.vocab_size or (_BYTES_VOCAB_SIZE if config.data.tokenizer == "bytes" else _VOCAB_SIZE)
    if config.train.duration and config.train.duration.unit == "epochs":
        raise InputError("A duration in epochs depends on your files. Plan from a CONFIG.")
    samples = dict.fromkeys(config.data.sources, 10**15)
    sizes = DataSizes(math.inf, len(samples) * config.eval.validation_tokens if config.data.holdout else 0, 0)
    settled = settle_new_model(config, machine, vocab_size=vocab_size, samples=samples)
    return Subject(given, settled, device, sizes, lacks_weights)
