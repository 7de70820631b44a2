"""Writes the folder's files, apart from its card, with no local path left in them."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.export.hf.version_4 import config_for_both, weights_for_both
from nightrun.export.limits import check_finite, check_in_range
from nightrun.export.tokens import stop_ids
from nightrun.models.decoder import Decoder
from nightrun.models.hf.predictor import quiet_transformers
from nightrun.models.predictor import Predictor

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_PATH = re.compile(r"(/[^/\n]+/|~\w*/|\.\.?/|[A-Za-z]:[/\\])[^\n]*")
_ORIGINS = ("_name_or_path", "name_or_path")
_TOKENS = ("_token", "_tokens", "_tokens_decoder")  # a token may look like anything


@torch.no_grad()
def round_weights(module: nn.Module, dtype: str) -> None:
    """Rounds in place, so that the module holds, still as fp32, exactly the values that are written."""
    for name, parameter in module.named_parameters():
        check_finite(name, parameter)
        if dtype != "fp32":
            parameter.copy_(parameter.to(DTYPES[dtype]))
            check_in_range(name, parameter, dtype)


def write_model(folder: Path, module: Any, dtype: str, context: int) -> None:
    """Writes the weights and the config, and leaves the module's parameters in `dtype`."""
    for parameter in module.parameters():  # not the buffers, such as rotary frequencies
        parameter.data = parameter.data.to(DTYPES[dtype]).contiguous()
    with _as_os_error():
        if isinstance(module, Decoder):
            config = module.architecture.formats().hf_config(module.spec, context)
            _write(folder / "config.json", config | {"torch_dtype": str(DTYPES[dtype]).removeprefix("torch.")})
            for file, settings in module.inherited.items():
                if settings:
                    update_json(folder / file, settings)
            save_file(module.state_dict(), folder / "model.safetensors", metadata={"format": "pt"})
        else:
            _save_hf(folder, module)
    for path in folder.glob("*.safetensors"):  # the library may leave them readable by their owner alone
        path.chmod((folder / "config.json").stat().st_mode)


def has_own_code(module: nn.Module) -> bool:
    """Whether the module's class came with the model. The user has then trusted it, or it would not have been built."""
    return type(module).__module__.startswith("transformers_modules.")


def _save_hf(folder: Path, module: Any) -> None:
    from transformers import GenerationConfig

    # transformers refuses to save some settings that it loads, such as a temperature without sampling.
    settings, module.generation_config = module.generation_config.to_diff_dict(), GenerationConfig()
    with quiet_transformers():
        if has_own_code(module):  # so that it is copied, and not fetched again
            module.register_for_auto_class("AutoModelForCausalLM")
            module.config.register_for_auto_class()
        module.save_pretrained(folder, state_dict=weights_for_both(module))
        config = folder / "config.json"
        _write(config, config_for_both(config.read_text("utf-8"), module.config))
    # With this mark, transformers would go back to config.json for the settings.
    settings.pop("_from_model_config", None)
    _write(folder / "generation_config.json", settings)


def write_tokenizer(folder: Path, tokenizer: Tokenizer, predictor: Predictor, context: int) -> None:
    """Writes the tokenizer, and the settings that make generation start and stop as it does here."""
    tokenizer.save(folder)
    ours = predictor.module.architecture.formats() if isinstance(predictor.module, Decoder) else None
    # Tools that find no positions in config.json, as in MPT's, take the model's length from here.
    if (ours and not predictor.max_length) or (
        predictor.max_length and "model_max_length" not in tokenizer.exported_settings
    ):
        update_json(folder / "tokenizer_config.json", {"model_max_length": context})
    stops = stop_ids(tokenizer, predictor)
    ids = {
        "bos_token_id": (tokenizer.start_ids or [tokenizer.end_id])[0],
        "eos_token_id": stops if len(stops) > 1 else stops[0],
        "pad_token_id": tokenizer.end_id,
    }
    file = folder / "generation_config.json"
    settings = json.loads(file.read_bytes()) if file.exists() else {}
    # The padding of an earlier export is a run of ids, and added tokens may have taken some of those rows since.
    earlier = settings.pop("suppress_tokens", None) or []
    was_padding = len(earlier) > 1 and earlier == list(range(earlier[0], earlier[0] + len(earlier)))
    suppressed = sorted({*([] if was_padding else earlier), *range(tokenizer.vocab_size, predictor.vocab_size)})
    _write(file, settings | ids | {"use_cache": True} | ({"suppress_tokens": suppressed} if suppressed else {}))
    if (folder / "config.json").exists():
        named = {key: ids[key] for key in ids if ours and (ours.config_names_pad_token or key != "pad_token_id")}
        update_json(folder / "config.json", named | {"eos_token_id": stops[0]})


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:  # That is how it reports a full disk.
        raise OSError(str(error)) from error


def update_json(path: Path, changes: dict[str, Any]) -> None:
    _write(path, (json.loads(path.read_bytes()) if path.exists() else {}) | changes)


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def remove_local_paths(folder: Path) -> None:
    for file in (folder / name for name in ("config.json", "generation_config.json", "tokenizer_config.json")):
        if file.exists() and (clean := _without_paths(content := json.loads(file.read_bytes()))) != content:
            file.write_text(json.dumps(clean, indent=2) + "\n")


def _without_paths(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_paths(each) for each in value if not _is_path(each)]
    if not isinstance(value, dict):
        return value
    return {
        key: each if key.endswith(_TOKENS) else _without_paths(each)
        for key, each in value.items()
        if key.endswith(_TOKENS) or not (key in _ORIGINS or _is_path(each))
    }


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(_PATH.fullmatch(value))
