"""The settings of a `generate_until` request, as the harness's `hf` model would hand them to transformers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nightrun.errors import InputError
from nightrun.generate.sampling import Settings

_FOLLOWED = ("until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
# These keys of a model's generation_config.json change the tokens, unless they are off: null, false, 0 or as here.
_OFF: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "max_time")),
    **dict.fromkeys(("penalty_alpha", "dola_layers", "force_words_ids", "watermarking_config", "token_healing")),
}
_OFF_IN_SAMPLING = {"typical_p": 1, "min_p": 0, "top_h": 0, "epsilon_cutoff": 0, "eta_cutoff": 0}
_USUAL_TOP_K = 50  # transformers' own


@dataclass(frozen=True)
class Writing:
    """How to generate for some requests."""

    until: tuple[str, ...]
    room: int  # the tokens that a prompt must leave free
    most: int  # the tokens that may be written
    temperature: float
    top_k: int | None
    top_p: float | None
    repetition_penalty: float
    seed: int
    stop_ids: tuple[int, ...]  # beside the model's own
    suppressed: tuple[int, ...]
    first_slot: int = 0

    def settings(self, seed: int = 0) -> Settings:
        return Settings(self.most, self.temperature, self.top_k, self.top_p, self.repetition_penalty, seed=seed)


def writing_for(
    asked: Mapping[str, Any], of_model: Mapping[str, Any], end_text: str, answer_tokens: int | None, seed: int
) -> Writing:
    """Combine a task's normalised `generation_kwargs` with the model's generation_config.json."""
    samples = bool(asked["do_sample"])
    both = {key: value for key, value in (*of_model.items(), *asked.items()) if value is not None}
    off = _OFF | _OFF_IN_SAMPLING
    for key, value in both.items():
        is_off = not value or value == off.get(key) or (key in _OFF_IN_SAMPLING and not samples)
        if not is_off if key in off else key in asked and key not in _FOLLOWED:
            where = "The task's `generation_kwargs` have" if key in asked else "The model's generation_config.json has"
            raise InputError(f"{where} `{key}: {value}`, which nightrun cannot follow. Remove it, or use `lm_eval`.")
    if samples and not asked.get("temperature"):
        raise InputError("The task's `generation_kwargs` have `do_sample` without a `temperature`. Add one above 0.")
    room = answer_tokens or asked["max_gen_toks"]
    writing = Writing(
        until=tuple(dict.fromkeys([*map(str, asked["until"]), end_text])),
        room=room,
        most=answer_tokens or both.get("max_new_tokens") or room,  # transformers prefers the model's to the task's
        temperature=float(asked["temperature"]) if samples else 0.0,
        top_k=both.get("top_k", _USUAL_TOP_K) or None if samples else None,
        top_p=both.get("top_p") if samples else None,
        repetition_penalty=both.get("repetition_penalty", 1.0),
        seed=seed,
        stop_ids=tuple(ends) if isinstance(ends := of_model.get("eos_token_id"), list) else (),
        suppressed=tuple(of_model.get("suppress_tokens") or ()),
    )
    if room < 1:
        raise InputError(f"The task's `generation_kwargs` have `max_gen_toks: {room}`. Make it 1 or more.")
    writing.settings()  # which checks them
    return writing
