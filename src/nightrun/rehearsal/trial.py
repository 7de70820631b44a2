"""Trains one config with its faults and without, and tells what came of it."""

from dataclasses import dataclass
from pathlib import Path

from nightrun.config import Config
from nightrun.config.monitoring import UNMONITORED
from nightrun.config.schema import FaultConfig
from nightrun.errors import RunFailed, RunStopped
from nightrun.launch import train
from nightrun.rehearsal.narration import heading, say
from nightrun.rehearsal.script import describe_fault, unfired
from nightrun.rehearsal.stage import Stage
from nightrun.report.logbook import whole_logbook
from nightrun.report.wording import plural
from nightrun.rundir import RunDir, Status
from nightrun.rundir.journal import read_journal


@dataclass(frozen=True)
class Outcome:
    disturbed: Status
    undisturbed: Status
    faults: list[FaultConfig]
    unfired: list[FaultConfig]

    @property
    def equal(self) -> bool:
        weights = self.disturbed.weights_sha256
        return weights is not None and weights == self.undisturbed.weights_sha256


def run_trial(config: Config, stage: Stage) -> Outcome:
    """Raises `RunFailed` if either run gives up."""
    heading(f"Training with {plural(len(config.faults), 'fault')}, of which the watchdog is not told")
    for fault in sorted(config.faults, key=lambda fault: fault.step):
        say(f"  {describe_fault(fault)}")
    say()
    try:
        disturbed = _train(config, stage.disturbed, config.faults)
    except RunFailed as error:
        show_logbook(stage)
        _show_unfired(unfired(config.faults, stage.disturbed))
        raise RunFailed(f"The run with faults did not finish, so there are no weights to compare. {error}") from None
    heading("Training again, with no fault")
    undisturbed = _train(config, stage.undisturbed, [])
    return Outcome(disturbed, undisturbed, config.faults, unfired(config.faults, stage.disturbed))


def _train(config: Config, run_dir: Path, faults: list[FaultConfig]) -> Status:
    try:
        return train(config.model_copy(update={"run_dir": str(run_dir), "faults": faults, **UNMONITORED}))
    except RunStopped:
        raise RunStopped("Stopped before the weights could be compared. The same command starts over.") from None


def show_logbook(stage: Stage) -> None:
    heading("The logbook of the run with faults")
    say(whole_logbook(read_journal(RunDir(stage.disturbed).logbook)))


def _show_unfired(faults: list[FaultConfig]) -> None:
    if faults:
        heading(f"{plural(len(faults), 'fault')} did not fire")
        for fault in faults:
            say(f"  {describe_fault(fault)}", "yellow")
        say("The run ended before that step, had no save, recovery or evaluation from then on, or no peer to cut.")


def show_verdict(outcome: Outcome) -> None:
    """Raises `RunFailed` if the weights are equal and prove less than was asked, as a fault never fired."""
    _show_unfired(outcome.unfired)
    heading("The weights (sha256)")
    say(f"  with faults  {outcome.disturbed.weights_sha256}")
    say(f"  without      {outcome.undisturbed.weights_sha256}")
    say()
    status = outcome.disturbed
    if not outcome.equal:
        say("The weights differ.", "bold red")
    elif outcome.unfired:
        missed = "; ".join(map(describe_fault, outcome.unfired))
        raise RunFailed(
            f"The weights are equal, but {plural(len(outcome.unfired), 'fault')} never fired and so went untested "
            f"({missed}). Move each to a step and a moment that the run reaches, or take it out."
        )
    else:
        cordoned = f", {', '.join(status.cordoned)} cordoned" if status.cordoned else ""
        cost = f"{plural(status.steps_redone, 'step')} redone{cordoned}"
        say(f"The weights are equal, bit for bit: {plural(len(outcome.faults), 'fault')}, {cost}.", "bold green")
