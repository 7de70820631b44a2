"""Finding out what a MODEL argument names, and reading it."""

import os
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from nightrun.config.model import BaseConfig, ModelConfig
from nightrun.data.tokenizers.loading import load_tokenizer, tokenizer_of_model
from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.engine.tasks.loading import model_of_run
from nightrun.engine.tasks.model_factory import CONSTANTS, is_spec_of_own_model
from nightrun.errors import InputError
from nightrun.models.decoder import Decoder, decoder_type
from nightrun.models.hf.model import matrices_in
from nightrun.models.hf.predictor import HFPredictor, check_causal, check_settings_files, load_with_transformers
from nightrun.models.loading.builder import PinnedBuilder
from nightrun.models.loading.end_tokens import add_stop_ids, inherit_settings, read_stop_ids
from nightrun.models.loading.model_files import MODEL_CHOICES, ModelFiles, download_revision
from nightrun.models.lora.location import find_base
from nightrun.models.lora.merging import merge_adapter_folder
from nightrun.models.lora.settings import usable_settings
from nightrun.models.lora.training import ADAPTER_CONFIG, Adapter, merge_adapters
from nightrun.models.plain_predictor import predictor_for
from nightrun.models.predictor import Predictor
from nightrun.models.registry import ARCHITECTURES, spec_from_json
from nightrun.resources import usable_resources
from nightrun.store.checkpoints.base_model import INFO_FILE, read_base_info
from nightrun.store.checkpoints.selection import Selection, select, split_name
from nightrun.store.checkpoints.tensors import WEIGHTS_PREFIX, read_selected_weights
from nightrun.store.run import RunDir
from nightrun.store.run.journal import read_journal

TRUST_VARIABLE = "NIGHTRUN_TRUST_REMOTE_CODE"
TUNED_ON_NF4 = "nightrun_tuned_on_nf4"  # a key of an export's config.json


@dataclass(frozen=True)
class Source:
    """A model that has been read, with its tokenizer and where it came from."""

    name: str
    predictor: Predictor
    """Its module is a `Decoder` or a model of transformers, with any adapter merged unless it stays packed."""
    tokenizer: Tokenizer | None
    selection: Selection | None = None
    """For a run, the checkpoint that was read."""
    adapter: Adapter | None = None

    @property
    def step(self) -> int | None:
        return self.selection.checkpoint.step if self.selection else None


def read_source(
    model: str | Path,
    *,
    trust_remote_code: bool = False,
    native: bool = True,
    as_stored: bool = False,
    narrow: bool = False,
    runs_on: str | None = None,
) -> Source:
    """Reads a run or `RUN@STEP`, a model's folder, a Hugging Face name, or a peft adapter, in fp32 on the CPU.

    LoRA's adapters are folded into `predictor.module`, and `adapter.save(folder)` writes them alone for peft. Without
    `native`, a checkpoint is left to transformers' class even if one of our architectures could compute it. With
    `as_stored`, the weights of such a checkpoint may keep their type, and stay on the disk until they are used. With
    `narrow`, the matrices of transformers' class may do the same, and that model cannot be run as it is.
    `runs_on` is the kind of device of a model that is only run. If memory is short there, a run whose frozen weights
    were packed is read as it was trained, with nothing merged and no `adapter`.
    """
    name, trusted = os.path.expanduser(model), trust_remote_code or os.environ.get(TRUST_VARIABLE) == "1"
    if is_run(name):
        return _read_run(name, trusted, runs_on)
    if os.path.isfile(os.path.join(name, INFO_FILE)):
        return _read_pinned(name, trusted)
    if is_adapter(name):
        return read_adapter(name, trust_remote_code=trust_remote_code, native=native)
    files, config = files_and_config(name)
    if (native or config.get("model_type") == "mpt") and (ours := read_native(files, config, as_stored=as_stored)):
        return Source(name, ours.predictor(), tokenizer_of_model(name, trust_remote_code=trust_remote_code))
    own_code = trust_remote_code and needs_own_code(config)
    if not own_code:
        check_causal(name, config)
    check_settings_files(files)
    tokenizer = tokenizer_of_model(name, trust_remote_code=trust_remote_code)
    with matrices_in(files.stored_dtype()) if narrow else nullcontext():
        return Source(name, HFPredictor(load_with_transformers(name, trust_remote_code=own_code)), tokenizer)


def read_native(files: ModelFiles, config: dict[str, Any], *, as_stored: bool = False) -> Decoder | None:
    """Returns a checkpoint as one of our own architectures, or None if that would compute another function."""
    family = ARCHITECTURES.get(str(config.get("model_type")))
    if family is None or (spec := family.formats().read_spec(files.name, config)) is None:
        return None
    if (model := family.formats().read_model(files.name, spec, files.map_weights())) is None:
        return None
    inherit_settings(model, files)
    return model if as_stored else model.float()


def check_exists(model: str) -> None:
    """Refuses a name that is no model, without reading any weights."""
    name = os.path.expanduser(model)
    if split_name(name)[1] is not None:
        select_checkpoint(name)
    elif not (is_run(name) or os.path.isfile(os.path.join(name, INFO_FILE)) or is_adapter(name)):
        files_and_config(name)


def is_run(name: str) -> bool:
    """Whether it names a run, or one of its checkpoints."""
    folder = split_name(name)[0]
    return os.path.isdir(folder) and RunDir.holds_run(Path(folder))


def run_of(name: str) -> RunDir:
    return RunDir.open(split_name(name)[0])


def select_checkpoint(name: str) -> Selection:
    run, (folder, which) = run_of(name), split_name(name)
    return select(folder, run.checkpoints, run.read_trained_record().history, which, read_journal(run.validation))


def is_adapter(name: str) -> bool:
    """Whether it has an adapter's config. Trainers often leave the model's config.json beside that."""
    return split_name(name)[1] is None and _files_of(name).find(ADAPTER_CONFIG) is not None


def was_tuned_on_nf4(name: str, source: Source) -> bool:
    """Whether the model was tuned on NF4 weights, or comes from one that was, so that rounding it would undo that."""
    if source.adapter and source.adapter.base_form == "nf4":
        return True
    pinned = run_of(name).base if is_run(name) else Path(name)
    if os.path.isfile(pinned / INFO_FILE):
        return read_base_info(pinned).tuned_on_nf4
    is_plain = not (source.selection or source.adapter)
    return is_plain and (_files_of(name).read_json("config.json") or {}).get(TUNED_ON_NF4) is True


def needs_own_code(config: dict[str, Any]) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return "auto_map" in config and str(config.get("model_type")) not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def _files_of(name: str) -> ModelFiles:
    if not name:
        raise InputError(f"The model's name is empty. {MODEL_CHOICES}")
    return ModelFiles(name)


def files_and_config(name: str) -> tuple[ModelFiles, dict[str, Any]]:
    files = _files_of(name)
    config = files.read_json("config.json")
    if config is None:
        raise InputError(f"{name} is no run directory, and no config.json was found for it. {MODEL_CHOICES}")
    return files, config


def _read_run(name: str, trusted: bool, runs_on: str | None) -> Source:
    run = run_of(name)
    record = run.read_trained_record()
    if record.config.get("task") and "model" not in record.config:
        raise InputError(
            f"{name} trained the task {record.config['task']['name']}, which is no language model. `nightrun export` "
            "writes its weights as model.safetensors, for your model's `load_state_dict`."
        )
    saved = read_selected_weights(run.checkpoints, partial(select_checkpoint, name), (WEIGHTS_PREFIX, CONSTANTS))
    for note in saved.selection.notes:
        print(note, file=sys.stderr)
    tokenizer = load_tokenizer(str(run.tokenizer), as_written=True)
    section = ModelConfig.model_validate(record.config.get("model"))
    if is_spec_of_own_model(saved.spec):
        if not trusted:
            raise InputError(
                f"The model of {name} is built by its task's Python code, of which {run.task} has a copy. If you trust "
                f"it, set {TRUST_VARIABLE}=1."
            )
        own = model_of_run(run, record, saved.selection.checkpoint.step, saved.weights)
        predictor = predictor_for(own, record.config["model"]["vocab_size"], record.config["data"]["seq_len"])
        return Source(name, predictor, tokenizer, saved.selection)
    if section.base is None or (saved.spec and not section.lora):  # the checkpoint holds the whole model
        ours = decoder_type(spec := spec_from_json(saved.spec)).from_weights(spec, saved.weights)
        if run.base.is_dir():
            inherit_settings(ours, ModelFiles(str(run.base)))
        return Source(name, ours.predictor(), tokenizer, saved.selection)
    form = section.frozen_form if runs_on and _is_large_for(runs_on, 4 * section.base.parameters) else "fp32"
    if form != "fp32":
        print(f"To save memory, the model stays in {form}, as in training. That is slower.", file=sys.stderr)
    builder = _trusted(name, PinnedBuilder(run.base, section, record.config["data"]["seq_len"], form=form), trusted)
    model, info = builder.with_weights(saved.weights), builder.info
    base, to_merge = _base_name(run, section.base), section.lora if form == "fp32" else None
    adapter = merge_adapters(model.base_network(), to_merge, info, base) if to_merge else None
    tokenizer = tokenizer.with_start_ids(record.start_of_prompts(tokenizer.start_ids, info.start_ids))
    return Source(name, model.predictor(), tokenizer, saved.selection, adapter)


def _is_large_for(device: str, size: int) -> bool:
    """Whether it takes over half of a GPU, or of the host, where every model is read. A pass needs room too."""
    gpus = range(torch.cuda.device_count() if device == "cuda" else 0)
    memories = [usable_resources().memory, *(torch.cuda.get_device_properties(each).total_memory for each in gpus)]
    return 2 * size > min(memories)


def _base_name(run: RunDir, base: BaseConfig) -> str:
    """Names the base of a run's adapter. The pinned copy replaces a run, a folder that is gone, or another adapter."""
    place = base.adapter_base or base.location
    is_usable = not os.path.isabs(place) or (
        os.path.isfile(os.path.join(place, "config.json")) and not is_adapter(place)
    )
    return place if is_usable else str(run.base)


def _trusted(name: str, builder: PinnedBuilder, trusted: bool) -> PinnedBuilder:
    """Refuses a model with its own code unless the user trusts it. The run's config may be somebody else's."""
    if builder.info.own_code and not trusted:
        raise InputError(
            f"{name} needs the Python code in {builder.folder}. Read it, and if you trust it set {TRUST_VARIABLE}=1."
        )
    return builder


def _read_pinned(name: str, trusted: bool) -> Source:
    builder = _trusted(name, PinnedBuilder(Path(name)), trusted)
    if tokenizer := tokenizer_of_model(name):
        tokenizer = tokenizer.with_start_ids(tokenizer.start_ids or builder.info.start_ids)
    return Source(name, builder.with_weights({}).predictor(), tokenizer)


def read_adapter(name: str, *, base: str | None = None, trust_remote_code: bool = False, native: bool = True) -> Source:
    """Merges a peft adapter into `base`, which is by default the model that it names."""
    files = ModelFiles(name)
    written = files.read_json(ADAPTER_CONFIG) or {}
    settings = usable_settings(name, written)
    named, where = base or written.get("base_model_name_or_path"), f"base_model_name_or_path in its {ADAPTER_CONFIG}"
    if not named or not isinstance(named, str):
        raise InputError(f"The adapter {name} names no model. Set {where}.")
    beside_weights = files.is_local and files.has_weights()
    if beside_weights and not (os.path.isdir(named) and os.path.samefile(named, name)):
        raise InputError(
            f"{name} holds both a whole model and an adapter, which may be merged into it already. transformers would "
            f"apply the adapter to these weights, and peft to {named}. To use the weights alone, move {ADAPTER_CONFIG} "
            "away. To use the adapter, move it to a folder of its own."
        )
    try:
        base = named if base or beside_weights else find_base(named, name)
        source = (
            _read_without_adapter(name, trust_remote_code, native)
            if beside_weights
            else _read_base(base, settings.get("revision"), trust_remote_code, native)
        )
    except InputError as error:
        raise InputError(f"The adapter {name} needs {named}, by {where}. {error}") from error
    tokenizer = tokenizer_of_model(name, trust_remote_code=trust_remote_code) or source.tokenizer
    # Some models have a token or two more than rows, which is no doing of the adapter's.
    known = source.tokenizer.vocab_size if source.tokenizer else 0
    tokens = tokenizer.vocab_size if tokenizer and tokenizer.vocab_size > known else 0
    model, adapter = merge_adapter_folder(source.predictor.module, files, settings, base, tokens)
    add_stop_ids(model, [*source.predictor.stop_ids, *read_stop_ids(files)])
    predictor = model.predictor() if isinstance(model, Decoder) else HFPredictor(model)
    return Source(name, predictor, tokenizer, adapter=adapter)


def _read_base(name: str, revision: str | None, trust_remote_code: bool, native: bool) -> Source:
    if revision not in (None, "", "main") and not is_run(name) and not ModelFiles(name).is_local:
        name = download_revision(name, str(revision))
    if is_adapter(name):
        raise InputError("It is an adapter too. Export that one merged, and name the export.")
    return read_source(name, trust_remote_code=trust_remote_code, native=native)


def _read_without_adapter(folder: str, trust_remote_code: bool, native: bool) -> Source:
    """transformers would apply an adapter that it finds beside the weights, whatever its settings make it import."""
    with TemporaryDirectory() as links:
        for path in Path(folder).absolute().iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path)
        return read_source(links, trust_remote_code=trust_remote_code, native=native)
