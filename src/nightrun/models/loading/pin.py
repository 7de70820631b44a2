"""Copies a model into a sealed folder. It runs as a process of its own, so that the supervisor never holds a model."""

import json
import os
import shutil
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nightrun.config.model import ModelConfig
from nightrun.data.tokenizers.loading import load_tokenizer, tokenizer_of_model
from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.errors import InputError, NightrunError
from nightrun.models.decoder import Decoder
from nightrun.models.hf import self_checks
from nightrun.models.hf.model import dropouts_of
from nightrun.models.hf.own_loss import find_own_loss
from nightrun.models.hf.predictor import quiet_transformers
from nightrun.models.loading.builder import PinnedBuilder, write_tensor_file, write_weights
from nightrun.models.loading.end_tokens import GENERATION_CONFIG, read_stop_ids, write_stop_ids
from nightrun.models.loading.model_files import ModelFiles, first_line
from nightrun.models.loading.sources import (
    TUNED_ON_NF4,
    is_adapter,
    is_run,
    read_native,
    read_source,
    run_of,
    select_checkpoint,
    was_tuned_on_nf4,
)
from nightrun.models.loading.untrained import config_alone, read_untrained
from nightrun.models.lora.frozen import frozen_weights, linear_layers
from nightrun.models.lora.frozen_layers import is_conv1d
from nightrun.store.checkpoints.base_model import INFO_FILE, BaseModelInfo, holds_base, seal_base
from nightrun.store.checkpoints.folders import MANIFEST, link_or_copy
from nightrun.store.checkpoints.tensors import read_selected_weights

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_USUAL_LENGTH = 2048
_ADAPTER_FILE = "starting-adapters.safetensors"


def pin(
    name: str,
    folder: Path,
    *,
    trust_remote_code: bool = False,
    native: bool = True,
    seed: int = 0,
    narrow: bool = False,
    for_nf4: bool = False,
) -> dict[str, Any]:
    """Fills the empty `folder`. Returns its digest, its own loss, and for a run the step that was taken, and why.

    `native` is as in `read_source`. `seed` matters only for a config.json without weights. With `narrow`, a class
    of transformers is tried with its matrices in bf16, which needs half the memory and gives the same copy. With
    `for_nf4`, the adapters of a run on NF4 weights are not merged, as rounding the result would undo them.
    """
    if for_nf4 and is_run(name):
        section = ModelConfig.model_validate(run_of(name).read_trained_record().config.get("model", {}))
        if section.frozen_form == "nf4":
            return _pin_unmerged(name, section, folder)
    with config_alone(name) as alone:
        files = alone or ModelFiles(str(run_of(name).tokenizer) if is_run(name) else name)
        config = None if not alone and (is_run(name) or is_adapter(name)) else files.read_json("config.json")
        if not alone and config and config.get("model_type") == "mpt":
            return _pin_mpt_folder(files, config, folder)
        if alone:
            source = read_untrained(name, alone, seed, trust_remote_code=trust_remote_code)
        else:
            source = read_source(
                name, trust_remote_code=trust_remote_code, native=native, as_stored=True, narrow=narrow
            )
        network, predictor, tokenizer = source.predictor.module, source.predictor, source.tokenizer
        _copy_tokenizer_files(files, folder)
    is_ours = isinstance(network, Decoder)
    info = _pin_decoder(network, folder) if isinstance(network, Decoder) else _pin_hf(network, folder, narrow)
    max_length = None if alone and is_ours else predictor.max_length  # A new model's length is the one it trains at.
    info = replace(info, max_length=max_length, reach=predictor.reach, seed=seed if alone else None)
    info = replace(info, tuned_on_nf4=not alone and was_tuned_on_nf4(name, source))
    _check_tokenizer_files(tokenizer, folder)
    if is_ours and _lacks_stop_ids(folder, predictor.stop_ids):
        write_stop_ids(folder, predictor.stop_ids)
    digest = seal_base(folder, replace(info, start_ids=tokenizer.start_ids) if tokenizer else info)
    own_loss = None if is_ours else find_own_loss(network)
    if not is_ours:
        _check_rebuilt(network, folder, "bf16" if narrow else "fp32")
    notes = [*source.selection.notes] if source.selection else []
    return {"digest": digest, "step": source.step, "notes": notes, "own_loss": own_loss and own_loss.model_dump()}


def _pin_unmerged(name: str, section: ModelConfig, folder: Path) -> dict[str, Any]:
    """Pins a LoRA run as its own pinned model, with its tokenizer, and with its adapters in a file of their own."""
    run, base, lora = run_of(name), section.base, section.lora
    assert base and lora
    if not holds_base(run.base, base.digest):
        raise InputError(f"{run.base} is missing or damaged. `nightrun train` of that run puts it back if it can.")
    for file in run.base.iterdir():
        if file.name not in (MANIFEST, INFO_FILE, _ADAPTER_FILE, *_TOKENIZER_FILES):
            copy = link_or_copy if file.suffix == ".safetensors" else shutil.copyfile  # others may be written again
            copy(str(file), str(folder / file.name))
    record, tokenizer = run.read_trained_record(), load_tokenizer(str(run.tokenizer), as_written=True)
    _copy_tokenizer_files(ModelFiles(str(run.tokenizer)), folder)
    _check_tokenizer_files(tokenizer, folder)
    saved = read_selected_weights(run.checkpoints, partial(select_checkpoint, name))
    builder = PinnedBuilder(run.base, section, record.config["data"]["seq_len"])
    info = replace(
        builder.info,
        tensors=builder.info.tensors | write_tensor_file(folder / _ADAPTER_FILE, dict(sorted(saved.weights.items()))),
        adapter={"rank": lora.rank, "alpha": lora.alpha, "targets": lora.targets, "vocab_size": section.vocab_size},
        trained_length=builder.trained_length,
        start_ids=tokenizer.start_ids,
    )
    return {
        "digest": seal_base(folder, info),
        "step": saved.selection.checkpoint.step,
        "notes": [*saved.selection.notes],
        "own_loss": base.own_loss and base.own_loss.model_dump(),
        "adapter_base": base.adapter_base or base.location,
    }


def _pin_mpt_folder(files: ModelFiles, config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """MosaicML's folders may have a tokenizer that is usable only with `data.end_token`, so it is not required here."""
    model = read_native(files, config, as_stored=True)
    assert model is not None
    info, stop_ids = _pin_decoder(model, folder), read_stop_ids(files)
    info = replace(info, tuned_on_nf4=config.get(TUNED_ON_NF4) is True)
    if _copy_tokenizer_files(files, folder):  # config.json may name the end token
        (folder / "config.json").write_text(json.dumps({"eos_token_id": config.get("eos_token_id")}))
    _check_tokenizer_files(_tokenizer_in(files.name), folder)
    if _lacks_stop_ids(folder, stop_ids):
        write_stop_ids(folder, stop_ids)
    return {"digest": seal_base(folder, info), "step": None, "notes": [], "own_loss": None}


def copy_tokenizer(files: ModelFiles, folder: Path) -> Tokenizer | None:
    """Gives the folder the tokenizer that pinning would, and returns it if it is usable as it is."""
    _copy_tokenizer_files(files, folder)
    _check_tokenizer_files(tokenizer := _tokenizer_in(files.name), folder)
    return tokenizer


def _copy_tokenizer_files(files: ModelFiles, folder: Path) -> bool:
    """Returns whether there were any."""
    paths = {file: files.find(file) for file in _TOKENIZER_FILES} if files.find("tokenizer.json") else {}
    for file, path in paths.items():
        if path:
            shutil.copyfile(path, folder / file)
    return bool(paths)


def _check_tokenizer_files(tokenizer: Tokenizer | None, folder: Path) -> None:
    """Replaces the copied files if they give another tokenizer, as with an older form or an adapter's base."""
    if tokenizer and _essence(tokenizer) != _essence(_tokenizer_in(str(folder))):
        for file in _TOKENIZER_FILES:
            (folder / file).unlink(missing_ok=True)
        tokenizer.save(folder)


def _tokenizer_in(name: str) -> Tokenizer | None:
    with suppress(InputError):  # the run reads it again, and may give it an end token
        return tokenizer_of_model(name)
    return None


def _essence(tokenizer: Tokenizer | None) -> tuple[object, ...]:
    return (tokenizer.digest, tokenizer.start_ids, tokenizer.chat_digest) if tokenizer else ()


def _lacks_stop_ids(folder: Path, stop_ids: list[int]) -> bool:
    """Whether the stop ids need their own file. That changes the digest, by which a run finds its model again."""
    if not (folder / "tokenizer.json").exists():
        return len(stop_ids) > 1  # one is the end token of the tokenizer that the user will name
    if lacking := set(stop_ids) - set(read_stop_ids(ModelFiles(str(folder)))):
        with suppress(InputError):  # its end token may be left to `data.end_token`
            lacking.discard(load_tokenizer(str(folder)).end_id)
    return bool(lacking)


def _pin_decoder(model: Decoder, folder: Path) -> BaseModelInfo:
    """Pins one of our own models. One on the meta device gets no weights, as workers draw them from the seed."""
    spec, formats = model.spec, model.architecture.formats()
    if formats.pins_config:
        config = formats.hf_config(spec, spec.window() or spec.seq_len) | model.inherited.get("config.json", {})
        for file, content in {"config.json": config, GENERATION_CONFIG: model.inherited.get(GENERATION_CONFIG)}.items():
            if content:
                (folder / file).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
    tensors = {} if model.head_weight().is_meta else write_weights(folder, model.named_parameters())
    return replace(describe_decoder(model), tensors=tensors)


def describe_decoder(model: Decoder) -> BaseModelInfo:
    spec, settings = model.spec, asdict(model.spec)
    keys = ["vocab_size", "d_model", "n_layers", "n_heads", *model.architecture.keys]
    keys.insert(5, "dropout")  # The order is part of the digest by which a stored run finds its model.
    return BaseModelInfo(
        architecture=spec.architecture,
        native=True,
        settings={key: settings[key] for key in keys},
        parameters=spec.parameters(),
        trained_length=spec.seq_len,
        linears=_linears(model),
    )


def _pin_hf(network: Any, folder: Path, narrow: bool) -> BaseModelInfo:
    info, kept, weights = describe_hf(network), network.state_dict().keys(), list(network.named_parameters())
    if narrow:
        _hold_in_bf16(network)
    with quiet_transformers():
        self_checks.check_trainable(network)
        packing, plain_head = self_checks.way_of_packing(network), self_checks.has_plain_head(network)
    tensors = ((name, _widened(each)) for name, each in (*weights, *network.named_buffers()) if name in kept)
    own_code, places = _write_configs(network, folder), write_weights(folder, tensors)
    return replace(info, packing=packing, plain_head=plain_head, own_code=own_code, tensors=places)


def _widened(tensor: Tensor) -> Tensor:
    """A weight that was loaded in 16 bits is written as if it had been loaded in fp32."""
    return tensor.float() if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() else tensor


def _hold_in_bf16(network: nn.Module) -> None:
    """The embedding stays a plain weight, so that every model has one whose gradient shows its own loss."""
    for weight in frozen_weights(network, "bf16"):
        weight.round() if weight.is_vocabulary else weight.hold()
    network.float()


def describe_hf(network: Any) -> BaseModelInfo:
    """Returns what follows from the config of a model in a class of transformers. It may be on the meta device."""
    config, (vocab_size, width) = network.config.get_text_config(), network.get_input_embeddings().weight.shape
    first_names = {parameter: name for name, parameter in network.named_parameters()}
    every_name = network.named_parameters(remove_duplicate=False)
    return BaseModelInfo(
        architecture=network.config.model_type,
        settings={
            "vocab_size": vocab_size,
            "d_model": _whole_number(config, "hidden_size", width),
            "n_layers": _whole_number(config, "num_hidden_layers", 1),
            "n_heads": _whole_number(config, "num_attention_heads", 1),
            "dropout": max(dropouts_of(network.config).values(), default=0.0),
        },
        parameters=sum(parameter.numel() for parameter in first_names),
        trained_length=_whole_number(config, "max_position_embeddings", _USUAL_LENGTH),
        linears=_linears(network),
        ties={name: first_names[parameter] for name, parameter in every_name if name != first_names[parameter]},
    )


def _whole_number(config: Any, key: str, default: int) -> int:
    value = getattr(config, key, None)
    return value if isinstance(value, int) and value > 0 else default


def _linears(network: nn.Module) -> dict[str, list[int]]:
    return {
        name: list(layer.weight.shape) if is_conv1d(layer) else [layer.in_features, layer.out_features]
        for name, layer in linear_layers(network).items()
    }


def _write_configs(network: Any, folder: Path) -> bool:
    """Writes the configs without versions or paths, which would vary the digest. Returns whether it has own code."""
    own_code = type(network).__module__.startswith("transformers_modules.")
    if own_code:
        from transformers.dynamic_module_utils import custom_object_save

        for part in (network, network.config):
            custom_object_save(part, folder)
    configs = {"config.json": network.config, "generation_config.json": getattr(network, "generation_config", None)}
    for file, config in configs.items():
        if config is not None:
            content = json.loads(config.to_json_string())
            for key in ("transformers_version", "_name_or_path"):
                content.pop(key, None)
            if auto_map := content.pop("auto_map", None) if file == "config.json" else None:
                # `repository--module.Class` would be fetched again.
                here = {key: each.rpartition("--")[2] for key, each in auto_map.items() if isinstance(each, str)}
                content |= {"auto_map": here} if own_code else {}
            (folder / file).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
    return own_code


@torch.no_grad()
def _check_rebuilt(network: Any, folder: Path, form: str) -> None:
    """Checks that the model that workers build from the folder gives the logits of the one that was loaded here."""
    ids = self_checks.probe_ids(network)
    expected = network(input_ids=ids, use_cache=False).logits
    network.to("meta")  # so that only one is in memory
    try:
        found = PinnedBuilder(folder, form=form).with_weights({})(ids, None, logits=True)
    except Exception as error:  # each architecture objects in its own way
        problem = first_line(error)
    else:
        if self_checks.agree(found, expected):
            return
        problem = "it then gives other logits"
    raise InputError(f"It cannot be built again from its config and its weights ({problem}). Choose another model.")


def outcome_of(name: str, folder: Path, options: dict[str, Any]) -> dict[str, Any]:
    try:
        return pin(name, folder, **options)
    except NightrunError as error:
        return {"error": str(error)}
    except OSError as error:
        return {"error": f"It cannot be copied to {folder}: {error}. Make room, or set `data.cache_dir`."}


def main() -> None:
    request = json.load(sys.stdin)
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a model's own code may print
    with answer:
        json.dump(outcome_of(request["name"], Path(request["folder"]), request["options"]), answer)


if __name__ == "__main__":
    main()
