"""Finds the data that `train` would read, without a run directory, a worker or the config's machine."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from nightrun.api.changes import changed_settings, refuse_other_run, resumed_history
from nightrun.api.restore import Lead, lead_of_bucket
from nightrun.config import Config
from nightrun.config.hardware import Gpu, Machine
from nightrun.config.values import with_values
from nightrun.data.chat.marks import show_example, show_pairs, show_sample
from nightrun.data.corpus import training_samples
from nightrun.data.dataset import Dataset
from nightrun.data.mixing import Draws
from nightrun.data.summaries import ChatUse, MixSummary, PhaseUse, SourceUse, chat_warnings, mix_warnings
from nightrun.errors import InputError
from nightrun.lm.feed import TokenFeed
from nightrun.lm.job import LanguageModelJob, prepare_language_model_job
from nightrun.lm.remix import MIX_SETTINGS
from nightrun.observe.progress import display_for
from nightrun.storage import StorageAway
from nightrun.store.checkpoints.folders import CheckpointStore
from nightrun.store.history import SettingsHistory
from nightrun.store.run import RunDir
from nightrun.store.run.layout import RunRecord
from nightrun.store.run_config import first_history

_ANY_MACHINE = Machine(cores=1, memory=2**80, gpus=2**20, gpu=Gpu("any GPU", 2**80))  # the samples do not depend on it


def survey(config: Config, *, progress: bool = False) -> tuple[LanguageModelJob, SettingsHistory]:
    """Return the job and its history of settings, which for an existing run is what a resume would make it."""
    run = RunDir(Path(config.run_dir))
    record = run.read_record() if RunDir.holds_run(run.path) else None
    if lead := _lead_of_bucket(config, run, record):
        record = lead.record
    data_only = with_values(config, {"eval.tasks": [], "cluster.gpu_memory": None}).model_copy(update={"faults": []})
    with closing(display_for(progress)) as display:
        job = prepare_language_model_job(data_only, record, display.preparing, _ANY_MACHINE)
    if record is None:
        return job, first_history(job.config)
    refuse_other_run(record, job)
    changes = changed_settings(record, job.config)
    if MIX_SETTINGS.isdisjoint(changes):
        return job, record.history
    store = CheckpointStore(run.checkpoints)
    checkpoint = lead.latest.checkpoints[0] if lead else store.newest_whole(record.history)[0]
    return job, resumed_history(record.history, job, checkpoint.step if checkpoint else 0, changes)


def _lead_of_bucket(config: Config, run: RunDir, record: RunRecord | None) -> Lead | None:
    try:
        return lead_of_bucket(run, record, config.checkpoint.remote) if config.checkpoint.remote else None
    except (InputError, StorageAway) as error:
        raise type(error)(f"{error} To go without the bucket, add checkpoint.remote=null.") from error


def peek(job: LanguageModelJob, history: SettingsHistory, first: int, last: int) -> Iterator[dict[str, Any]]:
    """Yield each sample of these steps, with the text of its inputs."""
    feed = TokenFeed(job.config, job.corpus, history)
    for step in range(first, last + 1):
        for microbatch in feed.microbatches(step):
            for sample in range(microbatch.first_sample, microbatch.first_sample + microbatch.size):
                source, index = feed.locate(sample)
                shown = _shown(job, feed.dataset, sample, source, index)
                yield {"step": step, "source": source, "sample": index, **shown}


def _shown(job: LanguageModelJob, dataset: Dataset, sample: int, source: str, index: int) -> dict[str, Any]:
    lengths = dataset.example_lengths(source, index)
    if not job.config.dpo:
        batch = dataset.read(sample, 1)
        return show_sample(batch.inputs[0], batch.targets[0], lengths, job.tokenizer)
    examples = (show_example(each, job.tokenizer, ids=False) for each in dataset.marked_examples(source, index))
    return {"pairs": list(show_pairs(examples)), "padding": job.config.sample_length - sum(lengths or ())}


def summarise_mix(given: Config, *, progress: bool = False) -> MixSummary:
    job, history = survey(given, progress=progress)
    config = job.config
    length, batch_size, steps = config.sample_length, config.train.batch_size, config.total_steps
    sizes = training_samples(job.corpus, seq_len=config.data.seq_len, holdout=config.data.holdout)
    draws = Draws(history, batch_size)

    def stretch(first: int, last: int) -> PhaseUse:
        drawn = draws.in_steps(first, last)
        uses = {
            name: SourceUse(
                size * length, drawn[name] / drawn.total(), drawn[name] * length, drawn[name] / max(1, size)
            )
            for name, size in sizes.items()
        }
        return PhaseUse(first, last, uses)

    starts = [step for step, _ in history.mixes if step < steps]
    phases = [stretch(start + 1, end) for start, end in zip(starts, [*starts[1:], steps], strict=True)]
    whole = stretch(1, steps)
    skipped = history.batch_of(steps) - steps
    warnings = [*mix_warnings(given, config, whole), *chat_warnings(job.corpus)]
    chat = {name: ChatUse.of(packing) for name, packing in job.corpus.packings.items()}
    return MixSummary(steps, config.tokens_per_step, skipped, whole.sources, phases, warnings, chat)
