"""`nightrun init`: a commented config that fits the user's files and this machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nightrun.cluster.machine import this_machine
from nightrun.config import Config, chosen
from nightrun.config.data import SourceConfig
from nightrun.config.load import MAX_BYTES, config_from
from nightrun.config.model import ModelConfig
from nightrun.config.presets import DEFAULT_PRESET, PRESETS
from nightrun.config.resolve import Machine, resolve
from nightrun.data import find_files, load_tokenizer
from nightrun.data.corpus import split_samples
from nightrun.data.estimate import MEASURED_CHARACTERS, estimate, stored_tokenizer
from nightrun.errors import InputError
from nightrun.launch.config_out import check_destination, write_out, yaml_lines
from nightrun.launch.preflight import prepare_job
from nightrun.launch.starter_paths import Sources, free_run_dir, merged, name_of, sources_of
from nightrun.storage import is_url

_TOKENS_A_PARAMETER, _MOST_EPOCHS, _FEWEST_STEPS = 20, 4, 100
_VALIDATION_TOKENS = 100_000
_MOST_EXAMPLE_TOKENS = 8192
_BYTES_A_PARAMETER = 64  # with room for activations
_GPU_MEMORY = 24 << 30
# Rough operations in an hour of one core, and in a night of one GPU.
_CORE_BUDGET, _GPU_BUDGET = 4e10 * 3600, 1e14 * 12 * 3600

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
    config: Config  # resolved
    tokens: int


def write_starter(
    paths: Sequence[str], out: Path, *, force: bool = False, tokenizer: str | None = None, model: str | None = None
) -> Starter:
    """With `model`, the config fine-tunes that."""
    out = out.expanduser()
    _check_paths(paths, out, force)
    run_dir = free_run_dir(name_of(paths[0]))
    sources = sources_of(paths, out.resolve(), run_dir.resolve())
    if model is None:
        tokenizer = tokenizer or stored_tokenizer(paths) or "bytes"
        content, config, tokens = _fitted(str(run_dir), sources, tokenizer, this_machine())
    else:
        content, config, tokens = _tuning(str(run_dir), sources, tokenizer, model)
    text = _HEADER + "\n".join(yaml_lines(content, config)) + "\n" + _FOOTER
    if len(text.encode()) > MAX_BYTES:
        raise InputError("These are too many files to list in a config. Move them into a folder, and give that.")
    write_out(out, text)
    return Starter(config, tokens)


def _check_paths(paths: Sequence[str], out: Path, force: bool) -> None:
    if not paths or not all(paths):
        raise InputError("A path is empty. Give the files, folders or globs to train on.")
    files = find_files([path for path in paths if not is_url(path)])
    if out.suffix not in (".yaml", ".yml") and out.resolve() in map(Path.resolve, files):
        raise InputError(f"{out} is one of the files to train on. Give another --out.")
    check_destination(out, force=force)


def choose_preset(tokens: int, machine: Machine, vocab_size: int) -> str:
    """The largest model that the data can feed, and that this machine can hold and train in a sitting."""
    budget = machine.gpus * _GPU_BUDGET or machine.cores * _CORE_BUDGET
    memory = _GPU_MEMORY if machine.gpus else machine.memory

    def fits(preset: str) -> bool:
        parameters = ModelConfig.model_validate({"preset": preset}).parameters(vocab_size)
        wanted = _TOKENS_A_PARAMETER * parameters
        affordable = 6 * parameters * wanted <= budget and _BYTES_A_PARAMETER * parameters <= memory
        return affordable and wanted <= _MOST_EPOCHS * tokens

    return next(filter(fits, reversed(PRESETS)), DEFAULT_PRESET)


def _fitted(run_dir: str, sources: Sources, tokenizer: str, machine: Machine) -> tuple[dict[str, Any], Config, int]:
    """The keys to write, the config that they resolve to, and the number of tokens."""
    loaded = load_tokenizer(tokenizer)
    estimates = {name: estimate(name, SourceConfig(path=entries), loaded) for name, entries in sources.items()}
    tokens = {name: each.tokens for name, each in estimates.items()}
    example = max(each.example_tokens or 0 for each in estimates.values())
    total, vocab_size = sum(tokens.values()), loaded.vocab_size
    preset = choose_preset(total, machine, vocab_size)
    seq_len, batch_size = PRESETS[preset].seq_len, PRESETS[preset].batch_size
    while seq_len > 1 and total < 2 * batch_size * seq_len:
        seq_len //= 2
        batch_size = max(2, batch_size // 2)
    while seq_len < min(example, _MOST_EXAMPLE_TOKENS):  # an example that is cut loses its answer
        seq_len *= 2
        batch_size = max(2, batch_size // 2)
    if not example and len(sources) > 1 and min(tokens.values()) < 2 * (seq_len + 1):  # too short to be sampled alone
        sources, tokens = merged(sources), {"text": total}
        if total < MEASURED_CHARACTERS:  # a file that two paths named now counts once
            tokens = {"text": estimate("text", SourceConfig(path=sources["text"]), loaded).tokens}
    holdout = float(f"{min(0.1, max(0.001, _VALIDATION_TOKENS / total)):.1g}")
    samples = {name: split_samples(count, seq_len, holdout).training for name, count in tokens.items()}
    samples |= {name: max(1, samples[name]) for name, each in estimates.items() if each.example_tokens}
    content: dict[str, Any] = {
        "run_dir": run_dir,
        "seed": 0,
        "model": {"preset": preset, "dropout": 0.0},
        "data": {
            "sources": _as_keys(sources),
            "tokenizer": tokenizer,
            "seq_len": seq_len,
            "holdout": holdout,
        },
        "train": {"duration": None, "batch_size": max(1, min(batch_size, sum(samples.values())))},
    }

    def resolved() -> Config:
        return resolve(config_from(content), machine, vocab_size=vocab_size, samples=samples)

    steps = max(_FEWEST_STEPS, resolved().total_steps)
    content["train"]["duration"] = f"{steps} steps"
    content["optimizer"] = {"name": None, "lr": None}  # so that they follow a change of preset
    content |= _last_sections(resolved())
    return content, resolved(), sum(tokens.values())


def _tuning(run_dir: str, sources: Sources, tokenizer: str | None, model: str) -> tuple[dict[str, Any], Config, int]:
    """As `_fitted`. It pins the model and tokenises the sources, which the run then finds in the cache."""
    data: dict[str, Any] = {"sources": _as_keys(sources), **({"tokenizer": tokenizer} if tokenizer else {})}
    content: dict[str, Any] = {"run_dir": run_dir, "seed": 0, "model": {"from": model}, "data": data}
    job = prepare_job(config_from(content), None)
    config = job.config
    data |= {"seq_len": config.data.seq_len, "holdout": config.data.holdout}
    content["train"] = {"duration": f"{config.total_steps} steps", "batch_size": config.train.batch_size}
    content["optimizer"] = {"name": config.optimizer.name}  # the default rate rises if LoRA is switched on
    content |= _last_sections(config)
    return content, config, sum(source.tokens for source in job.corpus.sources.values())


def _as_keys(sources: Sources) -> dict[str, Any]:
    return {name: {"path": paths if paths[1:] else paths[0]} for name, paths in sources.items()}


def _last_sections(config: Config) -> dict[str, Any]:
    return {
        "checkpoint": {"every": "10 minutes", "keep": config.checkpoint.keep},
        "cluster": {"workers": chosen(config.cluster.workers), "spares": config.cluster.spares},
        "eval": {"budget": config.eval.budget},
    }
