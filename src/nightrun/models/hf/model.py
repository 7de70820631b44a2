"""A model of transformers behind the interface that training uses, with the balancing loss of a mixture of experts."""

import inspect
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nightrun.config.model import ModelConfig, OwnLoss
from nightrun.models.hf.predictor import HFPredictor, quiet_transformers
from nightrun.models.interface import CausalLM
from nightrun.models.layers.basic import project
from nightrun.models.layers.likelihood import Likelihoods, log_likelihoods
from nightrun.models.layers.loss import IGNORED, LossSum, head_cross_entropy
from nightrun.models.layers.products import use_fastest_products
from nightrun.store.checkpoints.base_model import BaseModelInfo

_FUNCTION = "load_balancing_loss_func"  # Each family has its own copy, under this name.
_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")


def balancing_weight(network: Any) -> float | None:
    """Returns the weight of the model's balancing loss: 0 if that is switched off, and None if it has none."""
    config = network.config.get_text_config()
    weights = (getattr(owner, key, None) for owner in (network, config) for key in _COEFFICIENTS)
    weight = next((each for each in weights if isinstance(each, int | float)), None)
    if weight is None or _module_of(network) is None:
        return None
    return float(weight) if getattr(config, "output_router_logits", False) else 0.0


@contextmanager
def balancing_without(padding: Tensor, network: Any) -> Iterator[None]:
    """Leaves the padding out of the model's balancing loss, if it has one.

    The model would read that from `attention_mask`, but a mask of padding stops it from keeping packed examples apart.
    """
    if (module := _module_of(network)) is None:
        yield
        return
    function = getattr(module, _FUNCTION)

    def without_padding(*arguments: Any, **named: Any) -> Any:
        call = inspect.signature(function).bind(*arguments, **named)
        call.arguments["attention_mask"] = (~padding).long()
        return function(**call.arguments)

    setattr(module, _FUNCTION, without_padding)
    try:
        yield
    finally:
        setattr(module, _FUNCTION, function)


def _module_of(network: Any) -> Any:
    """Finds the Python module with the balancing loss. A model's own class may inherit the `forward` that calls it."""
    for module in (sys.modules.get(each.__module__) for each in type(network).__mro__ if "forward" in vars(each)):
        if (function := getattr(module, _FUNCTION, None)) and "attention_mask" in inspect.signature(
            function
        ).parameters:
            return module
    return None


class HFModel(CausalLM):
    """Any causal model of transformers, computed by transformers' own class."""

    def __init__(self, network: Any, packing: str | None, plain_head: bool, own_loss: OwnLoss | None = None) -> None:
        super().__init__()
        self.network, self._packing, self._plain_head = network, packing, plain_head
        self._own_loss = own_loss or OwnLoss()

    def forward(self, inputs: Tensor, documents: Tensor | None = None, *, logits: bool = True) -> Tensor:
        """Returns the logits, or with `logits=False` what the head would be given."""
        return self._output(inputs, documents, logits=logits).logits

    def loss(
        self,
        inputs: Tensor,
        targets: Tensor,
        documents: Tensor | None = None,
        *,
        z_loss: float = 0.0,
        embedding_grad_scale: float = 1.0,
        pad_id: int | None = None,
        sparse_targets: bool = False,
    ) -> LossSum:
        """In training mode, the objective holds the model's own terms, weighted by the targets."""
        inputs, targets, own = inputs.long(), targets.long(), self._own_loss if self.training else OwnLoss()
        with self._scaled_embedding_gradient(embedding_grad_scale):
            # With no label, the model's own loss would be a mean of nothing.
            if own.labels and ((labels := labels_for(targets, own.labels)) != IGNORED).any():
                with balancing_without(_padding(inputs, targets, pad_id), self.network):
                    output = self._output(inputs, documents, logits=True, labels=labels)
                return _with_own_loss(output, targets, (labels != IGNORED).sum(), own.labels, z_loss)
            if own.balance:
                with balancing_without(_padding(inputs, targets, pad_id), self.network):
                    output = self._output(inputs, documents, logits=not self._plain_head, output_router_logits=True)
                loss = self._head_loss(output.logits, targets, z_loss, sparse_targets)
                return loss._replace(objective=loss.objective + own.balance * output.aux_loss.float() * loss.targets)
            return self._head_loss(
                self(inputs, documents, logits=not self._plain_head), targets, z_loss, sparse_targets
            )

    def log_likelihoods(
        self, inputs: Tensor, targets: Tensor, documents: Tensor | None = None, *, pad_id: int | None = None
    ) -> Likelihoods:
        balance = self._own_loss.balance if self.training else None
        routing = {"output_router_logits": True} if balance else {}
        with balancing_without(_padding(inputs, targets, pad_id), self.network) if balance else nullcontext():
            output = self._output(inputs, documents, logits=not self._plain_head, **routing)
        head = partial(project, weight=self.network.get_output_embeddings().weight) if self._plain_head else torch.clone
        found = log_likelihoods(output.logits.flatten(0, 1), head, targets.flatten())
        return found._replace(penalty=balance * output.aux_loss.float()) if balance else found

    def _output(self, inputs: Tensor, documents: Tensor | None, *, logits: bool, **arguments: Any) -> Any:
        arguments |= {} if documents is None else self._packing_arguments(documents)
        with nullcontext() if logits else _bypassed(self.network.get_output_embeddings()):
            return self.network(input_ids=inputs, use_cache=False, **arguments)

    def _head_loss(self, output: Tensor, targets: Tensor, z_loss: float, sparse_targets: bool) -> LossSum:
        if self._plain_head:
            head = self.network.get_output_embeddings().weight
            return head_cross_entropy(
                output.flatten(0, 1), head, targets.flatten(), z_loss, sparse_targets=sparse_targets
            )
        return _cross_entropy(output, targets, z_loss)

    def base_network(self) -> nn.Module:
        return self.network

    def predictor(self) -> HFPredictor:
        return HFPredictor(self.network)

    def saved_spec(self) -> dict[str, Any]:
        return {}

    def set_training_options(self, *, recompute: bool, compile: bool) -> None:
        use_fastest_products(network := self.network)
        if recompute and network.supports_gradient_checkpointing:
            enable = getattr(network, "activation_checkpointing_enable", None) or network.gradient_checkpointing_enable
            enable({"use_reentrant": False})

    def blocks(self) -> list[nn.Module]:
        """Returns the layers that every pass goes through, and that share no weight with another."""
        # A loss in `forward` may read any weight, and a sharded block's weights are whole only while it runs.
        if self._own_loss.labels is not None or getattr(self.network.config.get_text_config(), "layerdrop", False):
            return []
        stacks = (each for each in self.network.get_decoder().modules() if isinstance(each, nn.ModuleList))
        stack = max(stacks, key=lambda each: sum(weight.numel() for weight in each.parameters()), default=())
        uses = Counter(weight for _, weight in self.named_parameters(remove_duplicate=False))
        return [block for block in stack if {uses[weight] for weight in block.parameters()} == {1}]

    def _packing_arguments(self, documents: Tensor) -> dict[str, Tensor]:
        """Positions start again with each document, from which most architectures make the mask themselves."""
        assert self._packing, "this architecture cannot keep documents apart"
        places = torch.arange(documents.shape[1], device=documents.device).expand_as(documents)
        starts = torch.where(documents != documents.roll(1, 1), places, 0).cummax(1).values
        arguments = {"position_ids": places - starts}
        if self._packing == "mask":
            keys = places[:, None, :]
            unseen = (keys < starts[:, :, None]) | (keys > places[:, :, None])
            # Finite in bf16 too, for architectures that add to it.
            arguments["attention_mask"] = unseen[:, None] * (torch.finfo(torch.bfloat16).min / 2)
        return arguments

    @contextmanager
    def _scaled_embedding_gradient(self, scale: float) -> Iterator[None]:
        def watch(_module: nn.Module, _inputs: Any, embedded: Tensor) -> None:
            if scale != 1 and embedded.requires_grad:
                embedded.register_hook(lambda gradient: gradient * scale)

        with self.network.get_input_embeddings().register_forward_hook(watch):
            yield


def labels_for(targets: Tensor, in_line_with: str) -> Tensor:
    """Most models take labels in line with their inputs and shift them, which leaves no room for the last target."""
    return targets if in_line_with == "targets" else functional.pad(targets[:, :-1], (1, 0), value=IGNORED)


def _cross_entropy(logits: Tensor, targets: Tensor, z_loss: float) -> LossSum:
    logits, targets = logits.flatten(0, 1).float(), targets.flatten()
    objective = total = functional.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")
    if z_loss:
        objective = total + z_loss * _squared_log_sums(logits, targets)
    return LossSum(total, (targets != IGNORED).sum(), objective, logits.detach().max())


def _squared_log_sums(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.logsumexp(-1).square().masked_fill(targets == IGNORED, 0).sum()


def _with_own_loss(output: Any, targets: Tensor, labelled: Tensor, in_line_with: str, z_loss: float) -> LossSum:
    """The objective stays a mean: some models add a gradient in the backward pass that ignores the loss's scale."""
    logits = output.logits.float()
    loss, objective = _cross_entropy(logits.detach(), targets, 0.0), output.loss.float().reshape(()) * labelled
    if in_line_with == "inputs":
        objective = objective + _cross_entropy(logits[:, -1:], targets[:, -1:], 0.0).total
    if z_loss:
        objective = objective + z_loss * _squared_log_sums(logits, targets)
    return loss._replace(objective=objective / loss.targets, is_mean=True)


def _padding(inputs: Tensor, targets: Tensor, pad_id: int | None) -> Tensor:
    """Marks the run of `pad_id` that ends each row, from the first that neither has a target nor is one."""
    if pad_id is None:
        return torch.zeros_like(inputs, dtype=torch.bool)
    unused = (inputs == pad_id) & (targets == IGNORED) & (labels_for(targets, "inputs") == IGNORED)
    unused[:, 0] = False  # A row of padding alone would make the balancing loss a mean of nothing.
    return unused.flip(1).cummin(1).values.flip(1)


@contextmanager
def _bypassed(head: nn.Module) -> Iterator[None]:
    """Makes the head pass its input through."""
    vars(head)["forward"] = torch.clone
    try:
        yield
    finally:
        del vars(head)["forward"]


def dropouts_of(config: Any) -> dict[str, float]:
    """Returns the dropout rates in a config by their keys, except those of heads for other tasks."""
    return {
        key: float(value)
        for key, value in config.get_text_config().to_dict().items()
        if ("dropout" in key or key.endswith("_pdrop")) and type(value) in (int, float)
        if not key.startswith(("summary", "classifier"))
    }


def empty_network(folder: Path, info: BaseModelInfo, model: ModelConfig) -> Any:
    """Returns the pinned model with the run's settings, and with its parameters on the meta device."""
    from transformers import AutoConfig, GenerationConfig

    with quiet_transformers():
        config = AutoConfig.from_pretrained(folder, trust_remote_code=info.own_code)
        changes = dict.fromkeys(dropouts_of(config), model.dropout) if model.dropout != info.settings["dropout"] else {}
        if model.vocab_size != info.settings["vocab_size"]:
            changes["vocab_size"] = model.vocab_size  # type: ignore[assignment]
        config.get_text_config().update(changes)
        options = {"attn_implementation": "eager"} if model.attention == "reference" else {}
        network = network_on_meta(config, trust_remote_code=info.own_code, **options)
        if (folder / "generation_config.json").is_file():
            network.generation_config = GenerationConfig.from_pretrained(folder)
    # Tied as the weights were found to be, whatever the config says.
    for name, parameter in list(network.named_parameters(remove_duplicate=False)):
        if name in info.tensors:
            set_parameter(network, name, nn.Parameter(torch.empty_like(parameter)))
    for alias, name in info.ties.items():
        set_parameter(network, alias, network.get_parameter(name))
    return network


def network_on_meta(config: Any, **options: Any) -> Any:
    """Returns an fp32 model whose parameters are on the meta device, and whose buffers are computed."""
    from transformers import AutoModelForCausalLM

    with quiet_transformers(), _parameters_on_meta():
        return AutoModelForCausalLM.from_config(config, torch_dtype=torch.float32, **options)


def set_parameter(model: nn.Module, name: str, parameter: nn.Parameter) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, parameter)


@contextmanager
def matrices_in(dtype: torch.dtype) -> Iterator[None]:
    """Has `from_pretrained` load matrices in this type, and all else as asked. It follows the unset parameters."""

    def narrowed(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> Any:
        if parameter is None or not parameter.is_meta or parameter.ndim < 2 or parameter.dtype != torch.float32:
            return None
        return None if dtype == torch.float32 else nn.Parameter(parameter.to(dtype), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(narrowed):
        yield


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> Any:
        if parameter is None or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield
