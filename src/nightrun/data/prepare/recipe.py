"""Everything that decides a source's tokens: its files, their content, and the settings that they are read with."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import xxhash

from nightrun.config.data import SourceConfig
from nightrun.data.cache.files import digest_of, remembered
from nightrun.data.cache.tokens import ALWAYS_READ_BYTES
from nightrun.data.chat.encoding import ChatEncoder
from nightrun.data.cleaning.rules import Cleaner
from nightrun.data.corpus import Reading
from nightrun.data.readers.discovery import find_source
from nightrun.data.readers.input_file import InputFile, reading
from nightrun.data.tokenizers.chat_template import well_formed
from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.errors import InputError
from nightrun.storage import is_url

VERSION = 5  # raise it whenever the same files would give other tokens, or other spill files
CHAT_VERSION = 2  # raise this one instead if only chat data changes
BATCH_CHARACTERS = 2**19


@dataclass(frozen=True)
class Recipe:
    """The settings that turn a source's files into tokens."""

    tokenizer: Tokenizer
    field: str | None
    encoding: str | None
    skip_bad_records: bool
    cleaner: Cleaner
    batch_characters: int
    reading: Reading

    @classmethod
    def of(cls, source: SourceConfig, tokenizer: Tokenizer, reading: Reading) -> "Recipe":
        if reading != "text":
            tokenizer = tokenizer.with_chat_template()
            ChatEncoder(tokenizer)  # a useless template is refused before any work
        cleaner = Cleaner(source.clean)
        return cls(
            tokenizer, source.field, source.encoding, source.skip_bad_records, cleaner, BATCH_CHARACTERS, reading
        )

    @property
    def chat(self) -> bool:
        """Whether the records go through the chat template, as preference pairs do too."""
        return self.reading != "text"

    @property
    def digest(self) -> str:
        """A hash of the settings. It omits `skip_bad_records`, so that work is kept when skipping is turned on."""
        usual = (
            VERSION,
            self.tokenizer.digest,
            self.field,
            self.encoding,
            self.cleaner.settings,
            self.batch_characters,
        )
        own = (CHAT_VERSION, self.tokenizer.chat_digest) if self.chat else self.tokenizer.start_ids
        return digest_of(*usual, *own, *(["pairs"] if self.reading == "pairs" else []))


class Inputs:
    """The files of a source, with fingerprints that show whether they change while they are read."""

    def __init__(self, source: SourceConfig, *, outside: Sequence[Path | str], held_out: bool = False) -> None:
        """Find the files, without those in `outside`: the files, folders or URLs where the output goes.

        A dataset's folder gives its train split, or with `held_out` its validation split.
        """
        self.paths = paths = source.paths
        self._encoding, self._held_out = source.encoding, held_out
        self._outside = tuple(_place(str(each)).rstrip("/") + "/" for each in outside)
        self.files, self.fingerprints, self.left_out = self._find()
        if not self.files:
            raise InputError(f"All of {', '.join(paths)} lies in {outside[0]}, where the output goes. Keep them apart.")
        self.size = sum(file.size for file in self.files)

    def check_field(self, field: str | None, option: str) -> None:
        if field is not None and all(file.format == "text" for file in self.files):
            raise InputError(
                f"{option} is set, but the source has no JSONL file, table or other file of records. "
                f"Remove it, or give the files names that tell their format, such as .jsonl or .csv."
            )

    def check_unchanged(self) -> None:
        now = set(self._find()[1])
        for file, fingerprint in zip(self.files, self.fingerprints, strict=True):
            if fingerprint not in now:
                raise InputError(f"{file.location} changed while it was being read. Start again once it is complete.")

    def _find(self) -> tuple[list[InputFile], list[str], list[str]]:
        found = find_source(self.paths, self._encoding, held_out=self._held_out, keep=self._is_outside_output)
        return found.files, [*map(_fingerprint, found.files)], [*map(well_formed, found.left_out)]

    def _is_outside_output(self, file: InputFile) -> bool:
        apart = not f"{_place(file.location)}/".startswith(self._outside)
        if file.named and not apart:
            raise InputError(f"{file.location} lies where the output goes. Keep them apart.")
        return apart


def _fingerprint(file: InputFile) -> str:
    place = _place(file.location)
    with reading(file):  # tools restore a file's modification time, but cannot set this one
        changed = None if is_url(place) else os.stat(place).st_ctime_ns
    return digest_of(place, file.format, file.size, file.stamp, changed)


def _place(location: str) -> str:
    return location if is_url(location) else os.path.realpath(location)


def content_hash(inputs: Inputs, cache: Path) -> str:
    """Hash the files' content and formats, so that the cache finds them again wherever they have moved."""

    def compute() -> str:
        return digest_of(*map(_identity, inputs.files, inputs.fingerprints))

    if inputs.size <= ALWAYS_READ_BYTES:
        return compute()
    return remembered(cache / f"{digest_of(inputs.fingerprints)}.content", compute)


def _identity(file: InputFile, fingerprint: str) -> str:
    if not os.path.isfile(file.location):  # hashing a remote file would download it twice
        return fingerprint
    content = xxhash.xxh3_128(file.format.encode())
    with reading(file), open(file.location, "rb") as raw:
        for block in iter(partial(raw.read, 2**20), b""):
            content.update(block)
    return content.hexdigest()
