"""Who holds the state between groups, and how it is kept safe."""

from typing import Protocol

import torch

from nightrun.checkpoint.store import CheckpointStore
from nightrun.cluster.collectives import Group
from nightrun.cluster.post import Post
from nightrun.config import Config
from nightrun.config.memory import SNAPSHOT_EVERY
from nightrun.course import Settings
from nightrun.events.actions import Regroup
from nightrun.events.reports import Phase
from nightrun.training import snapshots
from nightrun.training.faults import Saboteur
from nightrun.training.handover import Handover, hand_over
from nightrun.training.saver import Saver
from nightrun.training.state import TrainState


class Custody(Protocol):
    @property
    def state(self) -> TrainState: ...

    @property
    def saver(self) -> Saver: ...

    saves: bool
    """Whether this worker has a part in the present group's checkpoints."""

    def hand_over(self, group: Group, order: Regroup) -> Handover: ...

    def after_step(self, settings: Settings, *, parting: bool) -> None:
        """`parting` says that the group ends after this step."""

    def after_audit(self) -> None:
        """The present state has passed an audit, so it is the one to go back to. Every rank calls this together."""


class WholeCustody:
    """Every worker has the whole state, and the leader saves it."""

    def __init__(
        self, config: Config, post: Post, store: CheckpointStore, saboteur: Saboteur, device: torch.device
    ) -> None:
        self._seed, self._post, self._store = config.seed, post, store
        self.state = TrainState(config, device)
        self.saver = Saver(config.checkpoint, post, store, saboteur)
        self.saves = self._takes_snapshots = False
        self._snapshots = snapshots.Snapshots()

    def hand_over(self, group: Group, order: Regroup) -> Handover:
        handover = hand_over(self._post, group, order, self.state, self._snapshots, self._store, self._seed)
        self.saves, self._takes_snapshots = group.rank == handover.leader, group.rank < snapshots.HOLDERS
        return handover

    def after_step(self, settings: Settings, *, parting: bool) -> None:
        if settings.guard and self._takes_snapshots and self.state.step % SNAPSHOT_EVERY == 0:
            self._post.pulse.enter(Phase.SAVE)
            self._snapshots.take(self.state, self._post.course)

    def after_audit(self) -> None:
        self._snapshots.update_values(self.state)
