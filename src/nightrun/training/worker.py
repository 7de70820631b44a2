"""A worker process: it stands by, serves each group that it is called to, and keeps its state between them."""

import gc
import os
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import torch

from nightrun.checkpoint.store import CheckpointStore
from nightrun.cluster.collectives import Group, GroupError
from nightrun.cluster.post import Post, Superseded, topic_of
from nightrun.config import Config
from nightrun.data import Corpus
from nightrun.data.shard_reader import ShardReader
from nightrun.errors import NightrunError
from nightrun.events.actions import Evaluate, Regroup
from nightrun.events.reports import Fatal, GroupBroken, OutOfMemory, Phase, Ready, ShardDamaged
from nightrun.rundir import RunDir
from nightrun.training import numerics
from nightrun.training.custody import Custody, WholeCustody
from nightrun.training.evaluator import Evaluator
from nightrun.training.faults import Saboteur
from nightrun.training.idle_work import evaluate_checkpoint
from nightrun.training.interruption import OutOfStep
from nightrun.training.pace import PaceClock
from nightrun.training.passes import is_out_of_memory
from nightrun.training.peak import peak_flops
from nightrun.training.shift import Kit, Shift
from nightrun.training.storage_wait import wait_for_storage


def main(post: Post) -> None:
    seat = post.seat
    print(f"worker {seat.name} on {seat.node}, pid {os.getpid()}")
    post.report_evictions()
    config = Config.model_validate(seat.welcome.config)
    device = numerics.set_up(config, seat.device)
    store = CheckpointStore(RunDir(Path(config.run_dir)).checkpoints)
    saboteur = Saboteur(config, seat.node)
    corpus, replay_until = Corpus.model_validate(seat.welcome.job["corpus"]), seat.welcome.job["replay_until"]
    reader, clock = ShardReader(config.data), PaceClock()
    reader.errands.wait = partial(wait_for_storage, post, clock)
    reader.errands.report = lambda bad: post.send(ShardDamaged(seat.name, *bad))
    custody: Custody
    if config.train.sharding == "none":
        custody = WholeCustody(config, post, store, saboteur, device)
    else:
        from nightrun.training.sharding.custody import ShardedCustody  # FSDP2 is slow to import

        custody = ShardedCustody(config, post, store, saboteur, clock)
    evaluator, peak = Evaluator(config), peak_flops(config, device)
    kit = Kit(config, corpus, replay_until, post, custody, store, saboteur, reader, clock, evaluator, peak)
    post.send(Ready(seat.name, os.getpid()))
    while True:
        order = post.await_order()
        if isinstance(order, Evaluate):
            evaluate_checkpoint(kit, order.step, device)
            continue
        try:
            _serve(kit, order, device)
        except Superseded:
            pass
        except GroupError as error:
            print(f"group {order.generation} broke: {error}")
            post.send(GroupBroken(seat.name, order.generation, str(error)))
        except NightrunError as error:
            post.send(Fatal(seat.name, order.generation, str(error)))


def _serve(kit: Kit, order: Regroup, device: torch.device) -> None:
    """Wherever an allocation fails, the worker leaves the group as after any other fault, and the policy decides."""
    post, rank, size = kit.post, order.members.index(kit.post.seat.name), len(order.members)
    post.pulse.enter(Phase.JOIN, timed=False)
    kit.saboteur.course = post.course
    with ExitStack() as stack:
        try:
            kit.saboteur.strike_rank("join", order.reported_step + 1, rank, size)
            group = stack.enter_context(closing(Group(post, topic_of(order), rank, size, device)))
            Shift(kit, order, group).run()
            return
        except (RuntimeError, MemoryError, GroupError, OutOfStep) as error:
            if not is_out_of_memory(error):
                raise
            failure = f"{type(error).__name__}: {error}".partition("\n")[0][:500]
        _report_shortage(kit, order, failure)  # before the others see the group break, and suspect the network
    post.pulse.enter(Phase.LOAD, timed=False)
    gc.collect()
    torch.cuda.empty_cache()


def _report_shortage(kit: Kit, order: Regroup, failure: str) -> None:
    state = kit.custody.state
    step = (state.step or order.reported_step) + 1  # a new worker may have failed before it had a state
    print(f"out of memory at step {step}: {failure}")
    repeats, kit.short_at = step == kit.short_at, step
    if repeats and len(order.members) == 1 and state.step and state.is_intact():
        # This process is about to be replaced, and may hold the only copy of the state.
        with suppress(RuntimeError, MemoryError, NightrunError):
            kit.custody.saver.save_and_wait(state)
    kit.post.send(OutOfMemory(kit.post.seat.name, order.generation, step, failure))
