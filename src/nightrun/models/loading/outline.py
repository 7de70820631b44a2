"""Describes a model from its config.json, for planning. No weight is read or downloaded."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nightrun.config.model import OwnLoss
from nightrun.errors import InputError
from nightrun.models.hf.model import balancing_weight, network_on_meta
from nightrun.models.hf.predictor import HFPredictor, check_causal, check_settings_files, quiet_transformers
from nightrun.models.loading.model_files import ModelFiles, first_line
from nightrun.models.loading.pin import copy_tokenizer, describe_decoder, describe_hf
from nightrun.models.loading.sources import files_and_config, is_adapter, is_run, needs_own_code
from nightrun.models.loading.untrained import check_layers, config_alone
from nightrun.models.registry import ARCHITECTURES
from nightrun.store.checkpoints.base_model import INFO_FILE, BaseModelInfo


def has_outline(name: str) -> bool:
    """Whether a config.json says what `name` is. It does not for a run, its pinned copy or an adapter."""
    if os.path.isfile(name):
        return True
    return not (is_run(name) or os.path.isfile(os.path.join(name, INFO_FILE)) or is_adapter(name))


def outline(name: str, tokenizer_to: Path | None, *, trust_remote_code: bool) -> tuple[BaseModelInfo, OwnLoss | None]:
    """Returns what pinning would, as far as the config shows it. The `seed` is 0 if training would find no weights."""
    try:
        with config_alone(name) as alone:
            if alone:
                info, loss = _read(name, alone, tokenizer_to, trust_remote_code)
                return replace(info, seed=0), loss
    except InputError:
        if not os.path.isdir(name):  # A trained model's folder will do, though its weights have not all come.
            raise
    return _read(name, files_and_config(name)[0], tokenizer_to, trust_remote_code)


def _read(name: str, files: ModelFiles, folder: Path | None, trusted: bool) -> tuple[BaseModelInfo, OwnLoss | None]:
    config, loss = files.read_json("config.json") or {}, None
    family = ARCHITECTURES.get(str(config.get("model_type")))
    if family and (spec := family.formats().read_spec(name, config)):
        with torch.device("meta"):
            model = family.model_type()(spec)
        info = replace(describe_decoder(model), max_length=spec.max_length)
    else:
        network = _network(name, files, config, own_code=trusted and needs_own_code(config))
        predictor = HFPredictor(network)
        info = replace(describe_hf(network), max_length=predictor.max_length, reach=predictor.reach)
        loss = None if (balance := balancing_weight(network)) is None else OwnLoss(balance=balance)
    if folder:
        (folder / "config.json").write_text(json.dumps({"eos_token_id": config.get("eos_token_id")}))
        if tokenizer := copy_tokenizer(files, folder):
            info = replace(info, start_ids=tokenizer.start_ids)
    return info, loss


def _network(name: str, files: ModelFiles, content: dict[str, Any], *, own_code: bool) -> Any:
    from transformers import AutoConfig

    if not own_code:
        check_causal(name, content)
    check_settings_files(files)
    try:
        with quiet_transformers():
            config = AutoConfig.from_pretrained(files.name, trust_remote_code=own_code)
            check_layers(config)
            with torch.device("meta"):  # its buffers too, which may be large
                return network_on_meta(config, trust_remote_code=own_code)
    except InputError:
        raise
    except Exception as error:  # transformers raises nothing narrower.
        raise InputError(f"transformers cannot build it: {first_line(error)}. Correct the config.") from error
