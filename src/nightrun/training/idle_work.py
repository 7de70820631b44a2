"""A spare evaluates a checkpoint, and drops that as soon as it is called to a group."""

from concurrent.futures import Future, wait
from contextlib import suppress

import torch

from nightrun import storage
from nightrun.checkpoint.store import Checkpoint
from nightrun.checkpoint.tensors import read_weights
from nightrun.cluster.collectives import Group
from nightrun.cluster.post import POLL_SECONDS, Superseded
from nightrun.config import Config
from nightrun.data.feed import Feed
from nightrun.events.reports import EvalFailed, Phase
from nightrun.inference.tuning.blueprint import Trainable
from nightrun.model import MPT, ModelSpec
from nightrun.training.evaluator import Subject, describe_error
from nightrun.training.interruption import StopWanted
from nightrun.training.keeping import kept_while_evaluated
from nightrun.training.passes import Passes
from nightrun.training.shift import Kit
from nightrun.training.state import blueprint_of


def evaluate_checkpoint(kit: Kit, step: int, device: torch.device) -> None:
    post = kit.post
    if step >= post.course.latest.total_steps:  # the workers evaluate the last step
        return
    with (
        suppress(Superseded, StopWanted),
        kept_while_evaluated(kit.config.checkpoint, post, kit.store, step) as checkpoint,
    ):
        post.pulse.enter(Phase.LIVE_EVAL, timed=False)
        reading: Future[tuple[Trainable, int]] = Future()
        storage.run_in_thread(lambda: _read(kit.config, checkpoint), reading, "checkpoint")
        while not wait([reading], POLL_SECONDS).done:
            post.check()
        try:
            model, lineage = reading.result()
            model.to(device)
        except Exception as error:
            if checkpoint.folder.is_dir():  # and not taken away for a newer one
                post.send(EvalFailed(post.seat.name, step, describe_error(error)))
            return
        feed = Feed(kit.config, kit.corpus, post.course, kit.reader)
        passes = Passes(kit.config, post, Group(post, "", 0, 1, device), feed, kit.saboteur)
        subject = Subject(model, step, lineage, (post.seat.name, 0), leader=0)
        kit.evaluator.evaluate(passes, subject, feed.most_validation_samples)


def _read(config: Config, checkpoint: Checkpoint) -> tuple[Trainable, int]:
    """Into a model of its own: the worker's may hold a state that a group will yet ask for."""
    checkpoint.verify()
    weights, state = read_weights(checkpoint.folder)
    if blueprint := blueprint_of(config):
        return blueprint.with_weights(weights), state["lineage"]
    return MPT.from_weights(ModelSpec(**state["spec"]), weights), state["lineage"]
