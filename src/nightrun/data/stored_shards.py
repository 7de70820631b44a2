"""The tokens of a stored source: read in place if its shards are local and plain, else through the cache."""

import os
import weakref
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from nightrun import storage
from nightrun.data import mds
from nightrun.data.catalog import Catalog
from nightrun.data.corpus import StoredSource
from nightrun.data.errands import Errand, Errands
from nightrun.data.shard_cache import BLOCK_BYTES, CHECKSUM_BYTES, ShardCache
from nightrun.data.shard_edges import Edges, table_bytes
from nightrun.data.shard_files import Damaged, Download, check, unusable
from nightrun.data.shards import DTYPES
from nightrun.data.stored import cached_sizes, is_streamed
from nightrun.data.tokenizer import Ids
from nightrun.errors import InputError

CHECKED_FIRST_BYTES = 2**28  # a larger local source is checked in the background, so that a run starts at once
MAX_OPEN_SHARDS = 16  # of each source; a process may have only 1,024 descriptors
MAX_LAYOUTS = 1024  # two windows of the shuffle


class StoredShards(ABC):
    def __init__(self, source: StoredSource, catalog: Catalog, errands: Errands) -> None:
        self.catalog = catalog
        self._source, self._errands, self._dtype = source, errands, DTYPES[source.dtype]
        self._first_tokens = catalog.first_tokens.data
        self._sizes = cached_sizes(source, catalog).data
        self._checked: set[int] = set()  # by this process

    def shard_of(self, token: int) -> int:
        return bisect_right(self._first_tokens, token) - 1

    def read_into(self, out: Ids, first_token: int) -> None:
        firsts, shard = self._first_tokens, self.shard_of(first_token)
        offset = first_token - firsts[shard]
        while offset + len(out) > self._sizes[shard] // self._dtype.itemsize:  # a prepared shard overlaps the next
            if taken := firsts[shard + 1] - firsts[shard] - offset:
                self._read(out[:taken], shard, offset)
            out, shard, offset = out[taken:], shard + 1, 0
        self._read(out, shard, offset)

    @abstractmethod
    def _read(self, out: Ids, shard: int, offset: int) -> None: ...

    @abstractmethod
    def get_ready(self, shard: int) -> bool:
        """One try, in the background, to spare a later read its wait. False means: try again later."""

    def cache_files(self, shard: int) -> list[tuple[str, int]]:
        """The names and sizes of what reading this shard keeps in the cache."""
        return []

    def _location(self, shard: int) -> str:
        return storage.join(self._source.directory, self.catalog.rows["name"][shard].decode())

    def _check_count(self, shard: int, tokens: int) -> None:
        if tokens != (expected := self._first_tokens[shard + 1] - self._first_tokens[shard]):
            raise Damaged(f"it holds {tokens:,} tokens, and its size in index.json says {expected:,}")


class InPlace(StoredShards):
    def __init__(self, source: StoredSource, catalog: Catalog, errands: Errands) -> None:
        super().__init__(source, catalog, errands)
        self._checks_first = catalog.rows["size"].sum() <= CHECKED_FIRST_BYTES
        self._layouts: dict[int, tuple[str, mds.Layout | None]] = {}
        self._damage: InputError | None = None  # found in the background
        self._kept_open: dict[int, int] = {}  # descriptors, the oldest first
        weakref.finalize(self, _close_all, self._kept_open)

    def _read(self, out: Ids, shard: int, offset: int) -> None:
        if shard not in self._layouts or self._damage:
            self._open(shard)
        path, layout = self._layouts[shard]
        try:
            kept = self._kept_open.get(shard)
            descriptor = os.open(path, os.O_RDONLY) if kept is None else kept
            try:
                if layout is None:
                    out[:] = read_tokens(descriptor, len(out), offset * self._dtype.itemsize, self._dtype)
                    return
                ids = layout.read(descriptor, offset, len(out))
            finally:
                if kept is None:
                    self._keep_or_close(shard, descriptor)
        except (OSError, Damaged) as error:
            raise unusable(path, error) from error
        if np.maximum.reduce(ids) >= min(self._source.vocab_size, layout.id_limit):
            signed = ids.view(layout.dtype)
            mds.check_ids(int(signed.min()), int(signed.max()), self._source.vocab_size, path)
        out[:] = ids

    def _keep_or_close(self, shard: int, descriptor: int) -> None:
        self._kept_open[shard] = descriptor
        if len(self._kept_open) > MAX_OPEN_SHARDS:
            os.close(self._kept_open.pop(next(iter(self._kept_open))))

    def _open(self, shard: int) -> None:
        if self._damage:
            raise self._damage
        path = self._location(shard)
        if len(self._layouts) >= MAX_LAYOUTS:
            del self._layouts[next(iter(self._layouts))]
        self._layouts[shard] = path, self._errands.run(path, lambda _: self._inspect(shard))

    def _inspect(self, shard: int) -> mds.Layout | None:
        if self._checks_first:
            self._check(shard)
        with self._opened(shard) as file:
            size = os.fstat(file.fileno()).st_size
            check(self.catalog.file(shard)._replace(algorithm=""), size, ())
            if not self.catalog.is_mds:
                return None
            layout = mds.layout_of(file, size, self.catalog.column(shard))
            self._check_count(shard, layout.tokens)
            return layout

    def get_ready(self, shard: int) -> bool:
        try:
            self._check(shard)
        except InputError as error:
            self._damage = error
        return True

    def _check(self, shard: int) -> None:
        if shard not in self._checked:
            with self._opened(shard) as file:
                blocks = iter(partial(file.read, BLOCK_BYTES), b"")
                check(self.catalog.file(shard), os.fstat(file.fileno()).st_size, blocks)
            self._checked.add(shard)

    @contextmanager
    def _opened(self, shard: int) -> Iterator[BinaryIO]:
        try:
            with open(self._location(shard), "rb") as file:
                yield file
        except (OSError, Damaged) as error:
            raise unusable(self._location(shard), error) from error


class Streamed(StoredShards):
    """The cache holds bare tokens, whatever the shard's format and compression."""

    def __init__(
        self, source: StoredSource, catalog: Catalog, errands: Errands, cache: ShardCache, seq_len: int
    ) -> None:
        super().__init__(source, catalog, errands)
        self._cache, self._prefix = cache, f"{source.catalog}-{source.vocab_size}"
        self._downloads: dict[int, Download] = {}  # that have not yet succeeded
        shards = len(catalog.rows)
        worth_it = catalog.is_mds and seq_len and table_bytes(shards, seq_len, self._dtype) <= cache.size // 4
        self._edges = Edges(cache, self._prefix, shards, seq_len, self._dtype) if worth_it else None

    def _name(self, shard: int) -> str:
        return f"{self._prefix}-{shard}.tokens"

    def cache_files(self, shard: int) -> list[tuple[str, int]]:
        own = (self._name(shard), self._sizes[shard] + CHECKSUM_BYTES)
        return [(self._edges.name, self._edges.size), own] if self._edges else [own]

    def _read(self, out: Ids, shard: int, offset: int) -> None:
        place = offset * self._dtype.itemsize
        if shard in self._checked:
            # Opened for each read: a file that stayed open would keep its room after it was evicted.
            with suppress(OSError, Damaged), open(self._cache.path(self._name(shard)), "rb", buffering=0) as cached:
                out[:] = read_tokens(cached.fileno(), len(out), place, self._dtype)
                with suppress(OSError):
                    os.utime(cached.fileno())
                return
        if self._edges and self._edges.read_into(out, shard, offset, self._sizes[shard] // self._dtype.itemsize):
            return
        with self._errands.run(self._location(shard), partial(self._insist, shard)) as file:
            out[:] = read_tokens(file.fileno(), len(out), place, self._dtype)

    def _insist(self, shard: int, errand: Errand) -> BinaryIO:
        attempt = partial(errand.attempt, partial(self._get, shard, urgent=True))
        file = Download(self._source.directory, self.catalog.file(shard)).insist(attempt, errand.patience)
        assert file is not None
        return file

    def get_ready(self, shard: int) -> bool:
        if shard in self._checked and os.path.exists(self._cache.path(self._name(shard))):
            return True
        if file := self._get(shard, urgent=False):
            file.close()
        return file is not None

    def _get(self, shard: int, *, urgent: bool) -> BinaryIO | None:
        if file := self._cache.get(self._name(shard), self._sizes[shard], partial(self._fetch, shard), urgent=urgent):
            self._checked.add(shard)
        return file

    def _fetch(self, shard: int) -> Any:
        download = self._downloads.setdefault(shard, Download(self._source.directory, self.catalog.file(shard)))
        content: Any = download.attempt()
        if self.catalog.is_mds:
            ids, _ = mds.tokens_of(content, self.catalog.column(shard))
            self._check_count(shard, len(ids))
            mds.check_ids(int(ids.min(initial=0)), int(ids.max(initial=0)), self._source.vocab_size, download.location)
            ids = ids.astype(self._dtype)
            if self._edges:
                self._edges.keep(shard, ids)
            content = ids.data
        self._downloads.pop(shard, None)
        return content


def open_shards(
    source: StoredSource, catalog: Catalog, errands: Errands, cache: ShardCache, seq_len: int
) -> StoredShards:
    if is_streamed(source, catalog):
        return Streamed(source, catalog, errands, cache, seq_len)
    return InPlace(source, catalog, errands)


def _close_all(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)


def read_tokens(descriptor: int, count: int, place: int, dtype: np.dtype) -> Ids:
    content = os.pread(descriptor, count * dtype.itemsize, place)
    if len(content) != count * dtype.itemsize:
        raise Damaged("it is cut short")
    return np.frombuffer(content, dtype)
