"""Reads a share of the files as batches of text, and tokenises each batch into a frame that can be stored.

Batches are the same wherever and however often they are read, so interrupted work can skip those that are done.
"""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from nightrun.data.chat.conversation import Conversation
from nightrun.data.chat.encoding import ChatEncoder
from nightrun.data.chat.files import read_conversations, with_chat_hint
from nightrun.data.cleaning.rules import Table
from nightrun.data.prepare.pieces import Piece, encode_pieces, pieces_of
from nightrun.data.prepare.recipe import Recipe
from nightrun.data.prepare.report import NAMED_BAD_RECORDS, BadRecords
from nightrun.data.prepare.shares import Share
from nightrun.data.readers.documents import read_documents
from nightrun.data.readers.input_file import InputFile, reading
from nightrun.data.shards.format import DTYPES, token_type
from nightrun.data.tokenizers.chat_template import well_formed
from nightrun.data.tokenizers.tokenizer import Ids
from nightrun.errors import InputError

BATCH_PIECES = 4096

_PIECE = np.dtype([("tokens", "<i4"), ("whole", "?"), ("ends", "?"), ("file", "<u2"), ("document", "<i8")])


@dataclass
class TextBatch:
    """Pieces of documents that one worker tokenises together."""

    pieces: list[Piece] = field(default_factory=list)
    origins: list[tuple[int, int]] = field(default_factory=list)
    """For each piece, its file's index in the share and its document's number in the file."""
    conversations: list[Conversation] = field(default_factory=list)
    """For chat data, each piece's conversation."""
    bad_records: BadRecords = field(default_factory=BadRecords)
    titles: BadRecords = field(default_factory=BadRecords)
    bytes_read: int = 0
    """The bytes of the share's files up to the end of this batch."""


def read_batches(share: Share, recipe: Recipe, *, skip: int) -> Iterator[TextBatch]:
    """Yield the batches of a share after the first `skip`."""
    return islice(_BatchReader(recipe).batches(share.files), share.stripe + skip * share.stripes, None, share.stripes)


class _BatchReader:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._batch = TextBatch()
        self._earlier_files = self._this_file = 0  # bytes read
        self._skipped = False

    def batches(self, files: tuple[InputFile, ...]) -> Iterator[TextBatch]:
        characters = 0
        for place, file in enumerate(files):
            for number, piece in self._pieces(replace(file, on_title=self._count_title)):
                self._batch.pieces.append(piece)
                self._batch.origins.append((place, number))
                characters += len(piece.text)
                if characters >= self._recipe.batch_characters or len(self._batch.pieces) >= BATCH_PIECES:
                    characters = 0
                    yield self._take()
            self._earlier_files, self._this_file = self._earlier_files + file.size, 0
        yield self._take()

    def _pieces(self, file: InputFile) -> Iterator[tuple[int, Piece]]:
        number, self._skipped = 0, False
        skip = self._skip if self._recipe.skip_bad_records else None
        with reading(file):
            if self._recipe.chat:
                pairs = self._recipe.reading == "pairs"
                records = read_conversations(file, pairs=pairs, on_bad_record=skip, on_bytes=self._advance)
                for number, each in enumerate(records, 1):
                    self._batch.conversations.append(each)
                    yield number, Piece("", each.text, True)
            else:
                documents = read_documents(file, self._recipe.field, on_bad_record=skip, on_bytes=self._advance)
                with with_chat_hint(replace(file, on_title=None), self._recipe.field):
                    for number, document in enumerate(documents, 1):
                        for piece in pieces_of(document):
                            yield number, piece
        if file.named and not number and not self._skipped:
            raise InputError(f"{file.location} is empty: it holds no text. Put text in it, or leave it out.")

    def _skip(self, message: str) -> None:
        self._skipped = True
        self._batch.bad_records.add(1, [well_formed(message)])

    def _count_title(self, row: str) -> None:
        self._batch.titles.add(1, [well_formed(row)])

    def _advance(self, done: int) -> None:
        self._this_file = done

    def _take(self) -> TextBatch:
        batch, self._batch = self._batch, TextBatch()
        batch.bytes_read = self._earlier_files + self._this_file
        return batch


class Frame(NamedTuple):
    """A tokenised batch, as it is read back from a spill file."""

    bad_records: BadRecords
    ids: Ids
    documents: int
    """The number of documents that end in this frame."""
    cleaning: tuple[Table, ...]
    """The tables of pieces, verdicts and fragments that cleaning needs. Empty if no rule is on."""
    unanswered: BadRecords
    titles: BadRecords


def tokenise(batch: TextBatch, recipe: Recipe) -> bytes:
    """Tokenise a batch, and return its frame as bytes for `unpack`."""
    left_out, titles = batch.bad_records.model_dump(), batch.titles.model_dump()
    if recipe.chat:
        unanswered = [each.place for each in batch.conversations if not each.turns]
        batch, ids, lengths = _encode_conversations(batch, recipe)
        named = {"count": len(unanswered), "first": unanswered[:NAMED_BAD_RECORDS]}
        left_out = batch.bad_records.model_dump() | {"unanswered": named}
    else:
        ids, lengths = encode_pieces(batch.pieces, recipe.tokenizer)
    arrays = [
        np.frombuffer(json.dumps(left_out | {"titles": titles}).encode(), np.uint8),
        ids.astype(DTYPES[token_type(recipe.tokenizer.vocab_size, recipe.reading)]),
        np.array(sum(piece.ends_document for piece in batch.pieces)),
    ]
    if recipe.cleaner.rules:
        rows = zip(batch.pieces, lengths, batch.origins, strict=True)
        arrays.append(np.array([(n, piece.is_whole, piece.ends_document, *at) for piece, n, at in rows], _PIECE))
        arrays += recipe.cleaner.examine(batch.pieces)
    packed = io.BytesIO()
    for array in arrays:
        np.save(packed, array, allow_pickle=False)
    return packed.getvalue()


def _encode_conversations(batch: TextBatch, recipe: Recipe) -> tuple[TextBatch, Ids, list[int]]:
    """Return the batch without conversations that give no example, the ids, and each conversation's length."""
    kept = TextBatch(bad_records=batch.bad_records)
    skip = (lambda message: kept.bad_records.add(1, [message])) if recipe.skip_bad_records else None
    examples: list[Ids] = []
    encoded = ChatEncoder(recipe.tokenizer).encode(batch.conversations, skip)
    for piece, origin, ids in zip(batch.pieces, batch.origins, encoded, strict=True):
        if ids is not None:
            kept.pieces.append(piece)
            kept.origins.append(origin)
            examples.append(ids)
    return kept, np.concatenate([np.empty(0, np.uint32), *examples]), [len(ids) for ids in examples]


def unpack(packed: bytes) -> Frame:
    stream, arrays = io.BytesIO(packed), []
    while stream.tell() < len(packed):
        arrays.append(np.load(stream, allow_pickle=False))
    notes, ids, documents, *cleaning = arrays
    left_out = json.loads(notes.tobytes())
    unanswered = BadRecords(**left_out.pop("unanswered", {}))
    titles = BadRecords(**left_out.pop("titles", {}))
    return Frame(BadRecords(**left_out), ids, int(documents), tuple(cleaning), unanswered, titles)
