"""`model.from` as a config.json alone: a new model of that shape, whose weights are drawn from the seed."""

import os
import random
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from nightrun.data.tokenizers.loading import tokenizer_of_model
from nightrun.errors import InputError
from nightrun.models.hf.model import network_on_meta
from nightrun.models.hf.predictor import HFPredictor, check_causal, check_settings_files, quiet_transformers
from nightrun.models.loading.end_tokens import GENERATION_CONFIG
from nightrun.models.loading.model_files import ModelFiles, first_line
from nightrun.models.loading.sources import Source, is_adapter, is_run, needs_own_code
from nightrun.models.registry import ARCHITECTURES
from nightrun.resources import usable_resources
from nightrun.store.checkpoints.base_model import INFO_FILE

_CONFIG = "config.json"
_MOST_LAYERS, _MOST_CONFIG_BYTES = 1024, 2**24
# Parts of names which show that a folder is meant to hold trained weights, in some format or half downloaded.
_SIGNS_OF_WEIGHTS = (
    *(".safetensors", ".bin", ".pt", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".npz", ".distcp"),
    *(".index.json", ".incomplete", GENERATION_CONFIG),
)
_COMPANIONS = ("tokenizer", "special_tokens", "added_tokens", "chat_template", "vocab", "merges", "spiece")


@contextmanager
def config_alone(name: str) -> Iterator[ModelFiles | None]:
    """Yields a folder with only the config and any tokenizer beside it, or None if `name` is a trained model."""
    if (file := _config_file(name)) is None:
        yield None
        return
    if file.stat().st_size > _MOST_CONFIG_BYTES:
        raise InputError(f"It is over {_MOST_CONFIG_BYTES >> 20} MiB, so it is no model's config. Name a config.json.")
    with TemporaryDirectory() as folder:
        for path in file.parent.iterdir() if file.name == _CONFIG else ():
            if path.is_file() and (path.name.startswith(_COMPANIONS) or path.suffix == ".py"):
                Path(folder, path.name).symlink_to(path.absolute())
        ModelFiles(str(file.parent)).read_json(file.name)  # so that a refusal names the user's file
        shutil.copyfile(file, Path(folder, _CONFIG))
        yield ModelFiles(folder)


def _config_file(name: str) -> Path | None:
    path = Path(name)
    if os.path.isfile(path):
        return path if path.suffix == ".json" else None
    if not os.path.isfile(path / _CONFIG) or os.path.exists(path / INFO_FILE) or is_run(name) or is_adapter(name):
        return None
    if ModelFiles(name).has_weights():
        return None
    for found in (*path.glob("*"), *path.glob("*/*"), *path.glob(".cache/huggingface/download/*")):
        if any(sign in found.name for sign in _SIGNS_OF_WEIGHTS):
            raise InputError(
                f"It holds no weights (model.safetensors or pytorch_model.bin), but {found.relative_to(path)} shows "
                f"that it is a trained model's folder. Copy the model again, or name {path / _CONFIG} to train a new "
                "model of this shape."
            )
    return path / _CONFIG


def read_untrained(name: str, files: ModelFiles, seed: int, *, trust_remote_code: bool) -> Source:
    """One of our own architectures comes on the meta device. Any other has the weights that its class draws."""
    config = files.read_json(_CONFIG) or {}
    family = ARCHITECTURES.get(str(config.get("model_type")))
    if family and (spec := family.formats().read_spec(name, config)):
        with torch.device("meta"):
            predictor: Any = family.model_type()(spec).predictor()
    else:
        own_code = trust_remote_code and needs_own_code(config)
        if not own_code:
            check_causal(name, config)
        check_settings_files(files)
        predictor = HFPredictor(_drawn_network(files.name, seed, own_code))
    return Source(name, predictor, tokenizer_of_model(files.name, trust_remote_code=trust_remote_code))


def _drawn_network(folder: str, seed: int, own_code: bool) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

    try:
        with quiet_transformers():
            config = AutoConfig.from_pretrained(folder, trust_remote_code=own_code)
            _check_size(config, own_code)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.manual_seed(seed)
            network = AutoModelForCausalLM.from_config(config, torch_dtype=torch.float32, trust_remote_code=own_code)
    except InputError:
        raise
    except Exception as error:  # transformers raises nothing narrower.
        raise InputError(f"transformers cannot build it: {first_line(error)}. Correct the config.") from error
    network.generation_config = GenerationConfig()  # The config's end token may belong to another tokenizer.
    return network.eval()


def check_layers(config: Any) -> None:
    if (layers := getattr(config.get_text_config(), "num_hidden_layers", 0)) > _MOST_LAYERS:
        raise InputError(f"It has {layers:,} layers, and nightrun takes up to {_MOST_LAYERS:,}. Correct the config.")


def _check_size(config: Any, own_code: bool) -> None:
    check_layers(config)
    count = sum(weight.numel() for weight in network_on_meta(config, trust_remote_code=own_code).parameters())
    if 4 * count > (memory := usable_resources().memory):
        raise InputError(
            f"Its {count:,} starting weights are drawn in one process, which needs {4 * count / 1e9:,.0f} GB, and this "
            f"machine has {memory / 1e9:.0f} GB. Make the model smaller, or start the run on a larger machine."
        )
