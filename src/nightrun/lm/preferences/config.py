"""Decides from a run's data whether it is DPO, and refuses the keys that do not go with that."""

from nightrun.config import Config
from nightrun.config.model import ModelConfig
from nightrun.config.schema import DpoConfig
from nightrun.data.corpus import Corpus
from nightrun.errors import InputError


def dpo_section(config: Config, corpus: Corpus) -> DpoConfig | None:
    """Return the `dpo` section if the data is preference pairs, and otherwise None."""
    groups = {"sources": corpus, "validation": corpus.validation}
    kinds = {
        source.is_paired: f"`data.{group}.{name}`"
        for group, part in reversed(groups.items())
        for name, source in (reversed(part.sources.items()) if part else ())
    }
    if len(kinds) == 2:
        raise InputError(
            f"{kinds[True]} is preference pairs and {kinds[False]} is not, and a run has one loss. Tune on the "
            "others first, and start a run on the pairs from that one with `model.from`."
        )
    if not corpus.is_paired:
        if config.dpo:
            raise InputError(
                f"`dpo` is set, but {kinds[False]} has no 'chosen' and 'rejected' answers. Name a file of preference "
                "pairs, or remove `dpo`."
            )
        return None
    optimizer = config.optimizer
    idle = {
        "task": config.task,
        "optimizer.z_loss": optimizer.z_loss,
        "optimizer.embedding_grad_scale": optimizer.embedding_grad_scale != 1,
    }
    if key := next(filter(idle.get, idle), None):
        raise InputError(f"{kinds[True]} is preference pairs, and DPO does not take `{key}`. Remove that key.")
    return config.dpo or DpoConfig()


def model_for_dpo(model: ModelConfig, given: ModelConfig) -> ModelConfig:
    """The reference is scored without dropout, so by default the model is too: the noise would swamp the margins."""
    if (own := model.loss_to_keep()) and own.labels:
        raise InputError(
            f"`model.from`: {model.source} computes its own loss in `forward`, and DPO cannot keep that. Set "
            "`model.own_loss: false` to train on its logits alone."
        )
    return model if "dropout" in given.model_fields_set else model.model_copy(update={"dropout": 0.0})
