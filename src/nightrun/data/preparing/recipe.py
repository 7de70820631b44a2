"""All that turns given files into given tokens."""

import json
from dataclasses import dataclass

import xxhash

from nightrun.config.data import SourceConfig
from nightrun.data.chat.encoding import ChatEncoder
from nightrun.data.cleaning.rules import Cleaner
from nightrun.data.tokenizer import Tokenizer

VERSION = 5  # raise it whenever the same files would give other tokens, or other spools
CHAT_VERSION = 2  # likewise, if only chat data would
BATCH_CHARACTERS = 2**19


def digest_of(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())


@dataclass(frozen=True)
class Recipe:
    tokenizer: Tokenizer
    field: str | None
    encoding: str | None
    skip_bad_records: bool
    cleaner: Cleaner
    batch_characters: int
    chat: bool

    @classmethod
    def of(cls, source: SourceConfig, tokenizer: Tokenizer, *, chat: bool) -> "Recipe":
        if chat:
            tokenizer = tokenizer.with_chat_template()
            ChatEncoder(tokenizer)  # a useless template is refused before any work
        cleaner = Cleaner(source.clean)
        return cls(tokenizer, source.field, source.encoding, source.skip_bad_records, cleaner, BATCH_CHARACTERS, chat)

    @property
    def digest(self) -> str:
        """Without `skip_bad_records`: the work done up to a bad record holds when skipping is then turned on."""
        usual = (
            VERSION,
            self.tokenizer.digest,
            self.field,
            self.encoding,
            self.cleaner.settings,
            self.batch_characters,
        )
        own = (CHAT_VERSION, self.tokenizer.chat_digest) if self.chat else self.tokenizer.start_ids
        return digest_of(*usual, *own)
