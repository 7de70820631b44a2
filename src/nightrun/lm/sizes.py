"""A language model's operations and a worker's peak memory, counted from what training keeps."""

from nightrun.config import LanguageModelConfig
from nightrun.config.schema import Device, Precision
from nightrun.config.settled import SettledModel
from nightrun.engine.footprint import CUDA_PROCESS_BYTES, MUON_SHARED_FROM, SUM_BYTES, Footprint, Memory, gathered_bytes

_PROCESS = {"cpu": 320e6, "cuda": CUDA_PROCESS_BYTES}
_LOSS_ROWS = {"cpu": 256, "cuda": 4096}
_LORA_LIBRARIES = 180e6  # what importing peft and transformers adds to a process on a CPU
PACKED_BYTES = {"bf16": 2.0, "nf4": 0.5 + 4 / 64}  # for a frozen parameter of a block; 64 in NF4 share a scale


def vocabulary_parameters(model: SettledModel) -> int:
    return (model.base and model.base.vocabulary_parameters) or model.spec().vocabulary_parameters()


def frozen_bytes(model: SettledModel) -> float:
    frozen = model.parameters(model.vocab_size) - model.trained_parameters(model.vocab_size)
    if model.frozen_form == "fp32":
        return 4 * frozen
    ends = min(frozen, vocabulary_parameters(model))
    return 2 * ends + PACKED_BYTES[model.frozen_form] * (frozen - ends)


def _unpacked_bytes(model: SettledModel, device: Device, half: bool) -> float:
    """Return the size of the frozen weights that a pass has unpacked at one time: the head, or some of a block."""
    in_a_block = (model.parameters(model.vocab_size) - vocabulary_parameters(model)) / model.n_layers
    value_bytes = 2 if half and device == "cuda" else 4
    return max(value_bytes * model.vocab_size * model.d_model, (4 if model.uses_transformers else 2) * in_a_block)


def count_footprint(
    model: SettledModel, seq_len: int, *, optimizer: str | None, reduction: str, device: Device, precision: Precision
) -> Footprint:
    spec, half, vocab_size, width = model.spec(), precision == "bf16", model.vocab_size, model.d_model
    parameters, trained = model.parameters(vocab_size), model.trained_parameters(vocab_size)
    ends, with_two_moments, packed = vocabulary_parameters(model), trained, PACKED_BYTES.get(model.frozen_form)
    if optimizer == "lion":
        with_two_moments = 0
    elif optimizer == "muon":  # which leaves the embedding and the head to AdamW
        with_two_moments = 0 if model.lora else min(trained, ends)
    saved = 4 * (2 * trained + with_two_moments)
    values = spec.block_activations() * (2 if model.uses_transformers else 1)
    if model.uses_transformers and model.dropout and device == "cpu":  # where attention with dropout is not fused
        values += 3 * model.n_heads * seq_len
    keeps_half = half and (device == "cuda" or model.uses_transformers)  # on a CPU ours round only for the products
    block = 2 * values + 4 * width if keeps_half else 4 * values  # for each token
    experts = max(0, parameters - spec.parameters()) * model.uses_transformers  # what a dense model would not have
    gathered = gathered_bytes(
        block=(parameters - ends) / model.n_layers,
        rest=ends / 2 if packed else ends,  # in bf16
        largest=ends if model.uses_transformers else vocab_size * width,
        weight_bytes=packed or (2 if half and not model.uses_transformers else 4),
        device=device,
        trained=trained / parameters,
    )
    # The working space is for the largest gradient and its sum's read-out, or for gathering Muon's directions.
    shares_muon = optimizer == "muon" and device == "cpu" and width >= MUON_SHARED_FROM and not model.lora
    unpacked = _unpacked_bytes(model, device, half) if packed else 0
    return Footprint(
        saved=saved,
        state=saved + SUM_BYTES[reduction] * trained + frozen_bytes(model),
        process=_PROCESS[device] + unpacked + _LORA_LIBRARIES * bool(model.lora and device == "cpu"),
        unsharded=max(12 * min(vocab_size * width, trained), 10 * (trained - with_two_moments) * shares_muon),
        gathered=gathered,
        casts=2 * (trained if packed else parameters) * half,
        sharded_casts=0 if packed else 2 * experts * half,
        sample=seq_len * (model.n_layers + 1) * block,
        recomputed_sample=seq_len * (model.n_layers * 4 * width + block),
        sample_logits=8 * seq_len * vocab_size,
        most_logits=8 * _LOSS_ROWS[device] * vocab_size,
    )


def footprint_of(config: LanguageModelConfig) -> Footprint:
    train = config.train
    return count_footprint(
        config.model,
        config.sample_length,
        optimizer=config.optimizer.name,
        reduction=train.reduction,
        device=train.device,
        precision=train.precision,
    )


def memory_of(config: LanguageModelConfig, shards: int) -> Memory:
    return footprint_of(config).memory_under(config, shards)


def state_bytes(config: LanguageModelConfig) -> float:
    """Return the size of the weights and moments: what a checkpoint holds, and what a new worker is sent."""
    return footprint_of(config).saved


def least_activation_bytes(config: LanguageModelConfig) -> int:
    """Return a lower bound for one sequence, which counts only what even a frozen block keeps."""
    spec = config.model.spec()
    block = spec.frozen_block_activations()
    values = spec.n_layers * spec.d_model + block if config.recomputes_blocks else spec.n_layers * block
    return (2 if config.train.precision == "bf16" else 4) * config.sample_length * values


def attention_flops(model: SettledModel, seq_len: int) -> int:
    return 12 * model.n_layers * model.spec().attention_width() * seq_len


def count_flops(model: SettledModel, seq_len: int) -> int:
    """Count a token's forward and backward pass as llm-foundry's tables do. Frozen weights get no gradient."""
    lookup = (4 if model.lora else 6) * model.spec().lookup_parameters()
    products = 4 * model.parameters(model.vocab_size) + 2 * model.trained_parameters(model.vocab_size) - lookup
    return products + attention_flops(model, seq_len)


def flops_per_token(config: LanguageModelConfig) -> int:
    return count_flops(config.model, config.data.seq_len)
