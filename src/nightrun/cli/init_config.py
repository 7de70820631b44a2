"""`nightrun init`: a commented config that fits the user's files and this machine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nightrun.cli.init_paths import Chosen, free_run_dir, merged, name_of, sources_of
from nightrun.config import LanguageModelConfig
from nightrun.config.data import DataConfig
from nightrun.config.hardware import Machine
from nightrun.config.load import MAX_BYTES, config_from
from nightrun.config.model import ModelConfig
from nightrun.config.output import check_destination, write_out, yaml_lines
from nightrun.data.corpus import split_samples
from nightrun.data.estimate import MEASURED_CHARACTERS, estimate, stored_tokenizer
from nightrun.data.readers.discovery import find_files
from nightrun.data.shards.reader import ShardReader
from nightrun.data.sources import prepare_corpus
from nightrun.data.tokenizers.loading import load_tokenizer
from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.errors import InputError
from nightrun.lm.defaults import settle_new_model
from nightrun.lm.job import prepare_language_model_job, starting_model_of
from nightrun.lm.tokenizer import tokenizer_for
from nightrun.models.registry import PRESETS, RECOMMENDED
from nightrun.runtime.backends.topology import this_machine
from nightrun.storage import is_url

_TOKENS_A_PARAMETER, _MOST_EPOCHS, _FEWEST_STEPS = 20, 4, 100
_VALIDATION_TOKENS = 100_000
_MOST_EXAMPLE_TOKENS = 8192  # unless that would leave out more than the next line's share of a source's examples
_MOST_LEFT_OUT = 0.05
_UNCUT = 2**24
_BYTES_A_PARAMETER = 64  # with room for activations
_GPU_MEMORY = 24 << 30
# Rough operations in an hour of one core, and in a night of one GPU.
_CORE_BUDGET, _GPU_BUDGET = 4e10 * 3600, 1e14 * 12 * 3600

Keys = dict[str, Any]

_HEADER = """\
# Train with `nightrun train FILE`, from the folder in which `nightrun init` ran: paths are relative to it.
# The same command resumes. KEY=VALUE after it overrides a key, as in cluster.spares=1.
"""
_FOOTER = """
# Faults to rehearse with `nightrun drill FILE`. Without any, the drill picks its own.
# faults:
#   - {kind: kill, step: 20, rank: 0}
"""


@dataclass(frozen=True)
class Starter:
    """What `nightrun init` wrote."""

    config: LanguageModelConfig
    tokens: int
    left_out: dict[str, list[str]]
    """For a path, what its dataset holds that is not trained on."""


def write_starter(
    paths: Sequence[str],
    out: Path,
    *,
    force: bool = False,
    tokenizer: str | None = None,
    model: str | None = None,
    validation: str | None = None,
    encoding: str | None = None,
    form: str = "auto",
    field: str | None = None,
) -> Starter:
    """With `model`, the config fine-tunes that. `encoding`, `form` and `field` become keys of the sources."""
    out = out.expanduser()
    _check_paths([*paths, validation] if paths and validation is not None else paths, out, force)
    run_dir = free_run_dir(name_of(paths[0]))
    files = sources_of(paths, out.resolve(), run_dir.resolve(), validation)
    reading = {"encoding": encoding, "form": None if form == "auto" else form, "field": field}
    reading = {key: value for key, value in reading.items() if value is not None}
    if model is None:
        tokenizer = tokenizer or stored_tokenizer(paths, field) or "bytes"
        content, config, tokens = _fitted(str(run_dir), files, reading, tokenizer, this_machine())
    else:
        content, config, tokens = _tuning(str(run_dir), files, reading, tokenizer, model)
    text = _HEADER + "\n".join(yaml_lines(content, config)) + "\n" + _FOOTER
    if len(text.encode()) > MAX_BYTES:
        raise InputError("These are too many files to list in a config. Move them into a folder, and give that.")
    write_out(out, text)
    return Starter(config, tokens, files.left_out)


def _check_paths(paths: Sequence[str], out: Path, force: bool) -> None:
    if not paths or not all(paths):
        raise InputError("A path is empty. Give the files, folders or globs to train on.")
    files = find_files([path for path in paths if not is_url(path)])
    if out.suffix not in (".yaml", ".yml") and out.resolve() in map(Path.resolve, files):
        raise InputError(f"{out} is one of the files to train on. Give another --out.")
    check_destination(out, force=force)


def choose_preset(tokens: int, machine: Machine, vocab_size: int) -> str:
    """Returns the largest preset that the data can feed, and that this machine can hold and train in a sitting."""
    budget = machine.gpus * _GPU_BUDGET or machine.cores * _CORE_BUDGET
    memory = _GPU_MEMORY if machine.gpus else machine.memory

    def fits(preset: str) -> bool:
        parameters = ModelConfig.model_validate({"preset": preset}).parameters(vocab_size)
        wanted = _TOKENS_A_PARAMETER * parameters
        affordable = 6 * parameters * wanted <= budget and _BYTES_A_PARAMETER * parameters <= memory
        return affordable and wanted <= _MOST_EPOCHS * tokens

    names = list(RECOMMENDED.presets)
    return next(filter(fits, reversed(names)), names[0])


def _fitted(
    run_dir: str, files: Chosen, reading: Keys, tokenizer: str, machine: Machine
) -> tuple[Keys, LanguageModelConfig, int]:
    """Sizes a new model. Returns the keys to write, the config that they resolve to, and the number of tokens."""

    def data_of(files: Chosen) -> DataConfig:
        return config_from({"run_dir": run_dir, "data": {**_data_keys(files, reading), "tokenizer": tokenizer}}).data

    loaded, data = load_tokenizer(tokenizer), data_of(files)
    every = data.sources | data.validation
    estimates = {name: estimate(name, source, loaded) for name, source in every.items()}
    if paired := next((name for name, each in estimates.items() if each.is_paired), None):
        raise InputError(
            f"{every[paired].paths[0]} holds preference pairs, which tune a model that can already chat. Name that "
            "model with --from."
        )
    tokens = {name: estimates[name].tokens for name in data.sources}
    chats = {name: each.example_tokens for name, each in estimates.items() if each.example_tokens}
    only_chats = data.model_copy(update={"sources": {name: every[name] for name in chats}, "validation": {}})
    least = _least_seq_len(only_chats, loaded) if chats else 0
    example = max(least, min(max(chats.values(), default=0), _MOST_EXAMPLE_TOKENS))
    total, vocab_size = sum(tokens.values()), loaded.vocab_size
    preset = choose_preset(total, machine, vocab_size)
    seq_len, batch_size = PRESETS[preset].seq_len, PRESETS[preset].batch_size
    while seq_len > 1 and total < 2 * batch_size * seq_len:
        seq_len //= 2
        batch_size = max(2, batch_size // 2)
    while seq_len < example:
        seq_len *= 2
        batch_size = max(2, batch_size // 2)
    if not chats and len(tokens) > 1 and min(tokens.values()) < 2 * (seq_len + 1):  # too short to be sampled alone
        files, tokens = replace(files, sources=merged(files.sources)), {"text": total}
        if total < MEASURED_CHARACTERS:  # a file that two paths named now counts once
            tokens = {"text": estimate("text", data_of(files).sources["text"], loaded).tokens}
    holdout = 0 if files.validation else float(f"{min(0.1, max(0.001, _VALIDATION_TOKENS / total)):.1g}")
    samples = {name: split_samples(count, seq_len, holdout).training for name, count in tokens.items()}
    samples |= {name: max(1, samples[name]) for name in samples if name in chats}
    content: dict[str, Any] = {
        "run_dir": run_dir,
        "seed": 0,
        "model": {"preset": preset, "dropout": 0.0},
        "data": {
            **_data_keys(files, reading),
            "tokenizer": tokenizer,
            "seq_len": seq_len,
            "holdout": holdout,
        },
        "train": {"duration": None, "batch_size": max(1, min(batch_size, sum(samples.values())))},
    }

    def resolved() -> LanguageModelConfig:
        return settle_new_model(config_from(content), machine, vocab_size=vocab_size, samples=samples)

    steps = max(_FEWEST_STEPS, resolved().total_steps)
    content["train"]["duration"] = f"{steps} steps"
    content["optimizer"] = {"name": None, "lr": None}  # so that they follow a change of preset
    content |= _last_sections(resolved())
    return content, resolved(), sum(tokens.values())


def _tuning(
    run_dir: str, files: Chosen, reading: Keys, tokenizer: str | None, model: str
) -> tuple[Keys, LanguageModelConfig, int]:
    """Returns what `_fitted` does. It pins the model and tokenises the sources, which the run finds in the cache."""
    data = _data_keys(files, reading) | ({"tokenizer": tokenizer} if tokenizer else {})
    data |= {"holdout": 0} if files.validation else {}
    content: Keys = {"run_dir": run_dir, "seed": 0, "model": {"from": model}, "data": data}
    config = config_from(content)
    try:
        job = prepare_language_model_job(config, None)
    except InputError:  # perhaps because the default length leaves out too many examples
        start = starting_model_of(config, None)
        if not start or not (least := _least_seq_len(config.data, tokenizer_for(config, start, None))):
            raise
        longer = 1 << (least - 1).bit_length()
        data["seq_len"] = min(longer, start.info.max_length or longer)
        job = prepare_language_model_job(config_from(content), None)
    config = job.config
    data |= {"seq_len": config.data.seq_len, "holdout": config.data.holdout}
    content |= {"dpo": {"beta": config.dpo.beta}} if config.dpo else {}
    content["train"] = {"duration": f"{config.total_steps} steps", "batch_size": config.train.batch_size}
    content["optimizer"] = {"name": config.optimizer.name}  # the default rate rises if LoRA is switched on
    content |= _last_sections(config)
    return content, config, sum(source.tokens for source in job.corpus.sources.values())


def _least_seq_len(data: DataConfig, tokenizer: Tokenizer) -> int:
    """Returns the length at which each chat source keeps nearly all its examples, however its files are sorted."""
    uncut = data.model_copy(update={"seq_len": _UNCUT, "pack": False, "holdout": 0.0})
    corpus, least = prepare_corpus(uncut, tokenizer), 0
    for part in filter(None, (corpus, corpus.validation)):
        for name, packing in part.packings.items():
            lengths = ShardReader(uncut).rows(part.sources[name], packing).lengths
            lengths = np.sort(lengths.reshape(-1, 1 + packing.paired).max(1))
            least = max(least, int(lengths[-1 - int(len(lengths) * _MOST_LEFT_OUT)]) - 1)
    return least


def _data_keys(files: Chosen, reading: Keys) -> Keys:
    """Beside sources of records, one of plain text takes no `form` or `field`."""
    has_records = not all(map(files.plain.issuperset, files.sources.values()))

    def keys(paths: list[str]) -> Keys:
        unfit = ("form", "field") if has_records and files.plain.issuperset(paths) else ()
        return {"path": paths if paths[1:] else paths[0]} | {key: reading[key] for key in reading if key not in unfit}

    groups = {"sources": files.sources, "validation": files.validation}
    return {group: {name: keys(paths) for name, paths in each.items()} for group, each in groups.items() if each}


def _last_sections(config: LanguageModelConfig) -> dict[str, Any]:
    return {
        "checkpoint": {"every": "10 minutes", "keep": config.checkpoint.keep},
        "cluster": {"workers": config.cluster.workers, "spares": config.cluster.spares},
        "eval": {"budget": config.eval.budget},
    }
