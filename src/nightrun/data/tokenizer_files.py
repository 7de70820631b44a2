"""Finds a tokenizer by its name, path or URL, and reads it with its end token and chat template."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nightrun import storage
from nightrun.data import chat_template as chat
from nightrun.data import hub
from nightrun.data.tokenizer import (
    BYTES_END_TOKEN,
    CHOICES,
    ByteTokenizer,
    Spec,
    Tokenizer,
    TrainedTokenizer,
    bytes_spec,
    read_object,
    special_tokens,
)
from nightrun.errors import InputError

Finder = Callable[[str], Path | None]  # a file that accompanies a tokenizer.json, by name
MAX_VOCABULARY = 2**24
USUAL_END_TOKENS = (BYTES_END_TOKEN, "<|end_of_text|>", "</s>", "<eos>", "[EOS]")


def load_tokenizer(name: str, end_token: str | None = None) -> Tokenizer:
    """`name` is `bytes`, a Hugging Face name, a folder or a tokenizer.json. `end_token` defaults to its own."""
    if name == "bytes":
        return _byte_tokenizer(end_token)
    if storage.is_url(name):
        return _from_url(name, end_token)
    file, beside = _locate(name)
    tokenizer = _from_file(name, file, beside, end_token)
    _add_chat_settings(tokenizer, beside)
    return tokenizer


def _from_file(name: str, file: Path, beside: Finder, end_token: str | None) -> Tokenizer:
    spec = read_object(file)
    if spec == bytes_spec():
        return _byte_tokenizer(end_token)
    backend = _build_backend(file, spec)
    end_token = end_token or _own_end_token(spec, backend, beside)
    if end_token is None or backend.token_to_id(end_token) is None:
        problem = "does not say which token ends a document" if end_token is None else f"has no token {end_token!r}"
        examples = ", ".join(map(repr, special_tokens(spec)[:8]))
        advice = f"one of its special tokens: {examples}" if examples else "a token in its vocabulary"
        raise InputError(f"The tokenizer {name} {problem}. Set data.end_token to {advice}.")
    unprotected = [t for t in spec.get("added_tokens", []) if t["content"] == end_token and not t["special"]]
    if unprotected:
        unprotected[0]["special"] = True
        backend = _build_backend(file, spec)
    return TrainedTokenizer(spec, backend, end_token)


def _add_chat_settings(tokenizer: Tokenizer, beside: Finder) -> None:
    settings = read_object(file) if (file := beside("tokenizer_config.json")) else {}
    tokenizer.chat_template = chat.template_in(settings)
    if file := beside(chat.TEMPLATE_FILE):
        tokenizer.chat_template = read_template(str(file))
    if "bos_token" not in settings and (file := beside("special_tokens_map.json")):
        settings = read_object(file) | settings
    for name in chat.TOKEN_NAMES:
        token = settings[name].get("content") if isinstance(settings.get(name), dict) else settings.get(name)
        if isinstance(token, str) and token in special_tokens(tokenizer.spec):
            tokenizer.named_tokens[name] = token


def with_given_template(tokenizer: Tokenizer, given: str | None) -> Tokenizer:
    """`given` is the value of data.chat_template."""
    if given is None:
        return tokenizer
    template = given if "{{" in given or "{%" in given else read_template(given)
    chat.compile_template(template)
    return tokenizer.with_chat_template(template)


def read_template(location: str) -> str:
    try:
        template = storage.read_bytes(os.path.expanduser(location)).decode("utf-8-sig")
        if not template.strip():
            raise ValueError("it is empty")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read the chat template {location}: {cause}. Give a Jinja file in UTF-8.") from error
    return template


def _from_url(url: str, end_token: str | None) -> Tokenizer:
    address = url.partition("?")[0]
    folder = address.rpartition("/")[0] if address.endswith(".json") else url
    sources = {"tokenizer.json": url if address.endswith(".json") else storage.join(url, "tokenizer.json")}
    if address == url:  # a signature is good for one file
        sources |= {name: storage.join(folder, name) for name in ("tokenizer_config.json", chat.TEMPLATE_FILE)}
    with TemporaryDirectory() as copy:
        for name, source in sources.items():
            with suppress(FileNotFoundError):
                Path(copy, name).write_bytes(storage.read_bytes(source))
        try:
            return load_tokenizer(copy, end_token)
        except InputError as error:
            raise InputError(str(error).replace(copy, folder)) from error


def _byte_tokenizer(end_token: str | None) -> Tokenizer:
    if end_token not in (None, BYTES_END_TOKEN):
        raise InputError(f"The `bytes` tokenizer ends documents with id 256, not {end_token!r}. Remove data.end_token.")
    return ByteTokenizer()


def _locate(name: str) -> tuple[Path, Finder]:
    path = Path(os.path.expanduser(name))
    if os.path.exists(path):
        file = path / "tokenizer.json" if path.is_dir() else path
        if not file.is_file():
            raise InputError(f"{name} holds no tokenizer.json. {CHOICES}")
        return file, lambda other: file.with_name(other) if file.with_name(other).is_file() else None
    if name.endswith(".json") or not hub.could_be_on_hub(name):
        raise InputError(f"There is no tokenizer at {name}. {CHOICES}")
    downloaded = _download(name, "tokenizer.json")
    if downloaded is None:
        raise InputError(f"No tokenizer.json was found for {name}, on this machine or at Hugging Face. {CHOICES}")
    return downloaded, lambda other: _download(name, other)


def _download(repository: str, file: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        # A copy from an earlier start wins, so that it needs no network.
        if (cached := try_to_load_from_cache(repository, file)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        return hub.download(repository, file)
    except hub.NotOnHub as error:
        raise InputError(f"The tokenizer {repository} is not a local path, and {error}. {CHOICES}") from error


def _build_backend(file: Path, spec: Spec) -> Any:
    """Also edits `spec`, so that the saved tokenizer encodes as training did: whole, repeatably, with no additions."""
    import tokenizers

    try:
        spec.update(truncation=None, padding=None, post_processor=None)
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None
        backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{file} is not a Hugging Face tokenizer.json ({error}). {CHOICES}") from error
    if max(backend.get_vocab().values(), default=0) >= MAX_VOCABULARY:
        raise InputError(f"{file} has token ids above the limit of {MAX_VOCABULARY - 1:,}. {CHOICES}")
    return backend


def _own_end_token(spec: Spec, backend: Any, beside: Finder) -> str | None:
    for name in ("tokenizer_config.json", "special_tokens_map.json", "config.json"):
        file = beside(name)
        settings = read_object(file) if file else {}
        token, number = settings.get("eos_token"), settings.get("eos_token_id")
        if isinstance(token, dict):
            token = token.get("content")
        if not isinstance(token, str) and isinstance(number, int) and 0 <= number < MAX_VOCABULARY:
            token = backend.id_to_token(number)
        if isinstance(token, str):
            return token
    return next((token for token in USUAL_END_TOKENS if token in special_tokens(spec)), None)
