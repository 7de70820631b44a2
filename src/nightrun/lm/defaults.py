"""Settles the keys of a language model's config that the user left open. These are pure functions of the facts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from nightrun.config import Config, LanguageModelConfig
from nightrun.config.data import DataConfig
from nightrun.config.hardware import Machine
from nightrun.config.mix import first_weights, samples_by_epochs, settle_mix
from nightrun.config.model import ModelConfig
from nightrun.config.schema import Precision, usual_warmup_steps
from nightrun.config.settled import SettledModel, SettledOptimizer, narrowed
from nightrun.config.values import with_values
from nightrun.engine.placement import Earlier, Placement, device_and_precision, place
from nightrun.engine.work_split import Workload
from nightrun.errors import InputError
from nightrun.lm.counts import count_model
from nightrun.lm.sizes import count_footprint
from nightrun.models.architecture import Preset
from nightrun.models.registry import DEFAULT, PRESETS
from nightrun.runtime.backends.interface import Allocation

_MICROBATCH_TOKENS = {"cpu": 1024, "cuda": 16_384}
_LEAST_WIDTH_FOR_BF16 = 512  # on a CPU; the narrowest at which bf16 was measured to beat the best fp32 products
_TUNING_LENGTH, _TUNING_TOKENS_A_STEP, _TUNING_STEPS_AN_EPOCH = 1024, 8192, 8
_FEWEST_TUNING_STEPS = 24  # a dozen short examples pack into so few samples that 3 epochs would teach nothing


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What settling needs to know beside the config, and what takes files or a scheduler to find out."""

    model: ModelConfig
    """The `model` section, with the shape of the model of `from`."""
    data: DataConfig
    """The `data` section, with the tokenizer of the model of `from`."""
    seq_len: int
    vocab_size: int
    """The tokenizer's."""
    samples: Mapping[str, int]
    """One epoch of each source."""
    allocation: Allocation
    earlier: Earlier | None = None
    earlier_cpu_precision: Precision | None = None
    """That of a resumed run, if it last trained on CPUs."""


def settle(config: Config, facts: Facts) -> tuple[LanguageModelConfig, Placement]:
    """Choose every default. Each choice below depends only on the facts and on the choices above it."""
    seq_len, samples = facts.seq_len, facts.samples
    model = _with_vocabulary(facts.model, facts.vocab_size)
    config = _with_cpu_precision(config, model, facts)
    batch_size = batch_size_for(config, model, seq_len, samples)
    steps = _steps(config, model, seq_len, batch_size, samples)
    tokens_per_step = batch_size * seq_len * config.sequences_per_sample
    data = settle_mix(
        facts.data, samples, seq_len=seq_len, batch_size=batch_size, tokens_per_step=tokens_per_step, steps=steps
    )
    optimizer = _optimizer(config, model, tokens_per_step, steps)
    work = workload(config, model, seq_len, batch_size, optimizer, facts.allocation.machine)
    placement = place(config, facts.allocation, work, steps, facts.earlier)
    sections = {"model": model, "data": data, "optimizer": optimizer}
    settled = narrowed(LanguageModelConfig, config, train=placement.train, cluster=placement.cluster, **sections)
    return settled, placement


def settle_new_model(
    config: Config, machine: Machine, *, vocab_size: int, samples: Mapping[str, int]
) -> LanguageModelConfig:
    """Settle a config for data of a given size, and read no file. With `model.from`, it must have that shape."""
    model, data = config.model, config.data
    seq_len, allocation = data.seq_len or usual_length(model), Allocation(machine)
    facts = Facts(
        model=model, data=data, seq_len=seq_len, vocab_size=vocab_size, samples=samples, allocation=allocation
    )
    return settle(config, facts)[0]


def foresee_placement(config: Config, allocation: Allocation) -> Placement:
    """Place a new model before its tokenizer and data are read. That gives a lower bound for its memory."""
    model, data = _with_vocabulary(config.model, 1), config.data
    seq_len = data.seq_len or usual_length(model)
    batch_size = batch_size_for(config, model, seq_len, {})
    optimizer = _optimizer(config, model, batch_size * seq_len, 1)
    return place(
        config, allocation, workload(config, model, seq_len, batch_size, optimizer, allocation.machine), 1, None
    )


def _with_cpu_precision(config: Config, model: ModelConfig, facts: Facts) -> Config:
    """A scheduler's nodes may have other processors than the machine that submits, so only local runs get bf16."""
    machine = facts.allocation.machine
    if config.train.precision or device_and_precision(config, machine)[0] != "cpu":
        return config
    is_faster = machine.has_bf16 and config.cluster.backend == "local" and model.d_model >= _LEAST_WIDTH_FOR_BF16
    return with_values(config, {"train.precision": facts.earlier_cpu_precision or ("bf16" if is_faster else "fp32")})


def _nearest_preset(model: ModelConfig) -> Preset:
    if model.base:
        return model.family.preset_near(model.d_model)
    return PRESETS[model.preset] if model.preset else model.family.smallest_preset


def usual_length(model: ModelConfig) -> int:
    """Return the default of `data.seq_len` for plain text."""
    if model.base is None:
        return _nearest_preset(model).seq_len
    most = _TUNING_LENGTH if model.uses_transformers else model.family.longest_tuning_default
    most = most if model.is_tuning else _nearest_preset(model).seq_len
    return min(model.base.trained_length, most or model.base.trained_length)


def batch_size_for(config: Config, model: ModelConfig, seq_len: int, samples: Mapping[str, int]) -> int:
    """Fine-tuning gets a small batch. Its files are often small, and a few large steps would teach little."""
    if config.train.batch_size:
        return config.train.batch_size
    if not model.is_tuning:
        return _nearest_preset(model).batch_size
    epoch = _epoch_samples(config.data, samples)
    return max(1, min(_TUNING_TOKENS_A_STEP // seq_len, epoch // _TUNING_STEPS_AN_EPOCH))


def _epoch_samples(data: DataConfig, samples: Mapping[str, int]) -> int:
    return sum(samples[name] for name, weight in first_weights(data, samples).items() if weight > 0)


def _with_vocabulary(model: ModelConfig, tokens: int) -> SettledModel:
    if model.vocab_size is not None and model.vocab_size < tokens:
        raise InputError(
            f"`model.vocab_size` is {model.vocab_size}, but the tokenizer has {tokens} tokens. "
            "Raise it, or leave it out."
        )
    multiple = model.family.vocabulary_multiple
    return narrowed(SettledModel, model, vocab_size=model.vocab_size or -(-tokens // multiple) * multiple)


def _steps(config: Config, model: SettledModel, seq_len: int, batch_size: int, samples: Mapping[str, int]) -> int:
    duration, epoch = config.train.duration, _epoch_samples(config.data, samples)
    tokens_per_step = batch_size * seq_len * config.sequences_per_sample
    if duration is None and (total := samples_by_epochs(config.data, samples)):
        return math.ceil(round(total / batch_size, 6))
    if duration is None and config.dpo:
        return max(math.ceil(epoch / batch_size), _FEWEST_TUNING_STEPS)
    if duration is None:
        most = max(3 * epoch // batch_size, _FEWEST_TUNING_STEPS) if model.is_tuning else 4 * epoch // batch_size
        return max(1, min(20 * model.parameters(model.vocab_size) // tokens_per_step, most))
    if duration.unit == "epochs":
        return max(1, math.ceil(round(duration.value * epoch / batch_size, 6)))
    return -(-int(duration.value) // tokens_per_step) if duration.unit == "tokens" else int(duration.value)


def _optimizer(config: Config, model: ModelConfig, tokens_per_step: int, steps: int) -> SettledOptimizer:
    given = config.optimizer
    has_clip = given.update_clip is not None
    if has_clip and given.name not in ("adamw", None):  # the run chose it when it began
        raise InputError(
            f"`optimizer.update_clip` is for AdamW, and this run uses {given.name}. Remove it, or use a new `run_dir`."
        )
    usual = "adamw" if has_clip or model.is_tuning else model.family.default_optimizer(model.d_model, tokens_per_step)
    name = given.name or usual
    recipe = {} if model.is_tuning else model.family.recipe(model.d_model)
    return narrowed(
        SettledOptimizer,
        given,
        name=name,
        lr=given.lr or usual_learning_rate(model, name, dpo=bool(config.dpo)),
        warmup_steps=usual_warmup_steps(steps) if given.warmup_steps is None else given.warmup_steps,
        **{key: value for key, value in recipe.items() if key not in given.model_fields_set},
    )


def usual_learning_rate(model: ModelConfig, optimizer: str, *, dpo: bool = False) -> float:
    """Trained weights take a tenth of the rate that new ones do, and adapters are new. DPO takes far less again."""
    family = DEFAULT if model.is_tuning else model.family
    rate = family.learning_rate(model.d_model, "adamw" if model.is_tuning and optimizer == "muon" else optimizer)
    if dpo and model.is_tuning:
        return float(f"{rate / (10 if model.lora else 200):.2g}")
    return float(f"{rate / 10:.2g}") if model.is_tuning and not model.lora else rate


def way_to_shrink(model: ModelConfig, last_resort: str) -> str:
    if not model.is_tuning or model.frozen_form == "nf4":
        return last_resort
    return "set `model.lora.base: nf4`" if model.lora else "set `model.lora`"


def workload(
    config: Config, model: SettledModel, seq_len: int, batch_size: int, optimizer: SettledOptimizer, machine: Machine
) -> Workload:
    device, precision = device_and_precision(config, machine)
    length = seq_len * config.sequences_per_sample
    footprint = count_footprint(
        model, length, optimizer=optimizer.name, reduction=config.train.reduction, device=device, precision=precision
    )
    largest = max(1, _MICROBATCH_TOKENS[device] // length)
    microbatches = 2 * math.ceil(batch_size / largest / 2)  # an even number of about equal ones shares out best
    counts = count_model(model, seq_len, optimizer=optimizer.name, precision=precision, saved_bytes=footprint.saved)
    smaller = way_to_shrink(model, "choose a smaller model")
    return Workload(
        batch_size=batch_size,
        usual_microbatch=math.ceil(batch_size / microbatches),
        footprint=footprint,
        model=replace(counts, seq_len=length),
        can_shard=not config.optimizer.update_clip,
        is_foreign=config.task is not None or model.uses_transformers,
        ways_to_shrink=f"lower `data.seq_len`, or {smaller}",
    )
