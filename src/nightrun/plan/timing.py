"""How long a planned run's steps, saves and transfers of the state take."""

import math
from dataclasses import dataclass
from functools import cached_property

from nightrun.config import LanguageModelConfig
from nightrun.config.devices import Device
from nightrun.engine.evaluation.schedule import schedule_for
from nightrun.engine.guard.intervals import audit_interval, snapshot_interval
from nightrun.engine.sharding.layout import shard_count
from nightrun.engine.step_counts import our_stack
from nightrun.engine.step_time import ModelCounts, StepTime
from nightrun.engine.work_split import passes
from nightrun.lm.counts import counts_of
from nightrun.plan.assumptions import World

_FORWARD_SHARE, _TASK_SHARE = 1 / 3, 1 / 2  # of the time to train on as many tokens; tasks come in uneven batches


@dataclass(frozen=True)
class Timing:
    """The durations of a run's parts, from its config, its device and one set of assumptions."""

    config: LanguageModelConfig
    device: Device
    world: World

    @property
    def workers(self) -> int:
        return self.config.cluster.workers

    @property
    def nodes(self) -> int:
        return math.ceil(self.workers / self.device.per_node)

    @property
    def failing_together(self) -> int:
        """The number of workers that one failure takes. On one machine, nightrun takes each GPU for a node."""
        width = min(self.workers, self.device.per_node)
        return width if self.device.is_gpu and (self.nodes > 1 or self.config.cluster.spares >= width) else 1

    @cached_property
    def _model(self) -> ModelCounts:
        return counts_of(self.config)

    @property
    def microbatches(self) -> int:
        return math.ceil(self.config.train.batch_size / self.config.train.microbatch_size)

    def shards(self, workers: int | None = None) -> int:
        train, a_node = self.config.train, self.device.per_node if self.device.is_gpu else 1
        return shard_count(train.sharding, train.shards, workers or self.workers, a_node)

    def threads(self, workers: int | None = None) -> float:
        """The share of its hardware that a worker has to itself."""
        wanted = 1 if self.device.is_gpu else self.config.cluster.threads
        return min(wanted, (self.device.cores or math.inf) / (workers or self.workers))

    def step(self, workers: int | None = None) -> StepTime:
        """Return an ordinary step on so many workers, by default the planned ones."""
        train, workers = self.config.train, workers or self.workers
        return StepTime(
            model=self._model,
            stack=our_stack(train.reduction, compiles=bool(train.compile)),
            speeds=self.world,
            threads=None if self.device.is_gpu else self.threads(workers),
            per_node=self.device.per_node,
            workers=workers,
            shards=self.shards(workers),
            microbatch_size=train.microbatch_size,
            passes=passes(train.batch_size, train.microbatch_size, workers),
            recomputes=self.config.recomputes_blocks,
        )

    def step_seconds(self, workers: int | None = None) -> float:
        """Return the mean time of a step, with the guard's audits, as `metrics.jsonl` would have it."""
        step = self.step(workers)
        return sum(step.terms) + self.config.guard.enabled * step.audit_seconds / audit_interval(self.config)

    def _evaluation_seconds(self, validation_tokens: float) -> float:
        tokens = _FORWARD_SHARE * validation_tokens + _TASK_SHARE * self.world.task_tokens
        return tokens * self.step().seconds_a_token / self.workers

    @property
    def _evaluation_seconds_a_step(self) -> float:
        config, seq_len = self.config, self.config.sample_length
        held_out = round(self.world.validation_tokens / seq_len)
        schedule = schedule_for(config, round(self.world.task_tokens), {"all": held_out})
        if config.eval.on_spare or not schedule.every:
            return 0.0
        count = (config.total_steps - 1) // schedule.every
        seconds = self._evaluation_seconds(seq_len * min(held_out, schedule.validation_samples))
        return count * seconds / config.total_steps

    @property
    def start_seconds(self) -> float:
        """The time from the launch to the first step, in which DPO scores the pairs that the run will read."""
        config, world = self.config, self.world
        if not config.dpo:
            return world.start_seconds
        tokens = min(world.reference_tokens, config.total_steps * config.tokens_per_step) + world.validation_tokens
        return world.start_seconds + _FORWARD_SHARE * tokens * self.step().seconds_a_token / self.workers

    @property
    def end_seconds(self) -> float:
        """The time from the last step to the exit."""
        return self.world.end_seconds + self._evaluation_seconds(self.world.validation_tokens)

    @property
    def stall_seconds(self) -> float:
        """The time for which a save holds training up: its audit, and the copy to host memory."""
        step = self.step()
        return step.copy_stall() + self.config.guard.enabled * step.audit_seconds

    @property
    def storage_seconds(self) -> float:
        """The time to write a checkpoint, or to read one."""
        return self._model.saved_bytes / (self.world.storage_gbytes * 1e9)

    @property
    def sync_seconds(self) -> float:
        """The time to send the whole state through the group. Shards are merged, from their copies in host memory."""
        step, is_sharded = self.step(), self.config.train.is_sharded
        size, tensors = self._model.saved_bytes * (1 + is_sharded), 18 * self.config.model.n_layers
        sending = step.on_the_wire(size, max(2, self.workers), across=self.nodes, collectives=tensors)
        return sending + 2 * is_sharded * step.copy_seconds

    @property
    def steps_between_saves(self) -> int:
        every = self.config.checkpoint.every
        return int(every.value) if every.unit == "steps" else math.ceil(every.value / self.step_seconds())

    @property
    def pause_seconds(self) -> float:
        """The mean time between two steps, for copies, saves and live evaluation."""
        config, train = self.config, self.config.train
        if train.is_sharded:
            copying = self.step().shard_copy_stall / train.copy_every.value if train.copy_every else 0.0
        else:
            copying = config.guard.enabled * self.step().copy_stall() / snapshot_interval(config)
        return copying + self.stall_seconds / self.steps_between_saves + self._evaluation_seconds_a_step

    def steps_kept_in_memory(self, step: int) -> int | None:
        """The step that survivors go on from, when a node is lost after `step`."""
        if self.workers // self.shards() > 1 or self.config.train.sharding == "none":
            return step
        every = self.config.train.copy_every
        return max(0, step - 1 - (step - 1) % int(every.value)) if every else None  # a copy takes the next step

    def start_of_redo(self, audited: int) -> int:
        """The newest step in memory from which the work after an audit can be done again, or 0 if there is none."""
        if self.config.train.is_sharded:
            return audited if self.config.train.copy_every else 0
        return audited - audited % snapshot_interval(self.config)
