"""What a run's files say of the weights at one step."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nightrun.data.mixing import Draws
from nightrun.models.loading.sources import Source, run_of
from nightrun.store.history import Settings, SettingsHistory
from nightrun.store.run import RunDir, read_status
from nightrun.store.run.incidents import with_each_cost_once
from nightrun.store.run.journal import read_journal

Line = dict[str, Any]


@dataclass(frozen=True)
class History:
    config: dict[str, Any]
    settings: Settings
    fingerprint: dict[str, str]
    step: int
    total_steps: int
    seq_len: int
    batch_size: int
    mix: dict[str, int]
    """The tokens trained on, by source."""
    validation: Line | None
    scores: Line | None
    incidents: Counter[str]
    """The number of the logbook's entries, by kind."""
    steps_lost: Counter[str]
    weights_sha256: str | None

    @property
    def tokens(self) -> int:
        return self.step * self.batch_size * self.seq_len


def read_history(source: Source) -> History | None:
    """Returns a run's history, or None unless the model is a run whose record has its config."""
    if source.selection is None:
        return None
    run, step, history = run_of(source.name), source.selection.checkpoint.step, source.selection.history
    record = run.read_record()
    if not record.config:
        return None
    status, is_left = read_status(run), source.selection.checkpoint.is_abandoned(record.history)
    seq_len, batch_size = record.config["data"]["seq_len"], record.config["train"]["batch_size"]
    drawn = Draws(history, batch_size).in_steps(1, step) if step else Counter()
    sequences = 2 if "dpo" in record.config else 1  # in a sample
    entries = _logbook_until(run, history, step)
    steps_lost: Counter[str] = Counter()
    for entry in with_each_cost_once(entries):
        steps_lost[entry["kind"]] += entry.get("steps_lost") or 0
    return History(
        record.config,
        history.settings_after(max(0, step - 1)),
        record.fingerprint,
        step,
        history.latest.total_steps,
        seq_len,
        batch_size * sequences,
        {source: samples * sequences * seq_len for source, samples in drawn.most_common()},
        _latest(run.validation, history, step),
        _latest(run.evals, history, step),
        Counter(entry["kind"] for entry in entries),
        steps_lost,
        status.weights_sha256 if status.step == step and not is_left else None,
    )


def _logbook_until(run: RunDir, history: SettingsHistory, step: int) -> list[Line]:
    """Selects entries by time and not by step, as a run may have rolled back to this step from a later one."""
    reached = went_on = None
    for line in read_journal(run.metrics):
        if line["step"] == step and history.is_on_branch(step, line.get("lineage", 1)):
            reached, went_on = line.get("time"), None
        elif reached and not went_on:
            went_on = line.get("time")

    def is_past(entry: Line) -> bool:
        if not (reached and "time" in entry):
            return bool(entry["step"] <= step)
        is_later = entry["step"] > step or entry["kind"] == "config_changed" or entry["time"] > (went_on or math.inf)
        return entry["time"] <= reached or not is_later

    return list(filter(is_past, read_journal(run.logbook)))


def _latest(journal: Path, history: SettingsHistory, step: int) -> Line | None:
    """Leaves out the lines of later steps and of steps that were rolled back, as they describe other weights."""
    lines = [line for line in read_journal(journal) if line["step"] <= step]
    kept = [line for line in lines if history.is_on_branch(line["step"], line.get("lineage", 1))]
    return max(reversed(kept), key=lambda line: line["step"], default=None)
