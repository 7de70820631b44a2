"""A worker process: it waits for orders, trains in each group that it joins, and keeps its state between groups."""

import gc
import os
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

from nightrun.config import SettledConfig
from nightrun.config.settled import read_settled
from nightrun.engine import numerics
from nightrun.engine.evaluation.evaluator import Evaluator
from nightrun.engine.evaluation.on_spare import evaluate_checkpoint
from nightrun.engine.interruption import OutOfStep, TaskFailedInPass
from nightrun.engine.pace import PaceClock
from nightrun.engine.peak import peak_flops
from nightrun.engine.recovery.state_manager import StateManager, WholeStateManager
from nightrun.engine.storage_wait import wait_for_storage
from nightrun.engine.task import RunContext, Task
from nightrun.engine.tasks.after_step import AfterStep
from nightrun.engine.tasks.calls import is_out_of_memory
from nightrun.engine.tasks.loading import new_task, task_class
from nightrun.engine.tasks.signature import compare, signed_feed
from nightrun.engine.trainer import Trainer, WorkerContext
from nightrun.errors import NightrunError, TaskError
from nightrun.kernels.toolchain import lack_for_compiling
from nightrun.runtime.collectives import Group, GroupError
from nightrun.runtime.control_client import ControlClient, Superseded, topic_of
from nightrun.runtime.faults.injector import FaultInjector
from nightrun.runtime.messages.actions import Evaluate, Regroup
from nightrun.runtime.messages.reports import (
    DataInDoubt,
    DataLost,
    Fatal,
    GroupBroken,
    OutOfMemory,
    Phase,
    Ready,
    ShardDamaged,
)
from nightrun.store.checkpoints.folders import CheckpointStore
from nightrun.store.run import RunDir
from nightrun.store.run_config import first_history


def main(control: ControlClient) -> None:
    placement = control.placement
    print(f"worker {placement.name} on {placement.node}, pid {os.getpid()}")
    control.report_evictions()
    config = read_settled(placement.welcome.config)
    device = numerics.set_up(config, placement.device)
    if config.train.compile:
        _check_compiler(control, device)
    try:
        context = _new_context(config, control, device)
    except TaskError as error:
        _give_up(control, str(error))
    control.send(Ready(placement.name, os.getpid()))
    while True:
        order = control.await_order()
        if isinstance(order, Evaluate):
            evaluate_checkpoint(context, order.step, device)
            continue
        try:
            _serve(context, order, device)
        except Superseded:
            pass
        except GroupError as error:
            print(f"group {order.generation} broke: {error}")
            control.send(GroupBroken(placement.name, order.generation, str(error)))
        except (NightrunError, TaskFailedInPass) as error:
            control.send(Fatal(placement.name, order.generation, str(error)))


def _new_context(config: SettledConfig, control: ControlClient, device: torch.device) -> WorkerContext:
    placement, clock = control.placement, PaceClock()
    store, injector = CheckpointStore(RunDir(Path(config.run_dir)).checkpoints), FaultInjector(config, placement.node)
    run_context = RunContext(
        config,
        placement.welcome.job,
        wait_for_storage=partial(wait_for_storage, control, clock),
        report_damaged_file=lambda *damage: control.send(ShardDamaged(placement.name, *damage)),
    )
    task = new_task(task_class(run_context), run_context)
    if config.task:
        _check_dataset(task, control)
    state_manager: StateManager
    if config.train.sharding == "none":
        state_manager = WholeStateManager(task, control, store, injector, device)
    else:
        from nightrun.engine.sharding.state_manager import ShardedStateManager

        state_manager = ShardedStateManager(task, control, store, injector, clock, device)
    state = state_manager.state
    state.after_each_weight = control.heartbeat.advance
    if device.type == "cpu":
        numerics.keep_freed_memory(saves_memory=state.is_sharded or state.factory.recomputes_blocks)
    replay_until, peak = placement.welcome.job["replay_until"], peak_flops(config, device)
    return WorkerContext(
        config,
        task,
        replay_until,
        control,
        state_manager,
        store,
        injector,
        clock,
        Evaluator(task),
        AfterStep(task),
        peak,
    )


def _check_dataset(task: Task, control: ControlClient) -> None:
    """Each worker builds the dataset for itself, perhaps on another machine and days after the run began."""
    context, node = task.run_context, control.placement.node
    recorded = context.prepared["task"]["dataset"]
    _, found = signed_feed(task, first_history(context.config), recorded)
    comparison = compare(recorded, found, is_same_disk=recorded.get("machine") == found.get("machine"))
    if comparison.changes:
        raise TaskError(
            f"The task's `dataset()` gives other samples on {node} than the run has recorded: "
            f"{'; '.join(comparison.changes[:4])}. Its files have changed, or differ between machines, or it is not a "
            "pure function. Mend that, and run the same command."
        )
    said = compare(recorded, recorded).doubts  # when the command began
    if doubts := [each for each in comparison.doubts if each not in said]:
        control.send(DataInDoubt(control.placement.name, node, "; ".join(doubts[:6])))


def _check_compiler(control: ControlClient, device: torch.device) -> None:
    """The supervisor may have chosen to compile without seeing this machine."""
    if lack := lack_for_compiling(torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else None):
        node = control.placement.node
        _give_up(
            control, f"`train.compile` needs {lack}, which {node} lacks. Mend that, or set `train.compile: false`."
        )


def _give_up(control: ControlClient, reason: str) -> NoReturn:
    """Have the other workers save and end the run. An exit would count against the node, so this one only waits."""
    control.send(DataLost(control.placement.name, reason))
    while True:
        control.await_order()


def _serve(context: WorkerContext, order: Regroup, device: torch.device) -> None:
    """Join a group and train in it. If an allocation fails, report that and leave the group."""
    control, rank, size = context.control, order.members.index(context.control.placement.name), len(order.members)
    control.heartbeat.enter(Phase.JOIN, timed=False)
    context.injector.history = control.history
    with ExitStack() as stack:
        try:
            context.injector.inject_at_rank("join", order.reported_step + 1, rank, size)
            group = stack.enter_context(closing(Group(control, topic_of(order), rank, size, device)))
            Trainer(context, order, group).run()
            return
        except (RuntimeError, MemoryError, GroupError, OutOfStep) as error:
            if not is_out_of_memory(error):
                raise
            failure = f"{type(error).__name__}: {error}".partition("\n")[0][:500]
        _report_out_of_memory(context, order, failure)  # before the others see the group break, and suspect the network
    control.heartbeat.enter(Phase.LOAD, timed=False)
    gc.collect()
    torch.cuda.empty_cache()


def _report_out_of_memory(context: WorkerContext, order: Regroup, failure: str) -> None:
    state = context.state_manager.state
    step = (state.step or order.reported_step) + 1  # a new worker may have failed before it had a state
    print(f"out of memory at step {step}: {failure}")
    repeats, context.out_of_memory_at = step == context.out_of_memory_at, step
    if repeats and len(order.members) == 1 and state.step and state.is_intact():
        # This process is about to be replaced, and may hold the only copy of the state.
        with suppress(RuntimeError, MemoryError, NightrunError):
            context.state_manager.checkpoint_writer.save_and_wait(state)
    context.control.send(OutOfMemory(context.control.placement.name, order.generation, step, failure))
