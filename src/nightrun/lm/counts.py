"""The counts of a language model from which the time of its steps follows."""

from dataclasses import replace

from nightrun.config import LanguageModelConfig
from nightrun.config.schema import Precision
from nightrun.config.settled import SettledModel
from nightrun.engine.step_time import ModelCounts
from nightrun.lm.sizes import PACKED_BYTES, attention_flops, count_flops, state_bytes


def count_model(
    model: SettledModel, seq_len: int, *, optimizer: str | None, precision: Precision, saved_bytes: float
) -> ModelCounts:
    spec, parameters, is_half = model.spec(), model.parameters(model.vocab_size), precision == "bf16"
    return ModelCounts(
        parameters=parameters,
        trained=model.trained_parameters(model.vocab_size),
        vocabulary_parameters=min(parameters, spec.vocabulary_parameters()),
        layers=model.n_layers,
        width=model.d_model,
        vocab_size=model.vocab_size,
        seq_len=seq_len,
        flops=count_flops(model, seq_len),
        attention_flops=attention_flops(model, seq_len),
        saved_bytes=saved_bytes,
        is_half=is_half,
        gathers_half=is_half and not model.uses_transformers,
        packed_bytes=PACKED_BYTES.get(model.frozen_form),
        muon_matrices=tuple(spec.block_matrices()) if optimizer == "muon" and not model.lora else (),
    )


def counts_of(config: LanguageModelConfig) -> ModelCounts:
    optimizer, precision = config.optimizer.name, config.train.precision
    counts = count_model(
        config.model, config.data.seq_len, optimizer=optimizer, precision=precision, saved_bytes=state_bytes(config)
    )
    return replace(counts, seq_len=config.sample_length)
