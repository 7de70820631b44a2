"""The scores that a run's starting model gives the samples of one source.

They follow from the run's inputs and its numerics fingerprint, so the file is only a cache: no bucket holds it, and a
run that lacks it computes it again.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from nightrun.files import read_bytes, write_atomically

_HEAD = 3  # words: the checksum, the fingerprint and the number of batches


class ReferenceTable:
    """The scores of a source's first `batches` batches. The others are NaN."""

    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self.words = np.zeros(_HEAD + size, np.int64)
        """The whole table as it is stored and sent."""
        self._stored: int | None = None  # the checksum of the file, as far as this process knows
        self.clear(0)

    @property
    def scores(self) -> NDArray[np.float64]:
        return self.words[_HEAD:].view(np.float64)

    @property
    def checksum(self) -> int:
        return int(self.words[0])

    @property
    def batches(self) -> int:
        return int(self.words[2])

    def holds(self, fingerprint: int) -> bool:
        """Whether the table is undamaged, and was computed under this fingerprint."""
        return bool(self.words[1] == fingerprint) and self.checksum == _checksum(self.words)

    def clear(self, fingerprint: int) -> None:
        self.words[1:_HEAD] = fingerprint, 0
        self.scores[:] = np.nan
        self.words[0] = _checksum(self.words)

    def add(self, batches: int, places: NDArray[np.int64], scores: NDArray[np.float64]) -> None:
        self.scores[places] = scores
        self.words[2] += batches
        self.words[0] = _checksum(self.words)

    def load(self, fingerprint: int | None = None) -> None:
        """Take the file's scores if it is whole, has more of them, and has this fingerprint if one is given."""
        with suppress(OSError, ValueError):
            words = np.frombuffer(read_bytes(self._path), "<i8")
            is_whole = len(words) == len(self.words) and words[0] == _checksum(words)
            if is_whole and fingerprint in (None, words[1]) and words[2] > self.batches:
                self.words[:], self._stored = words, int(words[0])

    def save(self) -> None:
        """Write the file, unless it is known to hold these scores."""
        if not self.batches or self._stored == self.checksum:
            return
        with suppress(OSError):  # it only saves time
            self._path.parent.mkdir(exist_ok=True)
            write_atomically(self._path, self.words.astype("<i8").tobytes(), durable=False)
            self._stored = self.checksum


def _checksum(words: NDArray[np.int64]) -> int:
    return xxhash.xxh3_64_intdigest(words[1:].tobytes()) >> 1
