"""`nightrun data ablate`: short runs of a small model on several mixes and seeds."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xxhash

from nightrun.api.survey import survey
from nightrun.api.train import ConfigLike, as_config, train
from nightrun.config import Config, LanguageModelConfig
from nightrun.config.load import apply_override, config_from
from nightrun.config.model import ModelConfig
from nightrun.config.monitoring import UNMONITORED
from nightrun.config.schema import CheckpointConfig
from nightrun.data.corpus import training_samples
from nightrun.drills.ablation.results import Ablation, Result, check_plot_path, compare, plot_ablation
from nightrun.drills.narration import heading, say
from nightrun.errors import InputError, RunFailed, RunStopped
from nightrun.lm.job import LanguageModelJob, prepare_language_model_job
from nightrun.runtime.supervisor.signals import stop_at_once_on_signals
from nightrun.store.history import SettingsHistory
from nightrun.store.run import RunDir, read_status
from nightrun.store.run.journal import read_journal
from nightrun.text import count, plural

_MOST_LEFT_OUT = 10
_PAIR = re.compile(r"(.+?)=([^=,]*)(?:,|$)", re.DOTALL)  # a name may hold commas and equals signs

Shares = dict[str, float]
_LARGEST_KEPT = ModelConfig.model_validate({"preset": "llama-5m"})
_MOST_STEPS = 1000
_CHECKPOINTS = CheckpointConfig.model_validate({"every": "1 minute", "keep": 1})


@dataclass(frozen=True)
class Candidate:
    name: str
    phases: list[tuple[int, Shares]]  # each with the step after which it starts

    @classmethod
    def of(cls, name: str, phases: Mapping[int, Mapping[str, float]]) -> Self:
        return cls(name, [(step, _shares(weights)) for step, weights in phases.items()])

    def shares(self, sources: Sequence[str], steps: int) -> Shares:
        """Returns each source's share of the whole run."""
        ends = [*(start for start, _ in self.phases[1:]), steps]
        parts = [((end - start) / steps, shares) for (start, shares), end in zip(self.phases, ends, strict=True)]
        return {source: sum(part * shares.get(source, 0.0) for part, shares in parts) for source in sources}

    def fills(self, batch_size: int, samples: Mapping[str, int]) -> bool:
        return all(sum(samples[source] for source in shares) >= batch_size for _, shares in self.phases)


def _shares(weights: Mapping[str, float]) -> Shares:
    """Returns the weights rounded, so that the same mix is equal however it was written."""
    total = sum(weights.values())
    return {name: float(f"{weight / total:.9g}") for name, weight in sorted(weights.items()) if weight}


def parse_mix(text: str, sources: Sequence[str]) -> Candidate:
    example = f"Write it as SOURCE=WEIGHT,SOURCE=WEIGHT, such as {sources[0]}=3,{sources[-1]}=1."
    if not text or _PAIR.sub("", text):
        raise InputError(f"--mix is {text!r}. {example}")
    weights: dict[str, float] = {}
    for written, number in _PAIR.findall(text):
        name = written if written in sources else written.strip()
        if name not in sources:
            raise InputError(f"--mix {text} names {name!r}. The sources are {', '.join(sources)}.")
        if name in weights:
            raise InputError(f"--mix {text} names {name!r} twice. Keep one.")
        try:
            weights[name] = float(number)
        except ValueError:
            raise InputError(f"--mix {text} gives {name!r} the weight {number!r}. {example}") from None
    if min(weights.values()) < 0 or not 0 < sum(weights.values()) < math.inf:
        raise InputError(f"--mix {text} needs finite weights of 0 or more, and one above 0.")
    return Candidate.of(text, {0: weights})


def own_mix(history: SettingsHistory, steps: int) -> Candidate:
    """Returns the config's mix, with its phases at the same shares of a run of `steps`."""
    starts = {math.ceil(step * steps / history.latest.total_steps): weights for step, weights in history.mixes}
    return Candidate.of("config", {start: weights for start, weights in starts.items() if start < steps})


def usual_candidates(own: Candidate, samples: Mapping[str, int], steps: int) -> list[Candidate]:
    shares = own.shares(list(samples), steps)
    candidates = [
        Candidate.of("equal", {0: {name: 1 for name, size in samples.items() if size}}),
        Candidate.of("by size", {0: samples}),
    ]
    for source in sorted(filter(shares.get, shares), key=lambda name: -shares[name])[:_MOST_LEFT_OUT]:
        phases = {step: weights | {source: 0.0} for step, weights in own.phases}
        if all(any(weights.values()) for weights in phases.values()):
            candidates.append(Candidate.of(f"without {source}", phases))
    return candidates


def distinct(candidates: Sequence[Candidate]) -> list[Candidate]:
    kept: list[Candidate] = []
    for candidate in candidates:
        if all(candidate.phases != other.phases for other in kept):
            kept.append(candidate)
    return kept


def ablate(
    config: ConfigLike,
    overrides: Sequence[str] = (),
    *,
    mixes: Sequence[str] = (),
    seeds: int = 3,
    steps: int | None = None,
    folder: Path | None = None,
    plot: Path | None = None,
    progress: bool = True,
) -> Ablation:
    """Trains every mix and compares them. The same call again trains only what is unfinished."""
    given = as_config(config, overrides)
    real = as_config(config, [override for override in overrides if not override.strip().startswith("model")])
    folder = folder.expanduser() if folder else Path(f"{Path(given.run_dir).expanduser().resolve()}-ablate")
    plot = plot.expanduser() if plot else folder / "ablation.png"
    check_plot_path(plot)
    _check(given, seeds, folder)
    sources = list(given.data.sources)
    asked = [parse_mix(text, sources) for text in mixes]
    with stop_at_once_on_signals():
        # The real run's bucket and faults are not the trials'.
        apart = {"run_dir": str(folder), "checkpoint": _CHECKPOINTS, "faults": []}
        full, history = survey(real.model_copy(update=apart), progress=progress)
        job = prepare_language_model_job(
            _scaled_down(given.model_copy(update=apart), full.config, overrides, steps), None
        )
        candidates = _candidates(job, own_mix(history, job.config.total_steps), asked)
        _make_folders(folder, plot.parent)
        small, numbers = job.config, [(given.seed + offset) % 2**63 for offset in range(seeds)]
        parameters = small.model.parameters(small.model.vocab_size)
        if progress:
            say(f"Comparing {len(candidates)} mixes on {seeds} seeds, in {folder}.")
            say(f"Each run trains a model of {count(parameters)} parameters for {plural(small.total_steps, 'step')}.")
            if _is_large(real) and given.model == real.model:
                say("It stands in for the config's larger model; model.preset=NAME chooses another.")
        runs = [[_run_config(job, candidate, seed) for seed in numbers] for candidate in candidates]
        losses = _train_all(candidates, runs, progress)
        results = [
            Result(
                candidate.name,
                candidate.shares(sources, small.total_steps),
                *compare(losses[index], losses[0] if index else None),
                [run.run_dir for run in runs[index]],
            )
            for index, candidate in enumerate(candidates)
        ]
        ablation = Ablation(numbers, small.total_steps, parameters, results, str(plot))
        plot_ablation(ablation)
    return ablation


def _check(config: Config, seeds: int, folder: Path) -> None:
    if seeds < 2:
        raise InputError(f"--seeds is {seeds}, and the noise between seeds takes at least 2 to measure. Raise it.")
    if len(config.data.sources) < 2:
        raise InputError("`data.sources` has one source, so there is no other mix to compare. Add a source.")
    if not config.data.holdout:
        raise InputError("`data.holdout` is 0, and mixes are compared on held-out text. Add data.holdout=0.01.")
    if RunDir.holds_run(folder):
        raise InputError(f"{folder} is a run directory. Give --dir a folder of its own.")


def _make_folders(*folders: Path) -> None:
    for folder in folders:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make {folder}: {error.strerror}. Give another --dir or --plot.") from None


def _is_large(config: Config) -> bool:
    """Whether a tiny model should stand in for it. None can stand in for the model of `model.from`."""
    return config.model.source is None and config.model.parameters(0) > _LARGEST_KEPT.parameters(0)


def _scaled_down(given: Config, full: LanguageModelConfig, overrides: Sequence[str], steps: int | None) -> Config:
    """Returns the config made small and short, except where the command line says otherwise."""
    content, full_steps = given.model_dump(mode="json", exclude_unset=True), full.total_steps
    if _is_large(full):  # what was chosen for the large model goes with it
        content |= {"model": {"preset": next(iter(full.model.family.presets))}, "train": {}, "cluster": {}}
        content["optimizer"] = {"name": full.optimizer.name}
        content["data"].pop("seq_len", None)
    content.setdefault("train", {})["duration"] = min(full_steps, _MOST_STEPS)
    if full_steps > (steps or _MOST_STEPS):
        content.get("optimizer", {}).pop("warmup_steps", None)
    for override in overrides:
        apply_override(content, override)
    if steps:
        apply_override(content, f"train.duration={steps}")
    # Each candidate brings its own mix.
    content["data"]["phases"] = []
    sources = given.data.sources.items()
    content["data"]["sources"] = {name: each.model_dump(exclude={"weight", "epochs"}) for name, each in sources}
    content.get("eval", {}).pop("tasks", None)  # mixes are compared on held-out text
    return config_from(content | given.model_dump(mode="json", include={"run_dir", "checkpoint", "faults"}))


def _candidates(job: LanguageModelJob, own: Candidate, asked: list[Candidate]) -> list[Candidate]:
    data = job.config.data
    samples = training_samples(job.corpus, seq_len=data.seq_len, holdout=data.holdout)
    batch_size = job.config.train.batch_size
    usual = [each for each in usual_candidates(own, samples, job.config.total_steps) if each.fills(batch_size, samples)]
    candidates = distinct([own, *(asked or usual)])
    if len(candidates) < 2:
        raise InputError("Every mix to compare is the config's own. Give a --mix with other shares.")
    for candidate in asked:
        if empty := [name for name in candidate.phases[0][1] if not samples[name]]:
            raise InputError(f"--mix {candidate.name} uses {empty[0]!r}, which is shorter than a sample. Leave it out.")
    if short := [candidate.name for candidate in candidates if not candidate.fills(batch_size, samples)]:
        raise InputError(
            f"The sources of the mix {short[0]} hold less than one batch of {batch_size:,} samples. "
            "Add a source to it, or lower `train.batch_size`."
        )
    return candidates


def _run_config(job: LanguageModelJob, candidate: Candidate, seed: int) -> Config:
    content: dict[str, Any] = job.config.model_dump(mode="json")
    (_, first), *later = candidate.phases
    for name, source in content["data"]["sources"].items():
        source["weight"] = first.get(name, 0.0)
    content["data"]["phases"] = [{"after": step, "weights": weights} for step, weights in later]
    content["eval"] = {"budget": 0, "validation_tokens": job.config.eval.validation_tokens}  # only the end counts
    # The folder is named for all that decides its losses, so other settings or text never resume an older run.
    recipe = [
        {section: content[section] for section in ("model", "train", "optimizer", "guard", "eval")},
        {key: content["data"][key] for key in ("seq_len", "holdout", "shuffle", "mask_documents")},
        candidate.phases,
        job.digests,
        job.tokenizer.digest,
        *([job.config.data.pack] if job.corpus.packings else []),
        *([content["dpo"]] if job.config.dpo else []),
    ]
    name = xxhash.xxh3_64_hexdigest(json.dumps(recipe, sort_keys=True).encode())
    return config_from(
        content | {"seed": seed, "run_dir": str(Path(job.config.run_dir, f"mix-{name}", f"seed-{seed}"))}
    )


def _train_all(candidates: list[Candidate], runs: list[list[Config]], progress: bool) -> list[list[dict[str, float]]]:
    """Returns the held-out losses by mix, seed and source."""
    planned = [(candidate, config) for candidate, configs in zip(candidates, runs, strict=True) for config in configs]
    for number, (candidate, config) in enumerate(planned, 1):
        if RunDir.holds_run(config.run_dir) and read_status(RunDir(Path(config.run_dir))).state == "finished":
            continue
        if progress:
            heading(f"Run {number} of {len(planned)}: {candidate.name}, seed {config.seed}")
        try:
            train(config.model_copy(update=UNMONITORED), progress=progress)
        except RunStopped:
            raise RunStopped(f"Stopped in run {number} of {len(planned)}. The same command goes on.") from None
        except RunFailed as error:
            raise RunFailed(f"The mix {candidate.name} did not finish in {config.run_dir}. {error}") from None
    return [[_final_losses(config) for config in configs] for configs in runs]


def _final_losses(config: Config) -> dict[str, float]:
    run = RunDir(Path(config.run_dir))
    steps = run.read_record().history.latest.total_steps
    last = [line["sources"] for line in read_journal(run.validation) if line["step"] == steps][-1:]
    if not last or None in last[0].values():
        raise RunFailed(f"{run.validation} has no finite loss for each source. Remove {run.path} to train it again.")
    return {name: last[0][name] for name in config.data.sources if name in last[0]}
