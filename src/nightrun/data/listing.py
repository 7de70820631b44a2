"""Lists the documents in raw files or in a folder of shards, for `nightrun data cat`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nightrun import storage
from nightrun.config.data import Form, SourceConfig
from nightrun.data.cache.files import cache_folder
from nightrun.data.chat.marks import LAST, bare, labels, show_example, show_pairs
from nightrun.data.mds.format import check_token_ids, holds_tokens, is_mds_index, read_mds_texts, read_mds_tokens
from nightrun.data.prepare.report import Report
from nightrun.data.shards.catalog import Catalog
from nightrun.data.shards.files import read_index, read_verified
from nightrun.data.shards.format import DTYPES, TOKENIZER
from nightrun.data.shards.stored import TokenFolder, find_mds_examples, find_stored
from nightrun.data.shards.tokenizer_check import prepared_with
from nightrun.data.sources import RawSource
from nightrun.data.tokenizers.loading import load_tokenizer, with_given_template
from nightrun.data.tokenizers.tokenizer import Ids, Tokenizer


def list_documents(
    location: str,
    *,
    field: str | None,
    tokenizer: str | None,
    ids: bool,
    on_bad_record: Callable[[str], None] | None = None,
    form: Form = "auto",
    chat_template: str | None = None,
    encoding: str | None = None,
    end_token: str | None = None,
    add_tokens: Sequence[str] = (),
    report: Report | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield each document as `{"text": ...}` or `{"tokens": ...}`.

    Tokens are given with `ids`, and for MDS tokens whose tokenizer is not named. An example of chat data also says what
    is trained on. What was skipped is recorded in `report`.
    """
    load = partial(load_tokenizer, end_token=end_token, add_tokens=add_tokens)
    index, source = read_index(location), SourceConfig(path=location, field=field, form=form, encoding=encoding)
    parsed: Any = index.parse() if index else None
    is_mds, report = is_mds_index(parsed), report or Report(files=0, bytes=0)
    if index and is_mds and (examples := find_mds_examples(location, index, field, form)):
        loaded = load(tokenizer or "bytes") if tokenizer or examples.holds_text else None
        yield from (_example(each, loaded, ids=ids) for each in examples.examples(loaded))
        report.unanswered = examples.unanswered
    elif is_mds and holds_tokens(location, parsed, field):
        loaded = load(tokenizer) if tokenizer and not ids else None
        yield from (_document(each, loaded, location) for each in read_mds_tokens(location, parsed, field))
    elif not is_mds and isinstance(stored := find_stored(location, None, None), TokenFolder):
        copy = prepared_with(stored.location, stored.catalog)
        loaded = load(tokenizer) if tokenizer else copy or load(storage.join(stored.location, TOKENIZER))
        prepared = read_prepared(stored.location, stored.catalog)
        if stored.catalog.is_chat:
            yield from _shown(prepared, loaded, ids=ids, paired=stored.catalog.is_paired)
        else:
            for each in filter(len, prepared):  # a start token that is also the end token looks like an empty document
                yield _document(_without_start(each, (copy or loaded).start_ids), None if ids else loaded, location)
    else:
        raw = RawSource(None, source, cache_folder(None))
        if raw.reading != "text":
            loaded = with_given_template(load(tokenizer or "bytes"), chat_template)
            yield from _shown(raw.examples(loaded, on_bad_record), loaded, ids=ids, paired=raw.reading == "pairs")
        else:
            loaded = load(tokenizer or "bytes") if tokenizer or ids else None
            for text in read_mds_texts(location, field) if is_mds else map("".join, raw.documents(on_bad_record)):
                yield {"tokens": loaded.encode(text)} if loaded and ids else {"text": text}
        report.unanswered, report.titles, report.left_out = raw.unanswered, raw.titles, raw.left_out
        report.pairs = raw.reading == "pairs"


def _shown(examples: Iterator[Ids], tokenizer: Tokenizer, *, ids: bool, paired: bool) -> Iterator[dict[str, Any]]:
    shown = (show_example(each, tokenizer, ids=ids) for each in examples)
    return show_pairs(shown) if paired else shown


def _example(marked: Ids, tokenizer: Tokenizer | None, *, ids: bool) -> dict[str, Any]:
    if tokenizer is None:
        return {"tokens": bare(marked).tolist(), "labels": labels(marked).tolist()}
    return show_example(marked, tokenizer, ids=ids)


def _document(ids: NDArray[np.integer[Any]], tokenizer: Tokenizer | None, location: str) -> dict[str, Any]:
    if tokenizer is None:
        return {"tokens": ids.tolist()}
    check_token_ids(int(ids.min(initial=0)), int(ids.max(initial=0)), tokenizer.vocab_size, location)
    return {"text": tokenizer.decode(ids.tolist())}


def _without_start(ids: Ids, start_ids: list[int]) -> Ids:
    return ids[len(start_ids) :] if ids[: len(start_ids)].tolist() == start_ids else ids


def read_prepared(location: str, catalog: Catalog) -> Iterator[Ids]:
    """Yield the documents of prepared shards without their end token, or whole chat examples with their marks."""
    parts: list[Ids] = []
    for shard, count in enumerate(catalog.rows["tokens"]):
        tokens = np.frombuffer(
            read_verified(location, catalog.file(shard), bytes), DTYPES[catalog.facts["dtype"]], count
        )
        start = 0
        for end in np.flatnonzero(tokens & LAST if catalog.is_chat else tokens == catalog.facts["end_id"]).tolist():
            yield np.concatenate([*parts, tokens[start : end + catalog.is_chat]])
            parts, start = [], end + 1
        parts.append(tokens[start:])
