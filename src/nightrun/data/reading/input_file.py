"""One file to read documents from, wherever it is."""

import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from nightrun import storage
from nightrun.errors import InputError

_REQUEST_BYTES = 2**23
_FORMATS = {
    **dict.fromkeys(("jsonl", "ndjson", "jsonlines", "jl"), "jsonl"),
    **dict.fromkeys(("parquet", "parq", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "arrow"),
    "json": "json",
    "csv": "csv",
    "tsv": "tsv",
    "tab": "tsv",
}
# Editors on Windows add .txt, and pipelines add the number of a part.
_SUFFIX = re.compile(r"\.([a-z]+)(-\d+-of-\d+)?(\.txt)?(\.(gz|gzip|zst|zstd|bz2|xz))?$")


def format_of(location: str) -> str:
    name = (location.partition("?")[0] if location.startswith("http") else location.partition("::")[0]).lower()
    match = _SUFFIX.search(name.rpartition("/")[2])
    return _FORMATS.get(match[1], "text") if match else "text"


@dataclass(frozen=True)
class InputFile:
    location: str
    """A path or an fsspec URL."""
    size: int
    stamp: str
    """Changes when the content does."""
    format: str
    """With the bytes, it decides the documents: `text`, `jsonl`, `json`, `csv`, `tsv`, `parquet`, `arrow` or `mds`."""
    named: bool
    """Given directly, not found in a folder or by a glob."""
    encoding: str | None = None
    """Of its text, if the user has named one."""
    on_title: Callable[[str], None] | None = field(default=None, compare=False)
    """Is given the place and the text of each row of a table that is passed over as a title or a repeated header."""

    def open(self) -> io.BufferedReader:
        """The bytes as they are stored."""
        if storage.is_url(self.location):
            return io.BufferedReader(_Ranges(self), min(_REQUEST_BYTES, self.size + 1))
        return open(self.location, "rb")


@contextmanager
def reading(file: InputFile) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"Cannot read {file.location}: {cause}. Check the path and its permissions.") from error


class _Ranges(io.RawIOBase):
    """Each read is a request of its own, so an outage costs one block and not the file."""

    def __init__(self, file: InputFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        location, size = self._file.location, self._file.size
        start, end = self._position, min(self._position + len(buffer), size)
        if start >= end:
            return 0
        content = storage.retry(
            lambda: storage.read_once(location, start, end), location, patience=storage.RUN_PATIENCE
        )
        if len(content) == size:  # a plain web server ignores the range
            content = content[start:end]
        if len(content) != end - start:
            raise InputError(f"{location} changed while it was being read. Start again once it is complete.")
        buffer[: len(content)], self._position = content, end
        return len(content)
