"""Turns text into token ids and back, with raw bytes or any Hugging Face tokenizer."""

import hashlib
import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from copy import copy as shallow_copy
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nightrun.data.tokenizers import chat_template as chat
from nightrun.data.tokenizers.chat_template import Message, well_formed
from nightrun.data.tokenizers.turn_ends import turn_end_ids
from nightrun.errors import InputError
from nightrun.files import write_atomically

Ids = NDArray[np.unsignedinteger[Any]]
Spec = dict[str, Any]  # the content of a tokenizer.json

MAX_FILE_BYTES = 256 * 2**20
BYTES_END_TOKEN = "<|endoftext|>"
CHOICES = "Set data.tokenizer to `bytes`, a Hugging Face name such as openai-community/gpt2, or a tokenizer.json."

TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
SAVED_FILES = ("tokenizer_config.json", chat.TEMPLATE_FILE, "tokenizer.json")
# Keys of a tokenizer_config.json that change nothing here, and that other tools read from an export.
EXPORTED_SETTINGS = ("model_max_length", "padding_side", "truncation_side", "additional_special_tokens")
_FIXED_SETTINGS = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}
SAVED_SETTINGS = (*_FIXED_SETTINGS, *EXPORTED_SETTINGS, "chat_template", "extra_special_tokens")
_USUAL_NAMES = tuple(f"{name}_token" for name in ("bos", "unk", "pad", "sep", "cls", "mask"))


class Tokenizer(ABC):
    """A vocabulary with its chat template. Encoding adds no special tokens, and text that spells one stays text."""

    def __init__(self, spec: Spec, vocab_size: int, end_token: str, end_id: int) -> None:
        self.spec = spec
        self.vocab_size = vocab_size
        self.end_token = end_token
        self.end_id = end_id
        self.digest = hashlib.sha256(json.dumps([spec, end_id], sort_keys=True).encode()).hexdigest()
        self.start_ids: list[int] = []  # what comes before each document, and before a prompt of plain text
        self.chat_template: str | None = None
        self.tool_template: str | None = None  # the `tool_use` template, which some models have too
        self.named_tokens: dict[str, str] = {}  # `bos_token` and its like, which templates refer to
        self.exported_settings: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key not in ("_aliased", "_special_pattern")}

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        """Return the ids of each text, which must hold no lone surrogate."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of ids. Those beyond the vocabulary, which a padded embedding can produce, give none."""

    @abstractmethod
    def encode_rendered(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of texts from `render_chat`. Only special tokens that the template wrote are special."""

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([well_formed(text)])[0].tolist()

    def spelling(self, token: int) -> str:
        """Return a token as the vocabulary spells it, which for a special one is how a template writes it."""
        added = {each["id"]: each["content"] for each in self.spec.get("added_tokens", [])}
        known = added | {self.end_id: self.end_token}
        return known.get(token) or next(piece for piece, number in self.vocabulary.items() if number == token)

    @property
    def vocabulary(self) -> dict[str, int]:
        pieces = self.spec["model"]["vocab"]
        ids = pieces if isinstance(pieces, dict) else {piece: number for number, (piece, _) in enumerate(pieces)}
        return ids | {token["content"]: token["id"] for token in self.spec.get("added_tokens", [])}

    def has_the_ids_of(self, other: "Tokenizer") -> bool:
        """Whether each id means the same in both. One may have added tokens that the other lacks."""
        fewer, more = sorted((self, other), key=lambda tokenizer: tokenizer.vocab_size)
        added = {token["content"] for token in more.spec.get("added_tokens", [])}
        small, large = fewer.vocabulary, more.vocabulary
        return self.end_id == other.end_id and small.items() <= large.items() and large.keys() - small.keys() <= added

    def with_start_ids(self, start_ids: Sequence[int]) -> Self:
        other = shallow_copy(self)
        other.start_ids = list(start_ids)
        return other

    def with_chat_template(self, template: str | None = None) -> Self:
        """Return a tokenizer with this template, or else with its own, or else with the default."""
        if template is None and self.chat_template is not None:
            return self
        other = shallow_copy(self)
        other.chat_template, other.tool_template = template or chat.DEFAULT_TEMPLATE, None
        return other

    def template_for(self, tools: Any) -> str:
        """Return the template that transformers would choose for a conversation with these tools."""
        return (self.tool_template if tools is not None else None) or self.chat_template or chat.DEFAULT_TEMPLATE

    def render_chat(self, messages: Sequence[Message], *, prompt: bool, tools: Any = None, **more: Any) -> str:
        """Render messages for `encode_rendered`. With `prompt`, the text ends where the next answer starts.

        `more` are further variables for the template, such as `enable_thinking`.
        """
        variables = {"eos_token": self.end_token, **self.named_tokens, "add_generation_prompt": prompt}
        messages, more = chat.hide([messages, more | {"tools": tools}], self._special_pattern)
        return chat.render(self.template_for(tools), messages, more | variables)

    def hide_special_tokens(self, text: str) -> str:
        """Prepare a user's text for `encode_rendered`, so that a special token which it spells stays text."""
        return chat.hide(text, self._special_pattern)

    def chat_prompt(self, messages: Sequence[Message]) -> list[int]:
        """Return the ids of a conversation, up to where the assistant's next answer starts."""
        return self.encode_rendered([self.render_chat(messages, prompt=True)])[0]

    @property
    def turn_end_ids(self) -> list[int]:
        """The tokens with which the model ends its turn. The first is the one that ends a plain answer."""
        return turn_end_ids(self)

    @property
    def chat_settings(self) -> dict[str, str]:
        """All that decides a conversation's tokens, beside what `digest` covers."""
        if self.chat_template is None:
            return {}
        used = {name: token for name, token in self.named_tokens.items() if name in self.chat_template}
        return {**used, "chat_template": self.chat_template}

    @property
    def chat_digest(self) -> str:
        settings = self.with_chat_template().chat_settings | (
            {"tools": self.tool_template} if self.tool_template else {}
        )
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        return chat.any_of({*special_tokens(self.spec), self.end_token})

    def save(self, folder: str | Path) -> None:
        """Write the files that `load_tokenizer` and transformers' `AutoTokenizer` read, unless they are there."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        # Templates under names go into the settings alone, where every release of transformers finds them.
        texts = (
            json.dumps(self.saved_settings(), indent=1) + "\n",
            None if self.tool_template else self.chat_template,
            json.dumps(self.spec | {"post_processor": self._start_processor()}, ensure_ascii=False) + "\n",
        )
        for path, text in zip((folder / file for file in SAVED_FILES), texts, strict=True):
            if text is None:
                path.unlink(missing_ok=True)
            elif not path.exists() or path.read_bytes() != text.encode():
                write_atomically(path, text)

    def saved_settings(self) -> dict[str, Any]:
        """Return the content of the tokenizer_config.json that `save` writes."""
        settings: dict[str, Any] = {**_FIXED_SETTINGS, "eos_token": self.end_token, "pad_token": self.end_token}
        # Unless these are null, a model's tokenizer class adds its own to the vocabulary.
        settings |= {"bos_token": None, "unk_token": None}
        # A template must find `bos_token` as it did in training, even if that was not at all.
        if self.start_ids and "bos_token" not in (self.chat_template or ""):
            settings["bos_token"] = self.spelling(self.start_ids[0])
        settings |= self.named_tokens | self.exported_settings
        if unusual := {name: token for name, token in self.named_tokens.items() if name not in _USUAL_NAMES}:
            settings["extra_special_tokens"] = unusual
        if self.tool_template:
            named = {"default": self.chat_template, "tool_use": self.tool_template}
            settings["chat_template"] = [{"name": name, "template": text} for name, text in named.items() if text]
        elif self.chat_template:
            settings["chat_template"] = self.chat_template
        return settings

    def _start_processor(self) -> dict[str, Any] | None:
        """Return the `post_processor` of a tokenizer.json that puts `start_ids` before each text."""
        if not self.start_ids:
            return None
        start = {"id": "start", "ids": self.start_ids, "tokens": list(map(self.spelling, self.start_ids))}
        first, second = (
            [{"SpecialToken": {"id": "start", "type_id": number}}, {"Sequence": {"id": text, "type_id": number}}]
            for number, text in enumerate("AB")
        )
        return {
            "type": "TemplateProcessing",
            "single": first,
            "pair": first + second,
            "special_tokens": {"start": start},
        }


class ByteTokenizer(Tokenizer):
    """The `bytes` tokenizer: each id is a UTF-8 byte, and 256 ends a document."""

    def __init__(self) -> None:
        super().__init__(bytes_spec(), 257, BYTES_END_TOKEN, 256)

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def encode_rendered(self, texts: Sequence[str]) -> list[list[int]]:
        return [
            [token for part in text.split(self.end_token) for token in (*chat.reveal(part).encode(), 256)][:-1]
            for text in texts
        ]

    def decode(self, ids: Iterable[int]) -> str:
        end = self.end_token.encode()
        return b"".join(end if i == 256 else bytes([i]) for i in map(int, ids) if i <= 256).decode(errors="replace")


class TrainedTokenizer(Tokenizer):
    """Any tokenizer that the `tokenizers` library can run."""

    def __init__(self, spec: Spec, backend: Any, end_token: str) -> None:
        vocabulary = backend.get_vocab()
        super().__init__(spec, max(vocabulary.values()) + 1, end_token, vocabulary[end_token])
        self._backend = backend
        backend.encode_special_tokens = True
        # That switch is not enough for models that list special tokens among their ordinary pieces, as T5's does.
        unknown = (spec["model"].get("unk_id"), vocabulary.get(spec["model"].get("unk_token")))
        self._special = np.zeros(self.vocab_size + len(special_tokens(spec)) + 1, bool)  # room for `_aliased`
        self._special[[vocabulary[t] for t in special_tokens(spec) if vocabulary[t] not in unknown]] = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self._backend.encode_special_tokens = True  # the library's pickle forgets it

    def encode_batch(self, texts: Sequence[str]) -> list[Ids]:
        try:
            encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
            return [self._spell_out_special(np.array(encoding.ids, np.uint32)) for encoding in encodings]
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"The tokenizer cannot encode this text: {error}. Choose another tokenizer.") from error

    def encode_rendered(self, texts: Sequence[str]) -> list[list[int]]:
        backend, aliases, true_ids = self._aliased
        texts = [chat.reveal(self._special_pattern.sub(lambda found: aliases[found[0]], text)) for text in texts]
        try:
            encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"The tokenizer cannot encode this text: {error}. Choose another tokenizer.") from error
        return [true_ids[self._spell_out_special(np.array(each.ids, np.uint32))].tolist() for each in encodings]

    @cached_property
    def _aliased(self) -> tuple[Any, dict[str, str], Ids]:
        """A backend that knows each special token by a random alias, the aliases, and a map from its ids to ours.

        Encoding the text between special tokens piece by piece would not do: some tokenizers mark the start of a text.
        """
        import tokenizers

        backend: Any = tokenizers.Tokenizer.from_str(json.dumps(self.spec))
        secret = secrets.token_hex(12)
        backend.encode_special_tokens = True
        listed = {token["content"]: token for token in self.spec.get("added_tokens", [])}
        aliases = {token: f"<{secret}{n}>" for n, token in enumerate({*special_tokens(self.spec), self.end_token})}
        flags = ("lstrip", "rstrip", "normalized")
        backend.add_tokens(
            [
                tokenizers.AddedToken(alias, **{flag: listed.get(token, {}).get(flag, False) for flag in flags})
                for token, alias in aliases.items()
            ]
        )
        true_ids = np.arange(self.vocab_size + len(aliases), dtype=np.uint32)
        for token, alias in aliases.items():
            true_ids[backend.token_to_id(alias)] = backend.token_to_id(token)
        return backend, aliases, true_ids

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(i) for i in ids], skip_special_tokens=False)

    def _spell_out_special(self, ids: Ids) -> Ids:
        """Replace each special token that ordinary text produced with the tokens of its characters."""
        if not self._special[ids].any():
            return ids
        spelt: list[int] = []
        for token in ids.tolist():
            if self._special[token]:
                letters = self._backend.id_to_token(token)
                spelt += [piece.id for letter in letters for piece in self._backend.model.tokenize(letter)]
            else:
                spelt.append(token)
        return np.array(spelt, np.uint32)


@cache
def bytes_spec() -> Spec:
    """Return a byte-level BPE with no merges, which is how other tools express "id = byte value"."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = iter(range(0x100, 0x200))
    vocabulary = {chr(byte if byte in visible else next(stand_ins)): byte for byte in range(256)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    matching = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": 256, "content": BYTES_END_TOKEN, "special": True, **matching}],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {**vocabulary, BYTES_END_TOKEN: 256}, "merges": []},
    }


def read_object(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        content = json.loads(file.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read the tokenizer file {file}: {error}. {CHOICES}") from error
    return content


def special_tokens(spec: Spec) -> list[str]:
    return [token["content"] for token in spec.get("added_tokens", []) if token["special"] and token["content"]]
