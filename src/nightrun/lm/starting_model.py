"""`model.from`: finds or makes the pinned copy of the starting model, and settles the keys that follow from it."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash

from nightrun import storage
from nightrun.config import Config
from nightrun.config.data import DataConfig
from nightrun.config.model import SHAPE_KEYS, BaseConfig, LoraConfig, ModelConfig, require_bitsandbytes, require_peft
from nightrun.config.settled import SettledLora, narrowed
from nightrun.data.cache.claims import claim
from nightrun.data.cache.files import cache_folder
from nightrun.errors import InputError
from nightrun.files import write_atomically
from nightrun.locks import Lock, take_lock
from nightrun.store.checkpoints.base_model import BaseModelInfo, copy_base, holds_base, read_base_info
from nightrun.store.checkpoints.bucket import Bucket
from nightrun.store.checkpoints.folders import MANIFEST
from nightrun.store.checkpoints.selection import Which, split_name
from nightrun.store.run import RunDir
from nightrun.store.run.layout import RunRecord
from nightrun.text import printable

Options = dict[str, Any]
"""The keyword arguments of `pin`."""

_PINNER = "nightrun.models.loading.pin"
_PIN_VERSION = 3  # raise it whenever the same files would be pinned as another model


@dataclass(frozen=True)
class StartingModel:
    """The pinned copy of `model.from`, in the cache or in a run."""

    folder: Path
    info: BaseModelInfo
    origin: BaseConfig

    @property
    def lacks_any_tokenizer(self) -> bool:
        """Whether it is untrained and came without a tokenizer, so that any tokenizer will do."""
        return self.info.seed is not None and not (self.folder / "tokenizer.json").is_file()

    def install(self, run: RunDir) -> None:
        if self.folder != run.base:
            copy_base(self.folder, run.base)


def find_starting_model(
    config: Config, record: RunRecord | None, cache_dir: str | None, relatives: Sequence[RunDir] = ()
) -> StartingModel:
    """Returns the pinned copy. The source is read again only if every copy is lost; `relatives` may hold one."""
    assert config.model.source
    name, cache = config.model.source, cache_folder(cache_dir).with_name("models")
    if config.model.lora:
        require_peft()
    if config.model.frozen_form == "nf4":
        require_bitsandbytes()
    recorded = ModelConfig.model_validate(record.config["model"]).base if record else None
    named = config.model.base if config.model.base and config.model.base.seed in (None, config.seed) else None
    wanted = next((base for base in (recorded, named) if base and base.name == name), None)
    # A run that began on transformers' class stays with it, as ours would give other bits.
    options: Options = {
        "trust_remote_code": config.model.trust_remote_code,
        "native": wanted.native if wanted else True,
    }
    options["seed"] = wanted.seed if wanted and wanted.seed is not None else config.seed
    if config.model.frozen_form != "fp32":
        options |= {"narrow": True, "for_nf4": config.model.frozen_form == "nf4"}
    try:
        if wanted:
            claim(cache / wanted.digest)
            runs = (RunDir(Path(config.run_dir)), *relatives)
            for folder in (*(run.base for run in runs), cache / wanted.digest):
                if holds_base(folder, wanted.digest):
                    return _trusted(config, StartingModel(folder, read_base_info(folder), wanted))
            if record and _fetch(config.checkpoint.remote, wanted.digest, cache):
                return _trusted(
                    config, StartingModel(cache / wanted.digest, read_base_info(cache / wanted.digest), wanted)
                )
        found = _trusted(config, _pinned_as_before(name, options, cache, wanted) or _pinned(name, options, cache))
    except OSError as error:
        raise InputError(
            f"Cannot copy `model.from` to {cache}: {error}. Make room, or set `data.cache_dir`."
        ) from error
    if wanted and found.origin.digest != wanted.digest:
        fix = f"Restore {RunDir(Path(config.run_dir)).base}, or use a new run_dir" if record else "Remove `model.base`"
        raise InputError(f"`model.from`: {name} has changed since it was pinned, and no whole copy is left. {fix}.")
    if recorded and recorded.digest == found.origin.digest:  # A run goes on with the loss that it began with.
        return replace(found, origin=found.origin.model_copy(update={"own_loss": recorded.own_loss}))
    return found


def _trusted(config: Config, start: StartingModel) -> StartingModel:
    if start.info.own_code and not config.model.trust_remote_code:
        raise InputError(
            f"`model.from`: {start.origin.name} needs its own Python code. Read that code, and if you trust it set "
            "`model.trust_remote_code: true`."
        )
    return start


def _fetch(remote: str | None, digest: str, cache: Path) -> bool:
    if remote is None:
        return False
    with _draft_in(cache) as draft:
        if fetched := Bucket(remote, storage.START_PATIENCE).download_base(digest, draft):
            _keep(draft, cache / digest)
    return fetched


@contextmanager
def _draft_in(cache: Path) -> Iterator[Path]:
    """Yields an empty folder to pin into, after removing those that a killed process left."""
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / ".lock").open("a") as lock:
        if take_lock(lock, wait=True) == Lock.HELD:
            for left in cache.glob(".draft-*"):
                shutil.rmtree(left, ignore_errors=True)
        claim(draft := cache / f".draft-{uuid.uuid4().hex[:12]}")
        draft.mkdir()
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _keep(draft: Path, entry: Path) -> None:
    if not _is_whole(entry):
        shutil.rmtree(entry, ignore_errors=True)
        draft.rename(entry)


def _is_whole(entry: Path) -> bool:
    """Claims the cache's entry first, so that the answer stays true."""
    claim(entry)
    return holds_base(entry, entry.name)


def _pinned_as_before(name: str, options: Options, cache: Path, wanted: BaseConfig | None) -> StartingModel | None:
    """Pins the recorded step of a source run again, whose newest or best step may be another by now."""
    with suppress(InputError):
        if wanted and wanted.step is not None and (found := _pinned(name, options, cache, wanted.step)):
            return found if found.origin.digest == wanted.digest else None
    return None


@lru_cache(maxsize=1)  # a command may look for its model several times
def _print_once(*notes: str) -> None:
    for note in notes:
        print(printable(note), file=sys.stderr)


def _pinned(name: str, options: Options, cache: Path, step: int | None = None) -> StartingModel:
    """Pins the model in the cache, unless it is there. `step` replaces the checkpoint that `name` gives."""
    path, which = split_name(os.path.expanduser(name))
    path, which = os.path.abspath(path) if os.path.exists(path) else path, which if step is None else step
    place = path if which is None else f"{path}@{which}"
    note, outcome = _digest_file(path, which, options, cache), None
    with suppress(OSError, ValueError):
        outcome = json.loads(note.read_bytes()) if note else None
    if not outcome or not _is_whole(cache / outcome["digest"]):
        with _draft_in(cache) as draft:
            outcome = _run_pinner(place, draft, options)
            if "error" in outcome:
                raise InputError(f"`model.from` is {place}. {outcome['error']}")
            _keep(draft, cache / outcome["digest"])
        if note and note == _digest_file(path, which, options, cache):
            claim(note)
            write_atomically(note, json.dumps(outcome))
    _print_once(*outcome.pop("notes", ()))
    info = read_base_info(folder := cache / outcome["digest"])
    if info.seed is not None:
        _print_once(f"{name} gives a config and no weights, so training starts from random weights.")
    about = {key: getattr(info, key) for key in ("architecture", "native", "seed", "parameters")}
    origin = BaseConfig(name=name, location=place, **about, **outcome)
    return StartingModel(folder, info, origin)


def _digest_file(place: str, which: Which, options: Options, cache: Path) -> Path | None:
    """Returns the file that remembers a folder's digest while its files are unchanged. An adapter has none."""
    folder = Path(place)
    if RunDir.holds_run(folder):
        files = [folder / "run.json", *folder.glob("checkpoints/*step-*/*"), *folder.glob("tokenizer/*")]
        files += folder.glob("validation.jsonl") if which == "best" else ()
    elif os.path.isfile(folder / "adapter_config.json"):
        return None
    elif os.path.isfile(folder / "config.json") or os.path.isfile(folder / MANIFEST):
        files = list(folder.iterdir())
    else:
        return None
    try:
        stamps = [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns, stat.st_ino) for file in sorted(files)]
    except OSError:
        return None
    has_weights = RunDir.holds_run(folder) or any(file.suffix in (".safetensors", ".bin") for file in files)
    key = ascii([_PIN_VERSION, stamps, options | ({"seed": None} if has_weights else {}), which])
    return cache / f"{xxhash.xxh3_128_hexdigest(key.encode())}.json"


def _run_pinner(place: str, folder: Path, options: Options) -> dict[str, Any]:
    request = json.dumps({"name": place, "folder": str(folder), "options": options})
    done = subprocess.run([sys.executable, "-P", "-m", _PINNER], input=request, capture_output=True, text=True)
    try:
        outcome: dict[str, Any] = json.loads(done.stdout)
    except ValueError:
        last = done.stderr.strip().rpartition("\n")[2][:500]
        reason = "it was killed, most likely for lack of memory" if done.returncode == -9 else last
        raise InputError(f"`model.from`: loading {place} failed ({reason}). Choose another model.") from None
    return outcome


def model_section(config: Config, start: StartingModel, tokens: int) -> ModelConfig:
    """Returns the `model` section with the starting model's own shape. A key that says otherwise is refused.

    `tokens` is the size of the run's tokenizer.
    """
    model, info, name = config.model, start.info, start.origin.name
    own = ModelConfig.model_validate({"from": name, "architecture": info.architecture, **info.settings})
    for key in ("architecture", *SHAPE_KEYS):
        if key in model.model_fields_set and getattr(model, key) not in (None, getattr(own, key)):
            has = f"has {getattr(own, key)}" if key in ("architecture", *info.settings) else "has no such setting"
            raise InputError(f"`model.{key}` is {getattr(model, key)}, but {name} of `model.from` {has}. Remove it.")
    rows = info.settings["vocab_size"]
    least = (info.adapter or info.settings)["vocab_size"]
    if model.vocab_size is not None and model.vocab_size < least:
        raise InputError(
            f"`model.vocab_size` is {model.vocab_size}, but {name} of `model.from` has {least}. Remove it."
        )
    if info.max_length and (config.data.seq_len or 0) > info.max_length:
        raise InputError(
            f"`data.seq_len` is {config.data.seq_len:,}, but {name} has only {info.max_length:,} positions. "
            "Lower it, or start from a model with ALiBi, such as MPT."
        )
    if config.train.compile and not info.native:
        raise InputError(
            f"`train.compile` is only for the models that nightrun computes itself, and {name} needs transformers' "
            f"{info.architecture} class. Remove it."
        )
    if model.lora and start.origin.seed is not None:
        raise InputError(
            f"`model.lora` adapts trained weights, and {name} has none. Remove it, or name a trained model."
        )
    if model.frozen_form == "nf4" and info.tuned_on_nf4:
        raise InputError(
            f"`model.lora.base` is nf4, and {name} was tuned on NF4 weights. Rounding it again would give back nearly "
            "those weights, and lose what it has learnt. Start from the run that had `base: nf4`, whose adapters are "
            "then trained further, or set `model.lora.base: bf16`."
        )
    if info.adapter and model.frozen_form != "nf4":
        raise InputError(
            f"{name} was pinned with its adapters unmerged, which needs `model.lora.base: nf4`. Set that, or use a "
            "new run_dir and no `model.base`."
        )
    lora = model.lora and _settled_lora(model.lora, info, name)
    adapted = lora.rank * sum(sum(info.linears[layer]) for layer in lora.layers_among(info.linears)) if lora else None
    vocab_size = model.vocab_size or max(least, tokens)
    sizes = {
        "parameters": own.spec(vocab_size=vocab_size).parameters()
        if info.native
        else info.parameters + (vocab_size - rows) * own.d_model,
        "adapter_parameters": adapted,
        "vocabulary_parameters": _vocabulary_parameters(own, info, vocab_size) if lora else None,
        "trained_length": info.trained_length,
    }
    values = {
        **{key: getattr(own, key) for key in ("architecture", *SHAPE_KEYS)},
        "dropout": model.dropout if "dropout" in model.model_fields_set else own.dropout,
        "vocab_size": vocab_size,
        "lora": lora,
        "base": start.origin.model_copy(update=sizes),
    }
    return model.model_copy(update=values)


def _vocabulary_parameters(own: ModelConfig, info: BaseModelInfo, vocab_size: int) -> int:
    if info.native:
        return own.spec(vocab_size=vocab_size).vocabulary_parameters()
    return vocab_size * own.d_model * (1 if info.ties else 2)


def data_section(data: DataConfig, start: StartingModel) -> DataConfig:
    """Returns the `data` section, which names the starting model as its tokenizer unless the user named one."""
    keeps_name = "tokenizer" in data.model_fields_set or start.lacks_any_tokenizer
    return data.model_copy(update={"tokenizer": data.tokenizer if keeps_name else start.origin.name})


def _settled_lora(lora: LoraConfig, info: BaseModelInfo, name: str) -> SettledLora:
    kinds = sorted({layer.rpartition(".")[2] for layer in info.linears})
    for target in lora.targets or ():
        if not LoraConfig(targets=[target]).layers_among(info.linears):
            raise InputError(
                f"`model.lora.targets` names {target!r}, which is no linear layer in the blocks of {name}. "
                f"Choose among {', '.join(kinds)}."
            )
    if not kinds:
        raise InputError(f"{name} has no linear layer that LoRA could adapt. Remove `model.lora`.")
    if info.adapter:
        return _earlier_lora(lora, info.adapter, name)
    return narrowed(SettledLora, lora, alpha=lora.alpha or 2.0 * lora.rank, targets=sorted({*(lora.targets or kinds)}))


def _earlier_lora(lora: LoraConfig, earlier: dict[str, Any], name: str) -> SettledLora:
    """Adapters that are trained further keep their shape and their scale."""
    given = {"rank": lora.rank, "alpha": lora.alpha, "targets": lora.targets and sorted({*lora.targets})}
    for key, value in given.items():
        if key in lora.model_fields_set and value not in (None, earlier[key]):
            raise InputError(
                f"`model.lora.{key}` is {value}, but with `base: nf4` the adapters of {name} are trained further, and "
                f"they have {earlier[key]}. Remove it, or set `model.lora.base: bf16` to merge them and start new ones."
            )
    return narrowed(SettledLora, lora, **{key: earlier[key] for key in given})


def libraries(config: Config) -> tuple[str, ...]:
    """Returns the libraries to import before workers are forked. Only on a CPU, as an import may start CUDA."""
    base = config.model.base
    if base is None or config.train.device != "cpu":
        return ()
    if config.model.frozen_form == "nf4":
        return ("peft", "bitsandbytes")
    return ("peft",) if config.model.lora else () if base.native else ("transformers.modeling_utils",)


def check_packing(start: StartingModel, why: str, fix: str) -> None:
    if start.info.packing is None:
        raise InputError(
            f"{why}, but in {start.origin.name} ({start.info.architecture}) a packed example does not get the logits "
            f"that it has alone: the architecture cannot keep examples apart. {fix}."
        )
