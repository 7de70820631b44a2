"""Formats a run's status and its nodes for the terminal. The dashboard and alerts use the same wording."""

from collections.abc import Mapping, Sequence
from typing import Any

from nightrun.store.run import Status
from nightrun.text import columns, count, duration, figure, on_one_line, plural, printable, rate

MOST_METRICS_IN_A_LINE = 3


def _places(workers: Sequence[Mapping[str, Any]]) -> str:
    shown = ", ".join(f"{worker['node']} (pid {worker['pid']})" for worker in workers[:8])
    return f"{len(workers)}: {shown}{', ...' if len(workers) > 8 else ''}" if workers else ""


def activity(status: Status) -> str:
    """What the run is doing, in a few words."""
    if status.state == "running" and status.reference_scored is not None:
        return f"scoring the reference, {status.reference_scored:.0%}"
    phases = {
        "starting": "starting",
        "resuming": f"resuming from {status.step:,}",
        "going_back": f"going back to {status.step:,}",
        "recovering": "recovering",
        "stopping": "stopping",
    }
    return phases.get(status.phase or "", status.state) if status.state == "running" else status.state


def recent_loss(status: Status) -> float | None:
    return status.loss if status.mean_loss is None else status.mean_loss


def goodput(status: Status) -> float | None:
    """Compute goodput from the status's times, since the first release's own figure counts overhead as lost."""
    if status.goodput is None or status.seconds_lost is None or not status.seconds_total:
        return status.goodput
    return 1 - status.seconds_lost / status.seconds_total


def validation_loss(status: Status) -> str | None:
    if status.val_loss is None:
        return None if status.val_step is None else "not finite"
    return figure(status.val_loss)


def speed(status: Status) -> str | None:
    """The speed in tokens a second, or in samples a second for a task that has no tokens."""
    if status.tokens_per_s:
        return f"{count(status.tokens_per_s)} tokens/s"
    return f"{rate(status.samples_per_s)} samples/s" if status.samples_per_s else None


def named_metrics(metrics: Mapping[str, float], prefix: str = "", most: int | None = None) -> list[str]:
    """Each of a task's own metrics as its name and its value."""
    return [f"{prefix}{on_one_line(name)} {figure(value)}" for name, value in metrics.items()][:most]


def unsaved_steps(status: Status) -> str | None:
    """Say what is saved, for a run that has ended past its last checkpoint."""
    if status.kept_step == status.step:
        return None
    return f"only step {status.kept_step:,} is saved" if status.kept_step else "nothing is saved"


def lost_steps(status: Status) -> str | None:
    """How many finished steps were lost and why, and how many have been computed again."""
    lost, abandoned, redone = max(status.steps_lost, status.steps_redone), status.steps_abandoned, status.steps_redone
    if not lost:
        return None
    causes = {"abandoned": abandoned, "not saved": lost - abandoned}
    named = [f"{number:,} {cause}" if number < lost else cause for cause, number in causes.items() if number > 0]
    if redone == lost:
        return f"{plural(lost, 'step')} redone ({', '.join(named)})"
    return f"{plural(lost, 'step')} lost ({', '.join(named)}){f', {redone:,} redone' if redone else ''}"


def how_weights_differ(status: Status) -> str | None:
    if not status.differences:
        return None
    return f"The weights differ from an undisturbed run's: {'; '.join(status.differences)}."


def _seconds(seconds: float) -> str:
    return f"{seconds:.1f}s" if seconds < 1000 else duration(seconds)


def _time_spent(status: Status) -> str | None:
    if not status.seconds_total:
        return None
    parts = {"in steps": status.seconds_in_steps, "overhead": status.seconds_overhead, "lost": status.seconds_lost}
    named = ", ".join(f"{_seconds(seconds or 0)} {name}" for name, seconds in parts.items())
    return f"{_seconds(status.seconds_total)}: {named}"


def _incidents(status: Status) -> str:
    entries = f"{status.incidents} {'entry' if status.incidents == 1 else 'entries'}"
    incidents = f"{plural(status.distinct_incidents, 'incident')} in " if status.distinct_incidents else ""
    pending = f"; {_seconds(status.seconds_pending)} lost is not in it yet" if status.seconds_pending >= 0.05 else ""
    return f"{incidents}{entries}{pending}"


def describe_status(status: Status) -> str:
    share = f" of {status.total_steps:,} ({status.step / status.total_steps:.0%})" if status.total_steps else ""
    if unsaved := unsaved_steps(status):
        share = f" of {status.total_steps:,} were computed, but {unsaved}"
    mfu = f", MFU {status.mfu:.1%}" if status.mfu else ""
    to_go = f", and about ${status.cost_left_usd:,.2f} to go" if status.cost_left_usd else ""
    loss = "not finite" if status.loss is None else figure(status.loss)
    if status.mean_loss is not None and status.mean_loss != status.loss:
        loss = f"{figure(status.mean_loss)} over recent steps, {loss} in the last"
    validated = "" if status.val_step is None else f" at step {status.val_step:,}"
    due = f", in {duration(status.seconds_to_eval)}" if status.seconds_to_eval else ""
    why = status.reason or (status.open_incidents[-1]["cause"] if status.open_incidents else "")
    rows = {
        "State": activity(status) + (f": {why.splitlines()[0]}" if why else ""),
        "Step": f"{status.step:,}{share}",
        "Loss": recent_loss(status) is not None and loss,
        "Metrics": ", ".join(named_metrics(status.metrics)),
        "Validation": validation_loss(status)
        and ", ".join([f"{validation_loss(status)}{validated}", *named_metrics(status.val_metrics)]),
        "Evaluation": status.next_eval_step and f"next at step {status.next_eval_step:,}{due}",
        "Speed": speed(status) and f"{speed(status)}{mfu}",
        "Time": _time_spent(status),
        "Time left": status.seconds_left is not None and duration(status.seconds_left),
        "Cost": status.cost_usd is not None and f"${status.cost_usd:,.2f}{to_go}",
        "Goodput": goodput(status) is not None
        and f"{goodput(status):.1%}, with {lost_steps(status) or '0 steps redone'}",
        "Checkpoint": status.checkpoint_step and f"step {status.checkpoint_step:,}",
        "Workers": _places(status.workers),
        "Spares": _places(status.spares),
        "Cordoned": ", ".join(status.cordoned),
        "Logbook": _incidents(status),
        "Weights": status.weights_sha256 and f"sha256 {status.weights_sha256}",
    }
    lines = [f"{label:<12}{text}" for label, text in rows.items() if text]
    return printable("\n".join(filter(None, [*lines, how_weights_differ(status)])))


def status_table(runs: Sequence[tuple[str, Status]]) -> str:
    """Format a row for each run, followed by the remarks that do not fit in a row."""
    metrics = list(dict.fromkeys(name for _, status in runs for name in status.val_metrics))[:MOST_METRICS_IN_A_LINE]
    has_samples = any(status.samples_per_s and not status.tokens_per_s for _, status in runs)
    headings = ["RUN", "STATE", "STEP", "LOSS", "VALIDATION", *metrics, "SPEED" if has_samples else "TOKENS/S"]
    rows = [[*headings, "GOODPUT", "INCIDENTS", "LEFT", "COST"]]
    notes = []
    for name, status in runs:
        cells = (
            activity(status),
            f"{status.step:,}" + (f"/{status.total_steps:,}" if status.total_steps else ""),
            (loss := recent_loss(status)) is not None and figure(loss),
            validation_loss(status),
            *(metric in status.val_metrics and figure(status.val_metrics[metric]) for metric in metrics),
            speed(status) if has_samples else status.tokens_per_s and count(status.tokens_per_s),
            goodput(status) is not None and f"{goodput(status):.1%}",
            str(status.distinct_incidents),
            status.seconds_left is not None and duration(status.seconds_left),
            status.cost_usd is not None and f"${status.cost_usd:,.2f}",
        )
        rows.append([name, *(str(cell or "-") for cell in cells)])
        remarks = (status.reason and status.reason.splitlines()[0], unsaved_steps(status), how_weights_differ(status))
        notes += [f"{on_one_line(name)}: {remark}" for remark in remarks if remark]
    return printable("\n".join([*columns(rows), *([""] if notes else []), *notes]))


def describe_nodes(status: Status, nodes: Sequence[Mapping[str, Any]]) -> str:
    rows = [("NODE", "STATE", "WORKERS", "SPARES", "FAILURES", "LAST PROBE", "")]
    for node in nodes:
        state = "cordoned" if node["cordon"] else node["agent"] if status.state == "running" else "idle"
        workers, spares = (sum(w["node"] == node["name"] for w in group) for group in (status.workers, status.spares))
        probe = "failed" if node["findings"] else "passed" if node["probes"] else "none"
        remark = "; ".join(node["findings"]) or node["cordon"] or ""
        rows.append((node["name"], state, str(workers), str(spares), str(node["failures"]), probe, remark))
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    return printable("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
