"""The group's own reports: it formed, took a step, saved, or is done."""

from nightrun.runtime.messages.reports import (
    DataLost,
    DataWait,
    Fatal,
    Finished,
    Joined,
    ReferenceScored,
    Saved,
    SaveFailed,
    StepDone,
    Stopped,
    StopRequested,
)
from nightrun.runtime.policy.deadlines import learn_join
from nightrun.runtime.policy.ending import end, give_up, wind_down
from nightrun.runtime.policy.evaluation import offer_checkpoint
from nightrun.runtime.policy.findings import settle_disputes
from nightrun.runtime.policy.incidents import close_after_step, note, note_entry
from nightrun.runtime.policy.links import is_probing_network
from nightrun.runtime.policy.membership import spare_workers
from nightrun.runtime.policy.outages import end_outage
from nightrun.runtime.policy.state import State, Turn
from nightrun.runtime.policy.stragglers import watch_paces


def on_joined(turn: Turn, event: Joined) -> None:
    state = turn.state
    if event.generation <= state.group.joined_generation:
        return
    turn.set_group(joined_generation=event.generation, origin=event.origin)
    state.failure_counted_at, state.reference = None, (0, 0)
    if event.origin in ("memory", "snapshot"):
        state.step = min(state.step, event.step)  # the leader goes on to report any steps that we missed
    else:
        state.step = state.saved_step = event.step
    members, current = set(state.group.members), event.generation == state.group.generation
    if current and state.group.is_urgent and event.origin != "checkpoint":  # a step or a load is no part of a join
        learn_join(state, state.clock - state.group.formed_at)
    for name, worker in list(state.workers.items()):
        if name in members:  # also of a group that has been replaced since
            if worker.status == "ready" and not worker.has_state and worker.member_since <= event.generation:
                turn.set_worker(name, has_state=True)
        elif current and worker.has_state:
            turn.set_worker(name, has_state=False)
    for problem in event.damaged.values():
        note(turn, "checkpoint_damaged", None, problem, f"set it aside and fell back to step {event.step}")


def on_reference_scored(turn: Turn, event: ReferenceScored) -> None:
    """Scoring may take hours, so getting further in it ends a row of failures as a new step does."""
    state = turn.state
    state.reference = event.done, event.total
    if event.done > state.reference_high_water:
        state.reference_high_water, state.failures, state.stalls = event.done, 0, 0
        state.crashes = tuple(crash for crash in state.crashes if crash.gpu is not None)  # they were in other batches


def is_news(state: State, event: StepDone) -> bool:
    """A new leader repeats the steps that may not have been heard, and an old one's reports may come late."""
    return event.generation >= state.group.joined_generation and event.record.step > state.step


def on_step_done(turn: Turn, event: StepDone) -> None:
    state, record = turn.state, event.record
    if not is_news(state, event):
        return
    if event.paces:  # a step that is only being repeated to us has none
        close_after_step(turn, record, event.generation)
        turn.set_group(stepped_generation=event.generation)
        state.stalls = 0
        if not is_probing_network(state):
            end_outage(turn, "links")
    state.step, state.step_at = record.step, state.clock
    if record.step > state.high_water:
        state.high_water, state.failures = record.step, 0
        for entry in event.entries:
            note_entry(turn, entry)
        state.crashes = tuple(crash for crash in state.crashes if crash.step >= record.step or crash.gpu is not None)
    if state.shortage and record.step > state.shortage.step:
        state.shortage = None
    if state.trust.ended_at is not None:
        turn.set_trust(ended_at=None)
    settle_disputes(turn, record)
    if event.generation == state.group.generation:
        watch_paces(turn, event.paces)


def on_saved(turn: Turn, event: Saved) -> None:
    state = turn.state
    state.saved_step, state.saved_at = max(state.saved_step, event.step), state.clock
    if state.saves_failing:
        state.saves_failing = False
        note(turn, "save_recovered", None, "saving works again", f"saved step {event.step}")
    offer_checkpoint(turn, event.step, spare_workers(turn))


def on_save_failed(turn: Turn, event: SaveFailed) -> None:
    if not turn.state.saves_failing:
        turn.state.saves_failing = True
        cause = f"the checkpoint of step {event.step} could not be written: {event.error}"
        action = "removed what was written of it, kept the earlier ones, and went on"
        note(turn, "save_failed", None, cause, action, diagnosis="resources")


def on_data_wait(turn: Turn, event: DataWait) -> None:
    """Every worker meets the same outage, and one line is enough."""
    state = turn.state
    if state.data_wait_step != state.step:
        state.data_wait_step = state.step
        cause = f"{event.location} has not arrived after {event.seconds:.0f} s"
        evidence = (event.trouble,) if event.trouble else ()
        note(turn, "storage_wait", None, cause, "waited, and kept trying", diagnosis="network", evidence=evidence)


def on_data_lost(turn: Turn, event: DataLost) -> None:
    give_up(turn, event.message)


def on_stop_requested(turn: Turn, event: StopRequested) -> None:
    wind_down(turn, "stopped", event.reason)


def on_stopped(turn: Turn, event: Stopped) -> None:
    if ending := turn.state.ending:
        end(turn, ending.state, ending.reason)


def on_finished(turn: Turn, event: Finished) -> None:
    end(turn, "finished", f"step {event.step} was the last")


def on_fatal(turn: Turn, event: Fatal) -> None:
    give_up(turn, event.message, save=False)
