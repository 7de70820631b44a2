"""The first thing a new group does: agree on the newest state that any member has, and give it to the rest."""

import json
from dataclasses import dataclass, field

import torch

from nightrun.checkpoint.store import CheckpointStore
from nightrun.checkpoint.tensors import read_checkpoint
from nightrun.cluster.collectives import Group
from nightrun.cluster.post import Post
from nightrun.course import Course
from nightrun.events.actions import Regroup
from nightrun.events.reports import Phase
from nightrun.training.snapshots import Snapshots
from nightrun.training.state import TrainState


@dataclass(frozen=True)
class Handover:
    leader: int  # the rank that had the state. It reports and saves for the group.
    origin: str = "memory"
    damaged: dict[int, str] = field(default_factory=dict)


def hand_over(
    post: Post, group: Group, order: Regroup, state: TrainState, snapshots: Snapshots, store: CheckpointStore, seed: int
) -> Handover:
    course = post.course
    live = state.is_intact() and course.holds(state.step, state.counters.lineage)
    if not live:
        post.pulse.enter(Phase.LOAD)
        state.read_frozen()
        state.is_set = snapshots.restore(state, course, not_before=order.saved_step)
        post.pulse.enter(Phase.JOIN)
    rows = group.gather([state.step if state.is_set else -1, live])
    steps = [step for step, _ in rows]
    newest = max(steps)
    leader = steps.index(newest)
    handover = Handover(leader, "memory" if rows[leader][1] else "snapshot")
    if newest < 0 and group.rank == handover.leader:
        post.pulse.enter(Phase.LOAD)
        handover = _restore(state, course, store, seed)
        post.pulse.enter(Phase.JOIN)
    if newest < 0 or min(steps) < newest:
        behind = group.rank != handover.leader and (newest < 0 or steps[group.rank] < newest)
        broadcast_state(post, group, state, handover.leader, behind)
    return handover


def _restore(state: TrainState, course: Course, store: CheckpointStore, seed: int) -> Handover:
    checkpoint, damaged = store.newest_whole(course)
    if checkpoint is None:
        state.initialize(seed)
        return Handover(0, "start")
    state.load(*read_checkpoint(checkpoint.folder))
    return Handover(0, "checkpoint", damaged)


def shared_text(group: Group, text: str, source: int) -> str:
    """The source's text, which is ASCII."""
    length = group.gather([len(text)])[source][0]
    content = torch.frombuffer(bytearray(text.ljust(length).encode()), dtype=torch.uint8).to(group.device)
    group.broadcast(content, source)
    return content.cpu().numpy().tobytes().decode()


def broadcast_state(post: Post, group: Group, state: TrainState, source: int, behind: bool) -> None:
    """A member that is behind keeps its own state until the new one is whole: the source may die half-way."""
    sending = group.rank == source
    values = json.loads(shared_text(group, json.dumps(state.values()) if sending else "", source))
    received = {}
    for name, tensor in state.tensors().items():
        post.pulse.enter(Phase.JOIN)
        buffer = tensor if sending else torch.empty_like(tensor)
        group.broadcast(buffer, source)
        if behind and state.is_set:
            received[name] = buffer.cpu()
        elif behind:
            tensor.copy_(buffer)
    if received:
        state.is_set = False  # until all of it is in
        state.load(received, values)
    elif behind:
        state.load_values(values)
