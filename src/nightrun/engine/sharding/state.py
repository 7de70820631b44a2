"""The training state, of which this worker holds some rows."""

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from nightrun.config.schema import TrainConfig
from nightrun.engine.backward import GradientSink
from nightrun.engine.digests import digest_of_sums, sums_of_bits
from nightrun.engine.gradient_sum import ExactSum
from nightrun.engine.host_values import fetched
from nightrun.engine.optim.muon import orthogonalised
from nightrun.engine.packing import unpack
from nightrun.engine.recovery.host_copier import HostCopier
from nightrun.engine.sharding.gradient_sum import ShardedExactSum, ShardedNativeSum
from nightrun.engine.sharding.layout import Shard
from nightrun.engine.sharding.mesh import Mesh
from nightrun.engine.sharding.model import ShardedModel
from nightrun.engine.state import Counters, TrainState
from nightrun.engine.task import Loss, Task
from nightrun.engine.tasks.batches import copied, moved
from nightrun.engine.tasks.calls import autocast, compute_loss, task_errors
from nightrun.engine.tasks.model_factory import CONSTANTS, constants_of
from nightrun.runtime.collectives import Group
from nightrun.store.checkpoints.tensors import WEIGHTS_PREFIX

T = TypeVar("T")

_META = torch.device("meta")


class ShardedState(TrainState):
    """One worker's rows of the state. It has no memory until `lay_out`. Methods on the whole model are collectives."""

    is_sharded = True

    def __init__(self, task: Task, device: torch.device) -> None:
        self._sharded: ShardedModel | None = None
        super().__init__(task, _META)
        self.copier = HostCopier(device, self._config.cluster.workers_per_gpu)
        self._recorded_digest = 0
        self.shapes = {name: tensor.shape for name, tensor in self.tensors().items()}  # whole
        self.mesh: Mesh

    @property
    def sharded(self) -> ShardedModel:
        assert self._sharded, "the state has not been laid out"
        return self._sharded

    def hold(self, model: nn.Module, weights: Mapping[str, Tensor] | None = None) -> None:
        super().hold(model, weights or {name: each.detach().to(_META) for name, each in model.named_parameters()})

    def _hold_constants(self) -> Tensor:
        """The packed constants are sharded like a weight, and the model's own tensors are filled from them."""
        words = len(self.factory.starting_constants())
        if self._sharded is None:
            return torch.empty(words, device=_META)
        self.frozen = constants_of(self.model) | self.frozen
        return torch.zeros(len(range(words)[self.mesh.shard.rows(words)]), device=self.mesh.shards.device)

    def _accept_constants(self) -> None:
        assert self.constants is not None
        whole, shard = self.constants.new_zeros(self.shapes[CONSTANTS]), self.mesh.shard
        whole[shard.rows(len(whole))] = self.constants
        with self.mesh.waiting():
            whole = self.mesh.shards.merge(whole)
        parameters = dict(self.model.named_parameters())
        for name, value in unpack(whole, self.factory.constants_layout).items():
            self.frozen[name].copy_(value[shard.rows(len(value))] if name in parameters else value)
        super()._accept_constants()

    def lay_out(self, mesh: Mesh) -> None:
        """Drop the state, and make room for this mesh's shard of one."""
        if had_memory := self._sharded is not None:
            self.mesh.side_work = None  # one that was cut short holds the old tensors
        self.is_set, self.mesh, self._sharded = False, mesh, None
        self.hold(self.factory.build(_META))  # the old memory goes before the new is taken
        if had_memory:
            gc.collect()  # the parts of a pass that was cut short refer to each other, and to the weights and sums
        device, feed = mesh.shards.device, self.task.make_feed(mesh.control.history)
        idle_loss = partial(self._idle_loss, moved(feed.idle_batch(), device))
        self._sharded = ShardedModel(self.model, mesh, self.task, self.factory, idle_loss)
        self.hold(self.model, self._sharded.weights)
        self.units = self._sharded.units

    def _idle_loss(self, batch: object) -> Loss:
        errors = task_errors("`loss`") if self._config.task else nullcontext()
        with errors, autocast(self._config, self.mesh.shards.device):
            return compute_loss(self.task, self.model, copied(batch), 1)

    def set_to_start(self, weights: dict[str, Tensor], seed: int) -> None:
        for name, weight in weights.items():
            shape = self.model.get_parameter(name).shape
            weight.copy_(self.factory.starting_weight(seed, name, shape)[self.mesh.shard.rows(shape[0])])
            self.after_each_weight()
            self.mesh.control.check()

    def initialize(self, seed: int) -> None:
        self.set_to_start(self.weights, seed)
        self.read_frozen()
        if self.constants is not None:
            whole = self.factory.starting_constants()
            self.constants.copy_(whole[self.mesh.shard.rows(len(whole))])
            self._accept_constants()
        self.counters = Counters()
        self.record_digest()
        self.is_set = True

    def _digested(self) -> Iterable[Tensor]:
        """The digest covers the moments too, as there may be no replica to compare them with."""
        return self.tensors().values()

    @property
    def recorded_digest(self) -> int:
        return self._recorded_digest

    def record_digest(self) -> None:
        """Take the digests. A state that is interrupted here is not intact, so no group resumes an unreported step."""
        own = sums_of_bits(self._digested())
        with self.mesh.waiting():
            own, whole = fetched([own, self.mesh.shards.sum(own[: len(self.weights)].long())])  # the weights come first
        self.counters.digest, self._recorded_digest = digest_of_sums(whole.int()), digest_of_sums(own)

    def orthogonalise(self, directions: dict[str, Tensor]) -> None:
        """Orthogonalise in rounds. In each, a rank collects one matrix and sends the result's rows back."""
        count, index, names = self.mesh.shard.count, self.mesh.shard.index, list(directions)
        for first in range(0, len(names), count):
            own = [directions[name] for name in names[first : first + count]]
            sizes = [each.numel() for each in own] + [0] * (count - len(own))
            rows, columns = self.shapes[WEIGHTS_PREFIX + names[first + index]] if index < len(own) else (0, 0)
            parts = [columns * len(range(rows)[Shard(count, rank).rows(rows)]) for rank in range(count)]
            with self.mesh.waiting():
                whole = self.mesh.shards.all_to_all(torch.cat([each.flatten() for each in own]), sizes, parts)
            if rows:
                whole = orthogonalised(whole.view(rows, columns)).flatten()
            with self.mesh.waiting():
                results = self.mesh.shards.all_to_all(whole, parts, sizes)
            for direction, result in zip(own, results.split(sizes), strict=False):
                direction.copy_(result.view_as(direction))

    def whole_norms(self, own: Tensor) -> Tensor:
        with self.mesh.waiting():
            return self.mesh.shards.sum(own.square()).sqrt()

    def whole_weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in sorted(self.weights.items()):
            whole = weight.new_zeros(self.shapes[WEIGHTS_PREFIX + name])
            whole[self.mesh.shard.rows(len(whole))] = weight
            with self.mesh.waiting():
                whole = self.mesh.shards.merge(whole)
            yield name, whole

    def shard_of(self, rank: int) -> int:
        return self.mesh.layout.shard(rank).index

    def replicas(self, group: Group) -> Group:
        return self.mesh.replicas

    def new_sum(self, train: TrainConfig) -> ExactSum:
        shapes = [self.shapes[WEIGHTS_PREFIX + name] for name in self.weights]
        kind = ShardedExactSum if train.reduction == "exact" else ShardedNativeSum
        total = kind(shapes, self.units, self.mesh)
        self.sharded.before_peak = total.settle
        return total

    def forward(self, compute: Callable[[], T]) -> T:
        return self.sharded.forward(compute)

    def backward(self, objective: Tensor, take: GradientSink) -> set[int]:
        self.sharded.backward(objective, take)
        return set()

    def passes_for(self, owners: Sequence[int], rank: int) -> int:
        """Every rank of a replica makes as many as its busiest."""
        layout, counts = self.mesh.layout, Counter(owners)
        return max((count for owner, count in counts.items() if layout.replica(owner) == self.mesh.replica), default=0)

    def collective_passes(
        self, idle: GradientSink | None = None, passes: int | None = None
    ) -> AbstractContextManager[None]:
        return self.sharded.collective_passes(idle, passes)
