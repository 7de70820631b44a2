"""The documents that a folder of shards, or any raw file, holds."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from nightrun import storage
from nightrun.config.data import Form, SourceConfig
from nightrun.data import mds
from nightrun.data.cache import cache_folder
from nightrun.data.catalog import Catalog
from nightrun.data.chat.marks import LAST, bare, labels
from nightrun.data.chat.showing import show_example
from nightrun.data.mds_examples import MdsExamples
from nightrun.data.prepare import RawSource
from nightrun.data.shard_files import read_index, read_verified
from nightrun.data.shards import DTYPES, TOKENIZER
from nightrun.data.stored import TokenFolder, find_mds_examples, find_stored
from nightrun.data.tokenizer import Ids, Tokenizer
from nightrun.data.tokenizer_files import load_tokenizer, with_given_template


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
) -> Iterator[dict[str, Any]]:
    """Each is `{"text": ...}`, or `{"tokens": ...}` with `ids` and for MDS tokens whose tokenizer is not given.

    An example of chat data also says what is trained on.
    """
    index, source = read_index(location), SourceConfig(path=location, field=field, form=form, encoding=encoding)
    parsed = index.parse() if index else None
    is_mds = mds.lists_shards(parsed)
    if index and is_mds and (examples := find_mds_examples(location, index, field, form)):
        named = tokenizer or ("bytes" if examples.holds_text else None)
        yield from _shown(examples, load_tokenizer(named) if named else None, ids=ids)
        return
    if is_mds and mds.holds_tokens(location, parsed, field):
        documents: Iterator[Any] = mds.read_tokens(location, parsed, field)
    elif not is_mds and isinstance(stored := find_stored(location, None, None), TokenFolder):
        documents = read_prepared(stored.location, stored.catalog)
        tokenizer = tokenizer or storage.join(stored.location, TOKENIZER)
        if stored.catalog.is_chat:
            yield from map(partial(show_example, tokenizer=load_tokenizer(tokenizer), ids=ids), documents)
            return
    elif (raw := RawSource(None, source, cache_folder(None))).reading == "chat":
        templated = with_given_template(load_tokenizer(tokenizer or "bytes"), chat_template)
        yield from (show_example(each, templated, ids=ids) for each in raw.examples(templated, on_bad_record))
        return
    else:
        documents = mds.read_texts(location, field) if is_mds else map("".join, raw.documents(on_bad_record))
    loaded = load_tokenizer(tokenizer or "bytes") if tokenizer or ids else None
    for document in documents:
        if isinstance(document, str):
            yield {"tokens": loaded.encode(document)} if loaded and ids else {"text": document}
        elif loaded and not ids:
            mds.check_ids(int(document.min(initial=0)), int(document.max(initial=0)), loaded.vocab_size, location)
            yield {"text": loaded.decode(document.tolist())}
        else:
            yield {"tokens": document.tolist()}


def _shown(examples: MdsExamples, tokenizer: Tokenizer | None, *, ids: bool) -> Iterator[dict[str, Any]]:
    for marked in examples.examples(tokenizer):
        if tokenizer:
            yield show_example(marked, tokenizer, ids=ids)
        else:
            yield {"tokens": bare(marked).tolist(), "labels": labels(marked).tolist()}


def read_prepared(location: str, catalog: Catalog) -> Iterator[Ids]:
    """Documents without their end token, or whole examples with their marks."""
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
