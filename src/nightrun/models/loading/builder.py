"""Builds the model of a run that starts from a pinned one, whose tensors are written and read one at a time."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from nightrun.config.model import ModelConfig
from nightrun.errors import InputError, RunFailed
from nightrun.models.decoder import Decoder, decoder_type
from nightrun.models.hf.model import HFModel, empty_network, set_parameter
from nightrun.models.interface import CausalLM
from nightrun.models.loading.end_tokens import inherit_settings
from nightrun.models.loading.model_files import ModelFiles
from nightrun.models.lora.frozen import frozen_weights
from nightrun.models.lora.frozen_layers import Packed
from nightrun.models.lora.training import add_adapters, is_adapter_weight, starting_adapter_weight
from nightrun.store.checkpoints.base_model import BaseModelInfo, read_base_info

_FILE_BYTES = 2**30


def write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, list[str]]:
    """Writes them in Hugging Face's layout, and returns each tensor's file and checksum."""
    places: dict[str, list[str]] = {}
    waiting: dict[str, Tensor] = {}

    def flush() -> None:
        file = f"model-{len({file for file, _ in places.values()}) + 1:05d}.safetensors"
        places.update(write_tensor_file(folder / file, waiting))
        waiting.clear()

    for name, tensor in tensors:
        waiting[name] = _narrowest(tensor.detach())
        if sum(each.nbytes for each in waiting.values()) >= _FILE_BYTES:
            flush()
    if waiting:
        flush()
    index = {"metadata": {}, "weight_map": {name: file for name, (file, _) in places.items()}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
    return places


def write_tensor_file(path: Path, tensors: dict[str, Tensor]) -> dict[str, list[str]]:
    """Returns each tensor's file and checksum."""
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.isnan().any():
            raise InputError(f"Its tensor {name} holds values that are not numbers. Start from a sound model.")
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # the library makes it private
    return {name: [path.name, _checksum(tensor)] for name, tensor in tensors.items()}


def read_weight(folder: Path, info: BaseModelInfo, name: str, shape: Sequence[int], *, widens: bool = True) -> Tensor:
    """Reads and checks one tensor, as fp32 if it is a float. Rows that the vocabulary has grown by are the mean.

    Unless it `widens`, the tensor may keep the type that it is stored in.
    """
    file, checksum = info.tensors[name]
    fix = "The same `nightrun train` command puts it back if it can."
    try:
        with safe_open(folder / file, "pt") as stored:
            tensor = stored.get_tensor(name).clone()  # what is checked must not change with the file
    except (OSError, SafetensorError) as error:
        raise RunFailed(f"The starting weights in {folder} cannot be read ({error}). {fix}") from error
    if _checksum(tensor) != checksum:
        raise RunFailed(f"The starting weights in {folder} are damaged: {name} does not match its checksum. {fix}")
    if tensor.is_floating_point() and (widens or tensor.shape != shape):
        tensor = tensor.float()
    if tensor.shape == shape:
        return tensor
    mean = torch.from_numpy(tensor.numpy().mean(0, "float64", keepdims=True)).float()  # whatever the threads
    return torch.cat([tensor, mean.expand(shape[0] - len(tensor), *shape[1:])])


def _narrowest(tensor: Tensor) -> Tensor:
    """Returns a copy in the narrowest type that loses nothing. Most published weights are 16 bits wide."""
    for dtype in (torch.bfloat16, torch.float16) if tensor.dtype == torch.float32 else ():
        if torch.equal((narrow := tensor.to(dtype)).float(), tensor):
            return narrow.contiguous()
    return tensor.clone(memory_format=torch.contiguous_format)


def _checksum(tensor: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(tensor.reshape(-1).view(torch.uint8).numpy().data)


class PinnedBuilder:
    """Builds the model of a run that has `model.from`, from the run's pinned copy of it."""

    def __init__(
        self, folder: Path, model: ModelConfig | None = None, seq_len: int | None = None, *, form: str | None = None
    ) -> None:
        """`model` is a run's resolved section. Without it, this is the pinned model as it is.

        `form` says how frozen weights are held, if not as in `model.lora.base`.
        """
        self.folder, self.info = folder, (info := read_base_info(folder))
        keys = {"from": str(folder), "architecture": info.architecture, **info.settings}
        self._model = model or ModelConfig.model_validate(keys)
        trained_length = seq_len if seq_len and info.seed is not None else info.trained_length
        spec = self._model.spec(seq_len=trained_length, max_length=info.max_length) if info.native else None
        self._spec = spec.trained_at(seq_len) if spec and seq_len else spec
        self._form = form or self._model.frozen_form
        self._packed: dict[str, Packed] = {}  # by the names of the parameters that `empty` has packed

    @property
    def trained_length(self) -> int:
        """The length that the model counts as trained at, once the run has trained it."""
        return self._spec.seq_len if self._spec else self.info.trained_length

    def empty(self) -> CausalLM:
        """Returns the model in training mode, on the meta device. The parameters to be trained require a gradient."""
        model: CausalLM
        if self._spec:
            with torch.device("meta"):
                model = decoder_type(self._spec)(self._spec)
            inherit_settings(model, ModelFiles(str(self.folder)))
            if self.info.seed is None:
                _hold_padding_row(model)
        else:
            network = empty_network(self.folder, self.info, self._model)
            model = HFModel(network, self.info.packing, self.info.plain_head, self._model.loss_to_keep())
            for name, buffer in network.named_buffers():
                if name in self.info.tensors:
                    buffer.copy_(read_weight(self.folder, self.info, name, buffer.shape))
        if self._model.lora:
            add_adapters(model.base_network(), self._model.lora, self.info)
        packed = {each.hold(): each.packed for each in frozen_weights(model.base_network(), self._form)}
        self._packed = {name: packed[each] for name, each in model.named_parameters() if each in packed}
        for parameter in model.parameters():
            parameter.requires_grad &= parameter.numel() > 0
        return model.train()

    def starting_weight(self, seed: int, name: str, shape: torch.Size) -> Tensor:
        """Returns the whole tensor, on the CPU, in fp32 or packed. `name` is that of a parameter of `empty`'s model."""
        if self._model.lora and is_adapter_weight(name):
            if self.info.adapter:
                return read_weight(self.folder, self.info, name, shape)
            return starting_adapter_weight(seed, name, shape)
        if self._spec and self.info.seed is not None:
            return decoder_type(self._spec).starting_weight(self._spec, self.info.seed, name, shape)
        stored = (name if self._spec else name.removeprefix("network.")).replace(".base_layer.", ".")
        if packed := self._packed.get(name):
            stored = stored.removesuffix("_packed")
            return packed.pack(read_weight(self.folder, self.info, stored, packed.shape, widens=False))
        return read_weight(self.folder, self.info, stored, shape)

    def with_weights(self, trained: Mapping[str, Tensor]) -> CausalLM:
        """Returns the model in evaluation mode, with these tensors uncopied and the pinned ones for the rest."""
        model = self.empty()
        for names, parameter in _by_identity(model):
            weight = trained.get(names[0])
            _replace(model, names, self.starting_weight(0, names[0], parameter.shape) if weight is None else weight)
        return model.eval()

    def unset(self, device: torch.device) -> CausalLM:
        """Returns the model with memory for every weight, and no values in it."""
        model = self.empty()
        if device.type == "meta":
            return model
        for names, parameter in _by_identity(model):
            _replace(model, names, torch.empty_like(parameter, device=device))
        return model.to(device)


def _hold_padding_row(model: Decoder) -> None:
    """Give the pad token's input no gradient where transformers' class gives it none, so that both tune alike."""
    pad, embedding = model.inherited["config.json"].get("pad_token_id"), model.embedding()
    is_token = type(pad) is int and 0 <= pad < embedding.num_embeddings
    if is_token and not model.architecture.formats().config_names_pad_token:
        embedding.padding_idx = pad


def _by_identity(model: nn.Module) -> Iterator[tuple[list[str], nn.Parameter]]:
    """Returns each parameter, with all the names that it is tied under."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return ((aliases, parameter) for parameter, aliases in names.items())


def _replace(model: nn.Module, names: list[str], weight: Tensor) -> None:
    parameter = nn.Parameter(weight, model.get_parameter(names[0]).requires_grad)
    for name in names:
        set_parameter(model, name, parameter)
