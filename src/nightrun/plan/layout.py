"""Gives a planned run the sharding, the microbatch and the recomputation that `train` would choose on its GPUs."""

from nightrun.config import LanguageModelConfig
from nightrun.config.devices import Device
from nightrun.config.hardware import Machine
from nightrun.config.schema import TrainConfig
from nightrun.config.values import with_values
from nightrun.engine.work_split import (
    SPLIT_KEYS,
    USABLE,
    Gpus,
    Split,
    Workload,
    choose_split,
    fits,
    needed_bytes,
    whole_gib,
)
from nightrun.errors import InputError
from nightrun.lm.defaults import way_to_shrink, workload
from nightrun.plan.assumptions import World

KEYS = tuple(f"train.{key}" for key in SPLIT_KEYS)


class DoesNotFit(InputError):
    """The run needs more memory, or more money, than the plan has."""


def workload_and_gpus(config: LanguageModelConfig, device: Device, world: World) -> tuple[Workload, Gpus]:
    node = Machine(cores=1, memory=0, gpus=device.per_node)
    work = workload(config, config.model, config.data.seq_len, config.train.batch_size, config.optimizer, node)
    memory = whole_gib(world.memory_gib * 2**30)
    return work, Gpus(workers=config.cluster.workers, per_node=device.per_node, memory=memory, kind=device)


def with_split(config: LanguageModelConfig, split: Split) -> LanguageModelConfig:
    return with_values(config, {f"train.{key}": getattr(split, key) for key in SPLIT_KEYS})


def best_layout(config: LanguageModelConfig, given: TrainConfig, device: Device, world: World) -> LanguageModelConfig:
    """Return the config with the keys that `given` leaves open chosen for its number of workers."""
    work, gpus = workload_and_gpus(config, device, world)
    split = choose_split(given, work, gpus)
    if fits(split, work, gpus):
        return with_split(config, split)
    kept = " and ".join(f"`train.{key}`" for key in SPLIT_KEYS if getattr(given, key) is not None)
    smaller = way_to_shrink(config.model, "")
    raise DoesNotFit(
        f"At the least this needs {needed_bytes(split, work, gpus) / 2**30:.0f} GiB on each of {gpus.workers} "
        f"{device.name}, and {USABLE * gpus.memory / 2**30:.0f} GiB can be used. Give more --gpus, a larger --gpu or a "
        f"shorter `data.seq_len`{smaller and f', or {smaller}'}{f', or leave out {kept}' if kept else ''}."
    )
