"""Every config key, with its type, default and meaning."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from nightrun.config.cluster import ClusterConfig
from nightrun.config.data import DataConfig
from nightrun.config.evaluation import EvalConfig
from nightrun.config.model import ModelConfig
from nightrun.config.monitoring import AlertsConfig, TrackersConfig
from nightrun.config.section import Section, Text
from nightrun.config.task import TaskConfig
from nightrun.config.units import Amount, Count, Duration, Interval, Number, Steps, Time

Device = Literal["cpu", "cuda"]
Precision = Literal["fp32", "bf16"]
Sharding = Literal["none", "full", "hybrid"]
Beta = Annotated[Number, Field(ge=0, lt=1)]


def usual_warmup_steps(steps: int) -> int:
    return min(2000, steps // 20)


class TrainConfig(Section):
    """How long a run trains, and how a step is computed."""

    duration: Duration | None = None
    """`2000 steps`, `20M tokens` or `3 epochs`. Default: 20 tokens a parameter, but at most 4 epochs. With
    `model.from`, at most 3 epochs or 24 steps, whichever is more. For DPO, 1 epoch or 24 steps. For a task's own
    dataset, 10 epochs or 100 steps."""
    batch_size: Count | None = Field(default=None, ge=1, le=2**20)
    """Sequences in a step, over all workers. Default: the preset's. With `model.from`, 8,192 tokens, and less if an
    epoch would have under 8 steps. For a task's own dataset, 64 samples. In DPO each is a sample of two sequences,
    which hold one or more pairs."""
    microbatch_size: Count | None = Field(default=None, ge=1)
    """Sequences that a worker computes at once. It is part of the numerics fingerprint, so its default is chosen
    once for the run: about 1,024 tokens on a CPU, and on GPUs up to 16,384, as far as that fits and keeps all busy.
    A sharded run gets up to four times that if it is faster."""
    reduction: Literal["exact", "native"] = "exact"
    """`exact` sums gradients as integers. `native` uses float collectives: the same bits only on the same layout."""
    sharding: Sharding | None = None
    """`full` shares the weights and the optimizer's state out over all workers. `hybrid` does so over `shards` of them,
    and repeats that. The bits are those of `none`. Default: `none` on a CPU, and on GPUs the fastest that fits."""
    shards: Count | None = Field(default=None, ge=1)
    """With `hybrid`, the fewest workers that share one replica. Default: those of a node, and at least 2. On
    GPUs, those of as many nodes as the model needs."""
    copy_every: Steps | None = Amount(10, "steps")
    """With sharding, how often each shard is copied to another node's memory. A failure goes back at most this far.
    `null` saves that memory, and a shard that has no replica then comes back from the checkpoint."""
    activation_checkpointing: bool | None = None
    """Compute each block again in the backward pass, to save memory. It changes no bit. Default: on GPUs, if that is
    the fastest way to fit. On a CPU, at a `data.seq_len` over 16,384."""
    compile: bool | None = None
    """Compile the blocks with `torch.compile`, and on GPUs fuse the loss. It is part of the numerics fingerprint.
    Default: on GPUs for Llama, Qwen3 and MPT without a `task`, if the machine can; a resume keeps what the run had."""
    device: Device | None = None
    """Default: `cuda` where there is a GPU."""
    precision: Precision | None = None
    """Precision of the forward and backward pass; weights stay fp32. Default: `bf16` for a language model on CUDA,
    or from width 512 on a local CPU that has bf16, and otherwise `fp32`. A language model on CPUs resumes with the
    precision that it had."""

    @property
    def is_sharded(self) -> bool:
        return self.sharding in ("full", "hybrid")


class OptimizerConfig(Section):
    """The update rule and the schedule of its learning rate."""

    name: Literal["adamw", "lion", "muon"] | None = None
    """The update rule. `muon` is for the blocks' matrices, with the first of `betas` as its momentum, and leaves the
    other weights to AdamW. Default: `muon` for a new model (an MPT only up to width 512) with at least 4 tokens a step
    for each unit of width, and otherwise, or with `update_clip`, `adamw`."""
    lr: Number | None = Field(default=None, gt=0, le=1e6)
    """Peak learning rate. Default: 2e-3 at width 128, and less for wider models. A fifth of that for Lion, and three
    times for Muon on a new MPT, or five on a new Llama. With `model.from` and no LoRA, a tenth. DPO from a trained
    model takes a twentieth of that, or with LoRA a tenth of its rate."""
    warmup_steps: Count | None = Field(default=None, ge=0)
    """Steps over which the rate rises to its peak. Default: a twentieth of the run, at most 2,000."""
    schedule: Literal["cosine", "wsd"] = "cosine"
    """After warm-up: a cosine decay, or warm-up-stable-decay, which holds the peak and then falls in a line. A new
    Llama or Qwen3 has its own defaults for this and the next three keys, which `docs/model.md` gives."""
    decay_share: Number = Field(default=0.2, ge=0, le=1)
    """With `wsd`, the last share of the run over which the rate falls."""
    final_lr_share: Number = Field(default=0.1, ge=0, le=1)
    """The last step's rate, as a share of the peak."""
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    """Decay rates of the moving averages."""
    eps: Number = Field(default=1e-8, gt=0)
    """Added to AdamW's denominator."""
    weight_decay: Number = Field(default=0.1, ge=0)
    """Decoupled weight decay, times the learning rate. Norm weights have none."""
    clip: Number | None = Field(default=1.0, ge=0)
    """Largest gradient norm. `null` or 0 switches clipping off, which is the default for a task with its own dataset
    and optimizer."""
    update_clip: Number | None = Field(default=None, gt=0)
    """AdamW only: shrink a tensor's update when its gradient, in units of its usual size, has a root mean square
    above this. 1 is the usual value."""
    z_loss: Number = Field(default=0.0, ge=0)
    """Weight of a penalty on the square of the softmax's log-normaliser, which keeps logits from drifting. 1e-4 is
    the usual value. The reported loss leaves it out."""
    embedding_grad_scale: Number = Field(default=1.0, gt=0, le=1)
    """Shrinks the gradient that reaches the embedding through the input. 0.1 is the usual value."""

    @model_validator(mode="after")
    def _update_clip_needs_adamw(self) -> Self:
        if self.update_clip and self.name not in ("adamw", None):
            raise ValueError("update_clip applies to adamw only; remove it, or set `name: adamw` in a new run")
        return self


KEYS_OF_OUR_OPTIMIZERS = ("name", "betas", "eps", "weight_decay", "update_clip")  # a task's own optimizer has none


class DpoConfig(Section):
    """Preference tuning. Sources of `chosen` and `rejected` answers make a run DPO, with or without this section."""

    beta: Number = Field(default=0.1, gt=0, le=1e3)
    """Turns log-probabilities into rewards. A higher value keeps the model closer to the one that it starts from."""
    sft_weight: Number = Field(default=0.0, ge=0, le=1e3)
    """Adds so much of the chosen answer's mean cross-entropy to each pair's loss, which keeps that answer likely."""


class GuardConfig(Section):
    """The checks for loss spikes and wrong arithmetic."""

    enabled: bool = True
    """Watch for loss spikes and wrong arithmetic, and intervene. Off, a step that is not finite is still skipped."""
    audit_every: Steps | None = None
    """How often a microbatch of each worker is computed again on another node, and whole states are compared.
    Default: `100 steps`. On GPUs, up to 400 if a step has few passes, and fewer for long steps on a large cluster."""


class CheckpointConfig(Section):
    """When a run is saved, and which checkpoints it keeps."""

    every: Interval = Amount(600, "seconds")
    """`100 steps` or `10 minutes`. A run also saves when it is stopped and when it ends."""
    keep: Count = Field(default=3, ge=1)
    """How many of the newest checkpoints to keep. A model that was once final is kept besides."""
    keep_best: Count = Field(default=0, ge=0)
    """Also keep so many with the lowest validation loss. A step is saved whenever its loss is among them."""
    keep_every: Steps | None = None
    """Also save and keep each step that is a multiple of this, such as `10000 steps`."""
    retry_for: Time = Amount(60, "seconds")
    """How long to keep trying the last save, on a full disk say, before giving up."""
    remote: Text | None = None
    """An fsspec URL such as `s3://bucket/runs/plays`. Checkpoints are uploaded there in the background, and a machine
    without the run directory resumes from it."""


class FaultConfig(Section):
    """One fault to rehearse."""

    kind: Literal[
        "kill",
        "hang",
        "spin",
        "freeze",
        "slow",
        "crash",
        "cut",
        "node_down",
        "gpu_lost",
        "disk_full",
        "nan",
        "bitflip",
        "corrupt",
        "oom",
    ]
    """What happens. `docs/drills.md` describes each kind."""
    step: Count = Field(ge=1)
    """The step in which it happens."""
    rank: Count = Field(default=0, ge=0)
    """The worker that it happens to."""
    during: Literal["compute", "reduce", "save", "join", "eval", "audit", "reference"] = "compute"
    """The moment: before the step's first microbatch, in its collective, or in the first save, recovery, evaluation,
    audit or scoring of DPO's reference from that step on."""
    lasts: Time | None = None
    """The time after which `slow`, `node_down`, `gpu_lost` or `corrupt` is over. Default: a node comes back when it
    is restarted, and the others last. With it, `oom` repeats for so long, until the microbatch is smaller."""


class Config(Section):
    """A training run. Only `run_dir` and either one source or a task are required."""

    run_dir: Text
    """The folder for everything that the run writes."""
    seed: Count = Field(default=0, ge=0, lt=2**63)
    """Decides the starting weights, the order of the data and dropout."""
    task: TaskConfig | None = None
    """Your own model, dataset and loss. Default: a language model, from `model` and `data`."""
    model: ModelConfig = Field(default_factory=lambda: ModelConfig.model_validate({}))
    data: DataConfig = Field(default_factory=lambda: DataConfig.model_construct(set(), sources={}))
    dpo: DpoConfig | None = None
    """Preference tuning. Default: DPO if the sources are preference pairs."""
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    cluster: ClusterConfig = ClusterConfig()
    guard: GuardConfig = GuardConfig()
    eval: EvalConfig = EvalConfig()
    trackers: TrackersConfig = TrackersConfig()
    alerts: AlertsConfig = AlertsConfig()
    faults: list[FaultConfig] = []
    """Faults to rehearse. Each fires once."""

    @model_validator(mode="before")
    @classmethod
    def _data_or_task(cls, given: Any) -> Any:
        """Without a task, an empty `data` section makes the error name the key that is missing."""
        return {"data": {}, **given} if isinstance(given, dict) and given.get("task") is None else given

    @model_validator(mode="after")
    def _keys_suit_the_task(self) -> Self:
        if self.trains_language_model:
            if self.task and not self.task.shuffle:
                raise ValueError("`task.shuffle` is for a task's own dataset; set `data.shuffle` instead")
            return self
        duration, settings = self.train.duration, self.eval
        idle = {
            "`model`": "model" in self.model_fields_set,
            "`dpo`": self.dpo,
            "`eval.tasks`": settings.tasks,
            "`eval.prompts`": settings.prompts,
            "`optimizer.z_loss`": self.optimizer.z_loss,
            "`optimizer.embedding_grad_scale`": self.optimizer.embedding_grad_scale != 1,
            "a `train.duration` in tokens": duration and duration.unit == "tokens",
        }
        if key := next(filter(idle.get, idle), None):
            raise ValueError(
                f"{key} is for language models, and this config has a `task` and no `data`. Remove it, or for a "
                "subclass of LanguageModelTask add `data.sources`"
            )
        return self

    @model_serializer(mode="wrap")
    def _without_absent_sections(self, dump: SerializerFunctionWrapHandler) -> Any:
        absent = ["task"] if self.task is None else [] if self.trains_language_model else ["model", "data"]
        absent += ["dpo"] if self.dpo is None else []
        return {key: value for key, value in dump(self).items() if key not in absent}

    @model_validator(mode="after")
    def _spare_to_evaluate(self) -> Self:
        if self.eval.on_spare and not self.cluster.spares:
            raise ValueError("`eval.on_spare` needs a spare; set `cluster.spares: 1`, or remove it")
        return self

    @model_validator(mode="after")
    def _update_clip_needs_whole_tensors(self) -> Self:
        if self.optimizer.update_clip and self.train.is_sharded:
            raise ValueError(
                "`optimizer.update_clip` needs each tensor whole; remove it, or set `train.sharding: none`"
            )
        return self

    @property
    def sequences_per_sample(self) -> int:
        """A sample of preference pairs has a sequence for each answer."""
        return 2 if self.dpo else 1

    @property
    def trains_language_model(self) -> bool:
        """False for a task that brings its own model and dataset. `model` and `data` then mean nothing."""
        return bool(self.data.sources)
