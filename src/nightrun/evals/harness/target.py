"""What the harness's `hf` model would know of a model. For a run, that is what it would find in the run's export."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.evals.harness.encoding import Codec

_USUAL_LENGTH = 2048


@dataclass(frozen=True)
class Target:
    """All that the packs depend on, of a model and its device."""

    codec: Codec
    device: str
    max_length: int
    reach: int | None
    generation_config: Mapping[str, Any]

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, device: str, length: int | None, reach: int | None, config: Mapping[str, Any]
    ) -> "Target":
        """`length` is the number of positions in the model's config, if that has one."""
        length = length or tokenizer.exported_settings.get("model_max_length") or _USUAL_LENGTH
        return cls(Codec(tokenizer), device, length, reach, config)


def as_exported(config: Mapping[str, Any], tokenizer: Tokenizer, vocab_size: int) -> dict[str, Any]:
    """Add what an export's generation_config.json has: the end of a turn stops, and padded rows are never chosen."""
    suppressed = [token for token in config.get("suppress_tokens") or () if token < tokenizer.vocab_size]
    return dict(config) | {
        "eos_token_id": tokenizer.turn_end_ids if tokenizer.chat_template else [tokenizer.end_id],
        "suppress_tokens": [*suppressed, *range(tokenizer.vocab_size, vocab_size)],
    }
