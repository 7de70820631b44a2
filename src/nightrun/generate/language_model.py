"""What `nightrun.load` returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor, nn

from nightrun.data.tokenizers.chat_template import Message
from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.errors import InputError
from nightrun.generate.conversation import Conversation
from nightrun.generate.generator import Completion, TextGenerator, unknown_token
from nightrun.generate.sampling import Options, Settings, is_whole, shows_options
from nightrun.models.loading.sources import Source, read_source


def load(model: str | Path) -> "LanguageModel":
    """Load a run directory, a model folder or a Hugging Face name, in fp32 on the CPU.

    A run gives its newest whole checkpoint. `RUN@2000` gives that step, and `RUN@best` the lowest validation loss.
    A run with `model.lora.base` keeps its frozen weights packed if fp32 would take over half of the memory.
    """
    return LanguageModel(read_source(model, runs_on="cpu"))


class LanguageModel:
    """A model with its tokenizer. Call it for logits, or use `generate`, `stream` and `chat` for text."""

    def __init__(self, source: Source) -> None:
        self._name = source.name
        self._predictor = source.predictor
        self._tokenizer = source.tokenizer

    @property
    def module(self) -> nn.Module:
        """The network, in evaluation mode. Inputs follow it to any device that you move it to."""
        return self._predictor.module

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer, or `None` if the model came without one."""
        return self._tokenizer

    @torch.no_grad()
    def __call__(self, input_ids: Tensor | Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        """Return logits [batch, length, vocabulary] for ids [batch, length]. The batch dimension is optional."""
        ids = self._checked_ids(input_ids)
        return self._predictor.logits(ids) if ids.ndim == 2 else self._predictor.logits(ids[None])[0]

    @shows_options
    def generate(self, prompt: str, **options: Unpack[Options]) -> str:
        """Continue `prompt` up to the end token. Temperature 0 is greedy, and a seed makes sampling repeatable."""
        return "".join(self.stream(prompt, **options))

    @shows_options
    def stream(self, prompt: str, **options: Unpack[Options]) -> Iterator[str]:
        """Yield the text of `generate` in pieces, as it is computed."""
        settings = Settings(**options)
        if not isinstance(prompt, str):
            raise InputError(
                f"The prompt must be one string, not a {type(prompt).__name__}. For several, use `generate_batch`."
            )
        generator = self._generator()
        return generator.stream(generator.sequence(generator.encode(prompt, settings), settings))

    @shows_options
    def generate_batch(self, prompts: Iterable[str], *, batch_size: int = 16, **options: Unpack[Options]) -> list[str]:
        """Return what `generate` gives for each prompt, computed `batch_size` at a time."""
        return [completion.text for completion in self.completions(prompts, batch_size=batch_size, **options)]

    @shows_options
    def completions(
        self, prompts: Iterable[str], *, batch_size: int = 16, **options: Unpack[Options]
    ) -> Iterator[Completion]:
        """Yield the texts of `generate_batch` in order, with their token counts and why each ended."""
        settings, generator = Settings(**options), self._generator()
        if not is_whole(batch_size) or batch_size < 1:
            raise InputError(f"batch_size must be a whole number from 1, not {batch_size!r}.")
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise InputError("The prompts must be a list of strings. For one, use `generate`.")
        encoded = []
        for number, prompt in enumerate(prompts, 1):
            if not isinstance(prompt, str):
                raise InputError(f"Prompt {number} must be a string, not a {type(prompt).__name__}.")
            try:
                encoded.append(generator.encode(prompt, settings))
            except InputError as error:
                raise InputError(f"Prompt {number}: {error}") from error
        return generator.complete(encoded, settings, batch_size)

    @shows_options
    def chat(self, messages: str | Sequence[Message], **options: Unpack[Options]) -> str:
        """Return the assistant's reply to one message, or to a list of `{"role": ..., "content": ...}`."""
        settings, generator = Settings(**options), self._generator()
        return "".join(generator.stream(generator.reply(generator.encode_chat(_checked_messages(messages)), settings)))

    def conversation(self, system: str | None = None, *, max_length: int | None = None) -> Conversation:
        """Start a chat that remembers its turns, within `max_length` tokens and the model's own limit."""
        return Conversation(self._generator(), system, max_length)

    def _generator(self) -> TextGenerator:
        if self._tokenizer is None:
            raise InputError(
                f"{self._name} has no tokenizer, so it gives logits but no text. "
                "Put the tokenizer.json that it was trained with beside its weights."
            )
        return TextGenerator(self._name, self._predictor, self._tokenizer)

    def _checked_ids(self, input_ids: Tensor | Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        wanted = "The model takes whole-number token ids, as [length] or [batch, length]; for text, use `generate`."
        try:
            ids = torch.as_tensor(input_ids)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(wanted) from error
        if ids.ndim not in (1, 2) or ids.numel() == 0 or ids.is_floating_point():
            raise InputError(wanted)
        ids = ids.to(next(self.module.parameters()).device, torch.long)
        vocab_size, limit = self._predictor.vocab_size, self._predictor.max_length
        if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
            raise unknown_token(self._name, vocab_size, int(outside[0]))
        if limit is not None and ids.shape[-1] > limit:
            raise InputError(f"{self._name} handles {limit:,} tokens, and got {ids.shape[-1]:,}. Shorten the input.")
        return ids


def _checked_messages(messages: str | Sequence[Message]) -> Sequence[Message]:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    example = '{"role": "user", "content": "Hello"}'
    if not isinstance(messages, Sequence) or not messages:
        raise InputError(f"The messages must be one string, or a list like [{example}].")
    checked: list[Message] = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise InputError(f"Message {number} needs a role and a content that are strings, like {example}.")
        checked.append(message)
    return checked
