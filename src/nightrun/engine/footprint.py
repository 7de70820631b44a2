"""How a worker's memory depends on the sharding, the microbatch and recomputation, for a model of any task."""

from dataclasses import dataclass
from typing import NamedTuple

from nightrun.config import SettledConfig
from nightrun.engine.guard.intervals import audit_interval, snapshot_interval
from nightrun.engine.guard.remedies import SNAPSHOTS_KEPT

SUM_BYTES = {"exact": 8, "native": 4}  # for each trained parameter: the sum of gradients, which is read in place
MUON_SHARED_FROM = 256  # rows and columns; replicas on a CPU share out the work on a matrix of this size
CUDA_PROCESS_BYTES = 2e9  # the CUDA context, and NCCL's buffers
_SHARD_COPIES = 4  # a worker's own and another's, and two more while they are renewed
_AUDITED_COPIES = 2
WHOLE_BLOCKS = 3  # of a sharded model: the one that runs, and the next two
UNITS_IN_FLIGHT = 2  # of a sharded sum


def gathered_bytes(
    *, block: float, rest: float, largest: float, weight_bytes: float, device: str, trained: float = 1
) -> float:
    """Return what a sharded worker holds whole, from the parameters of a block and of the rest of the model.

    `largest` is the most of the rest that is summed at once, and `trained` is the share that has gradients.
    """
    sent = 8 * (2 if device == "cpu" else 1)  # in 64 bits at worst; gloo receives every rank's part before it adds
    weights = WHOLE_BLOCKS * weight_bytes * block + 4 * rest
    return weights + trained * ((weight_bytes + UNITS_IN_FLIGHT * sent) * block + (8 + sent) * largest)


class Memory(NamedTuple):
    """A worker's peak memory in bytes. On a CPU, `host` is part of the same memory."""

    state: float
    activations: float
    other: float
    host: float = 0

    def on_device(self, config: SettledConfig) -> float:
        return sum(self) - (self.host if config.train.device == "cuda" else 0)


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """The sizes in bytes from which a worker's memory follows."""

    saved: float = 0
    """The trained weights and their moments: what a checkpoint holds."""
    state: float = 0
    """One replica's weights, moments and summed gradients, which sharding divides."""
    process: float = 0
    unsharded: float = 0
    """The working space of a worker that holds the whole model."""
    gathered: float = 0
    """The weights that a sharded worker holds whole at one time, with their gradients."""
    casts: float = 0
    """Autocast's copies of the weights."""
    sharded_casts: float = 0
    """Those that a sharded worker keeps unless it recomputes: of weights in foreign layers that are not linear."""
    sample: float = 0
    """The activations of one sample."""
    recomputed_sample: float = 0
    sample_logits: float = 0
    most_logits: float = 0
    """The logits are computed in chunks of at most this size."""

    def memory(self, microbatch_size: int, shards: int, *, is_sharded: bool, recomputes: bool) -> Memory:
        """Return a worker's memory, without its copies of the state in host memory."""
        activations = microbatch_size * (self.recomputed_sample if recomputes else self.sample)
        activations += min(microbatch_size * self.sample_logits, self.most_logits)
        other = self.gathered + self.sharded_casts * (not recomputes) if is_sharded else self.unsharded + self.casts
        return Memory(self.state / shards, activations, other + self.process)

    def memory_under(self, config: SettledConfig, shards: int) -> Memory:
        train, recomputes = config.train, config.recomputes_blocks
        memory = self.memory(train.microbatch_size, shards, is_sharded=train.is_sharded, recomputes=recomputes)
        return memory._replace(host=self.host_bytes(config, shards, steps=config.total_steps))

    def host_bytes(self, config: SettledConfig, shards: int, *, steps: int, saves: bool = True) -> float:
        """Return the size of the copies of the state that the busiest worker holds after `steps`.

        The guard's snapshots and audited copies are made only if there is room, so `steps=0` gives what is essential.
        """
        guard, copies = config.guard, 0
        if not config.train.is_sharded:
            copies = min(SNAPSHOTS_KEPT, steps // snapshot_interval(config)) if guard.enabled else 0
        elif config.train.copy_every:
            copies = _SHARD_COPIES + (_AUDITED_COPIES if guard.enabled and steps > audit_interval(config) else 0)
        return (copies + saves) * self.saved / shards
