"""Estimates the size of sources from their first part, so that `nightrun init` can write a config that fits."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from nightrun import storage
from nightrun.config.data import SourceConfig
from nightrun.data.cache.files import cache_folder
from nightrun.data.listing import read_prepared
from nightrun.data.mds.examples import MdsExamples
from nightrun.data.shards.format import TOKENIZER
from nightrun.data.shards.stored import TokenFolder, find_stored, needs_tokenizer_named
from nightrun.data.sources import RawSource
from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.errors import InputError

MEASURED_CHARACTERS = 16 << 20  # the rest of a source is assumed to be like this much of it
_TOKENISED_CHARACTERS = 1 << 20
_MEASURED_EXAMPLES = 4096


def stored_tokenizer(paths: Sequence[str], field: str | None = None) -> str | None:
    """Return the tokenizer of the first folder of prepared shards among `paths`, if there is one."""
    stored = {path: found for path in paths if (found := find_stored(path, field, None))}
    unnamed = [path for path, found in stored.items() if needs_tokenizer_named(found)]
    if prepared := [path for path, found in stored.items() if isinstance(found, TokenFolder) and path not in unnamed]:
        return storage.join(prepared[0], TOKENIZER)
    if unnamed:
        raise InputError(f"{unnamed[0]} holds tokens, and does not say whose. Name that with --tokenizer.")
    return None


class Estimate(NamedTuple):
    """The approximate size of a source."""

    tokens: int
    example_tokens: int | None = None
    """For chat data, a length that nearly all examples are within."""
    is_paired: bool = False


def estimate(name: str, config: SourceConfig, tokenizer: Tokenizer) -> Estimate:
    """Estimate a source's tokens by reading it as training does, as a file's size says little about JSONL or UTF-16."""
    paths = config.paths
    stored = find_stored(paths[0], config.field, None, config.form)
    if isinstance(stored, MdsExamples):
        return _of_mds_examples(stored, tokenizer)
    if stored:
        location, catalog = stored.location, stored.catalog
        examples = islice(read_prepared(location, catalog), _MEASURED_EXAMPLES) if catalog.is_chat else ()
        return Estimate(int(catalog.facts["tokens"]), _usual([len(each) for each in examples]), catalog.is_paired)
    source = RawSource(name, config, cache_folder(None))
    if source.reading == "text":
        return Estimate(_tokens_of_text(source, paths, tokenizer))
    lengths: list[int] = []
    read, is_paired = 0, source.reading == "pairs"
    for example in source.examples(tokenizer):
        if source.bytes_done > read > 0 and len(lengths) >= _MEASURED_EXAMPLES:
            return Estimate(sum(lengths) * source.bytes_total // read, _usual(lengths), is_paired)
        read = source.bytes_done
        lengths.append(len(example))
    if not lengths:
        raise InputError(f"No example of {', '.join(paths)} has an answer. Give files whose examples do.")
    return Estimate(sum(lengths), _usual(lengths), is_paired)


def _of_mds_examples(folder: MdsExamples, tokenizer: Tokenizer) -> Estimate:
    lengths = [len(example) for example in islice(folder.examples(tokenizer), _MEASURED_EXAMPLES)]
    if not lengths:
        raise InputError(f"No example of {folder.location} has an answer. Give a folder whose examples do.")
    return Estimate(sum(lengths) * folder.samples // folder.samples_read, _usual(lengths))


def _usual(lengths: list[int]) -> int | None:
    """Return the 99th percentile of the lengths."""
    return sorted(lengths)[len(lengths) * 99 // 100] if lengths else None


def _tokens_of_text(source: RawSource, paths: list[str], tokenizer: Tokenizer) -> int:
    documents = characters = tokenised = ids = read = 0
    for document in source.documents():
        documents += 1
        for block in document:
            # Files are read ahead in blocks, so only when the next is read does the text match the bytes.
            if source.bytes_done > read > 0 and characters >= MEASURED_CHARACTERS:
                return (documents + ids * characters // tokenised) * source.bytes_total // read
            read, characters = source.bytes_done, characters + len(block)
            if tokenised < _TOKENISED_CHARACTERS:
                tokenised, ids = tokenised + len(block), ids + len(tokenizer.encode_batch([block])[0])
    if not characters:
        raise InputError(f"{', '.join(paths)} is empty: it holds no text. Give files that have some.")
    return documents + ids * characters // tokenised
