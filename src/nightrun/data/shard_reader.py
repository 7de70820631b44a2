"""Reads any stretch of a source's tokens, wherever they are."""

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
from nightrun.data.stored import is_streamed, streaming_folder
from nightrun.data.stored_shards import InPlace, StoredShards, Streamed, Tokenised
from nightrun.data.tokenizer import Ids


class ShardReader:
    """One to a process. Its `errands` decide how a read waits for storage."""

    def __init__(self, config: DataConfig | None = None) -> None:
        config = config or DataConfig.model_construct(sources={})
        self.errands = Errands()
        self._folder, self._seq_len = streaming_folder(config.cache_dir), config.seq_len or 0
        self._cache = ShardCache(self._folder / "shards", config.cache_size)
        self._prefetcher = Prefetcher(self._cache)
        self._stored: dict[str, StoredShards] = {}
        self._tokenised: dict[str, Tokenised] = {}
        self._rows: dict[str, Rows] = {}

    def read_into(self, out: Ids, source: PreparedSource, first_token: int) -> None:
        if isinstance(source, StoredSource):
            self.stored(source).read_into(out, first_token)
            return
        if (shards := self._tokenised.get(source.directory)) is None:
            shards = self._tokenised[source.directory] = Tokenised(source, self.errands)
        shards.read_into(out, first_token)

    def stored(self, source: StoredSource) -> StoredShards:
        if (shards := self._stored.get(source.catalog)) is None:
            catalog = self.errands.run(source.directory, lambda _: catalog_of(source, self._folder))
            if is_streamed(source, catalog):
                shards = Streamed(source, catalog, self.errands, self._cache, self._seq_len)
            else:
                notes = self._folder / f"{source.catalog}.sums"
                shards = InPlace(source, catalog, self.errands, notes, source.vocab_size)
            self._stored[source.catalog] = shards
        return shards

    def rows(self, source: PreparedSource, packing: Packing) -> Rows:
        if (rows := self._rows.get(packing.path)) is None:
            settings = packing.model_dump(include={"seq_len", "holdout", "pack", "long_examples"})
            # If its file is lost, it takes a pass over the whole source.
            rows = self._rows[packing.path] = self.errands.run(
                packing.path, lambda _: open_rows(Path(packing.path), source, self.read_into, **settings)
            )
        return rows

    def shard_tokens(self, source: PreparedSource) -> int | NDArray[np.int64]:
        """As `EpochOrder` takes it."""
        if isinstance(source, StoredSource) and (catalog := self.stored(source).catalog).is_mds:
            return catalog.first_tokens
        return source.shard_tokens

    def want(self, shards: Iterable[tuple[StoredSource, int]]) -> None:
        """Get these ready in the background, the first first."""
        self._prefetcher.want([(self.stored(source), shard) for source, shard in shards])
