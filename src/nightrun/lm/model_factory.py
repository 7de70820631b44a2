"""Builds the model of a language-model task: the config's own, or one that a subclass has changed."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nightrun.config import LanguageModelConfig
from nightrun.engine.tasks.model_factory import ModelFactory, ModuleFactory
from nightrun.errors import TaskError
from nightrun.models.build import builder_for
from nightrun.models.decoder import Decoder
from nightrun.models.interface import CausalLM
from nightrun.models.lora.training import is_adapter_weight


class ConfiguredModelFactory(ModelFactory):
    """Builds the config's `model` one weight at a time, from the seed or from the pinned model."""

    def __init__(self, config: LanguageModelConfig) -> None:
        self._builder, self._compiles = builder_for(config), config.train.compile
        self.recomputes_blocks = config.recomputes_blocks

    def build(self, device: torch.device) -> CausalLM:
        model = self._builder.unset(device)
        model.set_training_options(recompute=self.recomputes_blocks, compile=self._compiles)
        return model

    def starting_weight(self, seed: int, name: str, shape: torch.Size) -> Tensor:
        return self._builder.starting_weight(seed, name, shape)

    def spec(self, model: CausalLM) -> dict[str, Any]:
        return model.saved_spec()

    def from_checkpoint(self, tensors: Mapping[str, Tensor]) -> CausalLM:
        return self._builder.with_weights(tensors)

    def is_foreign(self, model: CausalLM) -> bool:
        return not isinstance(model, Decoder)

    def rounded_weights(self, model: CausalLM) -> list[Tensor]:
        return _block_matrices(model) if isinstance(model, Decoder) else []

    def head_weights(self, model: Decoder) -> list[Tensor]:
        head = model.head_weight()  # of a packed head, these are its values and not its parameter
        return [head] if isinstance(head, nn.Parameter) and head is not model.embedding().weight else []


class ChangedModelFactory(ModuleFactory):
    """Calls a subclass's `model`. If only the starting weights differ from the config's, checkpoints are as usual."""

    _config: LanguageModelConfig

    def __init__(self, task: Any) -> None:
        super().__init__(task)
        self._is_as_configured: bool | None = None
        if (form := self._config.model.frozen_form) != "fp32":
            raise TaskError(
                f"`model.lora.base` is {form}, but the task overrides `model`, whose weights are all kept as it gives "
                "them. Remove one of the two."
            )

    def set_training_options(self, model: nn.Module) -> None:
        config = self._config
        if self._is_as_configured is None:
            usual = builder_for(config).unset(torch.device("meta"))
            self._is_as_configured = config.model.lora is None and _structure(model) == _structure(usual)
        if isinstance(model, CausalLM):
            self.recomputes_blocks = config.recomputes_blocks
            model.set_training_options(recompute=self.recomputes_blocks, compile=config.train.compile)
        else:
            super().set_training_options(model)

    def spec(self, model: Any) -> dict[str, Any]:
        return model.saved_spec() if self._is_as_configured and not self.constants_layout else super().spec(model)

    def rounded_weights(self, model: Any) -> list[Tensor]:
        return _block_matrices(model) if self._is_as_configured and isinstance(model, Decoder) else []


def _block_matrices(model: Decoder) -> list[Tensor]:
    """Leave out adapters, as peft casts their input to the type of their weights."""
    weights = (pair for block in model.blocks() for pair in block.named_parameters())
    return [weight for name, weight in weights if weight.ndim == 2 and not is_adapter_weight(name)]


def _structure(model: nn.Module) -> list[Any]:
    """Return all that decides what a model computes from its weights: its classes, attributes, hooks and ties."""
    modules = [
        (
            name,
            type(module),
            {key: repr(value) for key, value in vars(module).items() if not key.startswith("_") and key != "training"},
            len(module._forward_hooks) + len(module._forward_pre_hooks),
        )
        for name, module in model.named_modules()
    ]
    return [modules, [(name, each.shape, each.requires_grad) for name, each in model.named_parameters()]]
