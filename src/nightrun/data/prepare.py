"""The sources of a run. Raw files are tokenised once into the cache, and found again by their content."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import xxhash

from nightrun.config.data import DataConfig, SourceConfig
from nightrun.data.cache import ALWAYS_READ_BYTES, cache_folder, load_or_build, remembered
from nightrun.data.chat.encoding import ChatEncoder
from nightrun.data.chat.files import read_conversations, reading_of
from nightrun.data.chat.samples import pack_source
from nightrun.data.corpus import Corpus, PreparedSource
from nightrun.data.preparing.inputs import Inputs
from nightrun.data.preparing.pipeline import TOKENISING, Pipeline
from nightrun.data.preparing.recipe import Recipe, digest_of
from nightrun.data.preparing.report import read_report
from nightrun.data.reading import Document, InputFile, read_documents, reading
from nightrun.data.shards import FORMAT, SHARD_TOKENS
from nightrun.data.stored import open_stored
from nightrun.data.tokenizer import Ids, Tokenizer
from nightrun.data.tokenizer_files import with_given_template
from nightrun.errors import InputError
from nightrun.storage import is_url

T = TypeVar("T")
Progress = Callable[[str, int, int], None]


def prepare_corpus(
    config: DataConfig, tokenizer: Tokenizer, progress: Progress | None = None, *, shard_tokens: int = SHARD_TOKENS
) -> Corpus:
    """`progress` gets a source's name, its bytes done and its bytes in all. A cached source does not call it."""
    cache, tokenizer = cache_folder(config.cache_dir), with_given_template(tokenizer, config.chat_template)
    stored = {name: open_stored(name, source, config, tokenizer) for name, source in config.sources.items()}
    raw = {}
    for name, source in config.sources.items():  # every path is checked before any slow work starts
        if not stored[name]:
            files = RawSource(name, source, cache)
            with _naming(name):
                recipe = Recipe.of(source, tokenizer, chat=files.reading == "chat")
            raw[name] = partial(files.tokenised, recipe, shard_tokens, progress)
    sources, packings = {name: stored[name] or raw[name]() for name in config.sources}, {}
    for name, prepared in sources.items():
        if prepared.is_chat and config.seq_len:
            with _naming(name):
                packings[name] = pack_source(prepared, config)
    return Corpus(sources=sources, packings=packings)


def tokenizer_of_run(config: DataConfig, tokenizer: Tokenizer, corpus: Corpus) -> Tokenizer:
    """With the chat template that the corpus was made with, so that the model is asked as it was taught."""
    tokenizer = with_given_template(tokenizer, config.chat_template)
    return tokenizer.with_chat_template() if corpus.packings else tokenizer


class RawSource:
    """The files of one source."""

    def __init__(self, name: str | None, source: SourceConfig, cache: Path) -> None:
        self._name, self._field, self._cache = name, source.field, cache
        with _naming(name):
            self._inputs = Inputs(source, outside=[cache, cache.with_name("streamed")])
        self._inputs.check_field(source.field, f"data.sources.{name}.field" if name else "--field")
        with _naming(name):
            self.reading = reading_of(self._inputs.files, source.form, source.field)
        self.bytes_total = self._inputs.size
        self.bytes_done = 0

    def tokenised(self, recipe: Recipe, shard_tokens: int, progress: Progress | None) -> PreparedSource:
        def report(stage: str, done: int, total: int) -> None:
            if progress and stage == TOKENISING:
                progress(self._name or "", done, total)

        def build(work: Path, out: Path) -> None:
            pipeline = Pipeline(self._inputs, recipe, work, report)
            pipeline.tokenise()
            pipeline.join(out, shard_tokens=shard_tokens, origin=origin)

        origin = digest_of(FORMAT, shard_tokens, recipe.digest, self._content_hash())
        places = [path if is_url(path) else os.path.abspath(path) for path in self._inputs.paths]
        # Named by the paths, so that after one file is repaired the work on the others is found again.
        work = digest_of(recipe.digest, places)
        with _naming(self._name):
            prepared = load_or_build(self._cache / origin, self._cache / f"{work}.work", build)
            if not recipe.skip_bad_records:
                read_report(prepared.directory).bad_records.refuse()
        return prepared

    def documents(self, on_bad_record: Callable[[str], None] | None = None) -> Iterator[Document]:
        return self._read(partial(read_documents, field=self._field, on_bad_record=on_bad_record))

    def examples(self, tokenizer: Tokenizer, on_bad_record: Callable[[str], None] | None = None) -> Iterator[Ids]:
        """The marked ids of each conversation that has an answer."""
        encoder = ChatEncoder(tokenizer)
        for conversation in self._read(partial(read_conversations, on_bad_record=on_bad_record)):
            if (ids := encoder.encode([conversation], on_bad_record)[0]) is not None:
                yield ids

    def _read(self, read: Callable[..., Iterator[T]]) -> Iterator[T]:
        """Sets `bytes_done` on the way."""
        start = 0
        for file in self._inputs.files:
            with reading(file):
                yield from read(file, on_bytes=partial(self._advance, start))
            self.bytes_done = start = start + file.size

    def _advance(self, start: int, done: int) -> None:
        self.bytes_done = start + done

    def _content_hash(self) -> str:
        """File names count only as far as they tell the format."""
        inputs = self._inputs

        def compute() -> str:
            return digest_of(*map(_identity, inputs.files, inputs.fingerprints))

        if inputs.size <= ALWAYS_READ_BYTES:
            return compute()
        return remembered(self._cache / f"{digest_of(inputs.fingerprints)}.content", compute)


def _identity(file: InputFile, fingerprint: str) -> str:
    if not os.path.isfile(file.location):  # a download costs too much to be made twice
        return fingerprint
    content = xxhash.xxh3_128(file.format.encode())
    with reading(file), open(file.location, "rb") as raw:
        for block in iter(partial(raw.read, 2**20), b""):
            content.update(block)
    return content.hexdigest()


@contextmanager
def _naming(source: str | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"data.sources.{source}: {error}" if source else str(error)) from error
