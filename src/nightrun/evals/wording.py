"""Words a question and its solved examples for a model: as plain text, or as a conversation in its chat template."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from nightrun.data.eval_tasks import Row
from nightrun.data.tokenizers.chat_template import PLACEHOLDER, Message, TemplateRefusal, well_formed
from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.evals.packs import Ints
from nightrun.evals.prompts import BETWEEN_EXAMPLES, joined, worked_answer

_THINK = "<think>"


class Wording(Protocol):
    """Its texts are only for its own `encode`."""

    may_think: bool
    """Whether the model may reason at length before any answer."""
    start_of_answer: str
    """The end of every prompt, if that is to be read as the start of what the model writes."""

    def opening(self, examples: Sequence[Row], start: str) -> str:
        """Return what all texts share that have these examples, and a question that begins with `start`."""

    def pair(self, examples: Sequence[Row], context: str, answer: str) -> tuple[str, str]:
        """Return the text before an answer, and the text that is scored."""

    def prompt(self, examples: Sequence[Row], context: str) -> str:
        """Return the text after which the model writes its answer."""

    def verbatim(self, text: str) -> str:
        """Return the prompt for a text that is no row of a task."""

    def encode(self, texts: Sequence[str]) -> list[Ints]: ...


class PlainWording:
    """Each example is a context and its answer, and a blank line follows it."""

    may_think, start_of_answer = False, ""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def opening(self, examples: Sequence[Row], start: str) -> str:
        return (_solved_text(examples) + start).rstrip()

    def pair(self, examples: Sequence[Row], context: str, answer: str) -> tuple[str, str]:
        return joined(_solved_text(examples) + context, answer)

    def prompt(self, examples: Sequence[Row], context: str) -> str:
        return self.pair(examples, context, "")[0]

    def verbatim(self, text: str) -> str:
        return well_formed(text)

    def encode(self, texts: Sequence[str]) -> list[Ints]:
        start = np.array(self._tokenizer.start_ids, np.int32)
        return [np.concatenate([start, ids.astype(np.int32)]) for ids in self._tokenizer.encode_batch(texts)]


class ChatWording:
    """Each context is a user's message, and each answer the assistant's."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.may_think = _THINK in (tokenizer.chat_template or "")
        self.start_of_answer = f"{_THINK}\n" if self.verbatim(PLACEHOLDER).rstrip().endswith(_THINK) else ""

    def opening(self, examples: Sequence[Row], start: str) -> str:
        return self.prompt(examples, start + PLACEHOLDER).rpartition(PLACEHOLDER)[0].rstrip()

    def pair(self, examples: Sequence[Row], context: str, answer: str) -> tuple[str, str]:
        # The generation prompt may stop short of the answer: before a space, or before the model's reasoning.
        messages = [*_turns(examples, context), {"role": "assistant", "content": PLACEHOLDER}]
        before, found, _ = self._tokenizer.render_chat(messages, prompt=False).rpartition(PLACEHOLDER)
        if not found:
            raise TemplateRefusal("The chat template does not write the assistant's answers. Evaluate without it.")
        kept = before.rstrip(" ")
        return kept, before[len(kept) :] + self._tokenizer.hide_special_tokens(answer.lstrip(" "))

    def prompt(self, examples: Sequence[Row], context: str) -> str:
        return self._tokenizer.render_chat(_turns(examples, context), prompt=True)

    def verbatim(self, text: str) -> str:
        return self._tokenizer.render_chat([{"role": "user", "content": text}], prompt=True)

    def encode(self, texts: Sequence[str]) -> list[Ints]:
        return [np.array(ids, np.int32) for ids in self._tokenizer.encode_rendered(texts)]


def _solution(row: Row) -> tuple[str, str]:
    context, answer = row.candidates[row.gold]
    return context, worked_answer(row, answer)


def _solved_text(examples: Sequence[Row]) -> str:
    return "".join("".join(joined(*_solution(row))) + BETWEEN_EXAMPLES for row in examples)


def _turns(examples: Sequence[Row], question: str) -> list[Message]:
    messages: list[Message] = []
    for context, answer in map(_solution, examples):
        messages.append({"role": "user", "content": context.rstrip(" ")})
        messages.append({"role": "assistant", "content": answer.lstrip(" ")})
    return [*messages, {"role": "user", "content": question.rstrip(" ")}]
