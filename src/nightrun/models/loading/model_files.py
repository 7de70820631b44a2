"""The files of a model in Hugging Face's layout, in a folder or on the hub."""

import json
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from nightrun import storage
from nightrun.data import hub
from nightrun.data.hub import keep_hub_private
from nightrun.errors import InputError

MODEL_CHOICES = "Give a run directory, an exported folder or a Hugging Face name such as openai-community/gpt2."
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.py")


class ModelFiles:
    """Finds and reads a model's files, and downloads those of a Hugging Face name as they are asked for."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_local = os.path.isdir(name)
        if self.is_local:
            return
        if os.path.exists(name):
            raise InputError(f"{name} is a file. {MODEL_CHOICES}")
        if not hub.could_be_on_hub(name):
            raise InputError(f"There is no folder {name}. {MODEL_CHOICES}")
        keep_hub_private()

    def find(self, file: str) -> Path | None:
        if not self.is_local:
            return self._download(file)
        path = Path(self.name, file)
        return path if os.path.isfile(path) else None

    def read_json(self, file: str) -> dict[str, Any] | None:
        path = self.find(file)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"Cannot read {path}: {error}. Correct it, or copy the model again.") from error
        if not isinstance(content, dict):
            raise InputError(f"{path} holds no JSON object. Copy or export the model again.")
        return content

    def has_weights(self) -> bool:
        return any(self.find(file) or self.find(f"{file}.index.json") for file in _WEIGHT_FILES)

    def map_weights(self) -> dict[str, Tensor]:
        """Returns the tensors as they are stored, in one file or in shards. They take memory only as they are used."""
        for file in _WEIGHT_FILES:
            if path := self.find(file):
                return read_tensors(path)
            if index := self.read_json(f"{file}.index.json"):
                return {name: tensor for path in self._shards(index) for name, tensor in read_tensors(path).items()}
        raise InputError(f"{self.name} holds no weights ({' or '.join(_WEIGHT_FILES)}). Copy or export it again.")

    def stored_dtype(self) -> torch.dtype:
        """Returns the type of 16 bits that all the stored matrices have, or else fp32."""
        found = {each.dtype for each in self.map_weights().values() if each.ndim > 1 and each.is_floating_point()}
        return found.pop() if found in ({torch.bfloat16}, {torch.float16}) else torch.float32

    def _shards(self, index: dict[str, Any]) -> list[Path]:
        weight_map = index.get("weight_map")
        if not isinstance(weight_map, dict):
            raise InputError(f"The index of the weights of {self.name} has no weight_map. Copy the model again.")
        paths = []
        for shard in sorted({str(shard) for shard in weight_map.values()}):
            path = self.find(shard) if shard == os.path.basename(shard) else None
            if path is None:
                raise InputError(f"{self.name} lacks {shard!r}, which its index lists. Copy the model again.")
            paths.append(path)
        return paths

    def _download(self, file: str) -> Path | None:
        try:
            return hub.download(self.name, file)
        except hub.NotOnHub as error:
            raise InputError(f"There is no folder {self.name}, and {error}. {MODEL_CHOICES}") from error


def download_revision(repository: str, revision: str) -> str:
    """Returns a folder with the model as it is at a branch, a tag or a commit on the hub."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError, RevisionNotFoundError

    def attempt() -> str:
        try:
            for weights in ("model*.safetensors", "pytorch_model*.bin"):
                folder = snapshot_download(repository, revision=revision, allow_patterns=[*_SMALL_FILES, weights])
                if ModelFiles(folder).has_weights():
                    break
            return folder
        except (RepositoryNotFoundError, RevisionNotFoundError, ValueError) as error:
            raise InputError(
                f"Hugging Face did not supply its revision {revision!r} ({storage.reason(error)}). Correct `revision`."
            ) from error
        except LocalEntryNotFoundError as error:  # the client's word for any request that failed, with no cached copy
            raise (error.__cause__ or error) from None

    keep_hub_private()
    return storage.retry(attempt, f"hf://{repository}@{revision}")


def first_line(error: Exception) -> str:
    """Returns the first line of an error, and the second too if the first ends in a colon."""
    first, _, rest = str(error).strip().partition("\n")
    if first.endswith(":"):
        first += " " + rest.strip().partition("\n")[0]
    if isinstance(error, KeyError) and " " not in first.strip("' "):  # the bare key
        first = f"{first} is unknown"
    return first.rstrip(". ") or type(error).__name__


def problems_in(error: ValidationError) -> str:
    return "; ".join(": ".join([*map(str, problem["loc"]), problem["msg"]]) for problem in error.errors())


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            tensors = load_file(path)
        else:
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is damaged or holds more than tensors. Use a safetensors copy.") from error
    except (OSError, EOFError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Copy or export the model again.") from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise InputError(f"{path} is not a table of named tensors. Use a safetensors copy.")
    return {str(name): tensor for name, tensor in tensors.items()}
