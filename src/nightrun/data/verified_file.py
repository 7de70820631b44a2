"""Reads from a shard's file that are checked block by block, so that no damage goes unseen, whenever it comes."""

import os
from array import array
from collections.abc import Iterator
from typing import Any, TypeAlias

from xxhash import xxh3_64_intdigest

from nightrun.data.shard_files import Damaged

BLOCK_BYTES = 2**13  # about a sample, as a read checks every block that it touches
SUM_BYTES = 8
_CHUNK_BYTES = 2**20

Sums: TypeAlias = "array[int]"  # the checksum of each block


def block_sums(content: Any) -> Sums:
    octets = memoryview(content).cast("B")
    starts = range(0, len(octets), BLOCK_BYTES)
    return array("Q", [xxh3_64_intdigest(octets[start : start + BLOCK_BYTES]) for start in starts])


def block_count(size: int) -> int:
    return -(-size // BLOCK_BYTES)


class VerifiedFile:
    """The first `size` bytes of a file, which stays open as long as this object lives.

    The file is never mapped: mapped bytes can change after their check, and a file that shrinks would raise SIGBUS.
    """

    def __init__(self, path: str, size: int, sums: "Sums | None" = None) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        self.size, self.sums = size, sums or array("Q")

    def __del__(self) -> None:
        if hasattr(self, "descriptor"):
            os.close(self.descriptor)

    def learn_sums(self) -> Iterator[bytes]:
        """Yields the very bytes that `sums` are taken of, for the caller to check against the whole file's checksum."""
        self.sums = array("Q")
        for start in range(0, self.size, _CHUNK_BYTES):
            chunk = self._unverified(start, min(_CHUNK_BYTES, self.size - start))
            self.sums += block_sums(chunk)
            yield chunk

    def read(self, place: int, count: int) -> memoryview:
        """Raises `Damaged` unless every byte is as it was when the sums were taken."""
        block, skipped = divmod(place, BLOCK_BYTES)
        start, sums = place - skipped, self.sums
        end = min(self.size, -(-(place + count) // BLOCK_BYTES) * BLOCK_BYTES)
        if place + count > end:
            raise Damaged("it is cut short")
        content = memoryview(self._unverified(start, end - start))
        for at in range(0, end - start, BLOCK_BYTES):
            if xxh3_64_intdigest(content[at : at + BLOCK_BYTES]) != sums[block]:
                raise Damaged(f"the block at byte {start + at:,} does not match its checksum")
            block += 1
        return content[skipped : skipped + count]

    def _unverified(self, place: int, count: int) -> bytes:
        content = os.pread(self.descriptor, count, place)
        while len(content) < count:  # one call gives 2 GB at most
            if not (more := os.pread(self.descriptor, count - len(content), place + len(content))):
                raise Damaged("it is cut short")
            content += more
        return content
