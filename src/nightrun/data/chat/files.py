"""Decides whether a source's files are chat data, and reads the conversations in them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice

from nightrun.config.data import Form
from nightrun.data.chat.conversation import Conversation
from nightrun.data.chat.forms import ALL_FIELDS, FIELDS, conversation_in, is_a_form, is_a_pair
from nightrun.data.chat.messages import is_missing
from nightrun.data.chat.pairs import pair_in
from nightrun.data.corpus import Reading
from nightrun.data.readers.documents import read_documents
from nightrun.data.readers.formats import may_be_taken_for_chat, open_records
from nightrun.data.readers.input_file import InputFile, reading
from nightrun.data.readers.record import BadRecord, Record, folded, skip_or_refuse
from nightrun.errors import InputError

_RECORDS_LOOKED_AT = 100
_APART = "Put plain text and chat data in separate sources."


def reading_of(files: Sequence[InputFile], form: Form, field: str | None) -> Reading:
    """Decide from the first file whether a source is text, chat or preference pairs. If unsure, ask for `form`."""
    if form == "text" or field is not None:
        return "text"
    with reading(files[0]):
        names, filled, found = _names_up_to_a_chat_record(files[0])
        if found == "pairs" or form == "chat":
            return found or "chat"
        if not found:  # if each record has a null for its prompt or its answer, reading it as chat says so
            return "chat" if is_a_form(names) and "text" not in names and not filled.isdisjoint(FIELDS) else "text"
        if "text" in names or _reads_as_text(files[0]):
            raise InputError(
                f"{files[0].location} has the fields of chat data, and reads as plain text too. Set the source's "
                "`form`, or --form, to `chat` to train on its answers, or to `text` to train on all of its text."
            )
        return "chat"


def _names_up_to_a_chat_record(file: InputFile) -> tuple[set[str], set[str], Reading | None]:
    """Return the first records' field names, those that are not null, and what the first chat record is, if any."""
    names: set[str] = set()
    filled: set[str] = set()
    for record in _first_records(file):
        if isinstance(record.content, dict):
            fields = {folded(key): value for key, value in record.content.items() if not is_missing(value)}
            names.update(map(folded, record.content))
            filled.update(fields)
            if is_a_pair(fields) or is_a_form(set(fields)):
                return names, filled, "pairs" if is_a_pair(fields) else "chat"
    return names, filled, None


def _first_records(file: InputFile) -> Iterator[Record]:
    if file.format != "mds" or may_be_taken_for_chat(file):
        with (
            suppress(InputError),
            open_records(file, [*FIELDS, "text"]) as content,
        ):  # the real read reports any fault
            yield from islice(content.records or (), _RECORDS_LOOKED_AT)


def _reads_as_text(file: InputFile) -> bool:
    try:
        return bool(list(islice(read_documents(file, None), _RECORDS_LOOKED_AT)))
    except InputError:
        return False


@contextmanager
def with_chat_hint(file: InputFile, field: str | None) -> Iterator[None]:
    """If reading a file as plain text fails and it is chat data, add that to the error."""
    try:
        yield
    except InputError as error:
        if reading_of([file], "auto", field) == "text":
            raise
        raise InputError(f"{error} The file is chat data, and this source is read as plain text. {_APART}") from None


def read_conversations(
    file: InputFile,
    *,
    pairs: bool = False,
    on_bad_record: Callable[[str], None] | None = None,
    on_bytes: Callable[[int], None] | None = None,
) -> Iterator[Conversation]:
    parse = pair_in if pairs else conversation_in
    with _records_of(file) as (records, bytes_read):
        for record in records:
            place = record.place(file.location)
            try:
                if isinstance(record.content, BadRecord):
                    raise record.content
                conversation = parse(record.content, place, columnar=record.unit == "row")
            except BadRecord as problem:
                skip_or_refuse(f"{place}: {problem}", on_bad_record)
                continue
            if on_bytes:
                on_bytes(bytes_read())
            yield conversation


@contextmanager
def _records_of(file: InputFile) -> Iterator[tuple[Iterator[Record], Callable[[], int]]]:
    """Open a file's records. Parquet and Arrow give only the columns asked for, so they are asked for every field.

    Other formats get only the main fields, because the names tell a record from a wrapper, which may be called `train`
    or `documents`.
    """
    if file.format not in ("parquet", "arrow"):
        with open_records(file, FIELDS) as content:
            if content.records is None:
                raise InputError(f"{file.location} is plain text, and this source is chat data. {_APART}")
            first = list(islice(content.records, 1))
            if not first or first[0].unit != "row":
                yield chain(first, content.records), content.bytes_read
                return
    with open_records(file, ALL_FIELDS) as content:
        yield content.records or iter(()), content.bytes_read
