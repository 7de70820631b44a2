"""Prepares the sources of a run. Raw files are tokenised once into the cache, and found again by their content."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import TypeVar

import numpy as np

from nightrun.config.data import DataConfig, SourceConfig
from nightrun.data.cache.files import cache_folder, digest_of
from nightrun.data.cache.format_1 import tokens_of_format_1
from nightrun.data.cache.tokens import load_or_build
from nightrun.data.chat.encoding import ChatEncoder
from nightrun.data.chat.files import read_conversations, reading_of
from nightrun.data.chat.marks import LAST, bare
from nightrun.data.chat.packing import pack_source
from nightrun.data.corpus import Corpus, PreparedSource
from nightrun.data.mds.examples import MdsExamples
from nightrun.data.prepare.pipeline import TOKENISING, Pipeline
from nightrun.data.prepare.recipe import Inputs, Recipe, content_hash
from nightrun.data.prepare.report import BadRecords, read_report
from nightrun.data.readers.discovery import find_source
from nightrun.data.readers.documents import Document, read_documents
from nightrun.data.readers.input_file import reading
from nightrun.data.shards.format import FORMAT, SHARD_TOKENS
from nightrun.data.shards.reader import ShardReader
from nightrun.data.shards.stored import find_stored, open_stored
from nightrun.data.tokenizers.chat_template import BARE_TEMPLATE, PLACEHOLDER, TemplateRefusal, well_formed
from nightrun.data.tokenizers.loading import with_given_template
from nightrun.data.tokenizers.tokenizer import Ids, Tokenizer
from nightrun.errors import InputError
from nightrun.storage import is_url

T = TypeVar("T")
Progress = Callable[[str, int, int], None]

_INSPECTED_TOKENS = 2**16


def prepare_corpus(
    config: DataConfig,
    tokenizer: Tokenizer,
    progress: Progress | None = None,
    *,
    shard_tokens: int = SHARD_TOKENS,
    of_format_1: Mapping[str, str] | None = None,
) -> Corpus:
    """Check every source and validation set, tokenise what is not cached yet, and pack chat data.

    `progress` gets a source's name, its bytes done and its total bytes, and is not called for a cached source.
    `of_format_1` has the digests that a run of format 1 recorded, so that its sources keep those tokens.
    """
    tokenizer, recorded = with_given_template(tokenizer, config.chat_template), of_format_1 or {}

    def opened(name: str, source: SourceConfig) -> Callable[[], PreparedSource]:
        with _naming(name, "validation" if name in config.validation else "sources"):
            if stored := open_stored(name, source, config, tokenizer):
                return lambda: stored
            files = RawSource(name, source, cache_folder(config.cache_dir), held_out=name in config.validation)
            recipe = Recipe.of(source, tokenizer, files.reading)
            return partial(files.tokenised, recipe, shard_tokens, progress)

    def prepared(name: str, source: SourceConfig) -> PreparedSource:
        if name not in recorded:
            return new[name]()
        with suppress(InputError):
            if (stored := open_stored(name, source, config, tokenizer)) and stored.digest == recorded[name]:
                return stored
        return tokens_of_format_1(source, recorded[name], tokenizer, config, lambda each: opened(name, each)())

    def corpus_of(group: str, config: DataConfig) -> Corpus:
        sources, packings = {}, {}
        for name, source in getattr(config, group).items():
            with _naming(name, group):
                sources[name] = prepared(name, source)
                if sources[name].is_chat and config.seq_len:
                    packings[name] = pack_source(sources[name], config, config.seq_len, ShardReader(config).read_into)
        return Corpus(sources=sources, packings=packings, start_id=next(iter(tokenizer.start_ids), None))

    # Every path is checked before any slow work starts.
    new = {name: opened(name, source) for name, source in config.sources.items() if name not in recorded}
    new |= {name: opened(name, source) for name, source in config.validation.items()}
    _refuse_training_on_validation(config)
    corpus = corpus_of("sources", config)
    if not config.validation:
        return corpus
    return corpus.model_copy(update={"validation": corpus_of("validation", config.model_copy(update={"holdout": 0.0}))})


def _files_in(source: SourceConfig, *, held_out: bool = False) -> set[str]:
    places = source.paths
    with suppress(InputError):  # a web server need not list a folder of shards
        places = [file.location for file in find_source(source.paths, held_out=held_out).files]
    return {place if is_url(place) else os.path.realpath(place) for place in places}


def _refuse_training_on_validation(config: DataConfig) -> None:
    apart = {name: _files_in(source, held_out=True) for name, source in config.validation.items()}
    used = (
        (name, source)
        for name, source in config.sources.items()
        if source.weight != 0 or any(phase.weights.get(name) for phase in config.phases)
    )
    trained = {name: _files_in(source) for name, source in used if apart}
    for name, held_out in product(trained, apart):
        if both := trained[name] & apart[held_out]:
            raise InputError(
                f"{min(both)} is in `data.validation.{held_out}` and in `data.sources.{name}`, so the run would train "
                "on its validation set. Move it away from the source, or name the source's files with a glob."
            )


def has_chat(corpus: Corpus) -> bool:
    return bool(corpus.packings or (corpus.validation and corpus.validation.packings))


def tokenizer_of_run(config: DataConfig, tokenizer: Tokenizer, corpus: Corpus) -> Tokenizer:
    """Return the tokenizer with the chat template under which the model is prompted as it was trained.

    MDS examples go through no template. If they are all the chat data, and are not written in the form of the
    tokenizer's template, the run gets a template that adds nothing to the messages.
    """
    tokenizer = with_given_template(tokenizer, config.chat_template)
    if corpus.packings and config.chat_template is None:
        if tokenizer.chat_template is None:
            is_bare = all(_is_mds_examples(config.sources[name], config) for name in corpus.packings)
        else:
            is_bare = not any(
                _is_in_template(*each, tokenizer, config) for each in _chat_sources(config, corpus).values()
            )
        if is_bare:
            return tokenizer.with_chat_template("".join(map(tokenizer.spelling, tokenizer.start_ids)) + BARE_TEMPLATE)
    return tokenizer.with_chat_template() if has_chat(corpus) else tokenizer


def template_notes(config: DataConfig, tokenizer: Tokenizer, corpus: Corpus) -> Iterator[str]:
    """Yield a line for each source of MDS examples that is trained without a template. `tokenizer` is the run's."""
    for name, (source, prepared) in _chat_sources(config, corpus).items():
        if (tokenizer.chat_template or "").endswith(BARE_TEMPLATE) and _is_mds_examples(source, config):
            yield (
                f"`{name}` is trained as it is written, so the model is saved with a chat template that adds nothing. "
                "To train texts in the tokenizer's template, set the source's `form: chat` in a new run."
            )
        elif not _is_in_template(source, prepared, tokenizer, config):
            yield (
                f"`{name}` is trained as it is written, without the chat template that `nightrun chat` and exports "
                "will use. If it holds texts, set the source's `form: chat` in a new run."
            )


def _chat_sources(config: DataConfig, corpus: Corpus) -> dict[str, tuple[SourceConfig, PreparedSource]]:
    """Return the sources and validation sets that hold chat data, by name."""
    configured, parts = config.sources | config.validation, filter(None, (corpus, corpus.validation))
    return {name: (configured[name], part.sources[name]) for part in parts for name in part.packings}


def _is_mds_examples(source: SourceConfig, config: DataConfig) -> bool:
    return isinstance(find_stored(source.paths[0], source.field, config.cache_dir, source.form), MdsExamples)


def _is_in_template(source: SourceConfig, prepared: PreparedSource, tokenizer: Tokenizer, config: DataConfig) -> bool:
    """Whether a chat source went through the template, or its first examples hold the template's markup already."""
    if not _is_mds_examples(source, config) or not (marker := _answer_marker(tokenizer)):
        return True
    ShardReader(config).read_into(ids := np.empty(min(prepared.tokens, _INSPECTED_TOKENS), np.uint32), prepared, 0)
    return marker in tokenizer.decode(bare(ids).tolist())


def _answer_marker(tokenizer: Tokenizer) -> str | None:
    """Return the first tag or word that the template writes between a prompt and its answer, such as `[/INST]`."""
    with suppress(TemplateRefusal):
        prompt = tokenizer.decode(tokenizer.chat_prompt([{"role": "user", "content": PLACEHOLDER}]))
        between = prompt.rpartition(PLACEHOLDER)[2].replace(tokenizer.end_token, " ")  # bare examples have that too
        if marker := re.search(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\w+:?", between):
            return marker[0]
    return None


class RawSource:
    """The raw files of one source, which can be tokenised into the cache or read as documents or examples."""

    def __init__(self, name: str | None, source: SourceConfig, cache: Path, *, held_out: bool = False) -> None:
        self._name, self._field, self._cache = name, source.field, cache
        with _naming(name):
            self._inputs = Inputs(source, outside=[cache, cache.with_name("streamed")], held_out=held_out)
        self._inputs.check_field(source.field, f"data.sources.{name}.field" if name else "--field")
        with _naming(name):
            self.reading = reading_of(self._inputs.files, source.form, source.field)
        self.locations = [file.location for file in self._inputs.files]
        self.bytes_total = self._inputs.size
        self.bytes_done = 0
        self.left_out = self._inputs.left_out
        self.titles = BadRecords()
        """The rows of tables that `documents` or `examples` has passed over so far."""
        self.unanswered = BadRecords()
        """The conversations that `examples` has passed over so far, as they have no answer to train on."""

    def tokenised(self, recipe: Recipe, shard_tokens: int, progress: Progress | None) -> PreparedSource:
        """Return the source's entry in the token cache, and build it first if it is missing."""

        def report(stage: str, done: int, total: int) -> None:
            if progress and stage == TOKENISING:
                progress(self._name or "", done, total)

        def build(work: Path, out: Path) -> None:
            pipeline = Pipeline(self._inputs, recipe, work, report)
            pipeline.tokenise()
            pipeline.join(out, shard_tokens=shard_tokens, origin=origin)

        origin = digest_of(FORMAT, shard_tokens, recipe.digest, content_hash(self._inputs, self._cache), *self.left_out)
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
        """Yield each example's marked ids. A pair gives two, and a template that rewrites earlier turns several."""
        encoder, pairs = ChatEncoder(tokenizer), self.reading == "pairs"
        for conversation in self._read(partial(read_conversations, pairs=pairs, on_bad_record=on_bad_record)):
            if not conversation.turns:
                self.unanswered.add(1, [conversation.place])
            elif (ids := encoder.encode([conversation], on_bad_record)[0]) is not None:
                yield from np.split(ids, np.flatnonzero(ids & LAST)[:-1] + 1)

    def _read(self, read: Callable[..., Iterator[T]]) -> Iterator[T]:
        """Apply `read` to each file in turn, and keep `bytes_done` up to date."""
        start = 0
        for file in self._inputs.files:
            counting = replace(file, on_title=lambda row: self.titles.add(1, [well_formed(row)]))
            with reading(file):
                yield from read(counting, on_bytes=partial(self._advance, start))
            self.bytes_done = start = start + file.size

    def _advance(self, start: int, done: int) -> None:
        self.bytes_done = start + done


@contextmanager
def _naming(source: str | None, group: str = "sources") -> Iterator[None]:
    """Start the message of any `InputError` with the source's config key, unless it does already."""
    try:
        yield
    except InputError as error:
        message = str(error).removeprefix(f"data.sources.{source}: ")
        message = message.replace(f"data.sources.{source}.field", f"data.{group}.{source}.field")
        is_named = source is None or message.startswith(f"data.{group}.{source}")
        raise InputError(message if is_named else f"data.{group}.{source}: {message}") from error
