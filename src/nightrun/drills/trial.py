"""Trains one config with its faults and without, and reports which faults fired and whether the weights are equal."""

import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from nightrun.api.train import train
from nightrun.config import Config
from nightrun.config.monitoring import UNMONITORED
from nightrun.config.schema import FaultConfig
from nightrun.drills.narration import heading, say
from nightrun.errors import InputError, RunFailed, RunStopped
from nightrun.files import exists, read_bytes
from nightrun.locks import Lock, take_lock
from nightrun.observe.logbook import whole_logbook
from nightrun.runtime.faults.damage import fault_names
from nightrun.store.run import RunDir, Status
from nightrun.store.run.journal import read_journal
from nightrun.store.run.lock import is_live
from nightrun.text import plural

_MARK = ".nightrun-rehearsal"


@dataclass(frozen=True)
class DrillFolder:
    """The folder of a drill's two runs."""

    folder: Path

    @property
    def disturbed(self) -> Path:
        return self.folder / "disturbed"

    @property
    def undisturbed(self) -> Path:
        return self.folder / "undisturbed"


@contextmanager
def fresh_drill_folder(folder: Path) -> Iterator[DrillFolder]:
    """Lock a folder for a drill, and delete the last drill's runs. A folder with the user's own files is refused."""
    drill_folder, mark = DrillFolder(folder), folder / _MARK
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not mark.exists() and any(folder.iterdir()):
                raise InputError(f"{folder} holds files that no drill or demo made. Give --dir a new or empty folder.")
            if take_lock(stack.enter_context(mark.open("a")), wait=False) is Lock.BUSY:
                raise InputError(f"Another drill or demo is using {folder}. Wait for it, or give another --dir.")
            _remove_runs(drill_folder)
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror or error}. Give another --dir.") from None
        yield drill_folder


def _remove_runs(drill_folder: DrillFolder) -> None:
    """Delete the last drill's runs, since a finished run would not train again and its faults would not fire."""
    earlier = [path for path in (drill_folder.disturbed, drill_folder.undisturbed) if path.exists()]
    for path in earlier:
        if is_live(RunDir(path)):
            raise InputError(f"{path} is being trained. Stop that run first, or give another --dir.")
    for path in earlier:
        shutil.rmtree(path)


SHORTEST_FULL_SCRIPT = 8  # steps. A hang is found sooner after finished steps, from which its deadline is learnt.

_WHAT_HAPPENS = {
    "nan": "{who} gets a NaN in one gradient",
    "bitflip": "a bit flips in the weights of {who}",
    "corrupt": "the node of {who} starts to compute slightly wrong gradients",
    "oom": "{who} runs out of memory",
    "kill": "{who} is killed with SIGKILL",
    "hang": "{who} hangs, alive and stuck",
    "spin": "{who} spins in an endless loop",
    "freeze": "{who} is frozen with SIGSTOP",
    "slow": "{who} slows down",
    "crash": "{who} raises an error",
    "cut": "{who} loses its connections",
    "node_down": "the node of {who} goes down",
    "gpu_lost": "{who} loses its GPU (simulated)",
    "disk_full": "a save finds the disk full",
}
_MOMENTS = {
    "reduce": ", in the collective",
    "save": ", during the next save",
    "join": ", during the next recovery",
    "reference": ", while the reference is scored",
}


def default_faults(*, steps: int, workers: int, nodes: int) -> list[FaultConfig]:
    """Place a kill, a hang and a lost GPU at the quarters of the run, as far as it has room for them."""
    if steps < SHORTEST_FULL_SCRIPT:
        return [FaultConfig(kind="kill", step=math.ceil(steps / 2), rank=workers - 1)]
    faults = [
        FaultConfig(kind="kill", step=steps // 4, rank=workers - 1),
        # Rank 0 has finished a step by then. A worker's first step, which may compile, has a far longer deadline.
        FaultConfig(kind="hang", step=steps // 2, rank=0),
    ]
    if nodes > 1:  # a run that loses its only node gives up, as it should
        faults.append(FaultConfig(kind="gpu_lost", step=3 * steps // 4, rank=workers - 1))
    return faults


def squeezed(faults: Sequence[FaultConfig], *, full_steps: int, steps: int) -> list[FaultConfig]:
    """Move each fault to the same share of a shortened run, if the shortening would cut one off."""
    if not any(steps < fault.step <= full_steps for fault in faults):
        return list(faults)
    return [fault.model_copy(update={"step": math.ceil(fault.step * steps / full_steps)}) for fault in faults]


def describe_fault(fault: FaultConfig) -> str:
    who = "the saving worker" if fault.during == "save" else f"rank {fault.rank}"
    moment = "" if fault.kind == "disk_full" else _MOMENTS.get(fault.during, "")
    lasts = f", for {fault.lasts}" if fault.lasts else ""
    return f"step {fault.step:,}: {_WHAT_HAPPENS[fault.kind].format(who=who)}{moment}{lasts}"


def fired_on(faults: Sequence[FaultConfig], run_dir: Path) -> list[str | None]:
    """Return the node on which each fault fired, or None. A worker leaves a mark for each fault before it fires it."""
    marks = (run_dir / "drill" / f"{name}.fired" for name in fault_names(faults))
    return [read_bytes(mark).decode() if exists(mark) else None for mark in marks]


def unfired(faults: Sequence[FaultConfig], run_dir: Path) -> list[FaultConfig]:
    return [fault for fault, node in zip(faults, fired_on(faults, run_dir), strict=True) if node is None]


@dataclass(frozen=True)
class Outcome:
    """The final statuses of a drill's two runs, and its faults."""

    disturbed: Status
    undisturbed: Status
    faults: list[FaultConfig]
    unfired: list[FaultConfig]

    @property
    def equal(self) -> bool:
        weights = self.disturbed.weights_sha256
        return weights is not None and weights == self.undisturbed.weights_sha256


def run_trial(config: Config, drill_folder: DrillFolder) -> Outcome:
    """Train with the faults and then without. Raise `RunFailed` if either run gives up."""
    heading(f"Training with {plural(len(config.faults), 'fault')}, of which the watchdog is not told")
    for fault in sorted(config.faults, key=lambda fault: fault.step):
        say(f"  {describe_fault(fault)}")
    say()
    try:
        disturbed = _train(config, drill_folder.disturbed, config.faults)
    except RunFailed as error:
        show_logbook(drill_folder)
        _show_unfired(unfired(config.faults, drill_folder.disturbed))
        raise RunFailed(f"The run with faults did not finish, so there are no weights to compare. {error}") from None
    heading("Training again, with no fault")
    undisturbed = _train(config, drill_folder.undisturbed, [])
    return Outcome(disturbed, undisturbed, config.faults, unfired(config.faults, drill_folder.disturbed))


def _train(config: Config, run_dir: Path, faults: list[FaultConfig]) -> Status:
    try:
        return train(config.model_copy(update={"run_dir": str(run_dir), "faults": faults, **UNMONITORED}))
    except RunStopped:
        raise RunStopped("Stopped before the weights could be compared. The same command starts over.") from None


def show_logbook(drill_folder: DrillFolder) -> None:
    heading("The logbook of the run with faults")
    say(whole_logbook(read_journal(RunDir(drill_folder.disturbed).logbook)))


def _show_unfired(faults: list[FaultConfig]) -> None:
    if faults:
        heading(f"{plural(len(faults), 'fault')} did not fire")
        for fault in faults:
            say(f"  {describe_fault(fault)}", "yellow")
        say("The run ended before that step, had no save, recovery or evaluation from then on, or no peer to cut.")


def show_verdict(outcome: Outcome) -> None:
    """Print whether the weights are equal. Raise `RunFailed` if they are, but a fault never fired."""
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
