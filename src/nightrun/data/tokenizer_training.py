"""Trains a byte-level BPE on a bounded sample of the user's files."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nightrun.config.data import SourceConfig
from nightrun.data.preparing.inputs import Inputs
from nightrun.data.preparing.report import BadRecords
from nightrun.data.text_sample import TextSample
from nightrun.data.tokenizer import BYTES_END_TOKEN, well_formed
from nightrun.data.tokenizer_files import MAX_VOCABULARY, load_tokenizer
from nightrun.errors import InputError
from nightrun.files import write_atomically
from nightrun.storage import is_url

_FILES = ("tokenizer.json", "tokenizer_config.json")
_MEASURED_CHARACTERS = 2**19
# The trainer's time grows with the square of a word's length, and no useful token is this long.
_LONG_RUN = re.compile(r"(?<!\S)\S{257,}|(?<!\s)\s{257,}")
_KEPT_OF_A_RUN = 256


@dataclass(frozen=True)
class TokenizerReport:
    vocab_size: int
    end_id: int
    characters: int
    """Of the text that it was trained on."""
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
    """`out` is a folder, or a file whose name ends in .json. The special tokens get the last ids."""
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
    """Words are split as GPT-2 splits them, which every tool that reads a byte-level BPE knows."""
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
    """Returns some of the text, from all through the sample."""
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
