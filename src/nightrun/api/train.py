"""`nightrun.train`: opens or creates the run directory, and hands the run to the supervisor."""

import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from nightrun.api.changes import (
    changed_settings,
    describe_changes,
    refuse_idle_changes,
    refuse_other_run,
    resumed_history,
)
from nightrun.api.job import check_before_queueing, prepare_job
from nightrun.api.lost_record import mend_record
from nightrun.api.restore import Lead, lead_of_bucket, refuse_borrowed_bucket, restore
from nightrun.api.user_task import with_lost_change, with_task_version
from nightrun.config import Config, SettledConfig
from nightrun.config.load import apply_override, config_from
from nightrun.config.model import BaseConfig
from nightrun.config.resume import FINGERPRINTED
from nightrun.config.secret import WITH_SECRETS
from nightrun.config.settled import read_settled
from nightrun.config.task import TaskConfig
from nightrun.config.values import value_at, with_values
from nightrun.data.cache.claims import claim_for, claiming
from nightrun.engine.job import Job
from nightrun.engine.tasks import source
from nightrun.errors import InputError, RunFailed, RunStopped, TaskError
from nightrun.lm.job import starting_model_of
from nightrun.observe.monitor.launcher import monitored
from nightrun.observe.monitor.plan import Plan, plan_monitoring
from nightrun.observe.progress import Display, display_for
from nightrun.observe.status import unsaved_steps
from nightrun.runtime.backends.interface import JobState, Scheduler, scheduler_for
from nightrun.runtime.messages.actions import Entry
from nightrun.runtime.submission import job_command_of, read_job_outcome, run_in_job, submit_and_follow, submit_once
from nightrun.runtime.supervisor.bucket_lease import BucketLease, leased
from nightrun.runtime.supervisor.loop import Assignment, supervise
from nightrun.runtime.supervisor.recorder import add_to_logbook
from nightrun.runtime.supervisor.signals import stop_at_once_on_signals, stopping_when
from nightrun.runtime.supervisor.uploader import uploading
from nightrun.storage import START_PATIENCE
from nightrun.store.checkpoints.bucket import Bucket
from nightrun.store.checkpoints.folders import CheckpointStore, Damaged
from nightrun.store.run import RunDir, Status, leases
from nightrun.store.run.layout import RunRecord
from nightrun.store.run.lock import exclusive, is_live, refusal
from nightrun.store.run.origin import Copy, find_copy, is_foreign_bucket, keep_record
from nightrun.store.run.requests import stop_requests
from nightrun.store.run.status import last_written_status
from nightrun.store.run_config import config_to_resume, first_history, load_config, run_named_by
from nightrun.text import printable

WORKER_ENTRY = "nightrun.engine.worker:main"

StrPath = str | os.PathLike[str]
ConfigLike = Config | Mapping[str, Any] | StrPath


def as_config(config: ConfigLike, overrides: Sequence[str] = ()) -> Config:
    if isinstance(config, str | os.PathLike):
        return load_config(Path(config), overrides)
    if isinstance(config, Config):
        config = config.model_dump(mode="json", exclude_unset=True, context=WITH_SECRETS)
    content = dict(config)
    for override in overrides:
        apply_override(content, override)
    return config_from(content)


@contextmanager
def opened(config: ConfigLike, overrides: Sequence[str]) -> Iterator[Config]:
    """Yield the config. For a run that is named by its folder, work meanwhile where its relative paths start."""
    if isinstance(config, str | os.PathLike) and (run := run_named_by(config)):
        found, folder = config_to_resume(config, run, overrides)
        with nullcontext() if folder == Path.cwd() else chdir(folder):
            yield found
    else:
        yield as_config(config, overrides)


def train(config: ConfigLike, *overrides: str, task: Any = None, progress: bool = True) -> Status:
    """Train to the end under the watchdog, or go on from where an earlier call stopped.

    `config` is a `Config`, a mapping, or the path of a YAML file or of a run directory; `overrides` are `KEY=VALUE`.
    `task` is a subclass of `Task`, an instance of one or its name, and takes the place of the config's `task`.
    Returns the run's last status. Raises `InputError` before any worker starts, `RunFailed` if the run gives up, and
    `RunStopped` after a signal or `nightrun stop`.
    """
    if source.being_imported:
        raise TaskError(
            f"Importing the task {source.being_imported[0]} calls `nightrun.train`, and every worker imports it. "
            'Put that call under `if __name__ == "__main__":`.'
        )
    return train_on(display_for(progress), config, (*_naming(task), *overrides))


def _naming(task: Any) -> list[str]:
    """Return the overrides that name a task. A class keeps the config's `task.args`."""
    if task is None:
        return []
    try:
        section = TaskConfig.model_validate(task)
    except ValidationError as error:
        raise InputError(f"`task`: {error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None
    given = section.model_dump(mode="json", exclude_unset=True)
    return [f"task.{key}={yaml.safe_dump(value, default_flow_style=True)}" for key, value in given.items()]


def train_on(display: Display, config: ConfigLike, overrides: Sequence[str] = ()) -> Status:
    """Do what `train` does, with the caller's display, and close that."""
    with closing(display), stop_at_once_on_signals(), opened(config, overrides) as given:
        status = _train_here_or_submit(given, display)
        display.ended(status)
    return raise_unless_finished(status)


def describe_job(config: ConfigLike, *overrides: str) -> str:
    """Return what `train` would submit to the config's cluster."""
    with opened(config, overrides) as given:
        if given.cluster.backend == "local":
            raise InputError("`cluster.backend` is local, so there is no job to print. Set it to slurm or kubernetes.")
        run = RunDir(Path(given.run_dir))
        return scheduler_for(given.cluster, run.path).describe(job_command_of(run, ["train", str(run.job_config)]))


def raise_unless_finished(status: Status) -> Status:
    if status.state == "failed":
        unsaved = f", and {words}" if (words := unsaved_steps(status)) else ""
        raise RunFailed(f"The run gave up at step {status.step}{unsaved}. {status.reason}")
    if status.state == "stopped":
        saved = f"Step {status.checkpoint_step} is saved" if status.checkpoint_step else "No step is saved yet"
        raise RunStopped(f"The run stopped because {status.reason}. {saved}; the same command resumes it.")
    return status


def _train_here_or_submit(config: Config, display: Display) -> Status:
    run = RunDir(Path(config.run_dir))
    _check_folder(run)
    scheduler = scheduler_for(config.cluster, run.path)
    if scheduler.is_inside():
        return run_in_job(scheduler, lambda: _train(config, run, scheduler, display))
    files = _files_of_job(config, run, display)
    if files is None:
        return last_written_status(run)
    return submit_and_follow(scheduler, ["train", str(run.job_config)], display, files)


def submit(config: Config, display: Display) -> JobState | None:
    """Hands the run to its cluster, and does not follow the job. Returns None for a run that has finished."""
    run = RunDir(Path(config.run_dir))
    _check_folder(run)
    if (files := _files_of_job(config, run, display)) is None:
        display.ended(last_written_status(run))
        return None
    scheduler = scheduler_for(config.cluster, run.path)
    submit_once(scheduler, ["train", str(run.job_config)], display, files)
    return scheduler.job()


def _files_of_job(config: Config, run: RunDir, display: Display) -> dict[Path, str] | None:
    """Return the files to submit, or None if the run has finished under this config and needs no nodes."""
    plan_monitoring(config, run, display.say)  # it keeps the URLs that the job's config has only stand-ins for
    if not is_live(run):
        mend_record(run, display.entry)
    record = run.read_trained_record() if RunDir.holds_run(run.path) else None
    copy = find_copy(run, record) if record else None
    config = _without_originals_bucket(config, run, copy, display)
    if record and not is_live(run):
        with _writing_to(run), exclusive(run) if copy else nullcontext():
            keep_record(run, record, copy, has_changed=False)
    if record is None:
        for warning in check_before_queueing(config):
            display.say(printable(f"warning: {warning}"), "yellow")
    if config.model.source and config.cluster.backend == "slurm":  # its nodes share our disks, but may be offline
        config = _with_pinned_model(config, run)
    # The job settles the open keys itself, as only it knows its nodes.
    given = config.model_dump(mode="json", exclude_unset=True) | {"run_dir": str(run.path)}
    path, text = run.job_config, yaml.safe_dump(given, sort_keys=False)
    as_before = (
        RunDir.holds_run(run.path) and read_job_outcome(run) == (0, "") and path.is_file() and path.read_text() == text
    )
    if as_before and (last := last_written_status(run)).state == "finished" and not is_live(run):
        record = run.read_record()
        if _is_finished(run, last, record, read_settled(record.config)):
            return None
    return {path: text}


def _without_originals_bucket(config: Config, run: RunDir, copy: Copy | None, display: Display) -> Config:
    if copy:
        display.say(printable(f"{run.path} is a copy of {copy.original}, and goes on as a run of its own."))
    if (remote := config.checkpoint.remote) and is_foreign_bucket(run, copy, remote):
        display.say(printable(f"It leaves {remote} to the original. Set another `checkpoint.remote` for its own."))
        return with_values(config, {"checkpoint.remote": None})
    return config


@contextmanager
def _writing_to(run: RunDir) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to the run_dir {run.path}: {error}. Make room, or choose another.") from error


def _with_pinned_model(config: Config, run: RunDir) -> Config:
    """Pin the model of `model.from` here, and name that copy in the config, so that the job needs no network."""
    if RunDir.holds_run(run.path):
        base = Config.model_validate(run.read_trained_record().config).model.base
    elif config.checkpoint.remote and lead_of_bucket(run, None, config.checkpoint.remote):
        base = None  # the job takes it from there
    else:
        base = start.origin if (start := starting_model_of(config, None)) else None
    if base is None or base.name != config.model.source:
        return config
    # The same text before the first job and after it, which `as_before` compares.
    sizes = {"parameters": 0, "adapter_parameters": None, "vocabulary_parameters": None, "trained_length": 0}
    unsettled = base.model_copy(update=sizes)
    return with_values(config, {"model.base": BaseConfig.model_validate(unsettled.model_dump())})


@claiming()
def _train(config: Config, run: RunDir, scheduler: Scheduler, display: Display) -> Status:
    claim_for(run.path)
    monitoring = plan_monitoring(config, run, display.say)
    predecessor = leases.read(run)
    if is_live(run):
        with _writing_to(run), exclusive(run):  # waits a moment for a supervisor that is just dying
            pass
    mend_record(run, display.entry)
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # `nightrun stop` sends it a signal
            stack.enter_context(leases.announced(run, leases.Role.STARTER))
        record = run.read_trained_record() if RunDir.holds_run(run.path) else None
        copy = find_copy(run, record) if record else None
        config, lead, lease = _without_originals_bucket(config, run, copy, display), None, None
        if remote := config.checkpoint.remote:
            own = replace(record, id=copy.id) if record and copy else record
            lead = lead_of_bucket(run, own, remote)
            if not (lead or record):
                Bucket(remote, START_PATIENCE).check_writable()
            dead = predecessor if predecessor and not predecessor.is_elsewhere else None
            lease = stack.enter_context(leased(remote, lambda line: display.say(printable(line)), dead))
            stack.enter_context(stopping_when(lease.why_stop))
            lead = lead_of_bucket(run, own, remote) if lease.has_waited else lead
        job = _checked_job(config, record, lead, display)
        with _writing_to(run):
            run.path.mkdir(parents=True, exist_ok=True)
            with exclusive(run), stopping_when(stop_requests(run)):
                if record != (run.read_record() if RunDir.holds_run(run.path) else None):
                    raise refusal(run)
                damaged = restore(run, lead, display.entry) if lead else []
                earlier = lead.record if lead else record
                return run_job(run, earlier, job, display, None, damaged, monitoring, scheduler, lease, copy)


def _checked_job(config: Config, record: RunRecord | None, lead: Lead | None, display: Display) -> Job:
    earlier = lead.record if lead else record
    if config.model.source and not earlier:
        display.say(printable(f"Copying {config.model.source} into the run."))
    run = RunDir(Path(config.run_dir))
    has_failed = bool(record and config.task) and last_written_status(run).state == "failed"
    job = prepare_job(config, earlier, display.preparing, has_failed=has_failed)
    for line in job.notes():
        display.say(line)
    if earlier:
        bucket = None if record else config.checkpoint.remote
        refuse_other_run(earlier, job, bucket=bucket)
    if lead and not record:
        refuse_borrowed_bucket(lead, job.config)
    return job


def _check_folder(run: RunDir) -> None:
    if RunDir.holds_run(run.path):
        return
    if os.path.lexists(run.path) and not os.path.isdir(run.path):
        raise InputError(f"`run_dir` is {run.path}, which is not a folder. Choose another.")
    # The lock is never written to, and is all that a kill before the record leaves.
    early = (run.lock, run.cluster, run.scheduler)  # a job's files come before the record too
    if taken := [path.name for path in run.own_paths() if path not in early and os.path.lexists(path)]:
        raise InputError(
            f"`run_dir` is {run.path}, which is not a run but holds {', '.join(taken)}. nightrun would write there; "
            "choose a new or empty folder."
        )


def run_job(
    run: RunDir,
    earlier: RunRecord | None,
    job: Job,
    display: Display,
    replay_until: int | None = None,
    damaged_uploads: Collection[str] = (),
    monitoring: Plan | None = None,
    scheduler: Scheduler | None = None,
    lease: BucketLease | None = None,
    copy: Copy | None = None,
    supervise: Callable[[Assignment, Display], Status] = supervise,
) -> Status:
    """Record the job in the run directory, and supervise it to its end. The caller holds the run's lock."""
    last = last_written_status(run) if RunDir.holds_run(run.path) else Status()
    finished = earlier is not None and _is_finished(run, last, earlier, job.config)
    if earlier and finished:
        job = replace(job, config=_with_old_fingerprint(job.config, earlier, display))
    config = job.config
    record, entries = _resumed(run, earlier, job) if earlier else (_created(job), [])
    # The record first: it makes the folder a run that can be resumed, and a change in it is never logged again.
    record = keep_record(run, record, copy, has_changed=record != earlier or not run.record.exists())
    add_to_logbook(run, entries + ([] if replay_until else _note_ignored_edits(job, last.step)), display.entry)
    add_to_logbook(run, _note_doubts(job, last.step, is_new=earlier is None) if not finished else [], display.entry)
    job.write_files(run)
    with (
        monitored(run, monitoring, display.say, trains=not finished) as outcome,
        uploading(
            run, record, config.checkpoint, lease, display.entry, display.waiting_for_upload, damaged_uploads
        ) as uploader,
    ):
        if finished:
            outcome.status = last
            return last
        if replay_until is None:
            display.began(job.headline(), config, resumed=earlier is not None)
            if job.placement.summary:
                display.say(printable(job.placement.summary))
            for warning in job.warnings():
                display.say(printable(f"warning: {warning}"), "yellow")
        for_workers = config.model_copy(update={"run_dir": str(run.path)})
        work = job.for_workers() | {
            "replay_until": replay_until,
            "source_since": record.task[-1]["since"] if record.task else 0,
        }
        assignment = Assignment(
            run, record, for_workers, WORKER_ENTRY, work, last.state == "failed", uploader, scheduler, job.preload
        )
        assignment = replace(assignment, remake=job.cache_rebuilder(record), microbatch_flops=job.microbatch_flops)
        outcome.status = supervise(assignment, display)
        return outcome.status


def _created(job: Job) -> RunRecord:
    record = RunRecord(
        job.config.model_dump(mode="json"),
        first_history(job.config),
        job.defaulted,
        job.digests,
        job.tokenizer_digest,
        os.getcwd(),
    )
    return with_task_version(record, job.task, 0)


def _resumed(run: RunDir, earlier: RunRecord, job: Job) -> tuple[RunRecord, list[Entry]]:
    """Return the record of a resumed run, and the entries for the logbook once that is written."""
    record = replace(earlier, config=job.config.model_dump(mode="json"), defaulted=job.defaulted)
    record = replace(record, digests=job.digests, folder=os.getcwd())
    changes = changed_settings(earlier, job.config)
    job = replace(job, task=with_lost_change(job.task, earlier, run))
    task_change = job.task.change if job.task else ""
    if not (changes or task_change):
        return with_task_version(record, job.task, 0), []
    store = CheckpointStore(run.checkpoints)
    checkpoint, damaged = store.newest_whole(earlier.history)
    step = checkpoint.step if checkpoint else 0
    if job.config.total_steps < step:
        raise InputError(
            f"`train.duration` is now {job.config.total_steps} steps, but the run is already at step {step}. "
            "Give at least that, or use a new run_dir."
        )
    refuse_idle_changes(step, job.config.total_steps, changes)
    if task_change and step == job.config.total_steps:
        raise InputError(
            f"No step is left for the new task ({task_change}). Raise `train.duration`, or use a new run_dir."
        )
    history = resumed_history(earlier.history, job, step, changes)
    for later in damaged:  # the change voids them, so no worker would ever set them aside
        store.set_aside(later)
    fell_back = f"set it aside and fell back to step {step}"
    entries = [Entry(step, "checkpoint_damaged", None, problem, fell_back) for problem in damaged.values()]
    action = f"applied it from step {step + 1}" if step < job.config.total_steps else "ended the run there"
    causes = {"config": describe_changes(changes), "task": task_change}
    for what, how in causes.items():
        entries += [Entry(step, "config_changed", None, f"the {what} changed: {how}", action)] if how else []
    return with_task_version(replace(record, history=history), job.task, step), entries


def _note_ignored_edits(job: Job, step: int) -> list[Entry]:
    if not (job.task and job.task.ignored_edits):
        return []
    cause = f"the task's source has changed since the run recorded it: {', '.join(job.task.ignored_edits[:8])}"
    action = "kept the recorded source; `task.reload=true` takes the new one, and a new run_dir starts afresh with it"
    return [Entry(step, "task_source", None, cause, action)]


def _note_doubts(job: Job, step: int, *, is_new: bool) -> list[Entry]:
    if not (job.task and job.task.doubts):
        return []
    what = "a change to the task's data may go unnoticed" if is_new else "the task's data may have changed"
    action = "went on; the weights are those of an undisturbed run only if the data stays the same"
    return [Entry(step, "task_data", None, f"{what}: {'; '.join(job.task.doubts[:6])}", action)]


def _is_finished(run: RunDir, last: Status, record: RunRecord, config: SettledConfig) -> bool:
    """Whether no step is left. The status may be older than a longer duration, so the checkpoint must agree."""
    newest = CheckpointStore(run.checkpoints).on_branch(record.history)[:1]
    if last.state != "finished" or not newest:
        return False
    if not newest[0].step == last.step == config.total_steps == record.history.latest.total_steps:
        return False
    try:
        newest[0].verify()
    except Damaged:
        return False
    return True


def _with_old_fingerprint(config: SettledConfig, record: RunRecord, display: Display) -> SettledConfig:
    """Keep the keys that say how a finished run was computed, as another machine has other defaults."""
    earlier = read_settled(record.config)
    kept = {key: value_at(earlier, key) for key in FINGERPRINTED if value_at(earlier, key) != value_at(config, key)}
    for key, value in kept.items():
        display.say(f"No step is left, so `{key}` stays {value}.")
    return with_values(config, kept)
