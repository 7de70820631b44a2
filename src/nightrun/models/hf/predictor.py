"""Causal models that are run by transformers' own classes. Code that comes with a model is not run unasked."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nightrun.data.hub import keep_hub_private
from nightrun.errors import InputError
from nightrun.models.branches import Branches
from nightrun.models.hf.branches import MaskedBranches, PlainBranches, reach_of, takes_trees
from nightrun.models.hf.reader import Abilities, HFReader
from nightrun.models.loading.end_tokens import stop_ids_of
from nightrun.models.loading.model_files import MODEL_CHOICES, ModelFiles, first_line
from nightrun.models.readers import Reader


class HFPredictor:
    """Predicts with a model of transformers."""

    def __init__(self, model: Any) -> None:
        self.module = model
        self.vocab_size: int = self.module.get_input_embeddings().num_embeddings
        text_config = self.module.config.get_text_config()
        alibi = getattr(text_config, "alibi", False)  # Falcon's config counts positions even so
        self.max_length: int | None = None if alibi else getattr(text_config, "max_position_embeddings", None)
        self.window, self.reach = self.max_length, reach_of(self.module.config)
        self.trained_length: int | None = None
        self.stop_ids = stop_ids_of(model)

    def logits(self, input_ids: Tensor) -> Tensor:
        return self.module(input_ids, use_cache=False).logits

    @cached_property
    def _abilities(self) -> Abilities:
        return Abilities(self.module)

    def reader(self, pads: Sequence[int], capacity: int) -> Reader:
        return HFReader(self.module, pads, self._abilities)

    def takes_pads(self, length: int) -> bool:
        return length <= (self.reach or length) and self._abilities.pad

    @cached_property
    def _takes_trees(self) -> bool:
        return takes_trees(self.module)

    def branches(self, trunk: Sequence[int]) -> Branches:
        return (MaskedBranches if self._takes_trees else PlainBranches)(self.module, trunk)


def load_with_transformers(name: str, *, trust_remote_code: bool = False) -> Any:
    """Returns the model in fp32. One with missing weights, which transformers would fill at random, is refused."""
    from transformers import AutoModelForCausalLM

    keep_hub_private()
    try:
        with quiet_transformers():
            # Every release reads `torch_dtype`; only the newer ones know it as `dtype`.
            model, report = AutoModelForCausalLM.from_pretrained(
                name,
                torch_dtype=torch.float32,
                trust_remote_code=trust_remote_code,
                weights_only=True,
                output_loading_info=True,
            )
    except Exception as error:  # transformers raises nothing narrower.
        raise InputError(
            f"transformers cannot load {name}: {first_line(error)}. Correct its config.json, or copy the model again."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} lacks weights of a causal language model, such as {missing[0]}. {MODEL_CHOICES}")
    return model.eval()


def check_settings_files(files: ModelFiles) -> None:
    """transformers passes over a generation_config.json that it cannot read, and the model then misses its stops."""
    for file in ("config.json", "generation_config.json"):
        if files.read_json(file) is not None and (path := files.find(file)):
            try:
                json.loads(path.read_text(encoding="utf-8"))  # as transformers reads it
            except ValueError as error:
                raise InputError(
                    f"{path} has a byte-order mark or is not UTF-8, so transformers cannot read it. "
                    "Save it as plain UTF-8."
                ) from error


def check_causal(name: str, config: dict[str, Any]) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if not config.get("model_type") and "auto_map" not in config:
        raise InputError(f"The config.json of {name} has no model_type. Add it, or copy the model again.")
    kind = str(config.get("model_type"))
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and "auto_map" in config:
        raise InputError(
            f"{name} needs its own Python code, which nightrun never runs unasked. To fine-tune it, read that code and "
            f"set `model.trust_remote_code: true`. {MODEL_CHOICES}"
        )
    # transformers would also load encoders such as BERT as causal models, and they would write nonsense.
    encoder = config.get("is_encoder_decoder") or "ForMaskedLM" in str(config.get("architectures"))
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or encoder:
        raise InputError(f"{name} is not a causal language model (its model_type is {kind!r}). {MODEL_CHOICES}")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
