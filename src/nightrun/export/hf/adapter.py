"""A LoRA run as an adapter that peft applies to its starting model."""

from dataclasses import replace
from pathlib import Path

import torch

from nightrun.errors import InputError
from nightrun.export.hf.check import Reference
from nightrun.export.hf.writing import DTYPES
from nightrun.export.limits import check_finite, check_in_range
from nightrun.models.hf.predictor import quiet_transformers
from nightrun.models.loading.sources import Source, is_adapter, read_adapter, run_of
from nightrun.models.lora.location import public_name
from nightrun.models.lora.training import ADAPTER_CONFIG, Adapter

_MERGE = "Leave out --adapter to export the merged model."
_ON_NF4 = (
    "The adapter was trained on its model's weights in NF4. nightrun rounds them again when it reads it. For peft, "
    "load the model in 4 bits as the adapter's README.md shows, or the logits will differ."
)


def adapter_of(source: Source) -> Adapter:
    if source.adapter is None:
        raise InputError(f"{source.name} was not trained with `model.lora`, so it has no adapter. Leave out --adapter.")
    if source.step is not None and is_adapter(source.adapter.base):  # the run started from an adapter on the hub
        return replace(source.adapter, base=str(run_of(source.name).base.absolute()))
    return source.adapter


def write_adapter(folder: Path, out: Path, adapter: Adapter, dtype: str) -> list[str]:
    """Writes to `folder` what will become `out`. Returns notes for the user."""
    weights = dict(adapter.weights)
    for name, weight in adapter.weights.items():
        if weight.is_floating_point():
            check_finite(name, weight)
            weights[name] = weight.to(DTYPES[dtype])
            check_in_range(name, weights[name], dtype)
    name = public_name(adapter.base, out)
    replace(adapter, base=name, weights=weights).save(folder)
    notes = [_ON_NF4] if adapter.base_form == "nf4" else []
    if not Path(adapter.base).is_dir():
        return notes
    return [
        *notes,
        f"{ADAPTER_CONFIG} calls the model in {adapter.base} {name}. peft looks for that in the working directory, and "
        "nightrun also in the folders above the adapter. To publish it, publish the model and put its name there.",
    ]


@torch.no_grad()
def check_adapter(folder: Path, base: str, reference: Reference, dtype: str, own_code: bool) -> float:
    """Compares logits after peft applies the adapter to its base, which may have changed since the run copied it."""
    try:
        predictor = read_adapter(str(folder), base=base, trust_remote_code=own_code).predictor
    except InputError as error:
        raise InputError(f"peft cannot apply the adapter to {base} ({error.__cause__ or error}). {_MERGE}") from error
    with quiet_transformers():
        logits = predictor.logits(reference.ids)
    # Our side was merged before the adapter was rounded.
    rounding = 2 * torch.finfo(DTYPES[dtype]).eps
    return reference.compare(logits, "peft's", f"{base} may have changed since the run began. {_MERGE}", rounding)
