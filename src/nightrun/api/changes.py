"""Handles a resume with another config. Each key applies freely, is applied and logged, or is refused."""

from dataclasses import asdict
from typing import Any

from nightrun.config import SettledConfig
from nightrun.config.model import LoraConfig
from nightrun.config.resume import FIXED
from nightrun.config.settled import read_settled
from nightrun.config.values import value_at
from nightrun.engine.job import Changes, Job
from nightrun.engine.optim.schedule import SHAPING, turn_at
from nightrun.errors import InputError
from nightrun.store.history import SettingsChange, SettingsHistory
from nightrun.store.run.layout import RunRecord
from nightrun.store.run_config import settings_of

_KEYS = {
    "phases": "data.phases",
    "guard": "guard.enabled",
    "total_steps": "train.duration",
    "microbatch_size": "train.microbatch_size",
    "weights": "the sources' weights",
}


def refuse_other_run(record: RunRecord, job: Job, *, bucket: str | None = None) -> None:
    """Refuse a job that would be another run. `bucket` is where the record came from, if the run is not here."""
    before, config, digests = read_settled(record.config), job.config, job.digests
    keys = list(FIXED)
    if before.model.lora and config.model.lora:  # so that the message names the key within it
        keys.remove("model.lora")
        keys += (f"model.lora.{key}" for key in LoraConfig.model_fields)
    problems = [
        f"`{key}` was {value_at(before, key)} and is now {value_at(config, key)}"
        for key in keys
        if value_at(before, key) != value_at(config, key)
    ]
    was, now = before.model.base, config.model.base
    if (was and was.digest) != (now and now.digest):
        problems = [f"`model.from` was {before.model.source} and is now {config.model.source}, another model"]
    elif job.tokenizer_digest != record.tokenizer_digest:
        problems.append("`data.tokenizer`, `data.end_token` or `data.add_tokens` gives other tokens than before")
    else:
        for name, digest in sorted(record.digests.items()):
            if digests.get(name) != digest:
                change = "has other text" if name in digests else "is gone (weight 0 stops its use)"
                problems.append(f"`data.sources.{name}` {change}")
                if name in digests and record.first_format == 1:
                    problems[-1] += (
                        ", or is read in another way than when the run began (see Upgrading in CHANGELOG.md)"
                    )
    if problems:
        raise InputError(
            f"The run in {bucket or config.run_dir} cannot go on with this config: {'; '.join(problems)}. "
            f"Change that back, or give the new config a {'`checkpoint.remote`' if bucket else 'run_dir'} of its own."
        )


def changed_settings(record: RunRecord, config: SettledConfig) -> dict[str, tuple[Any, Any]]:
    """Compare with the last config. The history of settings would also hold the run's own interventions."""
    before, now = asdict(settings_of(read_settled(record.config))), asdict(settings_of(config))
    return {name: (before[name], now[name]) for name in now if before[name] != now[name]}


def refuse_idle_changes(step: int, total_steps: int, changes: Changes) -> None:
    """Refuse changes that no step is left for, as they would be recorded and have no effect."""
    # Ending a run where it stands is a change with an effect, and a mix may be given in shares of the duration.
    excused = ("total_steps", "phases", "weights") if "total_steps" in changes else ()
    if step == total_steps and (idle := {name: pair for name, pair in changes.items() if name not in excused}):
        raise InputError(
            f"No step is left after step {step} for this change: {describe_changes(idle)}. Raise `train.duration` "
            "as well, go back to an earlier step with `nightrun fork`, or use a new run_dir."
        )


def change_for(history: SettingsHistory, step: int, changes: Changes) -> SettingsChange:
    """Return the user's changes from `step` on. Under a new length or schedule, the rate goes on from its value."""
    values = {name: now for name, (_, now) in changes.items()}
    if "lr" in values:
        values["lr_ceiling"] = None  # a person's rate replaces the guard's
    if not SHAPING.isdisjoint(values):
        after = history.with_change(SettingsChange(step, values)).settings_after(step)
        values |= turn_at(step, history.settings_after(max(0, step - 1)), after)
    return SettingsChange(step, values)


def resumed_history(history: SettingsHistory, job: Job, step: int, changes: Changes) -> SettingsHistory:
    """Return the history of a run that goes on after `step` with a changed config."""
    job.check_changes(step, changes)
    return job.adjusted(history.with_change(change_for(history, step, changes)), step, changes)


def describe_changes(changes: Changes) -> str:
    return ", ".join(
        f"{_KEYS.get(name, f'optimizer.{name}')} from {before} to {now}" for name, (before, now) in changes.items()
    )
