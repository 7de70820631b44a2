"""Times a few real steps of the config, and corrects the assumptions by what they took."""

import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

from nightrun.config import LanguageModelConfig
from nightrun.config.settled import read_language_model
from nightrun.errors import InputError, RunStopped
from nightrun.lm.sizes import footprint_of, memory_of
from nightrun.observe.progress import Display
from nightrun.plan.assumptions import YOURS, revised
from nightrun.plan.choosing import Setting
from nightrun.plan.timing import Timing
from nightrun.plan.trials import Trial, beside_the_run, check_can_train, train_trials, trial_content
from nightrun.store.run import RunDir
from nightrun.store.run.journal import read_journal
from nightrun.text import plural

_SECONDS = 15.0
_UNSETTLED_STEPS, _FEWEST_STEPS, _MOST_STEPS = 2, 6, 400
_SPREAD = 0.1  # how much a machine's speed varies from one minute to the next


@dataclass(frozen=True)
class Calibration:
    """What a short real run measured."""

    config: LanguageModelConfig  # as it ran
    step_seconds: float  # from one step's end to the next one's
    start_seconds: float
    end_seconds: float
    peak_memory: int


def _scratch_run(config: LanguageModelConfig) -> RunDir:
    beside = beside_the_run(config, "calibration-")  # where a cluster's nodes can reach it
    try:
        beside.parent.mkdir(parents=True, exist_ok=True)
        return RunDir(Path(mkdtemp(prefix=beside.name, dir=beside.parent)))
    except OSError as error:
        raise InputError(f"Cannot calibrate in {beside.parent}: {error.strerror}. Give another `run_dir`.") from None


def _measure(trial: Trial, display: Display) -> Calibration:
    """Run the trial and read its measurements. The folder stays only if the run gives up, for its logs."""
    steps, began = trial.content["train"]["duration"], time.time()

    def look(_: Trial | None) -> None:
        done = trial.status().step
        display.show(f"step {done:,}/{steps:,}", done, steps)

    try:
        train_trials([trial], 1, look)
    except (InputError, RunStopped):
        shutil.rmtree(trial.run.path)
        raise
    ended, lines = time.time(), list(read_journal(trial.run.metrics))
    config = read_language_model(trial.run.read_record().config)
    shutil.rmtree(trial.run.path)
    first, last = lines[_UNSETTLED_STEPS - 1], lines[-1]
    step_seconds = (last["time"] - first["time"]) / (last["step"] - first["step"])
    start = max(0.0, first["time"] - began - first["step"] * step_seconds)
    return Calibration(config, step_seconds, start, ended - last["time"], max(each["memory"] for each in lines))


def _at_measured_speed(timing: Timing, step_seconds: float) -> Timing:
    low, high = 1e-4, 1e3
    for _ in range(60):
        speed = (low * high) ** 0.5
        timing = replace(timing, world=replace(timing.world, kernel_speed=speed))
        low, high = (speed, high) if timing.step_seconds() + timing.pause_seconds > step_seconds else (low, speed)
    return timing


def calibrate(setting: Setting, display: Display) -> tuple[Setting, Calibration]:
    """Run the config as it stands, on its own cluster. The speed that it shows carries over to other layouts."""
    subject, timing, assumptions = setting.subject, setting.timing, setting.assumptions
    check_can_train(subject, "--calibrate")
    steps = max(_FEWEST_STEPS, min(_MOST_STEPS, round(_SECONDS / timing.step_seconds())))
    display.say(f"Timing {plural(steps, 'real step')}.")
    content = trial_content(subject, steps)
    # The whole validation may take longer than all these steps, so it is counted instead.
    content["eval"]["validation_tokens"] = 1
    found = _measure(Trial(content, _scratch_run(subject.config)), display)
    trial = _at_measured_speed(replace(timing, config=found.config), found.step_seconds)
    source, speed = f"calibrated on {plural(steps, 'step')}", trial.world.kernel_speed
    assumptions = revised(assumptions, "kernel_speed", source, speed * (1 + _SPREAD), speed, speed / (1 + _SPREAD))
    assumptions = revised(assumptions, "peak_tflops", assumptions["peak_tflops"].source, timing.world.peak_tflops)
    scoring = trial.start_seconds - trial.world.start_seconds  # of DPO's reference, which is counted apart
    for name, seconds in (
        ("start_seconds", max(0.0, found.start_seconds - scoring)),
        ("end_seconds", found.end_seconds),
    ):
        if assumptions[name].source != YOURS:
            assumptions = revised(assumptions, name, source, seconds)
    return replace(setting, assumptions=assumptions), found


def calibrated_memory(setting: Setting, found: Calibration) -> float:
    """Return what was measured, plus the counted difference between the trial and the planned run."""
    config, trial = setting.subject.config, found.config
    shards = replace(setting.timing, config=trial).shards(trial.cluster.workers)
    # A line of metrics is written before the copies that follow its step.
    copies = footprint_of(trial).host_bytes(trial, shards, steps=trial.total_steps - 1, saves=False)
    counted = memory_of(trial, shards)._replace(host=copies).on_device(trial)
    return found.peak_memory + memory_of(config, setting.timing.shards()).on_device(config) - counted
