"""The paths of a run directory, and the run's record in run.json."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from nightrun.errors import InputError
from nightrun.files import is_file, read_versioned, versioned, write_config
from nightrun.store.history import SettingsChange, SettingsHistory
from nightrun.store.migrations import RUN_FORMAT, migrated_run

_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


def new_run_id() -> str:
    return os.urandom(16).hex()


@dataclass(frozen=True)
class RunRecord:
    """The content of run.json: the run's config, its history of settings, and checksums of its inputs."""

    config: dict[str, Any]  # as last resolved
    history: SettingsHistory
    defaulted: list[str] = field(default_factory=list)  # keys that nightrun chose, and a resume keeps
    digests: dict[str, str] = field(default_factory=dict)  # a checksum of each source's tokens
    tokenizer_digest: str = ""
    folder: str = ""  # the folder that the config's relative paths start from
    fingerprint: dict[str, str] = field(default_factory=dict)  # empty until a worker has reported one
    id: str = field(default_factory=new_run_id)
    transport: str = field(default="", kw_only=True)  # of the latest group with several workers
    record_format: int = RUN_FORMAT  # in the record itself, so that its copy in a bucket has it too
    first_format: int = RUN_FORMAT  # the format that the run began with
    task: list[dict[str, Any]] = field(default_factory=list)  # each version of a user's task, with its source

    @property
    def is_watched(self) -> bool:
        """Whether this is a run of `nightrun watch`, whose script has its own settings."""
        return self.history.entries[0].changes.get("total_steps") == 0

    def start_of_prompts(self, of_documents: list[int], of_base_model: list[int]) -> list[int]:
        """Return the token ids that go before a prompt. Format 1 used the base model's, and none before documents."""
        return of_documents or (of_base_model if self.first_format == 1 else [])

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "RunRecord":
        content = migrated_run(content)
        fields = {key: value for key, value in content.items() if key != "course"}
        entries = tuple(SettingsChange(**change) for change in content["course"]["amendments"])
        return cls(history=SettingsHistory(entries), **fields)

    def to_json(self) -> dict[str, Any]:
        """The stored form, in which the history of settings is `course`, and its entries are `amendments`."""
        content = asdict(self)
        content["course"] = {"amendments": content.pop("history")["entries"]}
        return content


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content).encode())


def _read_record(file: Path) -> RunRecord:
    content = read_versioned(file, RUN_FORMAT)
    checksum = content.pop("checksum", None)  # which the first release did not write
    record = RunRecord.from_json(content)
    if checksum not in (None, _checksum(content)) or not record.history.entries:
        raise ValueError("it does not match its checksum")
    return record


@dataclass(frozen=True)
class RunDir:
    """A run's folder. It names each file in it, and reads and writes the record."""

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(os.path.expanduser(self.path)).absolute())

    @staticmethod
    def holds_run(path: str | Path) -> bool:
        """Whether the folder is a run, even one that has lost its record."""
        try:
            run = RunDir(Path(path))
            return is_file(run.record) or is_file(run.record_copy) or (is_file(run.config) and any(run._manifests()))
        except OSError:
            return False

    @classmethod
    def open(cls, path: str | Path) -> "RunDir":
        """Return the run at `path`, or raise `InputError` if there is none."""
        if not cls.holds_run(path):
            if is_file(cls(Path(path)).scheduler):
                raise InputError(f"{path} has been handed to a cluster, but has not begun. See `nightrun status`.")
            raise InputError(f"{path} is not a run directory (it has no run.json). Give the `run_dir` of a config.")
        return cls(Path(path))

    @property
    def record(self) -> Path:
        return self.path / "run.json"

    @property
    def record_copy(self) -> Path:
        """A second copy of the record. It is not a hidden file, so that `rm -r RUN/*` leaves no run behind."""
        return self.path / "run.copy"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def status(self) -> Path:
        return self.path / "status.json"

    @property
    def watchdog(self) -> Path:
        return self.path / "watchdog.json"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def validation(self) -> Path:
        return self.path / "validation.jsonl"

    @property
    def evals(self) -> Path:
        return self.path / "evals.jsonl"

    @property
    def answers(self) -> Path:
        return self.path / "answers.jsonl"

    @property
    def suite(self) -> Path:
        return self.path / "suite.npz"

    @property
    def trackers(self) -> Path:
        return self.path / "trackers"

    @property
    def layers(self) -> Path:
        return self.path / "layers.jsonl"

    @property
    def remarks(self) -> Path:
        return self.path / "remarks.jsonl"

    @property
    def logbook(self) -> Path:
        return self.path / "logbook.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    @property
    def task(self) -> Path:
        """A readable copy of the source of a user's task."""
        return self.path / "task"

    @property
    def base(self) -> Path:
        """The pinned copy of `model.from`."""
        return self.path / "base"

    @property
    def reference(self) -> Path:
        """The starting model's scores of the preference pairs."""
        return self.path / "reference"

    @property
    def requests(self) -> Path:
        return self.path / "requests"

    @property
    def drill(self) -> Path:
        return self.path / "drill"

    @property
    def reserve(self) -> Path:
        return self.path / ".reserve"

    @property
    def cluster(self) -> Path:
        """The folder of what a cluster job needs. It exists before the record does."""
        return self.path / "cluster"

    @property
    def scheduler(self) -> Path:
        """The `cluster` section of the latest job."""
        return self.cluster / "scheduler.json"

    @property
    def job_config(self) -> Path:
        """The config that the latest cluster job was given."""
        return self.cluster / "config.yaml"

    def own_paths(self) -> list[Path]:
        """List every file and folder that a run writes at its top level, which are this class's properties."""
        values = [getattr(self, name) for name, member in vars(RunDir).items() if isinstance(member, property)]
        return [value for value in values if isinstance(value, Path) and value.parent == self.path]

    @property
    def journals(self) -> tuple[Path, ...]:
        """The journals, which are uploaded with a checkpoint so that another machine can resume."""
        return self.metrics, self.validation, self.evals, self.answers, self.layers, self.remarks, self.logbook

    def _manifests(self) -> list[Path]:
        return list(self.checkpoints.glob("step-*/manifest.json"))

    def read_record(self) -> RunRecord:
        """Read run.json. If it is damaged or gone, read its copy, or else rebuild it from the run's other files."""
        try:
            return _read_record(self.record)
        except _DAMAGE as error:
            problem = error.strerror if isinstance(error, OSError) else error
        if record := self.sound_record(self.record_copy):
            return record
        from nightrun.store.run.lost_record import Uncertain, rebuilt_record

        try:
            return RunRecord.from_json(rebuilt_record(self.config, self._manifests(), self.metrics, self.logbook))
        except (Uncertain, OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.record} cannot be read ({problem}) and has no sound copy. It cannot be rebuilt, as {error}. "
                "Nothing was deleted. Restore it from a backup, or use a new run_dir."
            ) from error

    @staticmethod
    def sound_record(file: Path) -> RunRecord | None:
        """Read one copy of the record, or return None if it is damaged or gone."""
        with suppress(InputError, *_DAMAGE):
            return _read_record(file)
        return None

    def read_trained_record(self) -> RunRecord:
        """Read the record, and refuse a run of `nightrun watch`, which has no model of its own."""
        if (record := self.read_record()).is_watched:
            raise InputError(
                f"{self.path} is a run of `nightrun watch`, whose script keeps its own model. Give another."
            )
        return record

    def write_record(self, record: RunRecord) -> None:
        content = record.to_json()
        text = versioned(RUN_FORMAT, content | {"checksum": _checksum(content)})
        for file in (self.record_copy, self.record):  # so that the copy is never the older of the two
            write_config(file, text)

    def read_history(self) -> SettingsHistory:
        return self.read_record().history
