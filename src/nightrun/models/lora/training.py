"""Low-rank adapters through peft: adding them to a run's model, their starting weights, merging and saving them."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor, nn

from nightrun.config.model import LoraConfig, require_peft
from nightrun.config.settled import SettledLora, narrowed
from nightrun.errors import InputError
from nightrun.files import write_atomically
from nightrun.models.decoder import Decoder, seeded_generator
from nightrun.models.lora.frozen import round_base
from nightrun.models.lora.reshaping import untie
from nightrun.store.checkpoints.base_model import BaseModelInfo

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FORM_KEY = "nightrun_base"  # in the weights' header, as peft warns of any key in its config that it does not know


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter in peft's terms."""

    base: str
    """The model that it applies to: a Hugging Face name or a folder."""
    settings: dict[str, Any]
    weights: Mapping[str, Tensor]  # under peft's names
    base_form: str = "fp32"
    """What that model's weights were rounded to when the adapter was trained, as in `model.lora.base`."""

    def save(self, folder: str | Path) -> None:
        """Writes what `peft.PeftModel.from_pretrained` reads."""
        (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
        # safetensors takes no tensors that share memory, as tied ones do.
        weights = {name: each.clone(memory_format=torch.contiguous_format) for name, each in self.weights.items()}
        header = {"format": "pt"} | ({} if self.base_form == "fp32" else {_FORM_KEY: self.base_form})
        write_atomically(folder / ADAPTER_WEIGHTS, save(weights, header))
        settings = {**self.settings, "base_model_name_or_path": self.base}
        write_atomically(folder / ADAPTER_CONFIG, json.dumps(settings, indent=2) + "\n")


def base_form_of(file: Path) -> str:
    """Returns the `base_form` of the adapter with this file of weights, which must be readable."""
    if file.suffix != ".safetensors":
        return "fp32"
    with safe_open(file, "pt") as stored:
        form = (stored.metadata() or {}).get(_FORM_KEY, "fp32")
    if form not in ("fp32", "bf16", "nf4"):
        raise InputError(f"{file} was trained on weights in {form[:40]!r}, which is unknown here. Upgrade nightrun.")
    return form


def add_adapters(network: nn.Module, lora: LoraConfig, info: BaseModelInfo) -> None:
    """Adds adapters in place, with their weights unset, and freezes every other weight."""
    require_peft()
    import peft

    config = peft.LoraConfig(**_settings(network, lora, info))
    with warnings.catch_warnings(), torch.device("meta"):
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # it puts that right for each layer
        peft.inject_adapter_in_model(config, network)


def _settings(network: nn.Module, given: LoraConfig, info: BaseModelInfo) -> dict[str, Any]:
    lora = narrowed(SettledLora, given)
    layers, targets = lora.layers_among(info.linears), lora.targets
    # Servers know the short names, but peft would take a module of any kind that has one, and stacked experts too.
    named = lora.layers_among(name for name, _ in network.named_modules() if ".lora_" not in name)
    exact = set(named) == set(layers) and all(weight.ndim < 3 for weight in network.parameters())
    kinds = (getattr(module, "base_layer", module) for module in map(network.get_submodule, layers))
    return {
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": targets if exact else layers,
        "fan_in_fan_out": not any(isinstance(module, nn.Linear) for module in kinds),
    }


def is_adapter_weight(name: str) -> bool:
    return ".lora_A." in name or ".lora_B." in name


def starting_adapter_weight(seed: int, name: str, shape: torch.Size) -> Tensor:
    """Draws from peft's distribution by the seed and the name. B is zero, so training starts from the base itself."""
    weight = torch.zeros(shape, device="cpu")
    if ".lora_B." in name:
        return weight
    bound = shape[1] ** -0.5
    return weight.uniform_(-bound, bound, generator=seeded_generator(seed, name))


def merge_adapters(network: nn.Module, lora: LoraConfig, info: BaseModelInfo, base: str) -> Adapter:
    """Leaves a network in fp32 as a plain one of its class, and returns what was folded into it.

    The adapters were trained on the rounded weights, so it is those that they are added to.
    """
    round_base(network, lora.base)
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none", "inference_mode": True}
    weights = {
        f"base_model.model.{name.replace('.default.', '.')}": weight.detach()
        for name, weight in network.named_parameters()
        if is_adapter_weight(name)
    }
    weights |= _grown_vocabulary(network, info)
    adapter = Adapter(base, settings | _settings(network, lora, info), weights, lora.base)
    layers: dict[str, Any] = {name: network.get_submodule(name) for name in lora.layers_among(info.linears)}
    untie(network, [layer.get_base_layer() for layer in layers.values()])
    for name, layer in layers.items():
        layer.merge()
        network.set_submodule(name, layer.get_base_layer())
    vars(network).pop("peft_config", None)
    return adapter


def _grown_vocabulary(network: Any, info: BaseModelInfo) -> dict[str, Tensor]:
    """Returns the embedding and the head if they have more rows than the base's. peft stores them in that case too."""
    if isinstance(network, Decoder):
        embedding = next(name for name, module in network.named_modules() if module is network.embedding())
        weights = {f"{embedding}.weight": network.embedding().weight, "lm_head.weight": network.head_weight()}
    else:
        ends = (network.get_input_embeddings(), network.get_output_embeddings())
        modules = ((name, module) for name, module in network.named_modules() if module in ends)
        weights = {key: weight for name, module in modules for key, weight in module.named_parameters(name)}
    grown = any(len(weight) > info.settings["vocab_size"] for weight in weights.values())
    return {f"base_model.model.{name}": weight.detach() for name, weight in weights.items()} if grown else {}
