"""Trains a byte-level BPE on a bounded sample of the user's files, which is the same on every machine."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nightrun.config.data import SourceConfig
from nightrun.data.chat.files import read_conversations, reading_of
from nightrun.data.prepare.pieces import pieces_of
from nightrun.data.prepare.recipe import Inputs
from nightrun.data.prepare.report import BadRecords
from nightrun.data.readers.documents import Document, read_documents
from nightrun.data.readers.input_file import InputFile, reading
from nightrun.data.tokenizers.chat_template import well_formed
from nightrun.data.tokenizers.loading import MAX_VOCABULARY, load_tokenizer
from nightrun.data.tokenizers.tokenizer import BYTES_END_TOKEN
from nightrun.errors import InputError
from nightrun.files import write_atomically
from nightrun.storage import is_url

WIDEST_STRIDE = 16  # at most this much text is read for each character that is sampled
_FILES = ("tokenizer.json", "tokenizer_config.json")
_MEASURED_CHARACTERS = 2**19
# The trainer's time grows with the square of a word's length, and no useful token is this long.
_LONG_RUN = re.compile(r"(?<!\S)\S{257,}|(?<!\s)\s{257,}")
_KEPT_OF_A_RUN = 256


class TextSample:
    """Samples text from each file in proportion to its size, spread as widely as `WIDEST_STRIDE` allows."""

    def __init__(self, files: list[InputFile], source: SourceConfig, max_characters: int) -> None:
        self._files, self._source, self._max_characters = files, source, max_characters
        self._reading = reading_of(files, source.form, source.field)
        self._bytes_read = 0
        self.characters = 0
        self.bad_records = BadRecords()

    def texts(self, on_bytes: Callable[[int, int], None]) -> Iterator[str]:
        total = max(1, sum(file.size for file in self._files))
        stride = min(max(total / self._max_characters, 1), WIDEST_STRIDE)
        passed = characters_read = 0
        for file in self._files:
            earlier, passed = passed, passed + file.size
            limit = stride * self._max_characters * passed / total
            for text in self._pieces(file) if characters_read < limit else ():
                characters_read += len(text)
                if text and self.characters * stride < characters_read:
                    self.characters += len(text)
                    yield text
                    on_bytes(earlier + self._bytes_read, total)
                if characters_read >= limit:
                    break
        if not self.characters:
            cause = f"The first bad record is {self.bad_records.first[0]}" if self.bad_records.count else ""
            raise InputError(f"There is no text in {', '.join(self._source.paths)}. {cause or 'Give files with some.'}")

    def _pieces(self, file: InputFile) -> Iterator[str]:
        self._bytes_read = 0
        skip = self._skip if self._source.skip_bad_records else None
        with reading(file):
            documents: Iterator[Document]
            if self._reading == "text":
                documents = read_documents(file, self._source.field, on_bad_record=skip, on_bytes=self._advance)
            else:
                pairs = self._reading == "pairs"
                records = read_conversations(file, pairs=pairs, on_bad_record=skip, on_bytes=self._advance)
                documents = ([each.text] for each in records)
            for document in documents:
                yield from (piece.text for piece in pieces_of(document))

    def _skip(self, message: str) -> None:
        self.bad_records.add(1, [well_formed(message)])

    def _advance(self, done: int) -> None:
        self._bytes_read = done


@dataclass(frozen=True)
class TokenizerReport:
    """What `nightrun data tokenizer` reports."""

    vocab_size: int
    end_id: int
    characters: int
    """The length of the text that it was trained on."""
    bytes_per_token: float
    bad_records: BadRecords


def train_tokenizer(
    source: SourceConfig,
    out: str,
    *,
    vocab_size: int,
    special_tokens: Sequence[str],
    max_characters: int,
    overwrite: bool,
    progress: Callable[[str, int, int], None],
) -> TokenizerReport:
    """Train a tokenizer and write it to `out`, a folder or a .json file. The special tokens get the last ids."""
    special = list(dict.fromkeys([BYTES_END_TOKEN, *map(well_formed, special_tokens)]))
    if not 256 + len(special) <= vocab_size <= MAX_VOCABULARY:
        raise InputError(
            f"--vocab-size is {vocab_size:,}. It counts the 256 bytes and the special tokens, so give "
            f"{256 + len(special):,} to {MAX_VOCABULARY:,}."
        )
    backend = _untrained(special)
    targets = _targets(out, overwrite)
    inputs = Inputs(source, outside=list(targets.values()))
    inputs.check_field(source.field, "--field")
    sample = TextSample(inputs.files, source, max_characters)
    try:
        folder = targets[_FILES[0]].parent
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=folder) as draft:  # made first, to fail before the slow part
            measured = _train(backend, sample, vocab_size - len(special), progress)
            backend.add_special_tokens(special)
            backend.save(f"{draft}/{_FILES[0]}")
            tokenizer = load_tokenizer(draft)
            tokenizer.save(draft)
            for name, target in reversed(targets.items()):
                write_atomically(target, Path(draft, name).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from error
    ratio = sum(len(text.encode()) for text in measured) / sum(map(len, tokenizer.encode_batch(measured)))
    return TokenizerReport(tokenizer.vocab_size, tokenizer.end_id, sample.characters, ratio, sample.bad_records)


def _targets(out: str, overwrite: bool) -> dict[str, Path]:
    if is_url(out):
        raise InputError(f"{out} is a URL. Give --out a local folder, and copy that to the store.")
    path = Path(os.path.expanduser(out))
    targets = {_FILES[0]: path} if path.suffix == ".json" else {name: path / name for name in _FILES}
    if os.path.exists(targets[_FILES[0]]) and not overwrite:
        raise InputError(f"{targets[_FILES[0]]} exists. Add --overwrite to replace it, or choose another --out.")
    return targets


def _untrained(special: list[str]) -> Any:
    """Return an empty BPE that splits words as GPT-2 does, which every tool that reads a byte-level BPE knows."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    for token in special:
        if len(backend.pre_tokenizer.pre_tokenize_str(token)) < 2 or backend.decoder.decode([token]) != token:
            raise InputError(
                f"The special token {token!r} could be mistaken for an ordinary one. "
                "Give it an ASCII name in brackets, such as '<|user|>'."
            )
    return backend


def _train(backend: Any, sample: TextSample, size: int, progress: Callable[[str, int, int], None]) -> list[str]:
    """Train `backend`, and return some text from all through the sample for measuring it."""
    from tokenizers import pre_tokenizers, trainers

    measured: list[str] = []

    def texts() -> Iterator[str]:
        stride, kept = 1, 0
        for number, text in enumerate(sample.texts(lambda done, total: progress("reading", done, total))):
            if number % stride == 0:
                measured.append(text)
                kept += len(text)
            if kept > _MEASURED_CHARACTERS:
                del measured[1::2]
                stride, kept = 2 * stride, sum(map(len, measured))
            yield _LONG_RUN.sub(lambda run: run[0][:_KEPT_OF_A_RUN], text)
        progress("merging", 0, 0)

    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, min_frequency=2, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts(), trainer)
    return measured
