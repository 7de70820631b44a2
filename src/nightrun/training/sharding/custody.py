"""Keeps a sharded state safe: copies on other nodes, and checkpoints in parts."""

from nightrun.checkpoint.store import CheckpointStore
from nightrun.cluster.collectives import Group
from nightrun.cluster.post import Post
from nightrun.config import Config
from nightrun.course import Settings
from nightrun.events.actions import Regroup
from nightrun.events.reports import Phase
from nightrun.training.faults import Saboteur
from nightrun.training.handover import Handover
from nightrun.training.pace import PaceClock
from nightrun.training.sharding.copies import Copies
from nightrun.training.sharding.handover import hand_over
from nightrun.training.sharding.layout import Layout
from nightrun.training.sharding.mesh import Mesh
from nightrun.training.sharding.saver import ShardedSaver
from nightrun.training.sharding.state import ShardedState


class ShardedCustody:
    saves = True

    def __init__(
        self, config: Config, post: Post, store: CheckpointStore, saboteur: Saboteur, clock: PaceClock
    ) -> None:
        self._config, self._post, self._store, self._clock = config, post, store, clock
        self.state = ShardedState(config)
        self.saver = ShardedSaver(config.checkpoint, post, store, saboteur)
        self._copies = Copies()

    def hand_over(self, group: Group, order: Regroup) -> Handover:
        train = self._config.train
        mesh = Mesh(self._post, self._clock, group, Layout.choose(order.nodes, train.sharding, train.shards))
        handover = hand_over(mesh, order, self.state, self._copies, self._store, self._config.seed)
        if train.copy_every:
            self._copies.renew(self.state)
        else:
            self._copies.drop(self.state)
        self._post.pulse.enter(Phase.JOIN)
        self.saver.join(mesh, order, handover.leader)
        return handover

    def after_step(self, settings: Settings, *, parting: bool) -> None:
        """A worker that is being replaced is not in the next group, so its shard must be with another by then."""
        every = self._config.train.copy_every
        if parting or (every and self.state.step % every.value == 0):
            self._post.pulse.enter(Phase.SAVE)
            self._copies.renew(self.state)

    def after_audit(self) -> None:
        if self._config.train.copy_every and not self.state.counters.unaudited:
            self._post.pulse.enter(Phase.SAVE)
            self._copies.keep_as_audited(self.state)
