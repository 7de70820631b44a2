"""The files of a source, and whether they are still as they were."""

import os
from collections.abc import Sequence
from pathlib import Path

from nightrun.config.data import SourceConfig
from nightrun.data.preparing.recipe import digest_of
from nightrun.data.reading import InputFile, find_inputs, reading
from nightrun.errors import InputError
from nightrun.storage import is_url


class Inputs:
    def __init__(self, source: SourceConfig, *, outside: Sequence[Path | str]) -> None:
        """Leaves out what lies `outside`: the files, folders or URLs where the output goes."""
        self.paths = paths = source.paths
        self._encoding = source.encoding
        self._outside = tuple(_place(str(each)).rstrip("/") + "/" for each in outside)
        self.files, self.fingerprints = self._find()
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

    def _find(self) -> tuple[list[InputFile], list[str]]:
        files, fingerprints = [], []
        for file in find_inputs(self.paths, self._encoding):
            place = _place(file.location)
            if not f"{place}/".startswith(self._outside):
                with reading(file):  # tools restore a file's modification time, but cannot set this one
                    changed = None if is_url(place) else os.stat(place).st_ctime_ns
                files.append(file)
                fingerprints.append(digest_of(place, file.format, file.size, file.stamp, changed))
            elif file.named:
                raise InputError(f"{file.location} lies where the output goes. Keep them apart.")
        return files, fingerprints


def _place(location: str) -> str:
    return location if is_url(location) else os.path.realpath(location)
