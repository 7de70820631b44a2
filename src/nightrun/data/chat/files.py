"""The conversations in a file, and whether a source's files are read as such."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Literal

from nightrun.config.data import Form
from nightrun.data.chat.forms import FIELDS, Conversation, conversation_in, has_a_form
from nightrun.data.reading import InputFile, read_documents, reading
from nightrun.data.reading.record import BadRecord, folded, skip_or_refuse
from nightrun.data.reading.records import opened
from nightrun.errors import InputError

Reading = Literal["text", "chat"]

_RECORDS_LOOKED_AT = 100
_APART = "Put plain text and chat data in separate sources."


def reading_of(files: Sequence[InputFile], form: Form, field: str | None) -> Reading:
    """The first file decides. If it could be read in both ways, the user has to."""
    if form != "auto" or field is not None:
        return "chat" if form == "chat" else "text"
    with reading(files[0]):
        names = _names_up_to_a_chat_record(files[0])
        if not names:
            return "text"
        if "text" in names or _reads_as_text(files[0]):
            raise InputError(
                f"{files[0].location} has the fields of chat data, and reads as plain text too. Set the source's "
                "`form`, or --form, to `chat` to train on its answers, or to `text` to train on all of its text."
            )
        return "chat"


def _names_up_to_a_chat_record(file: InputFile) -> set[str]:
    """Empty if there is no such record near the start."""
    names: set[str] = set()
    if file.format == "mds":
        return names
    with suppress(InputError), opened(file, [*FIELDS, "text"]) as content:  # reading it in earnest names any fault
        for record in islice(content.records or (), _RECORDS_LOOKED_AT):
            if isinstance(record.content, dict):
                names.update(map(folded, record.content))
                if has_a_form(record.content):
                    return names
    return set()


def _reads_as_text(file: InputFile) -> bool:
    try:
        return bool(list(islice(read_documents(file, None), _RECORDS_LOOKED_AT)))
    except InputError:
        return False


@contextmanager
def pointing_out_chat(file: InputFile, field: str | None) -> Iterator[None]:
    """Around reading a file as plain text."""
    try:
        yield
    except InputError as error:
        if reading_of([file], "auto", field) != "chat":
            raise
        raise InputError(f"{error} The file is chat data, and this source is read as plain text. {_APART}") from None


def read_conversations(
    file: InputFile,
    *,
    on_bad_record: Callable[[str], None] | None = None,
    on_bytes: Callable[[int], None] | None = None,
) -> Iterator[Conversation]:
    if file.format == "mds":
        raise InputError(f"{file.location} is an MDS folder, and this source is chat data. {_APART}")
    with opened(file, FIELDS) as content:
        if content.records is None:
            raise InputError(f"{file.location} is plain text, and this source is chat data. {_APART}")
        for record in content.records:
            place = record.place(file.location)
            try:
                if isinstance(record.content, BadRecord):
                    raise record.content
                conversation = conversation_in(record.content, place)
            except BadRecord as problem:
                skip_or_refuse(f"{place}: {problem}", on_bad_record)
                continue
            if on_bytes:
                on_bytes(content.bytes_read())
            yield conversation
