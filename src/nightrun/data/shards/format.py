"""nightrun's own format of shards: flat files of little-endian token ids, and an index with their checksums.

Each shard ends with a copy of the start of the next, so that reading a sample needs only the shard where it starts.
"""

from array import array
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from nightrun.data.corpus import PreparedSource, Reading, TokenType
from nightrun.data.shards.files import SUM_BYTES, Sums, block_count, block_sums
from nightrun.data.tokenizers.tokenizer import Ids
from nightrun.errors import InputError
from nightrun.files import read_versioned, retry_stale, sync, write_versioned

FORMAT = 1
# Only shards of these kinds have a later format, so that earlier releases go on reading the others.
_FORMATS = {"marked": 2, "paired": 3}
NEWEST_FORMAT = max(_FORMATS.values())
INDEX = "index.json"
SUMS = "blocks.sums"  # the checksums of each shard's blocks; without it, a shard is read whole before its first use
TOKENIZER = "tokenizer"
SHARD_TOKENS = 2**23

DTYPES: dict[TokenType, np.dtype] = {
    "uint16": np.dtype("<u2"),
    "uint32": np.dtype("<u4"),
    "marked": np.dtype("<u4"),
    "paired": np.dtype("<u4"),
}


def token_type(vocab_size: int, reading: Reading = "text") -> TokenType:
    if reading == "text":
        return "uint16" if vocab_size <= 2**16 else "uint32"
    return "paired" if reading == "pairs" else "marked"


def overlap(shard_tokens: int) -> int:
    """Return how many tokens of the next shard each shard repeats."""
    return shard_tokens // 128


def shard_path(directory: str | Path, shard: int) -> str:
    return f"{directory}/{shard:06d}.tokens"


class ShardWriter:
    """Writes a stream of tokens into a folder of shards, and then its index."""

    def __init__(
        self, directory: Path, *, vocab_size: int, end_id: int, shard_tokens: int, reading: Reading = "text"
    ) -> None:
        self.directory = directory
        self._end_id = end_id
        self._shard_tokens = shard_tokens
        self._dtype = token_type(vocab_size, reading)
        self._buffer = np.empty(shard_tokens + overlap(shard_tokens), DTYPES[self._dtype])
        self._filled = 0
        self._tokens = 0
        self._digest = xxhash.xxh3_128(self._dtype.encode())
        self._checksums: list[str] = []

    def append(self, ids: Ids) -> None:
        while len(ids):
            taken = min(len(ids), len(self._buffer) - self._filled)
            self._buffer[self._filled : self._filled + taken] = ids[:taken]
            self._filled += taken
            ids = ids[taken:]
            if self._filled == len(self._buffer):
                self._write_shard()

    def finish(self, documents: int, **notes: Any) -> None:
        """Write the last shard and the index. `notes` become further keys of the index."""
        while self._filled:
            self._write_shard()
        source = PreparedSource(
            directory=str(self.directory),
            digest=self._digest.hexdigest(),
            tokens=self._tokens,
            documents=documents,
            end_id=self._end_id,
            dtype=self._dtype,
            shard_tokens=self._shard_tokens,
        )
        index = {"source": source.model_dump(exclude={"directory"}), "checksums": self._checksums}
        version = _FORMATS.get(source.dtype, FORMAT)
        write_versioned(self.directory / INDEX, version, {**index, "seal": seal(source, self._checksums), **notes})

    def _write_shard(self) -> None:
        content = self._buffer[: self._filled]
        path = Path(shard_path(self.directory, len(self._checksums)))
        path.write_bytes(content.data)
        sync(path)
        self._checksums.append(xxhash.xxh3_64_hexdigest(content.data))
        sums = block_sums(content.data).tobytes()
        with open(self.directory / SUMS, "ab" if self._tokens else "wb") as table:
            slot = SUM_BYTES * block_count(self._buffer.nbytes)
            table.write(_seal_of_sums(sums, self._checksums[-1]) + sums.ljust(slot, b"\0"))
        own, carried = content[: self._shard_tokens], content[self._shard_tokens :]
        self._digest.update(own.data)
        self._tokens += len(own)
        self._filled = len(carried)
        self._buffer[: self._filled] = carried


def _seal_of_sums(sums: bytes, checksum: str) -> bytes:
    return xxhash.xxh3_64_digest(sums + checksum.encode())


def written_sums(source: PreparedSource, shard: int, checksum: str, size: int) -> "Sums | None":
    """Return the checksums of a shard's blocks, if its folder holds them intact. `checksum` is the whole shard's."""
    full_size = (source.shard_tokens + overlap(source.shard_tokens)) * DTYPES[source.dtype].itemsize
    try:
        with open(f"{source.directory}/{SUMS}", "rb") as table:
            table.seek(shard * SUM_BYTES * (1 + block_count(full_size)))
            found, sums = table.read(SUM_BYTES), table.read(SUM_BYTES * block_count(size))
    except OSError:
        return None
    return array("Q", sums) if found == _seal_of_sums(sums, checksum) else None


def seal(source: PreparedSource, checksums: list[str]) -> str:
    """Return a checksum of the index itself, in which one flipped digit would otherwise go unnoticed."""
    return xxhash.xxh3_64_hexdigest((source.model_dump_json(exclude={"directory"}) + "".join(checksums)).encode())


def load_if_intact(directory: Path, *, check_shards: bool = True) -> PreparedSource | None:
    """Read the index and check every shard against it."""
    try:
        index = retry_stale(lambda: read_versioned(directory / INDEX, NEWEST_FORMAT))
        source = PreparedSource(directory=str(directory), **index["source"])
        intact = index["seal"] == seal(source, index["checksums"]) and all(
            xxhash.xxh3_64_hexdigest(retry_stale(Path(shard_path(directory, shard)).read_bytes)) == checksum
            for shard, checksum in enumerate(index["checksums"] if check_shards else ())
        )
    except (OSError, ValueError, KeyError, TypeError, InputError):
        return None
    return source if intact else None
