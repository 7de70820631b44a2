"""Reads a source as the tokens of one tokenizer, and counts the bytes of the text that is scored."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nightrun.config.data import DataConfig, SourceConfig
from nightrun.data.cache.files import cache_folder
from nightrun.data.chat.marks import LAST, TRAINED, bare
from nightrun.data.corpus import PreparedSource, Reading
from nightrun.data.prepare.pieces import encode_pieces, pieces_of
from nightrun.data.prepare.report import BadRecords
from nightrun.data.readers.documents import Document
from nightrun.data.shards.reader import ShardReader
from nightrun.data.shards.stored import find_stored, needs_tokenizer_named, open_stored
from nightrun.data.sources import RawSource
from nightrun.data.summaries import describe_left_out
from nightrun.data.tokenizers.tokenizer import Ids, Tokenizer, special_tokens
from nightrun.errors import InputError
from nightrun.evals.packs import Ints
from nightrun.text import plural

_BLOCK_TOKENS = 2**20
_PIECES_AT_ONCE = 256
_LEAD_TOKENS = 8  # a character may be spread over several tokens, and a decoder may drop a text's first space


class Passage(NamedTuple):
    """A document or a chat example, or one part of a long document."""

    tokens: Ints
    scored: NDArray[np.bool_]  # never the first token of a document
    bytes: int  # of the scored text, in UTF-8
    is_last: bool


class TextSource:
    """A source, which is found and checked before any model is loaded."""

    def __init__(self, source: SourceConfig) -> None:
        self.name, self._source = source.paths[0], source
        with self._naming():
            self._stored = find_stored(self.name, source.field, None, source.form)
            self._raw = None if self._stored else RawSource(None, source, cache_folder(None), held_out=True)
        self.files = self._raw.locations if self._raw else []
        self.reading: Reading = self._raw.reading if self._raw else "text"
        self.share_read = 0.0
        self._skipped = BadRecords()
        self._first_tokenizer: Tokenizer | None = None

    def passages(self, tokenizer: Tokenizer, limit: int | None) -> Iterator[Passage]:
        """Yield the passages of the first `limit` documents."""
        self.share_read, self._skipped, documents = 0.0, BadRecords(), 0
        with self._naming():
            for passage in self._of_raw(self._raw, tokenizer) if self._raw else self._of_stored(tokenizer):
                yield passage
                if (documents := documents + passage.is_last) == limit:
                    return

    def notes(self) -> list[str]:
        """Say what the last reading left out."""
        raw, skipped = self._raw, self._skipped
        notes = [describe_left_out(raw.left_out)] if raw and raw.left_out else []
        if skipped.count:
            notes.append(f"has {plural(skipped.count, 'bad record')}, left out. The first: {skipped.first[0]}")
        if raw and raw.unanswered.count:
            lack = "no preference" if self.reading == "pairs" else "no answer"
            notes.append(f"has {plural(raw.unanswered.count, 'record')} with {lack}, left out.")
        if self.reading == "pairs":
            notes.append("holds preference pairs, of which the chosen answers are scored.")
        return notes

    def _of_raw(self, raw: RawSource, tokenizer: Tokenizer) -> Iterator[Passage]:
        raw.unanswered = BadRecords()
        skip = (lambda message: self._skipped.add(1, [message])) if self._source.skip_bad_records else None
        if self.reading == "text":
            passages = _of_documents(raw.documents(skip), tokenizer)
        else:
            passages = self._of_examples(raw.examples(tokenizer, skip), tokenizer)
        for passage in passages:
            self.share_read = raw.bytes_done / max(1, raw.bytes_total)
            yield passage

    def _of_stored(self, tokenizer: Tokenizer) -> Iterator[Passage]:
        first = self._first_tokenizer = self._first_tokenizer or tokenizer
        if self._stored and needs_tokenizer_named(self._stored) and not first.has_the_ids_of(tokenizer):
            raise InputError("it holds token ids, and the models have different tokenizers. Name the raw text.")
        config = DataConfig(sources={"text": self._source}, tokenizer="the model's")
        prepared = open_stored("text", self._source, config, tokenizer)
        assert prepared is not None
        self.reading = "pairs" if prepared.is_paired else "chat" if prepared.is_chat else "text"
        parts = self._parts(prepared, ShardReader(config))
        return self._of_examples(_joined(parts), tokenizer) if prepared.is_chat else _of_tokens(parts, tokenizer)

    def _of_examples(self, examples: Iterator[Ids], tokenizer: Tokenizer) -> Iterator[Passage]:
        """Of a preference pair, only the chosen answer is scored."""
        return map(_Bytes(tokenizer).of_example, islice(examples, 0, None, 2 if self.reading == "pairs" else 1))

    def _parts(self, prepared: PreparedSource, reader: ShardReader) -> Iterator[tuple[Ids, bool]]:
        """Yield the parts of each document, without its end token, and whether each is the last."""
        for first in range(0, prepared.tokens, _BLOCK_TOKENS):
            block, start = np.empty(min(_BLOCK_TOKENS, prepared.tokens - first), np.uint32), 0
            reader.read_into(block, prepared, first)
            for end in np.flatnonzero(block & LAST if prepared.is_chat else block == prepared.end_id).tolist():
                self.share_read = (first + end) / prepared.tokens
                yield block[start : end + prepared.is_chat], True
                start = end + 1
            self.share_read = (first + len(block)) / prepared.tokens
            if start < len(block):
                yield block[start:], first + len(block) == prepared.tokens

    @contextmanager
    def _naming(self) -> Iterator[None]:
        """Reword errors for this command. The readers also serve `train`, and name its config's keys."""
        try:
            yield
        except InputError as error:
            message = str(error).removeprefix("data.sources.text: ")
            if re.search("was prepared with another|start with .* and this run's", message):
                message = (
                    "it was prepared with another tokenizer, start token or chat template than the model's. "
                    "Name the raw files, which any model can read."
                )
            message = re.sub("Set the source's `\\w+`, or (--\\w+),", r"Set \1", message)
            message = message.replace("data.tokenizer", "the model's tokenizer")
            raise InputError(f"--text {self.name}: {message}") from error


def _opening(tokenizer: Tokenizer) -> Ints:
    """Return what precedes a document. In training, one with no start token follows the end of the one before."""
    return np.array(tokenizer.start_ids or [tokenizer.end_id], np.int32)


def _plain(opening: Ints, ids: Ids, size: int, is_last: bool) -> Passage:
    tokens = np.concatenate([opening, ids.astype(np.int32)])
    return Passage(tokens, np.arange(len(tokens)) >= len(opening), size, is_last)


def _of_documents(documents: Iterator[Document], tokenizer: Tokenizer) -> Iterator[Passage]:
    """The bytes are those of the file's own text, even if the tokenizer normalises it."""
    pieces = (piece for document in documents for piece in pieces_of(document))
    opening, unmarked = _opening(tokenizer), tokenizer.with_start_ids([])
    while batch := list(islice(pieces, _PIECES_AT_ONCE)):
        ids, lengths = encode_pieces(batch, unmarked)
        for piece, own in zip(batch, np.split(ids, np.cumsum(lengths)[:-1]), strict=True):
            own = own[:-1] if piece.ends_document else own
            yield _plain(opening[:0] if piece.lead else opening, own, len(piece.text.encode()), piece.ends_document)


def _of_tokens(parts: Iterator[tuple[Ids, bool]], tokenizer: Tokenizer) -> Iterator[Passage]:
    opening, start, sizes = _opening(tokenizer), tokenizer.start_ids, _Bytes(tokenizer)
    lead: Ids | None = None  # the end of the part before, within a document
    for ids, is_last in parts:
        if lead is not None:
            yield _plain(opening[:0], ids, sizes.of(np.concatenate([lead, ids])) - sizes.of(lead), is_last)
        elif len(ids := ids[len(start) :] if ids[: len(start)].tolist() == start else ids):
            yield _plain(opening, ids, sizes.of(ids), is_last)
        else:
            continue
        lead = None if is_last else np.concatenate([ids[:0] if lead is None else lead, ids])[-_LEAD_TOKENS:]


def _joined(parts: Iterator[tuple[Ids, bool]]) -> Iterator[Ids]:
    waiting = []
    for ids, is_last in parts:
        waiting.append(ids)
        if is_last:
            yield np.concatenate(waiting)
            waiting = []


class _Bytes:
    """Measures the text of tokens. A special token has none, as each tokenizer spells its own differently."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        vocabulary = tokenizer.vocabulary
        self._tokenizer, self._is_text = tokenizer, np.ones(tokenizer.vocab_size, bool)
        self._is_text[[tokenizer.end_id, *(vocabulary[token] for token in special_tokens(tokenizer.spec))]] = False

    def of(self, ids: Ids) -> int:
        return len(self._tokenizer.decode(ids[self._is_text[ids]].tolist()).encode())

    def of_example(self, marked: Ids) -> Passage:
        ids, trained = bare(marked), (marked & TRAINED) != 0
        answers = np.flatnonzero(np.diff(trained, prepend=False, append=False)).reshape(-1, 2)
        return Passage(ids.astype(np.int32), trained, sum(self.of(ids[start:end]) for start, end in answers), True)
