"""Stands in for the pinned copy of `model.from` in a plan, which needs the model's sizes and not its weights."""

import os
from dataclasses import replace
from pathlib import Path

from nightrun.config import Config
from nightrun.config.model import BaseConfig
from nightrun.errors import InputError
from nightrun.lm.job import starting_model_of
from nightrun.lm.starting_model import StartingModel

_NO_DIGEST = "0" * 12


def outlined_model(config: Config, folder: Path, *, with_tokenizer: bool) -> StartingModel | None:
    """`folder` is empty, and takes the tokenizer's files. A run or an adapter has no config.json, and is pinned."""
    if (name := config.model.source) is None:
        return None
    from nightrun.models.loading.outline import has_outline, outline  # which imports torch

    place, trusted = os.path.expanduser(name), config.model.trust_remote_code
    try:
        found = (
            outline(place, folder if with_tokenizer else None, trust_remote_code=trusted)
            if has_outline(place)
            else None
        )
    except InputError as error:
        raise InputError(f"`model.from` is {name}. {error}") from error
    if found is None:
        return starting_model_of(config, None)
    info, own_loss = found
    # With LoRA, a config.json alone can only stand for a trained model of that shape.
    seed = None if info.seed is None or config.model.lora else config.seed
    about = {key: getattr(info, key) for key in ("architecture", "native", "parameters")}
    origin = BaseConfig(name=name, location=place, digest=_NO_DIGEST, seed=seed, own_loss=own_loss, **about)
    return StartingModel(folder, replace(info, max_length=None) if seed is not None and info.native else info, origin)
