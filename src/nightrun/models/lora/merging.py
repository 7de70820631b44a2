"""Loads an adapter with peft, merges it, and checks that the merged model gives the logits that peft gave."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nightrun.errors import InputError
from nightrun.models.decoder import Decoder
from nightrun.models.hf.predictor import quiet_transformers
from nightrun.models.loading.model_files import ModelFiles, first_line, read_tensors
from nightrun.models.lora import reshaping
from nightrun.models.lora.frozen import round_base
from nightrun.models.lora.settings import describe
from nightrun.models.lora.training import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, base_form_of

_TOLERANCE = 1e-4  # as a share of the largest logit, or of 1 if that is smaller
_PROBE_TOKENS = 16
# Any other warning of peft's refuses the adapter.
_HARMLESS_WARNINGS = (
    "fan_in_fan_out is set to",  # peft puts that right for each layer
    "`(eva|loftq)_config` specified but|`init_lora_weights` is 'eva' but|Using Rank-Stabilized",  # for training only
    # A pattern that matches nothing here matched nothing in training, unless tensors are left over.
    "You have passed exclude_modules|The following (rank|alpha)_pattern keys|target_(modules|parameters)=.* were set",
    "You have requested `ensure_weight_tying`|ensure_weight_tying=True but",  # there is nothing to tie
    "Model (has|with) `tie_word_embeddings=True`|Input and output embeddings are no longer tied",  # see `untie`
    "`lora_bias=True` was passed but",  # see `add_bias`
    "Found (missing|unexpected) adapter keys",  # `_load` refuses those, with a shorter message
)


class _Misfit(ValueError):
    """The adapter's tensors are not those that its settings give on this model."""


def merge_adapter_folder(
    model: nn.Module, files: ModelFiles, settings: dict[str, Any], base: str, tokens: int
) -> tuple[Any, Adapter]:
    """Returns the merged model, which uses `model` up, and the adapter.

    `settings` come from `usable_settings`. `tokens` is the size of the adapter's tokenizer if that adds any, else 0.
    """
    file = files.find(ADAPTER_WEIGHTS) or files.find("adapter_model.bin")
    if file is None:
        raise InputError(f"{files.name} holds no weights ({ADAPTER_WEIGHTS} or adapter_model.bin). Copy it again.")
    weights = {name: each.float() if each.is_floating_point() else each for name, each in read_tensors(file).items()}
    _check_weights(files.name, weights, settings)
    round_base(model, base_form := base_form_of(file))
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), quiet_transformers(), _warnings_as_errors():
            formats = model.architecture.formats() if isinstance(model, Decoder) else None
            network: Any = formats.to_transformers(model) if formats else model
            rows = reshaping.stored_rows(network, weights) or max(tokens, len(network.get_input_embeddings().weight))
            reshaping.resize_vocabulary(network, rows)
            ids = _probe(rows, settings)
            ties = reshaping.tied_names(network)
            wrapped = _load(network, file.parent, settings)
            expected = wrapped(input_ids=ids, use_cache=False).logits
            _merge(wrapped, network, settings)
            if rows < tokens or reshaping.has_unfilled_rows(network):
                raise InputError(
                    f"The adapter {files.name} has added tokens, but not their rows of the embedding and the head, "
                    "which peft would fill at random. Save it with save_embedding_layers=True. If it never used those "
                    "tokens, remove its tokenizer's files."
                )
            reshaping.tie_again(network, ties)
            merged = formats.from_transformers(network.eval(), model) if formats else network.eval()
            _compare(merged(ids) if isinstance(merged, Decoder) else merged(ids, use_cache=False).logits, expected)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # peft raises nothing narrower
        if isinstance(error, _Misfit):
            problem, fix = "does not fit", f"Correct base_model_name_or_path or those settings in its {ADAPTER_CONFIG}"
        else:
            problem, fix = "cannot be merged into", "Correct those settings, or use the adapter with peft"
        raise InputError(
            f"The adapter {files.name} {problem} {base}: {first_line(error)[:400]}. "
            f"It has {describe(settings) or 'the default settings'}. {fix}."
        ) from error
    return merged, Adapter(base, settings, weights, base_form)


def _check_weights(name: str, weights: Mapping[str, Tensor], settings: dict[str, Any]) -> None:
    for key, weight in weights.items():
        if weight.is_floating_point() and not weight.isfinite().all():
            raise InputError(f"The tensor {key} of the adapter {name} is not finite. Use an earlier copy.")
    # peft takes memory for any rank before it looks at a tensor.
    longest = max((size for weight in weights.values() for size in weight.shape), default=0)
    if not longest:
        raise InputError(f"The weights file of the adapter {name} holds no values. Save the adapter again.")
    if (rank := max([settings.get("r", 1), *(settings.get("rank_pattern") or {}).values()])) > longest:
        raise InputError(
            f"The {ADAPTER_CONFIG} of {name} has a rank of {rank:,} in r or rank_pattern, and no tensor of the adapter "
            "is that large. Use the file that was saved with the weights."
        )


@contextmanager
def _warnings_as_errors() -> Iterator[None]:
    with warnings.catch_warnings():
        for category in (UserWarning, RuntimeWarning):
            warnings.filterwarnings("error", category=category, module=r"peft(\.|$)")
        for start in _HARMLESS_WARNINGS:
            warnings.filterwarnings("ignore", start)
        yield


def _probe(rows: int, settings: dict[str, Any]) -> Tensor:
    """Returns random tokens, with the last of the vocabulary and some that the adapter trains alone."""
    trained = settings.get("trainable_token_indices") or []
    lists = trained.values() if isinstance(trained, dict) else [trained]
    chosen = [rows - 1, *(token for tokens in lists for token in tokens[:4])][: _PROBE_TOKENS // 2]
    ids = torch.randint(rows, (1, _PROBE_TOKENS), generator=torch.Generator().manual_seed(0))
    ids[0, -len(chosen) :] = torch.tensor(chosen)
    return ids


def _load(network: Any, folder: Path, settings: dict[str, Any]) -> Any:
    """Takes the two steps of `PeftModel.from_pretrained`, which would not return the tensors that it passed over."""
    import peft

    if ranges := settings.get("layer_replication"):
        reshaping.repeat_layer_types(network, ranges)
    given = {key: value for key, value in deepcopy(settings).items() if value is not None}  # peft edits its lists
    given.update(task_type=None, inference_mode=True)
    wrapped = peft.PeftModel(network, peft.LoraConfig(**given))
    renamed = getattr(network, "_checkpoint_conversion_mapping", None)
    try:
        report = wrapped.load_adapter(str(folder), "default", torch_device="cpu", key_mapping=renamed)
    except KeyError as error:
        raise _Misfit(f"it lacks {error.args[0]}") from error
    except RuntimeError as error:
        raise _Misfit(first_line(error)) from error
    if odd := [*(key for key in report.unexpected_keys if not _is_spare(wrapped, key)), *report.missing_keys]:
        raise _Misfit(f"{odd[0]} is in only one of them")
    return wrapped.eval()


def _is_spare(wrapped: nn.Module, key: str) -> bool:
    """With a resized embedding, peft saves the inside of its wrappers too, beside the tensors that it reads back."""
    found = re.match(r"(.+?)\.(modules_to_save|original_module|token_adapter)\.", key)
    return found is not None and hasattr(dict(wrapped.named_modules()).get(found[1]), found[2])


def _merge(wrapped: Any, network: Any, settings: dict[str, Any]) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer

    adapted: dict[str, Any] = {
        name: layer.get_base_layer() for name, layer in network.named_modules() if isinstance(layer, BaseTunerLayer)
    }
    reshaping.untie(network, network.modules() if settings.get("layer_replication") else adapted.values())
    unbiased = [
        name
        for name, layer in adapted.items()
        if settings.get("lora_bias") and isinstance(layer, nn.Linear) and layer.bias is None
    ]
    for name in unbiased:
        reshaping.add_bias(adapted[name])
    wrapped.merge_and_unload()
    reshaping.declare_biases(network, unbiased)


def _compare(ours: Tensor, theirs: Tensor) -> None:
    error = float((ours - theirs).abs().max())
    if not error <= _TOLERANCE * max(1.0, float(theirs.abs().max())):
        raise ValueError(f"the logits then differ from peft's by {error:.2g}")
