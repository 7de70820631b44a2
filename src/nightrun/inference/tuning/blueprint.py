"""Builds the model of a run that starts from a pinned one, and gives each weight its starting value."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from nightrun.checkpoint.base_model import read_facts
from nightrun.config.model import ModelConfig
from nightrun.inference.end_tokens import add_stop_ids, read_stop_ids
from nightrun.inference.model_files import ModelFiles
from nightrun.inference.predictor import MptPredictor, Predictor
from nightrun.inference.stock import StockPredictor
from nightrun.inference.tuning.lora import add_adapters, is_adapter_weight, starting_adapter_weight
from nightrun.inference.tuning.stock_model import StockModel, empty_network, set_parameter
from nightrun.inference.tuning.weights import read_weight
from nightrun.model import MPT, ModelSpec

Trainable = MPT | StockModel
_SPEC_KEYS = {"vocab_size", "d_model", "n_layers", "n_heads", "expansion_ratio", "dropout", "clip_qkv", "qk_ln"}


def network_of(model: Trainable) -> nn.Module:
    return model.network if isinstance(model, StockModel) else model


def predictor_of(model: Trainable) -> Predictor:
    return StockPredictor(model.network) if isinstance(model, StockModel) else MptPredictor(model)


class Blueprint:
    def __init__(self, folder: Path, model: ModelConfig | None = None, seq_len: int | None = None) -> None:
        """`model` is a run's resolved section. Without it, this is the pinned model as it is."""
        self.folder, self.facts = folder, read_facts(folder)
        self._model = model or ModelConfig.model_validate({"from": str(folder), **self.facts.settings})
        self._seq_len = seq_len or self.facts.trained_length

    def empty(self) -> Trainable:
        """In training mode, with its parameters on the meta device. Those that are to be trained require a gradient."""
        model: Trainable
        if self.facts.is_mpt:
            settings = self._model.model_dump(include={*_SPEC_KEYS, "alibi_bias_max", "attention"})
            with torch.device("meta"):
                model = MPT(ModelSpec(**settings, seq_len=self._seq_len))
            add_stop_ids(model, read_stop_ids(ModelFiles(str(self.folder))))
        else:
            network = empty_network(self.folder, self.facts, self._model)
            model = StockModel(network, self.facts.packing, self.facts.plain_head, self._model.loss_to_keep())
            for name, buffer in network.named_buffers():
                if name in self.facts.tensors:
                    buffer.copy_(read_weight(self.folder, self.facts, name, buffer.shape))
        if self._model.lora:
            add_adapters(network_of(model), self._model.lora, self.facts)
        for parameter in model.parameters():
            parameter.requires_grad &= parameter.numel() > 0
        return model.train()

    def starting_weight(self, seed: int, name: str, shape: torch.Size) -> Tensor:
        """Whole, in fp32 on the CPU. `name` is that of a parameter of `empty`'s model."""
        if self._model.lora and is_adapter_weight(name):
            return starting_adapter_weight(seed, name, shape)
        stored = name if self.facts.is_mpt else name.removeprefix("network.")
        return read_weight(self.folder, self.facts, stored.replace(".base_layer.", "."), shape)

    def with_weights(self, trained: Mapping[str, Tensor]) -> Trainable:
        """In evaluation mode. It uses these tensors without a copy, and the pinned ones for the rest."""
        model = self.empty()
        for names, parameter in _by_identity(model):
            weight = trained.get(names[0])
            _replace(model, names, self.starting_weight(0, names[0], parameter.shape) if weight is None else weight)
        return model.eval()

    def unset(self, device: torch.device) -> Trainable:
        """With memory for every weight, and no values."""
        model = self.empty()
        if device.type == "meta":
            return model
        for names, parameter in _by_identity(model):
            _replace(model, names, torch.empty_like(parameter, device=device))
        return model.to(device)


def _by_identity(model: nn.Module) -> Iterator[tuple[list[str], nn.Parameter]]:
    """Each parameter, with all the names that it is tied under."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return ((aliases, parameter) for parameter, aliases in names.items())


def _replace(model: nn.Module, names: list[str], weight: Tensor) -> None:
    parameter = nn.Parameter(weight, model.get_parameter(names[0]).requires_grad)
    for name in names:
        set_parameter(model, name, parameter)
