"""The report on preparing a source, which is kept in the index of its shards."""

from pathlib import Path

from pydantic import BaseModel

from nightrun.data.readers.record import skip_or_refuse
from nightrun.data.shards.format import INDEX, NEWEST_FORMAT
from nightrun.files import read_versioned, retry_stale
from nightrun.privacy import without_credentials

NAMED_BAD_RECORDS = 5


class BadRecords(BaseModel):
    """A count of records that were left out, with messages about the first few."""

    count: int = 0
    first: list[str] = []
    """The first messages, each with the record's file, its line and the cause."""

    def add(self, count: int, first: list[str]) -> None:
        self.count += count
        self.first += map(without_credentials, first[: NAMED_BAD_RECORDS - len(self.first)])

    def refuse(self) -> None:
        """Raise for the first bad record. This is for cached work that skipped them, when skipping is now off."""
        if self.count:
            skip_or_refuse(self.first[0], None)


class Example(BaseModel):
    """A document that cleaning removed."""

    file: str
    document: int
    """The document's number in the file, from 1."""
    reason: str | None
    start: str


class Removed(BaseModel):
    """What one cleaning rule removed."""

    documents: int = 0
    tokens: int = 0
    examples: list[Example] = []


class Report(BaseModel):
    """What a source's files gave, and what was left out."""

    files: int
    bytes: int
    documents: int = 0
    """The documents that were kept. `tokens` also counts only those."""
    tokens: int = 0
    shards: int = 0
    bad_records: BadRecords = BadRecords()
    titles: BadRecords = BadRecords()
    """Rows of tables that were passed over: titles above a header, and the header again further down."""
    left_out: list[str] = []
    """The other splits and files of a dataset's folder, in words."""
    removed: dict[str, Removed] = {}
    """What each cleaning rule that was on removed."""
    task_rows_too_short: int = 0
    """Rows of evaluation tasks with too few words to be looked for."""
    targets: int | None = None
    """For chat data, the tokens that are trained on."""
    unanswered: BadRecords = BadRecords()
    """Examples that were left out because they have no answer, or pairs because they state no preference."""
    pairs: bool = False
    """Whether the documents are preference pairs."""


def read_report(folder: str | Path) -> Report:
    return Report.model_validate(retry_stale(lambda: read_versioned(Path(folder, INDEX), NEWEST_FORMAT))["report"])
