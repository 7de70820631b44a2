"""Finds the tokens that a run of format 1 had, where today's readers would give others or refuse its files."""

from collections.abc import Callable
from contextlib import suppress

from nightrun.config.data import DataConfig, SourceConfig
from nightrun.data.cache import cache_folder, load_entry
from nightrun.data.cleaning.rules import Cleaner
from nightrun.data.content_hash import content_hash
from nightrun.data.corpus import PreparedSource
from nightrun.data.preparing.inputs import Inputs
from nightrun.data.preparing.recipe import digest_of
from nightrun.data.tokenizer import Tokenizer
from nightrun.errors import InputError
from nightrun.migrations import readings_of_format_1


def tokens_of_format_1(
    source: SourceConfig,
    digest: str,
    tokenizer: Tokenizer,
    config: DataConfig,
    prepare: Callable[[SourceConfig], PreparedSource],
) -> PreparedSource:
    """The tokens with that digest if they can be had, and otherwise what `prepare` makes of the source."""
    with suppress(InputError):
        if (cached := _in_cache(source, tokenizer, config)) and cached.digest == digest:
            return cached
    for reading in ({}, *readings_of_format_1(source.model_dump())):
        with suppress(InputError):
            if (prepared := prepare(source.model_copy(update=reading))).digest == digest:
                return prepared
    return prepare(source)


def _in_cache(source: SourceConfig, tokenizer: Tokenizer, config: DataConfig) -> PreparedSource | None:
    """The entry that format 1 made of these very files. The numbers are those that its name was made of."""
    cache = cache_folder(config.cache_dir)
    content = content_hash(Inputs(source, outside=[cache, cache.with_name("streamed")]), cache)
    usual = (4, tokenizer.digest, source.field, Cleaner(source.clean).settings, 2**19)
    recipes = (digest_of(*usual), digest_of(*usual, 1, tokenizer.chat_digest))
    return next(filter(None, (load_entry(cache / digest_of(1, 2**23, recipe, content)) for recipe in recipes)), None)
