"""The policy's one entry point."""

from collections.abc import Callable
from typing import Any

from nightrun.runtime.messages import reports, scripts
from nightrun.runtime.messages.actions import Action
from nightrun.runtime.policy import (
    evaluation,
    findings,
    hangs,
    links,
    membership,
    nodes,
    out_of_memory,
    probes,
    progress,
    script_attempts,
    stalls,
    trust,
    workers,
)
from nightrun.runtime.policy.ending import close_turn
from nightrun.runtime.policy.incidents import note
from nightrun.runtime.policy.state import State, Turn

# If the supervisor itself did not run, the whole machine may have paused; that time counts against nobody.
LONGEST_TICK = 0.5
_NOTABLE_PAUSE = 60.0


def _on_tick(turn: Turn, event: reports.Tick) -> None:
    turn.state.clock += min(max(0.0, event.seconds), LONGEST_TICK)
    if event.seconds > _NOTABLE_PAUSE:
        cause = f"the supervisor did not run for {event.seconds:.0f} s"
        note(turn, "outage", None, cause, "counted that time against no node or worker", diagnosis="unknown")
    nodes.check_node_deadlines(turn)
    hangs.check_worker_deadlines(turn)


_HANDLERS: dict[type[reports.Event], Callable[[Turn, Any], None]] = {
    reports.Tick: _on_tick,
    reports.StopRequested: progress.on_stop_requested,
    reports.NodeRequest: nodes.on_request,
    reports.MachineReport: nodes.on_machine_report,
    reports.NodeUp: nodes.on_node_up,
    reports.NodeQueued: nodes.on_node_queued,
    reports.NodeDown: nodes.on_node_down,
    reports.Probed: probes.on_probed,
    reports.LinkProbed: links.on_link_probed,
    reports.GroupBroken: stalls.on_group_broken,
    reports.Aborting: stalls.on_aborting,
    reports.NodeHeartbeat: workers.on_heartbeat,
    reports.Ready: workers.on_ready,
    reports.Exited: workers.on_exited,
    reports.Evicted: workers.on_evicted,
    reports.Joined: progress.on_joined,
    reports.ReferenceScored: progress.on_reference_scored,
    reports.StepDone: progress.on_step_done,
    reports.Saved: progress.on_saved,
    reports.SaveFailed: progress.on_save_failed,
    reports.Evaluated: evaluation.on_evaluated,
    reports.EvalFailed: evaluation.on_eval_failed,
    reports.DataWait: progress.on_data_wait,
    reports.DataLost: progress.on_data_lost,
    reports.Finished: progress.on_finished,
    reports.Stopped: progress.on_stopped,
    reports.FindingRecorded: findings.on_finding_recorded,
    reports.Unaudited: trust.on_unaudited,
    reports.OutOfMemory: out_of_memory.on_out_of_memory,
    reports.Unrecoverable: findings.on_unrecoverable,
    reports.Fatal: progress.on_fatal,
    scripts.WorkerLocated: script_attempts.on_worker_located,
    scripts.Launched: script_attempts.on_launched,
    scripts.RankSeen: script_attempts.on_seen,
    scripts.ScriptEnded: script_attempts.on_ended,
}
# These come many times a second, and whatever they change can wait for the next tick.
_ROUTINE = (reports.NodeHeartbeat, reports.StepDone, scripts.WorkerLocated, scripts.Launched, scripts.RankSeen)
# These come from every node or worker at once. In a large cluster the next tick answers them all together.
_BATCHED = (
    reports.NodeEvent,
    reports.Ready,
    reports.Exited,
    reports.Evicted,
    reports.GroupBroken,
    reports.Aborting,
    scripts.ScriptEnded,
)


def is_heard(state: State, event: reports.Event) -> bool:
    """Return whether the event counts. What a killed worker or a lost node says changes nothing."""
    if state.ended:
        return False
    if isinstance(event, reports.WorkerEvent):
        worker = state.workers.get(event.worker)
        return worker is not None and (worker.status != "dying" or isinstance(event, reports.Exited))
    if isinstance(event, reports.NodeEvent):
        return event.node in state.nodes and state.nodes[event.node].status != "down"
    return not isinstance(event, reports.NodeRequest) or event.node in state.nodes


def decide(state: State, event: reports.Event) -> tuple[State, list[Action]]:
    """Return the state after the event, and what must be done. The given state is not changed."""
    handler = _HANDLERS.get(type(event))
    if handler is None or not is_heard(state, event):
        return state, []
    turn = Turn(state)
    handler(turn, event)
    can_wait = isinstance(event, _ROUTINE) or (state.is_large and isinstance(event, _BATCHED))
    if not turn.state.ended and not can_wait:
        _reconcile(turn)
    close_turn(turn)
    return turn.state, turn.actions


def _reconcile(turn: Turn) -> None:
    """Order whatever the state calls for. The group comes first: probes never hold up training."""
    nodes.judge_losses(turn)
    if turn.state.ending is None:
        probes.judge_doubts(turn)
    links.update_links(turn)
    if turn.state.rules.runs_script:
        script_attempts.update_attempt(turn)
    else:
        trust.update_trust(turn)
        failed = stalls.group_failed(turn)
        if not turn.state.ended:
            membership.regroup_if_needed(turn, failed=failed)
    if not turn.state.ended:
        links.start_link_probes(turn)
    if turn.state.ending is None and not turn.state.ended:
        membership.kill_replaced_workers(turn)
        nodes.start_due_nodes(turn)
    if turn.state.ending is None and not turn.state.ended:
        probes.order_due_probes(turn)
        membership.spawn_workers(turn)
