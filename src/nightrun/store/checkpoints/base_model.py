"""The pinned copy of the model that a run starts from. Its folder is sealed as a checkpoint is, and never changes."""

import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nightrun.errors import InputError
from nightrun.files import read_versioned, sync, write_versioned
from nightrun.store.checkpoints.folders import Checkpoint, Damaged, link_or_copy, seal

FORMAT = 1
INFO_FILE = "nightrun-base.json"


@dataclass(frozen=True)
class BaseModelInfo:
    """What is known of a pinned model without loading it."""

    architecture: str  # its `model_type` in transformers
    settings: dict[str, Any]  # the values of the config's `model` keys
    parameters: int
    trained_length: int
    linears: dict[str, list[int]]  # the inputs and outputs of each layer that LoRA can adapt
    max_length: int | None = None
    reach: int | None = None
    start_ids: list[int] = field(default_factory=list)
    packing: str | None = "documents"  # how attention is kept within a packed example; None if it cannot be
    plain_head: bool = True  # the logits are the last hidden state times one matrix
    own_code: bool = False
    ties: dict[str, str] = field(default_factory=dict)  # other names of a weight
    tensors: dict[str, list[str]] = field(default_factory=dict)  # each one's file and checksum
    native: bool = False  # nightrun's own implementation computes it
    seed: int | None = None  # of its starting weights, if it came as a config.json alone
    tuned_on_nf4: bool = False  # its weights are NF4's values plus what tuning has added
    # Set if `tensors` has an earlier run's adapters too: that run's rank, alpha, targets and vocab_size.
    adapter: dict[str, Any] | None = None


def seal_base(folder: Path, info: BaseModelInfo) -> str:
    """Writes `info` and the checksums, and returns the folder's digest."""
    # A stored run finds its model again by the digest, so a key is left out where the reader can infer it.
    inferred = {"native": _is_always_native(info.architecture), "seed": None, "tuned_on_nf4": False, "adapter": None}
    content = {key: value for key, value in asdict(info).items() if (key, value) not in inferred.items()}
    write_versioned(folder / INFO_FILE, FORMAT, content)
    for file in folder.iterdir():
        sync(file)
    seal(folder, 0, 0)
    return Checkpoint(folder, 0).identity()


def read_base_info(folder: Path) -> BaseModelInfo:
    try:
        content = read_versioned(folder / INFO_FILE, FORMAT)
        return BaseModelInfo(**{"native": _is_always_native(content.get("architecture")), **content})
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"The starting model in {folder} cannot be read ({error}). `nightrun train` puts it back if it can."
        ) from error


def _is_always_native(architecture: str | None) -> bool:
    return architecture == "mpt"


def holds_base(folder: Path, digest: str) -> bool:
    """Whether every file is as it was pinned."""
    try:
        pinned = Checkpoint(folder, 0)
        if pinned.identity() != digest:
            return False
        pinned.verify()
    except Damaged:
        return False
    return True


def copy_base(source: Path, destination: Path) -> None:
    """The copy appears whole or not at all, and uses hard links where it can."""
    draft = destination.with_name(f".{destination.name}.tmp")
    shutil.rmtree(draft, ignore_errors=True)
    shutil.copytree(source, draft, copy_function=link_or_copy)
    for file in draft.iterdir():
        sync(file)
    shutil.rmtree(destination, ignore_errors=True)
    draft.rename(destination)
    sync(destination.parent)
