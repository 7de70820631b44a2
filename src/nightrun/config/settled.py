"""The types of a config whose defaults have been chosen.

`Config` is what a user writes, where `None` often means "choose for me". The types here have the same keys and are
stored in the same way, but those keys have values. `api.job.prepare_job` turns the one into the other.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from nightrun.config.cluster import ClusterConfig
from nightrun.config.data import DataConfig, SourceConfig
from nightrun.config.model import LoraConfig, ModelConfig
from nightrun.config.schema import Config, Device, OptimizerConfig, Precision, Sharding, TrainConfig
from nightrun.config.section import Section
from nightrun.config.task import TaskConfig
from nightrun.config.units import Steps

S = TypeVar("S", bound=Section)

_LONGEST_KEPT_WHOLE = 16_384


def narrowed(kind: type[S], section: Section, **values: Any) -> S:
    """Return the section as a `kind`, with these valid values. Raises `ValueError` if a key of `kind` is still open."""
    fields = dict(section) | values
    for name, field in kind.model_fields.items():
        if field.is_required() and fields[name] is None:
            raise ValueError(f"`{name}` has not been settled")
    return kind.model_construct(section.model_fields_set | values.keys(), **fields)


class PlacedCluster(ClusterConfig):
    workers: int


class SettledCluster(PlacedCluster):
    threads: int


class SettledTrain(TrainConfig):
    duration: Steps
    batch_size: int
    microbatch_size: int
    sharding: Sharding
    compile: bool
    device: Device
    precision: Precision


class SettledOptimizer(OptimizerConfig):
    """Its `name` is None only if the task brings its own optimizer."""

    lr: float
    warmup_steps: int


class SettledLora(LoraConfig):
    alpha: float
    targets: list[str]


class SettledModel(ModelConfig):
    vocab_size: int
    lora: SettledLora | None = None


class SettledSource(SourceConfig):
    weight: float


class SettledData(DataConfig):
    sources: dict[str, SettledSource]  # type: ignore[assignment]  # it is frozen, so its items may be narrowed
    seq_len: int


class PlacedConfig(Config):
    """A config with its number of workers, which is all that a supervisor needs. `nightrun watch` settles no more."""

    cluster: PlacedCluster


class SettledConfig(PlacedConfig):
    """The config of a run of any task, with every default chosen."""

    train: SettledTrain
    optimizer: SettledOptimizer
    cluster: SettledCluster

    @property
    def user_task(self) -> TaskConfig:
        """The `task` section, for code that runs only if there is one."""
        assert self.task
        return self.task

    @property
    def total_steps(self) -> int:
        return int(self.train.duration.value)

    @property
    def sample_length(self) -> int:
        """The tokens of a sample. A sample of a task's own dataset counts as one."""
        return 1

    @property
    def tokens_per_step(self) -> int:
        return self.train.batch_size * self.sample_length

    @property
    def source_weights(self) -> dict[str, float]:
        return {}

    @property
    def recomputes_blocks(self) -> bool:
        return bool(self.train.activation_checkpointing)


class LanguageModelConfig(SettledConfig):
    """The settled config of a run that trains the config's `model` on its `data`."""

    model: SettledModel
    data: SettledData

    @property
    def sample_length(self) -> int:
        return self.data.seq_len * self.sequences_per_sample

    @property
    def source_weights(self) -> dict[str, float]:
        return {name: source.weight for name, source in self.data.sources.items()}

    @property
    def recomputes_blocks(self) -> bool:
        """On a CPU the key is stored as the user left it, so that its default follows a later change of length."""
        train = self.train
        if train.activation_checkpointing is not None:
            return train.activation_checkpointing
        return self.data.seq_len > _LONGEST_KEPT_WHOLE


def read_placed(content: Mapping[str, Any]) -> PlacedConfig:
    """Read the config in the record of any run, also one of `nightrun watch`."""
    config = Config.model_validate(content)
    return narrowed(PlacedConfig, config, cluster=narrowed(PlacedCluster, config.cluster))


def read_settled(content: Mapping[str, Any]) -> SettledConfig:
    """Read a settled config that was stored or sent. Raises `ValueError` if it is not valid, or leaves a key open."""
    if "data" in content:
        return read_language_model(content)
    config = Config.model_validate(content)
    return narrowed(SettledConfig, config, **_common_sections(config))


def read_language_model(content: Mapping[str, Any]) -> LanguageModelConfig:
    config = Config.model_validate(content)
    lora = config.model.lora and narrowed(SettledLora, config.model.lora)
    sources = {name: narrowed(SettledSource, source) for name, source in config.data.sources.items()}
    model, data = narrowed(SettledModel, config.model, lora=lora), narrowed(SettledData, config.data, sources=sources)
    return narrowed(LanguageModelConfig, config, model=model, data=data, **_common_sections(config))


def _common_sections(config: Config) -> dict[str, Section]:
    return {
        "train": narrowed(SettledTrain, config.train),
        "optimizer": narrowed(SettledOptimizer, config.optimizer),
        "cluster": narrowed(SettledCluster, config.cluster),
    }
