"""`nightrun data prepare`: fills a folder or a URL with shards, in one call or in the parts of a job array."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import ValidationError

from nightrun import storage
from nightrun.config.data import SourceConfig
from nightrun.data.cache.claims import claim, claiming
from nightrun.data.cache.files import cache_folder, digest_of
from nightrun.data.chat.files import reading_of
from nightrun.data.cleaning.overlap import refuse_tasks_as_inputs
from nightrun.data.prepare.joining import Progress
from nightrun.data.prepare.pipeline import Pipeline
from nightrun.data.prepare.recipe import Inputs, Recipe
from nightrun.data.prepare.report import Report
from nightrun.data.prepare.shares import Part
from nightrun.data.shards.format import FORMAT, INDEX, NEWEST_FORMAT, SHARD_TOKENS, SUMS, TOKENIZER, load_if_intact
from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.errors import InputError
from nightrun.files import sync, write_atomically
from nightrun.locks import Lock, take_lock

_DRAFT = "draft-"

_SHARD = re.compile(r"[0-9]{6,}\.tokens")


@dataclass(frozen=True)
class Options:
    """The options of `data prepare` that say how the work is done. Only `shard_tokens` changes the result."""

    shard_tokens: int = SHARD_TOKENS
    part: Part | None = None
    cores: int | None = None
    work_dir: str | None = None
    overwrite: bool = False


@dataclass(frozen=True)
class Outcome:
    """What one call of `prepare_folder` achieved."""

    report: Report | None
    """The report on the shards, or None while other parts are unfinished."""
    missing_parts: list[int]
    was_ready: bool = False


class Destination:
    """The folder or URL that receives the shards. It holds an index only while all of that index's shards are there."""

    def __init__(self, location: str) -> None:
        location = location.removeprefix("file://")
        self.is_remote = storage.is_url(location)
        self.location = location.rstrip("/") if self.is_remote else os.path.abspath(os.path.expanduser(location))

    def refuse_other_files(self) -> None:
        names = sorted(name for name in self._names() if not name.startswith(".") and name != "lost+found")
        if names and not any(map(_SHARD.fullmatch, names)):
            raise InputError(
                f"{self.location} holds other files, such as {names[0]}. Give --out a new or empty folder."
            )

    def check_writable(self) -> None:
        """Write a test file to a URL, so that a mistyped bucket fails before anything is tokenised."""
        if not self.is_remote:
            return
        name = f".nightrun-{uuid.uuid4().hex[:12]}"
        try:
            _upload(storage.join(self.location, name), b"nightrun can write here", storage.START_PATIENCE)
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.location}: {error}. Create the bucket, or correct the URL."
            ) from error
        with suppress(storage.LoginRefused):  # a login may have the right to write and not to delete
            self._remove(name)

    def read_index(self) -> dict[str, Any] | None:
        """Return the index, or None if it is missing or too damaged to say what it was made from."""
        try:
            index = json.loads(storage.read_bytes(storage.join(self.location, INDEX)))
            newer = index["format"] > NEWEST_FORMAT
        except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
            return None
        if newer:
            raise InputError(f"{self.location} was prepared by a newer nightrun. Upgrade, or choose another --out.")
        return dict(index)

    def is_intact(self, shards: int) -> bool:
        """Whether all shards are there. Local ones are read and checked, and remote ones are only counted."""
        if self.is_remote:
            return sum(map(bool, map(_SHARD.fullmatch, self._names()))) == shards
        return load_if_intact(Path(self.location)) is not None

    def publish(self, draft: Path, on_bytes: Callable[[int, int], None]) -> None:
        """Move or upload the files of `draft`, replacing those of an earlier call. The index goes last."""
        shards = sorted(path.name for path in draft.iterdir() if _SHARD.fullmatch(path.name))
        names = [*shards, *(f"{TOKENIZER}/{path.name}" for path in (draft / TOKENIZER).iterdir())]
        names += [] if self.is_remote else [SUMS]  # a shard that is fetched is checked whole
        done, total = 0, sum((draft / name).stat().st_size for name in names)
        surplus = set(filter(_SHARD.fullmatch, self._names())).difference(shards)
        for name in (INDEX, *surplus):
            self._remove(name)
        for name in names:
            done += (draft / name).stat().st_size
            self._put(draft, name)
            on_bytes(done, total)
        if self.is_remote:
            self._put(draft, INDEX)
        else:
            sync(Path(self.location, TOKENIZER))
            sync(Path(self.location))
            write_atomically(Path(self.location, INDEX), (draft / INDEX).read_bytes())

    def _names(self) -> list[str]:
        try:
            if not self.is_remote:
                return os.listdir(self.location)
            filesystem, path = storage.open_url(self.location)
            listed = storage.retry(lambda: filesystem.ls(path, detail=False), self.location)
            return [name.rstrip("/").rpartition("/")[2] for name in listed if name != f"{path}/"]
        except FileNotFoundError:
            return []

    def _remove(self, name: str) -> None:
        target = storage.join(self.location, name)
        with suppress(FileNotFoundError):
            if self.is_remote:
                filesystem, path = storage.open_url(target)
                storage.retry(lambda: filesystem.rm_file(path), target)
            else:
                os.unlink(target)

    def _put(self, draft: Path, name: str) -> None:
        target = storage.join(self.location, name)
        if self.is_remote:
            _upload(target, (draft / name).read_bytes(), storage.RUN_PATIENCE)
        else:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            shutil.move(draft / name, target)
            sync(Path(target))  # a move to another disk is a copy


@claiming()
def prepare_folder(
    source: SourceConfig, tokenizer: Tokenizer, out: str, options: Options, progress: Progress
) -> Outcome:
    """Tokenise a source, or one part of it, and write the shards to `out` once all parts are done."""
    destination = Destination(out)
    work = _work_folder(destination, options)
    try:
        destination.refuse_other_files()
        inputs = Inputs(source, outside=[destination.location, work])
        inputs.check_field(source.field, "--field")
        if source.field is None:
            refuse_tasks_as_inputs(inputs.files, source.clean.eval_tasks)
        reading = reading_of(inputs.files, source.form, source.field)
        recipe = Recipe.of(source, tokenizer, reading)
        return _Preparation(inputs, recipe, destination, work, options, progress).run()
    except OSError as error:
        raise InputError(
            f"Cannot write to {error.filename or out}: {error.strerror or error}. "
            "Make room and run the same command again, or choose another --out or --work-dir."
        ) from error


def _work_folder(destination: Destination, options: Options) -> Path:
    name = f"{digest_of(destination.location)}.work"
    if options.work_dir:
        return Path(options.work_dir).expanduser().absolute() / name
    if not destination.is_remote:
        return Path(destination.location, ".work")
    if options.part and options.part.parts > 1:
        raise InputError("With --part and a URL for --out, give --work-dir a folder that all parts can reach.")
    claim(work := cache_folder(None) / name)
    return work


class _Preparation:
    def __init__(
        self, inputs: Inputs, recipe: Recipe, destination: Destination, work: Path, options: Options, progress: Progress
    ) -> None:
        self._recipe, self._destination, self._work = recipe, destination, work
        self._options, self._progress = options, progress
        self._part = options.part or Part(1, 1)
        self._pipeline = Pipeline(inputs, recipe, work, progress, parts=self._part.parts)
        self._origin = digest_of(FORMAT, options.shard_tokens, recipe.digest, inputs.fingerprints)

    def run(self) -> Outcome:
        outcome = Outcome(report, [], was_ready=True) if (report := self._finished()) else self._do_part()
        if outcome.report:
            shutil.rmtree(self._work, ignore_errors=True)
        return outcome

    def _do_part(self) -> Outcome:
        self._destination.check_writable()
        try:
            self._work.mkdir(parents=True, exist_ok=True)
            self._pipeline.tokenise(part=self._part.number, cores=self._options.cores)
            missing = self._pipeline.unfinished_parts()
            report = self._finished() if missing else self._join()
        except FileNotFoundError:  # as when another part has joined the work and removed it
            if not (report := self._finished()):
                raise
        return Outcome(report, [] if report else missing)

    def _finished(self) -> Report | None:
        """Return the report if the destination already holds what is asked for."""
        index = self._destination.read_index()
        if index is None:
            return None
        if index.get("origin") != self._origin:
            if self._options.overwrite:
                return None
            raise InputError(
                f"{self._destination.location} holds shards of other files or settings, or the files have changed "
                "since. Add --overwrite to replace them, or choose another --out."
            )
        try:
            report = Report.model_validate(index.get("report"))
        except ValidationError:
            return None
        if not self._recipe.skip_bad_records:
            report.bad_records.refuse()
        return report if self._destination.is_intact(report.shards) else None

    def _join(self) -> Report:
        """Write and publish the shards. Parts that end together each use their own draft, as locks may be missing."""
        with open(self._work / "join.lock", "a") as lock:
            if take_lock(lock, wait=True) == Lock.HELD:
                for abandoned in self._work.glob(f"{_DRAFT}*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
            if report := self._finished():
                return report
            with TemporaryDirectory(prefix=_DRAFT, dir=self._work, ignore_cleanup_errors=True) as draft:
                report = self._pipeline.join(Path(draft), shard_tokens=self._options.shard_tokens, origin=self._origin)
                if not self._finished():
                    self._destination.publish(Path(draft), lambda done, total: self._progress("storing", done, total))
        return report


def _upload(url: str, content: bytes, patience: float) -> None:
    filesystem, path = storage.open_url(url)

    def transfer() -> None:
        if not filesystem.async_impl:  # a real file system, such as SFTP, has folders
            filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        filesystem.pipe_file(path, content)

    storage.retry(transfer, url, patience=patience)
