"""Reads any stretch of a source's tokens, wherever they are."""

import mmap
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nightrun.config.data import DataConfig
from nightrun.data.catalog import catalog_of
from nightrun.data.chat.rows import Rows, open_rows
from nightrun.data.corpus import Packing, PreparedSource, StoredSource
from nightrun.data.errands import Errands
from nightrun.data.prefetch import Prefetcher
from nightrun.data.shard_cache import ShardCache
from nightrun.data.shards import DTYPES, overlap, shard_path
from nightrun.data.stored import streaming_folder
from nightrun.data.stored_shards import StoredShards, open_shards
from nightrun.data.tokenizer import Ids
from nightrun.errors import RunFailed

MAX_MAPPED_SHARDS = 8  # each holds a file descriptor, and its pages count as the process's memory


class ShardReader:
    """One to a process. Its `errands` decide how a read waits for storage."""

    def __init__(self, config: DataConfig | None = None) -> None:
        config = config or DataConfig.model_construct(sources={})
        self.errands = Errands()
        self._folder, self._seq_len = streaming_folder(config.cache_dir), config.seq_len or 0
        self._cache = ShardCache(self._folder / "shards", config.cache_size)
        self._prefetcher = Prefetcher(self._cache)
        self._stored: dict[str, StoredShards] = {}
        self._tokenised = _Tokenised()
        self._rows: dict[str, Rows] = {}

    def read_into(self, out: Ids, source: PreparedSource, first_token: int) -> None:
        if isinstance(source, StoredSource):
            self.stored(source).read_into(out, first_token)
        else:
            self._tokenised.read_into(out, source, first_token)

    def stored(self, source: StoredSource) -> StoredShards:
        if (shards := self._stored.get(source.catalog)) is None:
            catalog = self.errands.run(source.directory, lambda _: catalog_of(source, self._folder))
            shards = open_shards(source, catalog, self.errands, self._cache, self._seq_len)
            self._stored[source.catalog] = shards
        return shards

    def rows(self, source: PreparedSource, packing: Packing) -> Rows:
        if (rows := self._rows.get(packing.path)) is None:
            settings = packing.model_dump(include={"seq_len", "holdout", "pack", "long_examples"})
            rows = self._rows[packing.path] = open_rows(Path(packing.path), source, self.read_into, **settings)
        return rows

    def shard_tokens(self, source: PreparedSource) -> int | NDArray[np.int64]:
        """As `EpochOrder` takes it."""
        if isinstance(source, StoredSource) and (catalog := self.stored(source).catalog).is_mds:
            return catalog.first_tokens
        return source.shard_tokens

    def want(self, shards: Iterable[tuple[StoredSource, int]]) -> None:
        """Get these ready in the background, the first first."""
        self._prefetcher.want([(self.stored(source), shard) for source, shard in shards])


class _Tokenised:
    """Shards made from raw files. It maps the first that it meets, and reads the others by position.

    A shuffled read of a large corpus seldom returns to a recent shard, so evicting maps would cost more than it saves.
    """

    def __init__(self) -> None:
        self._mapped: dict[tuple[str, int], Ids] = {}

    def read_into(self, out: Ids, source: PreparedSource, first_token: int) -> None:
        shard, offset = divmod(first_token, source.shard_tokens)
        stored = min(source.shard_tokens + overlap(source.shard_tokens), source.tokens - shard * source.shard_tokens)
        while len(out) > stored - offset:  # only sequences longer than the overlap
            taken = source.shard_tokens - offset
            out[:taken] = self._read(source, shard, stored, offset, taken)
            out, shard, offset = out[taken:], shard + 1, 0
            stored = min(stored, source.tokens - shard * source.shard_tokens)
        out[:] = self._read(source, shard, stored, offset, len(out))

    def _read(self, source: PreparedSource, shard: int, stored: int, offset: int, count: int) -> Ids:
        tokens = self._mapped.get((source.directory, shard))
        if tokens is not None:
            return tokens[offset : offset + count]
        path, dtype = shard_path(source.directory, shard), DTYPES[source.dtype]
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                if os.fstat(descriptor).st_size != stored * dtype.itemsize:
                    raise OSError("it has the wrong size")
                if len(self._mapped) >= MAX_MAPPED_SHARDS:
                    return np.frombuffer(os.pread(descriptor, count * dtype.itemsize, offset * dtype.itemsize), dtype)
                tokens = np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ), dtype)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise RunFailed(
                f"Cannot read the token shard {path}: {error.strerror or error}. Start the run again to rebuild it."
            ) from error
        self._mapped[source.directory, shard] = tokens
        return tokens[offset : offset + count]
