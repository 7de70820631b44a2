"""How long a step takes under one split, term by term. Pure arithmetic, and the same for nightrun and a stock stack."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from nightrun.config.devices import Speeds
from nightrun.engine.footprint import MUON_SHARED_FROM, WHOLE_BLOCKS
from nightrun.engine.step_counts import Moves, Stack

_FULL_SPEED_TOKENS = 16_384
# A published MFU is that of a whole step on one node. By the counts for a stock stack, this much of it is arithmetic.
_ARITHMETIC_SHARE = 0.935
_PUBLISHED_UP_TO = 512  # GPUs
_FORWARD_SHARE = 1 / 3
_SYNC_SECONDS = 50e-6  # until the device has work again


@dataclass(frozen=True, kw_only=True)
class ModelCounts:
    """The sizes of a language model from which the time of a pass follows."""

    parameters: int
    trained: int
    vocabulary_parameters: int
    layers: int
    width: int
    vocab_size: int
    seq_len: int
    """The tokens of a sample, over all its sequences."""
    flops: int
    """For each token, forward and backward."""
    attention_flops: int
    saved_bytes: float
    """The trained weights and their moments."""
    is_half: bool
    gathers_half: bool
    packed_bytes: float | None = None
    """For each parameter of a block, if those are frozen and packed. The embedding and the head are then in bf16."""
    muon_matrices: tuple[tuple[int, int], ...] = ()
    """The shapes that Muon orthogonalises in each block."""

    @property
    def gathered_value_bytes(self) -> float:
        return self.packed_bytes or (2 if self.gathers_half else 4)


class Terms(NamedTuple):
    """Seconds, by what they are spent on."""

    arithmetic: float = 0
    attention: float = 0  # what it loses by being deterministic
    activations: float = 0  # moving the wider ones
    gradients: float = 0  # moving them and the weights on the device
    traffic: float = 0  # the part that arithmetic does not hide
    update: float = 0


@dataclass(frozen=True, kw_only=True)
class StepTime:
    """One split of a step, for one stack on one kind of hardware."""

    model: ModelCounts
    stack: Stack
    speeds: Speeds
    threads: float | None = None
    """The cores that a worker has to itself, if it has no GPU."""
    per_node: int
    workers: int
    shards: int
    microbatch_size: int
    passes: int
    """Those of the busiest worker."""
    recomputes: bool
    keeps_gathered: bool = False
    """Whether the weights stay whole from the first gather to the update, which FSDP2 offers."""

    @property
    def on_gpus(self) -> bool:
        return self.threads is None

    @cached_property
    def _flops_a_second(self) -> float:
        speeds = self.speeds
        rate = speeds.peak_tflops * 1e12 * speeds.mfu * speeds.kernel_speed
        if self.threads is not None:
            return rate * self.threads
        return rate / _ARITHMETIC_SHARE * (1 - (1 - speeds.speed_at_scale) * min(1, self.workers / _PUBLISHED_UP_TO))

    @cached_property
    def seconds_a_token(self) -> float:
        """The time of the arithmetic alone, forward and backward."""
        half, tokens = self.speeds.half_speed_tokens, self.microbatch_size * self.model.seq_len
        filled = min(1.0, (1 + half / _FULL_SPEED_TOKENS) / (1 + half / tokens))
        return self.model.flops / (self._flops_a_second * filled)

    def _on_device(self, size: float) -> float:
        return size / (self.speeds.memory_gbytes * 1e9 * self.speeds.kernel_speed)

    def on_the_wire(self, size: float, ranks: int, *, across: int, collectives: int) -> float:
        """Return the time of a ring through `ranks` workers on `across` nodes, which shares out `size` bytes."""
        speeds, a_node = self.speeds, ranks / across
        rate = speeds.link_gbytes
        if across > 1:  # a node's other rings take their share of its network
            network = speeds.network_gbits / 8 * a_node / self.per_node
            rate = min(rate, network) if a_node > 1 else network
        latency = collectives * (across - 1) * speeds.hop_microseconds / 1e6
        return size * (ranks - 1) / ranks / (rate * 1e9 * speeds.wire_share) + latency

    def _over_shards(self, size: float, collectives: int) -> float:
        across = math.ceil(self.shards / self.per_node)
        return self.on_the_wire(size, self.shards, across=across, collectives=collectives)

    def _over_replicas(self, size: float) -> float:
        """Return the time to sum `size` bytes of gradients, of which each worker has its shard's."""
        replicas = self.workers // self.shards
        across = min(replicas, math.ceil(self.workers / self.per_node))
        return self.on_the_wire(2 * size / self.shards, replicas, across=across, collectives=2)

    def _exposed(self, traffic: float, computing: float) -> float:
        """Return the time that traffic adds to the computing beside it."""
        return traffic - self.speeds.overlap * min(traffic, computing)

    @property
    def _moves(self) -> Moves:
        return self.stack.sharded if self.shards > 1 else self.stack.whole

    @property
    def pass_bytes(self) -> float:
        """What a worker moves on its device in the mean pass, whatever the microbatch's size."""
        model, moves = self.model, self._moves
        gradients = (moves.gradient + moves.receiving / self.shards) * model.trained
        gradients += moves.head * min(model.trained, model.vocab_size * model.width)
        if self.shards == 1:
            return gradients + moves.weight * model.is_half * model.parameters
        first, for_forward, for_backward = self.gathered_bytes
        values = (first / self.passes + for_forward + for_backward) / model.gathered_value_bytes
        return gradients + (moves.weight + moves.gathering / self.shards) * values

    @property
    def update_bytes(self) -> float:
        return self._moves.update * self.model.trained / self.shards

    @property
    def gathered_bytes(self) -> tuple[float, float, float]:
        """The weights that a sharded step gathers before it begins, and then for a forward and a backward pass."""
        model, embedding = self.model, self.model.vocab_size * self.model.width
        a_value = 2 if model.packed_bytes else self.stack.gathered_embedding if model.is_half else 4
        block = model.gathered_value_bytes * (model.parameters - model.vocabulary_parameters) / model.layers
        # The blocks at each turn of a pass stay whole, and so does a head of its own.
        again = 0.0 if self.keeps_gathered else block * max(0, model.layers - WHOLE_BLOCKS)
        once = block * (model.layers - 1) - again + a_value * max(0, model.vocabulary_parameters - embedding)
        return a_value * embedding + block, again + once / self.passes, again

    @cached_property
    def _computing(self) -> Terms:
        """One pass, without its traffic."""
        model, stack, tokens = self.model, self.stack, self.microbatch_size * self.model.seq_len
        again = self.speeds.recompute_cost if self.recomputes else 1
        arithmetic = tokens * self.seconds_a_token * again
        slower = 1 / self.speeds.attention_speed - 1 if stack.is_deterministic else 0
        wider = stack.stream * model.layers * model.width * again + stack.logit * model.vocab_size
        return Terms(
            arithmetic=arithmetic,
            attention=arithmetic * model.attention_flops / model.flops * slower,
            activations=self._on_device(tokens * wider) if model.is_half and self.on_gpus else 0,
            gradients=self._on_device(self.pass_bytes),
        )

    def _traffic(self) -> float:
        """Return the time that a step waits for collectives."""
        model, stack, layers = self.model, self.stack, self.model.layers
        forward = _FORWARD_SHARE * sum(self._computing)
        backward = sum(self._computing) - forward
        sums, block = stack.sent * model.trained, (model.parameters - model.vocabulary_parameters) / layers

        def last_sums(blocks: int) -> float:
            return sums * min(1.0, (blocks * block + model.vocab_size * model.width) / model.parameters)

        late = last_sums(stack.late_blocks if self.shards > 1 else 1)
        between_replicas, waits = self._over_replicas(sums - late), self._over_replicas(late)
        if self.shards == 1:
            return waits + self._exposed(between_replicas, backward)
        # The first block and the embedding are needed before anything is computed, and their gradients come last.
        first, for_forward, for_backward = self.gathered_bytes
        ahead = self._over_shards(for_forward, layers - 1)
        behind = self._over_shards(for_backward + sums - last_sums(1), (layers - 1) * (2 if for_backward else 1))
        # Shards within a node leave the network to the replicas.
        at_last = max(behind, between_replicas) if self.shards <= self.per_node else behind + between_replicas
        waits += self._over_shards(first + last_sums(1), 4) + self._exposed(at_last, backward)
        return waits + self.passes * self._exposed(ahead, forward) + (self.passes - 1) * self._exposed(behind, backward)

    def _muon_seconds(self) -> float:
        """On GPUs each replica does all the matrices. Shards take one each, in rounds that wait for the largest."""
        if not (shapes := [sorted(shape) for shape in self.model.muon_matrices]):
            return 0.0
        flops = [
            rows**2 * (20 * columns + 10 * rows if self.on_gpus or 2 * columns <= 3 * rows else 4 * columns + 34 * rows)
            for rows, columns in shapes
        ]
        seconds = [each / self._flops_a_second for each in flops]
        if self.shards == 1:
            sharers = [1 if self.on_gpus or rows < MUON_SHARED_FROM else self.workers for rows, _ in shapes]
            return self.model.layers * sum(each / count for each, count in zip(seconds, sharers, strict=True))
        wire = self._over_shards(8 * max(map(math.prod, shapes)), 2)
        return math.ceil(len(shapes) * self.model.layers / self.shards) * (max(seconds) + wire)

    @cached_property
    def terms(self) -> Terms:
        """An ordinary step."""
        update = self._on_device(self.update_bytes) + self._muon_seconds()
        update += self.on_gpus * self.stack.syncs * _SYNC_SECONDS + self.workers * self.stack.host_microseconds / 1e6
        passes = Terms(*(self.passes * each for each in self._computing))
        return passes._replace(traffic=self._traffic(), update=update)

    @property
    def pass_seconds(self) -> float:
        """The time of one microbatch, forward and backward."""
        return (sum(self.terms) - self.terms.update) / self.passes

    @property
    def audit_seconds(self) -> float:
        """One more pass for each worker, and a digest of its state."""
        return self.pass_seconds + self._on_device(self.model.saved_bytes / self.shards)

    @property
    def copy_seconds(self) -> float:
        """The time to copy one shard of the state to host memory."""
        return self.model.saved_bytes / self.shards / (self.speeds.host_gbytes * 1e9)

    def copy_stall(self, shards: float = 1) -> float:
        """Return the time for which a worker stands still, to copy so many shards. The next passes may hide some."""
        beside = self.passes * self.pass_seconds if self.on_gpus else 0.0
        return max(0.0, shards * self.copy_seconds - beside)

    @property
    def shard_copy_stall(self) -> float:
        """The same for renewing the copies of shards. If no other node has a worker's shard, it is sent to one."""
        if self.workers > max(self.shards, self.per_node):
            return self.copy_stall()
        speeds, is_one_node = self.speeds, self.workers <= self.per_node
        rate = speeds.link_gbytes if is_one_node else speeds.network_gbits / 8 / self.per_node
        sending = self.model.saved_bytes / self.shards / (rate * 1e9 * speeds.wire_share)
        return self.copy_stall(2) + self._exposed(sending, self.pass_seconds)
