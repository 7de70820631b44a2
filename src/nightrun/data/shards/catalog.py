"""Turns a stored source's index.json into a compact table of its shards, which is cached and loads at once."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from nightrun import storage
from nightrun.data.cache.files import read_checked, write_checked
from nightrun.data.corpus import MARKED_TYPES, PreparedSource, StoredSource
from nightrun.data.mds.columns import roles_in
from nightrun.data.mds.format import (
    MdsColumn,
    MdsShard,
    Numbers,
    column_sets,
    holds_tokens,
    is_mds_index,
    lengths_by_size,
    list_mds_shards,
    offsets_end,
    sample_offsets,
    shard_token_ids,
    token_spans,
)
from nightrun.data.shards.files import Damaged, Download, IndexFile, ShardFile, read_index, read_verified
from nightrun.data.shards.format import DTYPES, INDEX, NEWEST_FORMAT, overlap, seal, shard_path
from nightrun.errors import InputError
from nightrun.files import retry_stale

CATALOG_FORMAT = 2
_COUNTING_THREADS = 8


@dataclass(frozen=True)
class Catalog:
    """The name, size, checksum and token count of each shard of a source."""

    facts: dict[str, Any]  # totals and settings of the whole source
    kinds: list[Any]  # each different (hash algorithm, compression, MDS column)
    rows: NDArray[Any]  # one for each shard

    @property
    def is_mds(self) -> bool:
        return self.kinds[0][2] is not None

    @property
    def is_chat(self) -> bool:
        return self.facts.get("dtype") in MARKED_TYPES

    @property
    def is_paired(self) -> bool:
        return self.facts.get("dtype") == "paired"

    @cached_property
    def first_tokens(self) -> NDArray[np.int64]:
        """Where each shard starts in the source, and where the last ends."""
        return np.concatenate(([0], np.cumsum(self.rows["tokens"])))

    def file(self, shard: int) -> ShardFile:
        name, checksum, size, plain_size, _, kind = self.rows[shard].item()
        algorithm, compression, _ = self.kinds[kind]
        return ShardFile(name.decode(), size, algorithm, checksum.decode(), compression, plain_size)

    def column(self, shard: int) -> MdsColumn:
        encoding, place, sizes = self.kinds[self.rows["kind"][shard]][2]
        return MdsColumn(encoding, place, tuple(sizes))


def catalog_name(location: str, index: IndexFile, field: str | None) -> str:
    """Hash an index with its location and date, because an index without hashes may be the same for other tokens."""
    path = storage.join(location, INDEX)
    if storage.is_url(location):
        filesystem, inner = storage.open_url(path)
        details = storage.retry(lambda: filesystem.info(inner), path)
        date = [str(details.get(key)) for key in ("LastModified", "last_modified", "updated", "mtime")]
    else:
        date = [str(retry_stale(Path(path).stat).st_mtime_ns)]
    return xxhash.xxh3_128_hexdigest(json.dumps([CATALOG_FORMAT, location, field, date]).encode() + index.content)


def open_catalog(location: str, index: IndexFile, field: str | None, folder: Path, name: str) -> Catalog | None:
    """Load or build a folder's catalog. Return None if it holds no tokens, or has labels or masks beside them."""
    path = folder / f"{name}.catalog"
    if catalog := _load(path):
        return catalog
    parsed = index.parse()
    if is_mds_index(parsed):
        labelled = field is None and any(roles_in(location, each) for each in column_sets(location, parsed))
        if labelled or not holds_tokens(location, parsed, field):
            return None
        listed = list_mds_shards(location, parsed, field)
        del parsed
        catalog = _of_mds(location, listed, xxhash.xxh3_128_hexdigest(index.content))
    elif isinstance(parsed, dict) and {"format", "source", "checksums"} <= parsed.keys():
        catalog = _of_prepared(location, parsed)
    else:
        return None
    with suppress(OSError):  # it only saves time
        _save(catalog, path)
    return catalog


def catalog_of(source: StoredSource, folder: Path) -> Catalog:
    """Return the catalog of a prepared source. On a machine that has not seen the source, build it again."""
    if catalog := _load(folder / f"{source.catalog}.catalog"):
        return catalog
    index = read_index(source.directory)
    catalog = open_catalog(source.directory, index, source.field, folder, source.catalog) if index else None
    if catalog is None or catalog.facts["digest"] != source.digest:
        raise InputError(f"{source.directory} has changed since the run started. Put back what it held.")
    return catalog


def catalog_of_tokenised(source: PreparedSource) -> Catalog:
    """Return the catalog of a token cache entry. Raise `Damaged` or `OSError` unless it holds these tokens."""
    try:
        catalog = _of_prepared(source.directory, json.loads(Path(source.directory, INDEX).read_bytes()))
    except (InputError, ValueError, KeyError, TypeError) as error:
        raise Damaged("it cannot be read as an index") from error
    if catalog.facts["digest"] != source.digest:
        raise Damaged("it is the index of other tokens")
    return catalog


def _of_prepared(location: str, index: dict[str, Any]) -> Catalog:
    where = storage.join(location, INDEX)
    if isinstance(index["format"], int) and index["format"] > NEWEST_FORMAT:
        raise InputError(
            f"{where} has format {index['format']}, and this nightrun reads up to {NEWEST_FORMAT}. Upgrade nightrun."
        )
    try:
        source, checksums = PreparedSource(directory=location, **index["source"]), index["checksums"]
        if index["seal"] != seal(source, checksums):
            raise ValueError("its seal does not match")
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{where} is damaged. Copy it there again, or prepare the folder again.") from error
    left = source.tokens - np.arange(len(checksums), dtype=np.int64) * source.shard_tokens
    stored = np.minimum(left, source.shard_tokens + overlap(source.shard_tokens))
    sizes = stored * DTYPES[source.dtype].itemsize
    names = [shard_path("", shard)[1:] for shard in range(len(checksums))]
    facts = index["source"] | {"tokenizer": index.get("tokenizer")}
    if source.is_chat:
        facts["chat_template"] = index.get("chat_template")
    rows = _rows(names, checksums, sizes, sizes, np.minimum(left, source.shard_tokens), 0)
    return Catalog(facts, [["xxh3_64", "", None]], rows)


def _of_mds(location: str, listed: list[MdsShard], index_digest: str) -> Catalog:
    """Build the catalog of an MDS folder. Its first shard is read, to learn the size of a sample and the ids' range."""

    def inspect(content: bytes) -> tuple[NDArray[Any], Numbers, Numbers]:
        return *shard_token_ids(content, listed[0].column), np.diff(sample_offsets(content, len(content)))

    ids, lengths, sizes = read_verified(location, listed[0].file, inspect)
    even = np.ptp(lengths) == 0 and np.ptp(sizes) == 0
    pattern = (listed[0].column, int(sizes[0]), int(lengths[0])) if even else None
    counts = [len(ids), *(_tokens_by_index(shard, pattern) for shard in listed[1:])]
    if unknown := [number for number, count in enumerate(counts) if count is None]:
        by_size = lengths_by_size(sizes, listed[0].column)
        counter = partial(_count, location, sizes_tell=by_size is not None and np.array_equal(by_size, lengths))
        pool = ThreadPoolExecutor(_COUNTING_THREADS)
        try:
            for number, count in zip(unknown, pool.map(counter, [listed[n] for n in unknown]), strict=True):
                counts[number] = count
        finally:
            pool.shutdown(cancel_futures=True)
    kinds: dict[tuple[Any, ...], int] = {}
    numbers = [
        kinds.setdefault((each.file.algorithm, each.file.compression, each.column), len(kinds)) for each in listed
    ]
    names, file_sizes, _, checksums, _, plain_sizes = zip(*(shard.file for shard in listed), strict=True)
    rows = _rows(names, checksums, file_sizes, plain_sizes, counts, numbers)
    digest = xxhash.xxh3_128(index_digest.encode())
    digest.update(ids.data)
    facts = {
        "digest": digest.hexdigest(),
        "tokens": int(rows["tokens"].sum()),
        "documents": sum(shard.samples for shard in listed),
        "shard_tokens": int(rows["tokens"].max()),
        "id_range": [int(ids.min(initial=0)), int(ids.max(initial=0))],
    }
    return Catalog(facts, list(kinds), rows)


def _tokens_by_index(shard: MdsShard, pattern: tuple[MdsColumn, int, int] | None) -> int | None:
    """Infer a shard's token count from the index alone, if possible. The count is checked at the shard's first use."""
    column = shard.column
    if pattern and (column, shard.sample_bytes) == (pattern[0], shard.samples * pattern[1]):
        return shard.samples * pattern[2]
    if column.encoding == "bytes" and column.varies_alone:
        return (shard.sample_bytes - shard.samples * sum(size or 4 for size in column.sizes)) // 8
    return None


def _count(location: str, shard: MdsShard, *, sizes_tell: bool) -> int:
    """Count a shard's tokens from its table of offsets if that is enough, and otherwise from all of it."""
    file = shard.file
    if sizes_tell and not file.compression and shard.column.varies_alone:
        download = Download(location, file)

        def by_offsets() -> Numbers | None:
            head = storage.read_once(download.location, 0, offsets_end(shard.samples))
            with suppress(Damaged):
                return lengths_by_size(np.diff(sample_offsets(head, file.size)), shard.column)
            return None

        if (lengths := download.with_retries(by_offsets)) is not None:
            return int(lengths.sum())
    return int(read_verified(location, file, lambda content: token_spans(content, shard.column)).lengths.sum())


def _rows(names: Sequence[str], checksums: Sequence[str], *numbers: Any) -> NDArray[Any]:
    texts = [np.array([name.encode() for name in names]), np.array(checksums, "S")]
    rows = np.empty(len(names), _row_type(texts[0].itemsize, max(1, texts[1].itemsize)))
    for key, values in zip(rows.dtype.names or (), [*texts, *numbers], strict=True):
        rows[key] = values
    return rows


def _row_type(name_width: int, checksum_width: int) -> np.dtype:
    numbers = [(key, "<i8") for key in ("size", "plain_size", "tokens", "kind")]
    return np.dtype([("name", f"S{name_width}"), ("checksum", f"S{checksum_width}"), *numbers])


def _save(catalog: Catalog, path: Path) -> None:
    """Write a catalog as a line of JSON followed by the rows."""
    widths = [catalog.rows.dtype[key].itemsize for key in ("name", "checksum")]
    write_checked(path, json.dumps([catalog.facts, catalog.kinds, widths]).encode() + b"\n" + catalog.rows.tobytes())


def _load(path: Path) -> Catalog | None:
    if (content := read_checked(path)) is None:
        return None
    end = content.index(b"\n")
    facts, kinds, widths = json.loads(content[:end])
    return Catalog(facts, kinds, np.frombuffer(content, _row_type(*widths), offset=end + 1))
