"""What a resume does with a key whose value has changed. No key is ignored."""

from enum import Enum

from nightrun.config.model import SHAPE_KEYS


class OnResume(Enum):
    """The rules, each with its text for the config reference."""

    APPLIED = "Applied. The weights are not affected."
    LOGGED = "Applied from the newest checkpoint on, and written in the logbook. Refused if no step is left."
    FINGERPRINT = "Applied, and logged as a new numerics fingerprint. A finished run keeps its value."
    SAME_TOKENS = "Accepted if the tokens come out the same, and otherwise refused. A new source may be added."
    SAME_MODEL = "Accepted if it names the very model that the run pinned, and otherwise refused."
    SAME_TASK = "Refused if it gives another task, unless `task.reload` is set."
    REFUSED = "Refused by name, with exit status 2."


# These shape the state or number the samples, so another value would be another run.
FIXED = (
    "seed",
    "model.architecture",
    *(f"model.{key}" for key in SHAPE_KEYS),
    "model.vocab_size",
    "model.dropout",
    "model.lora",
    "model.own_loss",
    "model.router_aux_loss_coef",
    "data.seq_len",
    "data.holdout",
    "data.shuffle",
    "data.mask_documents",
    "data.pack",
    "data.long_examples",
    "dpo",
    "train.batch_size",
    "optimizer.name",
)
FINGERPRINTED = (
    "model.attention",
    "train.reduction",
    "train.device",
    "train.precision",
    "train.compile",
    "cluster.threads",
)
_RULES = {
    **dict.fromkeys(("checkpoint", "cluster", "eval", "faults", "guard.audit_every"), OnResume.APPLIED),
    **dict.fromkeys(("train.shards", "train.copy_every", "train.activation_checkpointing"), OnResume.APPLIED),
    **dict.fromkeys(("trackers", "alerts"), OnResume.APPLIED),
    **dict.fromkeys(
        ("run_dir", "data.cache_dir", "data.shard_cache_dir", "data.cache_size", "train.sharding"), OnResume.APPLIED
    ),
    **dict.fromkeys(("optimizer", "train.duration", "train.microbatch_size", "guard.enabled"), OnResume.LOGGED),
    **dict.fromkeys(("data.phases", "data.sources.NAME.weight", "data.sources.NAME.epochs"), OnResume.LOGGED),
    **dict.fromkeys(("data.sources", "data.tokenizer", "data.end_token", "data.chat_template"), OnResume.SAME_TOKENS),
    **dict.fromkeys(("data.start_token", "data.add_tokens"), OnResume.SAME_TOKENS),
    "data.validation": OnResume.APPLIED,
    "task": OnResume.SAME_TASK,
    "task.reload": OnResume.LOGGED,
    "task.shuffle": OnResume.REFUSED,
    **dict.fromkeys(("model.from", "model.base"), OnResume.SAME_MODEL),
    "model.trust_remote_code": OnResume.APPLIED,
    **dict.fromkeys(FINGERPRINTED, OnResume.FINGERPRINT),
    **dict.fromkeys((*FIXED, "model.preset"), OnResume.REFUSED),  # a preset, through the shape that it sets
}


def on_resume(key: str) -> OnResume:
    """Return the rule of the key itself, or else of the nearest section around it."""
    parts = key.split(".")
    for length in range(len(parts), 0, -1):
        if rule := _RULES.get(".".join(parts[:length])):
            return rule
    raise KeyError(f"Say in {__file__} what a resume does when `{key}` changes.")
