"""Prepares a language model's job: it pins the starting model and tokenizes the data, then settles the config."""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nightrun.config import Config, LanguageModelConfig
from nightrun.config.hardware import Machine
from nightrun.config.mix import first_weights
from nightrun.data.cache.rebuild import CacheRebuilder
from nightrun.data.corpus import Corpus, check_enough_data, training_samples
from nightrun.data.shards.stored import cache_warnings
from nightrun.data.sources import has_chat, prepare_corpus, template_notes, tokenizer_of_run
from nightrun.data.summaries import describe_losses
from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.engine.earlier_choices import defaulted_keys, earlier_cpu_precision, earlier_split, with_earlier_choices
from nightrun.engine.job import Changes, Job
from nightrun.engine.placement import allocation_for, with_memory_requests
from nightrun.errors import InputError
from nightrun.evals.harness.live import Preparation
from nightrun.evals.live_suite import check_chat_template, prepare_suite, read_requests
from nightrun.evals.suite import Request
from nightrun.lm.defaults import Facts, batch_size_for, settle, usual_length, way_to_shrink
from nightrun.lm.preferences.config import dpo_section, model_for_dpo
from nightrun.lm.remix import MIX_SETTINGS, meeting_epochs, refuse_idle_weights
from nightrun.lm.sizes import flops_per_token, footprint_of, least_activation_bytes
from nightrun.lm.starting_model import (
    StartingModel,
    check_packing,
    data_section,
    find_starting_model,
    libraries,
    model_section,
)
from nightrun.lm.tokenizer import tokenizer_for
from nightrun.store.history import SettingsHistory
from nightrun.store.run import RunDir
from nightrun.store.run.layout import RunRecord

_SHORTEST_FITTED, _LONGEST_FITTED = 128, 4096

Progress = Callable[[str, int, int], None]
"""Is told what is being prepared, how much of it is done, and how much there is."""


@dataclass(frozen=True, kw_only=True)
class LanguageModelJob(Job):
    """A job with its tokenized data, its tokenizer, its evaluation tasks and the model that it starts from."""

    config: LanguageModelConfig
    corpus: Corpus
    tokenizer: Tokenizer
    by_epochs: frozenset[str] = frozenset()  # the sources whose weights stand for epochs
    tasks: Sequence[Request] = ()
    harness: Preparation | None = None
    start: StartingModel | None = None

    @property
    def digests(self) -> dict[str, str]:
        return {name: source.digest for name, source in self.corpus.sources.items()}

    @property
    def tokenizer_digest(self) -> str:
        return self.tokenizer.digest

    @property
    def microbatch_flops(self) -> float | None:
        tokens = self.config.train.microbatch_size * self.config.sample_length
        return None if self.task else flops_per_token(self.config) * tokens

    @property
    def _own_task(self) -> str:
        return (
            "nightrun.lm.preferences.task:PreferenceTask" if self.config.dpo else "nightrun.lm.task:LanguageModelTask"
        )

    @property
    def preload(self) -> tuple[str, ...]:
        return (self._own_task.partition(":")[0], *libraries(self.config), *super().preload)

    @property
    def parameters(self) -> int:
        return (self.task and self.task.parameters) or self.config.model.parameters(self.config.model.vocab_size)

    def for_workers(self) -> dict[str, Any]:
        return {
            "task": self.task.for_workers() if self.task else self._own_task,
            "corpus": self.corpus.model_dump(mode="json"),
        }

    def headline(self) -> str:
        return super().headline() + (f" The loss is DPO's, with beta {dpo.beta:g}." if (dpo := self.config.dpo) else "")

    def notes(self) -> list[str]:
        return [line for each in filter(None, (self.corpus, self.corpus.validation)) for line in describe_losses(each)]

    def warnings(self) -> list[str]:
        data = self.config.data
        return [
            *super().warnings(),
            *cache_warnings(self.corpus, data),
            *template_notes(data, self.tokenizer, self.corpus),
        ]

    def cache_rebuilder(self, record: RunRecord) -> Callable[..., Any]:
        return CacheRebuilder(
            self.config.data, self.tokenizer, self.corpus, of_format_1=record.first_format == 1
        ).remake

    def check_changes(self, step: int, changes: Changes) -> None:
        refuse_idle_weights(self.config, step, changes)

    def adjusted(self, history: SettingsHistory, step: int, changes: Changes | None = None) -> SettingsHistory:
        moves_the_mix = bool(self.by_epochs) if changes is None else not MIX_SETTINGS.isdisjoint(changes)
        return meeting_epochs(history, self.config, self.by_epochs, step) if moves_the_mix else history

    def copy_inputs(self, parent: RunDir, fork: RunDir) -> None:
        shutil.copytree(parent.tokenizer, fork.tokenizer)
        if self.start:
            self.start.install(fork)
        with suppress(OSError):  # it only saves time
            shutil.copytree(parent.reference, fork.reference)

    def write_files(self, run: RunDir) -> None:
        super().write_files(run)
        self.tokenizer.save(run.tokenizer)
        if self.start:
            self.start.install(run)
        if self.config.eval.tasks or self.config.eval.prompts:
            info, record = self.start.info if self.start else None, run.read_record()
            start_ids = record.start_of_prompts(self.tokenizer.start_ids, info.start_ids if info else [])
            tokenizer, generation = self.tokenizer.with_start_ids(start_ids), run.base / "generation_config.json"
            generation_config = json.loads(generation.read_bytes()) if generation.exists() else None
            prepare_suite(run.suite, self.config, self.tasks, tokenizer, info, self.harness, generation_config)


def prepare_language_model_job(
    given: Config,
    record: RunRecord | None,
    on_progress: Progress | None = None,
    machine: Machine | None = None,
    relatives: Sequence[RunDir] = (),
    start: StartingModel | None = None,
) -> LanguageModelJob:
    """Gather the facts, and settle the config from them. `relatives` are runs that may hold the same starting model.

    A plan gives its own `start`, which has no weights.
    """
    if given.task and not given.trains_language_model:
        raise InputError(
            f"This command is for language models, and the config's task, {given.task.name}, brings its own "
            "model and dataset. `nightrun train`, `drill`, `replay`, `fork` and `export` work with it."
        )
    config = with_earlier_choices(given, record)
    _check_run_dir_is_no_source(config)
    tasks, harness = read_requests(config.eval), Preparation(config.eval)
    # A run that goes on has its rows in its suite. Otherwise a wrong name should show before the data is tokenised.
    if harness.requests and (record is None or Config.model_validate(record.config).eval.tasks != config.eval.tasks):
        harness.fetch()

    start = start or starting_model_of(config, record, relatives)
    tokenizer = tokenizer_for(config, start, record, relatives)
    model = model_section(config, start, tokenizer.vocab_size) if start else config.model
    data = data_section(config.data, start) if start else config.data
    if start and data.mask_documents:
        check_packing(start, "`data.mask_documents` is set", "Remove it")

    def corpus_at(length: int) -> Corpus:
        to_read = data.model_copy(update={"seq_len": length, "cache_dir": _cache_dir(config)})
        recorded = record.digests if record and record.first_format == 1 else {}
        return prepare_corpus(to_read, tokenizer, on_progress, of_format_1=recorded)

    seq_len = data.seq_len or _length_of_examples(start, corpus_at) or usual_length(model)
    corpus = corpus_at(seq_len)
    run_tokenizer = tokenizer_of_run(data, tokenizer, corpus)
    check_chat_template(config.eval, run_tokenizer)
    config = config.model_copy(update={"dpo": dpo_section(config, corpus)})
    model = model_for_dpo(model, given.model) if config.dpo else model
    model.check_own_loss(padded=bool(corpus.packings))
    if start and has_chat(corpus) and data.pack:
        check_packing(start, "`data.pack` puts several examples in a sample", "Set `data.pack: false`")
    samples = training_samples(corpus, seq_len=seq_len, holdout=data.holdout)
    batch_size = batch_size_for(config, model, seq_len, samples)
    for weights in (first_weights(data, samples), *(phase.weights for phase in data.phases)):
        check_enough_data(corpus, seq_len=seq_len, holdout=data.holdout, batch_size=batch_size, weights=weights)

    facts = Facts(
        model=model,
        data=data,
        seq_len=seq_len,
        vocab_size=run_tokenizer.vocab_size,
        samples=samples,
        allocation=allocation_for(config, machine),
        earlier=earlier_split(record),
        earlier_cpu_precision=earlier_cpu_precision(record),
    )
    settled, placement = settle(config, facts)
    if settled.train.device == "cpu":
        _check_memory(settled, facts.allocation.machine)
    return LanguageModelJob(
        config=with_memory_requests(settled, facts.allocation.machine, footprint_of(settled)),
        given=given,
        defaulted=defaulted_keys(given, settled, record),
        placement=placement,
        corpus=corpus,
        tokenizer=run_tokenizer,
        by_epochs=frozenset(name for name, source in data.sources.items() if source.epochs),
        tasks=tasks,
        harness=harness,
        start=start,
    )


def starting_model_of(
    config: Config, record: RunRecord | None, relatives: Sequence[RunDir] = ()
) -> StartingModel | None:
    if config.model.source is None:
        return None
    return find_starting_model(config, record, _cache_dir(config), relatives)


def _length_of_examples(start: StartingModel | None, corpus_at: Callable[[int], Corpus]) -> int | None:
    """To tune on chat data, choose the shortest length that cuts nothing, so that a small file has several samples."""
    if start is None or start.origin.seed is not None:
        return None
    most = min(start.info.max_length or _LONGEST_FITTED, _LONGEST_FITTED)
    corpus = corpus_at(most)
    if len(corpus.packings) < len(corpus.sources):
        return None
    packings = corpus.packings | (corpus.validation.packings if corpus.validation else {})
    longest = max(_SHORTEST_FITTED, *(packing.longest for packing in packings.values()))
    return min(most, 1 << (longest - 1).bit_length())


def _cache_dir(config: Config) -> str | None:
    """Workers read raw sources' tokens from the cache, and only the run directory is sure to be on every node."""
    if config.cluster.backend == "local" or config.data.cache_dir or os.environ.get("NIGHTRUN_CACHE"):
        return config.data.cache_dir
    return str(RunDir(Path(config.run_dir)).cluster)


def _check_run_dir_is_no_source(config: Config) -> None:
    run_dir = Path(os.path.realpath(os.path.expanduser(config.run_dir)))
    for name, source in config.data.every_source.items():
        for folder in (Path(os.path.realpath(os.path.expanduser(path))) for path in source.paths):
            inside = os.path.isdir(folder) and run_dir.is_relative_to(folder)
            if inside and not any(part.startswith(".") for part in run_dir.relative_to(folder).parts):
                raise InputError(
                    f"`run_dir` lies inside {folder}, the folder of `{name}`, so the run would train on "
                    "its own files. Put it elsewhere, or name the source's files with a glob such as `*.txt`."
                )


def _check_memory(config: LanguageModelConfig, machine: Machine) -> None:
    """Refuse a run on CPUs for which even a lower bound is too much."""
    memory = machine.memory * machine.nodes
    parameters, workers = config.model.parameters(config.model.vocab_size), config.cluster.workers
    replicas = workers if config.train.sharding == "none" else 1  # at the least
    needed = footprint_of(config).state * replicas
    if needed > memory:
        smaller = "Choose a smaller `model.preset`"
        if config.model.is_tuning:
            smaller = way_to_shrink(config.model, "choose a smaller `model.from`")
            smaller = smaller[0].upper() + smaller[1:]
        raise InputError(
            f"{workers} worker(s) with a model of {parameters:,} parameters need over {needed / 1e9:.0f} GB, and this "
            f"machine has {memory / 1e9:.0f} GB. {smaller}, or lower `cluster.workers`."
        )
    needed += least_activation_bytes(config) * min(workers, config.train.batch_size)
    if needed > memory:
        recompute = "" if config.recomputes_blocks else ", or set `train.activation_checkpointing: true`"
        raise InputError(
            f"{workers} worker(s) with sequences of {config.data.seq_len:,} tokens need over {needed / 1e9:.0f} GB, "
            f"and this machine has {memory / 1e9:.0f} GB. Lower `data.seq_len` or `cluster.workers`{recompute}."
        )
