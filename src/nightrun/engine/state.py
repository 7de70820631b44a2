"""The training state: everything that affects a later step, as one value."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from nightrun.config.schema import TrainConfig
from nightrun.engine.backward import GradientSink, backward, backward_at_once, units_of
from nightrun.engine.digests import digest, digest_of_sums, sums_of_bits
from nightrun.engine.gradient_scales import Scales
from nightrun.engine.gradient_sum import ExactSum, NativeSum
from nightrun.engine.guard.detector import Detector
from nightrun.engine.guard.ledger import UNRECORDED, last_trusted_step
from nightrun.engine.host_values import fetched
from nightrun.engine.optim.muon import hidden_matrices, orthogonalised
from nightrun.engine.optim.rules import MUON, RULES
from nightrun.engine.optim.torch_optimizer import TorchOptimizer
from nightrun.engine.packing import as_words, pack, unpack
from nightrun.engine.recovery.host_copier import HostCopier
from nightrun.engine.task import Task
from nightrun.engine.tasks.model_factory import CONSTANTS, constants_of, is_trained
from nightrun.runtime.collectives import Group
from nightrun.runtime.messages.reports import Debt
from nightrun.store.checkpoints.tensors import WEIGHTS_PREFIX

T = TypeVar("T")


@dataclass
class Counters:
    """The part of the training state that is not held in tensors."""

    step: int = 0  # finished steps
    lineage: int = 1  # the length that the history of settings had when the last step was taken
    updates: int = 0  # steps that were applied
    skipped_in_a_row: int = 0
    scales: Scales | None = None  # of the next step's sum of gradients, once a step has shown their sizes
    digest: int = 0  # the weights' digest right after the last update
    audited_step: int = 0  # the step at which the replicas' whole states were last found equal
    unaudited: dict[str, Debt] = field(default_factory=dict)  # the ledger; see guard/ledger.py
    detector: Detector = field(default_factory=Detector)


_COUNTERS = TypeAdapter(Counters)


class TrainState:
    """The weights, the optimizer's state and the counters, whole on each worker.

    `ShardedState` replaces the methods that would need another worker's rows.
    """

    is_sharded = False

    def __init__(self, task: Task, device: torch.device) -> None:
        self.task, self.factory, self._config = task, task.make_model_factory(), task.run_context.config
        self.after_each_weight: Callable[[], None] = lambda: None  # rounding a large model to NF4 takes minutes
        self.hold(self.factory.build(device))
        self.copier = HostCopier(device, self._config.cluster.workers_per_gpu)
        self.counters = Counters()
        self.is_set = False  # the tensors hold no values until they are initialised, loaded or received

    def hold(self, model: nn.Module, weights: Mapping[str, Tensor] | None = None) -> None:
        """Take the model over. `weights` are the parts of its parameters that this worker has."""
        self.model, parameters = model, dict(model.named_parameters())
        held: dict[str, Tensor] = {**(weights or parameters)}
        self.weights = {name: weight for name, weight in held.items() if is_trained(parameters[name])}
        # Unless the factory lists them as constants, frozen weights come from it again, and are never saved or sent.
        self.frozen = {name: weight for name, weight in held.items() if name not in self.weights}
        self.constants = self._hold_constants() if self.factory.constants_layout else None
        self._frozen_digest = -1
        self.units = units_of(list(self.weights.values()))
        name = self._config.optimizer.name
        self.optimizer = None if name else TorchOptimizer.of(self.task, model)
        matrices = hidden_matrices(self.task.blocks(model)) if name == "muon" else set()
        usual = RULES[name if name and name != "muon" else "adamw"]
        self.rules = {each: MUON if parameters[each] in matrices else usual for each in self.weights if name}
        self.moments = {
            each: [torch.zeros_like(self.weights[each]) for _ in rule.moments] for each, rule in self.rules.items()
        }

    def _hold_constants(self) -> Tensor:
        """Make the frozen weights and the buffers views of one tensor, which is saved and sent like any other."""
        live = constants_of(self.model)
        words = pack(live)[0].to(next(iter(self.weights.values())).device)
        for name, view in unpack(words, self.factory.constants_layout).items():
            live[name].data = view
        self.frozen = {CONSTANTS: words}
        return words

    @property
    def step(self) -> int:
        return self.counters.step

    @property
    def trusted_step(self) -> int:
        """The last step up to which every gradient came from a device that has since passed an audit."""
        return last_trusted_step(self.counters.unaudited, self.step)

    @property
    def safe_step(self) -> int:
        """The earliest step that the guard may still have to go back to."""
        detector = self.counters.detector
        before_onset = detector.safe_step(self.step) if detector.window else self.step
        return min(self.counters.audited_step, self.trusted_step, max(before_onset, self.task.run_context.source_since))

    def is_intact(self) -> bool:
        return self.is_set and self.own_digest() == self.recorded_digest

    def own_digest(self) -> int:
        """Return the digest of the weights that this worker holds now."""
        return self.digest_from(fetched(self.own_sums()))

    def own_sums(self) -> list[Tensor]:
        """Return what `digest_from` needs, on the device."""
        frozen = [sums_of_bits(map(as_words, self.frozen.values()))] if self.frozen else []
        return [sums_of_bits(self._digested()), *frozen]

    def digest_from(self, sums: Sequence[Tensor]) -> int:
        return digest_of_sums(sums[0]) ^ (digest_of_sums(sums[1]) ^ self._frozen_digest if self.frozen else 0)

    def _digested(self) -> Iterable[Tensor]:
        return self.weights.values()

    def frozen_damage(self) -> int:
        """Return 0 if the frozen weights are as they were read, and otherwise another number."""
        return self._digest_of_frozen() ^ self._frozen_digest if self.frozen else 0

    def _digest_of_frozen(self) -> int:
        return digest(map(as_words, self.frozen.values()))

    def set_to_start(self, weights: dict[str, Tensor], seed: int) -> None:
        for name, weight in weights.items():
            weight.detach().copy_(self.factory.starting_weight(seed, name, weight.shape))
            self.after_each_weight()

    def read_frozen(self) -> None:
        """Read the frozen weights from the factory if they are missing or damaged."""
        if self.constants is None and self.frozen_damage():
            self._frozen_digest = -1
            self.set_to_start(self.frozen, seed=0)
            self._frozen_digest = self._digest_of_frozen()

    def _accept_constants(self) -> None:
        """Finish setting the constants, once `self.constants` has its values."""
        self._frozen_digest = self._digest_of_frozen()

    @property
    def recorded_digest(self) -> int:
        """The weights' digest right after the last update."""
        return self.counters.digest

    def record_digest(self) -> None:
        self.counters.digest = digest(self.weights.values())

    def orthogonalise(self, directions: dict[str, Tensor]) -> None:
        """Orthogonalise in place. Each replica does it, so a wrong result shows as a difference between them."""
        for direction in directions.values():
            direction.copy_(orthogonalised(direction))

    def whole_norms(self, own: Tensor) -> Tensor:
        return own

    def whole_weights(self) -> Iterator[tuple[str, Tensor]]:
        return iter(sorted(self.weights.items()))

    def shard_of(self, rank: int) -> int:
        """Return the index of a rank's shard. Ranks with the same index should hold the same bits."""
        return 0

    def replicas(self, group: Group) -> Group:
        """Return the group of ranks whose sums of gradients remain to be added up."""
        return group

    def new_sum(self, train: TrainConfig) -> ExactSum:
        weights, kind = list(self.weights.values()), ExactSum if train.reduction == "exact" else NativeSum
        return kind([each.shape for each in weights], self.units, weights[0].device)

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()

    def backward(self, objective: Tensor, take: GradientSink) -> set[int]:
        """Hand the gradients to `take`. For a user's task, return the indices of the weights that got none."""
        weights = list(self.weights.values())
        if self._config.task:
            return backward_at_once(objective, weights, self.units, take)
        backward(objective, weights, self.units, take)
        return set()

    def passes_for(self, owners: Sequence[int], rank: int) -> int:
        """Return the number of passes that a rank makes, given the owner of each microbatch."""
        return owners.count(rank)

    def collective_passes(
        self, idle: GradientSink | None = None, passes: int | None = None
    ) -> AbstractContextManager[None]:
        """Return the context in which a rank makes its passes, even if it has none. See `ShardedModel`'s method."""
        return nullcontext()

    def initialize(self, seed: int) -> None:
        self.set_to_start(self.weights, seed)
        self.read_frozen()
        for moments in self.moments.values():
            for moment in moments:
                moment.zero_()
        if self.optimizer:
            self.optimizer.reset()
        if self.constants is not None:
            self.constants.copy_(self.factory.starting_constants())
            self._accept_constants()
        self.counters, self.is_set = Counters(digest=digest(self.weights.values())), True

    def tensors(self) -> dict[str, Tensor]:
        """Return every tensor of the state, each in fp32."""
        return self.fixed_tensors() | (self.optimizer.tensors() if self.optimizer else {})

    def fixed_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that every state of this run has, and that are loaded by writing to them."""
        tensors = {WEIGHTS_PREFIX + name: weight.detach() for name, weight in self.weights.items()}
        for name, moments in self.moments.items():
            for kind, moment in zip(self.rules[name].moments, moments, strict=True):
                tensors[f"optimizer.{name}.{kind}"] = moment
        return tensors if self.constants is None else tensors | {CONSTANTS: self.constants}

    def values(self) -> dict[str, Any]:
        """Return the rest of the state, as JSON."""
        values = {**_COUNTERS.dump_python(self.counters, mode="json"), "spec": self.factory.spec(self.model)}
        if self.optimizer:
            values["optimizer"] = self.optimizer.describe()
        if self.constants is not None and not self.is_sharded:
            values["constants_digest"] = self._frozen_digest
        return values

    def load_values(self, values: dict[str, Any], tensors: Mapping[str, Tensor] | None = None) -> None:
        """Finish loading a state, after its fixed tensors. `tensors` has those of a torch optimizer."""
        self.read_frozen()
        if self.constants is not None:
            self._accept_constants()
        if self.optimizer:
            self.optimizer.load(tensors or {}, values["optimizer"])
        self.counters = _COUNTERS.validate_python(values)
        if "unaudited" not in values and self.counters.audited_step < self.step:
            self.counters.unaudited = {UNRECORDED: Debt(self.counters.audited_step)}
        self.is_set = True

    def load(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        for name, tensor in self.fixed_tensors().items():
            tensor.copy_(tensors[name])
        self.load_values(values, tensors)

    def weights_sha256(self) -> str:
        """Hash each weight's name and fp32 bytes, in the order of the names."""
        digest = hashlib.sha256()
        for name, weight in self.whole_weights():
            digest.update(name.encode())
            digest.update(weight.detach().cpu().reshape(-1).numpy().data)
        return digest.hexdigest()
