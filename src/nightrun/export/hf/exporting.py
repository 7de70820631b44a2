"""The steps of an export to Hugging Face's format."""

import os
from pathlib import Path

from nightrun.errors import InputError
from nightrun.export.destination import WITHOUT_CHECK, Exported, export_folder
from nightrun.export.hf.adapter import adapter_of, check_adapter, write_adapter
from nightrun.export.hf.card import write_card
from nightrun.export.hf.check import Reference, check_model, check_tokenizer
from nightrun.export.hf.writing import (
    DTYPES,
    has_own_code,
    remove_local_paths,
    round_weights,
    update_json,
    write_model,
    write_tokenizer,
)
from nightrun.export.limits import context_length
from nightrun.models.decoder import Decoder
from nightrun.models.loading.end_tokens import GENERATION_CONFIG, write_stop_ids
from nightrun.models.loading.sources import TUNED_ON_NF4, Source, read_source, was_tuned_on_nf4
from nightrun.models.lora.training import Adapter

_MERGED_NF4 = (
    "The adapter is merged into the NF4 weights that it was trained on. Rounding the result to NF4 again would undo "
    "most of the tuning, so to serve it in 4 bits, export with --adapter."
)


def export_huggingface(
    model: str | Path,
    out: Path,
    dtype: str = "fp32",
    *,
    adapter: bool = False,
    context: int | None = None,
    check: bool = True,
) -> Exported:
    """Writes a folder that transformers loads. A LoRA run is merged, unless `adapter` is set."""
    if dtype not in DTYPES:
        raise InputError(f"--format hf has no dtype {dtype}. Choose one of {', '.join(DTYPES)}, or --format gguf.")
    if adapter and context is not None:
        raise InputError("An adapter takes its length from its model. Leave out --context, or --adapter.")
    with export_folder(out) as folder:
        source = read_source(model)
        predictor, module, tokenizer = source.predictor, source.predictor.module, source.tokenizer
        context, notes = context_length(source, context), [] if check else [WITHOUT_CHECK]
        lora = adapter_of(source) if adapter else None
        if lora:
            notes += write_adapter(folder, out, lora, dtype)
        else:
            if isinstance(module, Decoder):
                module.architecture.formats().check_hf_export(source.name, module.spec)
            round_weights(module, dtype)
            notes += [_MERGED_NF4] if source.adapter and source.adapter.base_form == "nf4" else []
        reference = Reference.of(predictor, context) if check else None
        if not adapter:
            write_model(folder, module, dtype, context)
            if was_tuned_on_nf4(os.path.expanduser(model), source):
                update_json(folder / "config.json", {TUNED_ON_NF4: True})
        if tokenizer is not None:
            write_tokenizer(folder, tokenizer, predictor, context)
        elif predictor.stop_ids and not (folder / GENERATION_CONFIG).exists():
            write_stop_ids(folder, predictor.stop_ids)
        remove_local_paths(folder)
        write_card(folder, out.name, source, dtype, context, adapter=adapter)
        error = _check(folder, source, reference, dtype, lora) if reference else None
    return Exported(out, source.step, tokenizer is not None, error, tuple(notes))


def _check(folder: Path, source: Source, reference: Reference, dtype: str, adapter: Adapter | None) -> float:
    own_code = has_own_code(source.predictor.module)
    source.predictor.module.to("meta")  # The target loads its own copy.
    if source.tokenizer is not None:
        check_tokenizer(folder, source.tokenizer)
    if adapter:
        return check_adapter(folder, adapter.base, reference, dtype, own_code)
    return check_model(folder, reference, own_code)
