"""Tokenises conversations with a chat template, and marks the assistant's tokens and terminators as trained."""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nightrun.data.chat.conversation import Conversation, Turn
from nightrun.data.chat.dialect import Dialect
from nightrun.data.chat.layout import Example, LeftOut, Template, lay_out
from nightrun.data.chat.marks import LAST, TRAINED
from nightrun.data.readers.record import skip_or_refuse
from nightrun.data.tokenizers.chat_template import TemplateRefusal, any_of
from nightrun.data.tokenizers.tokenizer import Ids, Tokenizer
from nightrun.data.tokenizers.turn_ends import turn_ends
from nightrun.errors import InputError

_PROBE = Conversation("", [Turn("user", "Hello"), Turn("assistant", "Hello", trained=True)], None, {})
_CHARACTERS_AT_ONCE = 2**21  # bounds each call of the tokenizer, whose results take much memory
_MOST_DIALECTS = 64


class _Answer(NamedTuple):
    """An answer's position, counted in terminators, because those are the same in the text and in its ids."""

    terminator: int  # the index of the terminator that ends it
    lead: str  # the text from the previous terminator up to the answer


class ChatEncoder:
    """Turns conversations into marked token ids."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        """Refuse a template that no conversation could be trained with."""
        self._tokenizer = tokenizer = tokenizer.with_chat_template()
        self._ends = turn_ends(tokenizer)
        self._terminators = any_of([tokenizer.spelling(token) for token in self._ends.ids])
        self._templates: dict[tuple[bool, str], Template] = {}
        try:
            lay_out(_PROBE, self._template_for(_PROBE))
        except LeftOut:
            raise InputError(
                "The chat template does not write each answer and its prompt. Set data.chat_template to one that does."
            ) from None
        except TemplateRefusal as refusal:
            if refusal.__cause__ is None:  # otherwise the template itself objects, perhaps only to the probe
                raise InputError(
                    f"{refusal} Set data.chat_template to one that does, or add its tokens with data.add_tokens."
                ) from None

    def encode(
        self, conversations: Sequence[Conversation], on_bad_record: Callable[[str], None] | None
    ) -> list[Ids | None]:
        """Return each conversation's examples end to end, or None if it has no answer or the template refuses it.

        A preference pair gives two examples, the chosen one first.
        """
        encoded: list[Ids | None] = []
        waiting: list[list[Example]] = []
        characters = 0
        for conversation in conversations:
            try:
                waiting.append(self._examples(conversation) if conversation.turns else [])
            except TemplateRefusal as refusal:
                skip_or_refuse(f"{conversation.place}: {refusal}", on_bad_record)
                waiting.append([])
            if (characters := characters + sum(len(each.text) for each in waiting[-1])) >= _CHARACTERS_AT_ONCE:
                encoded, waiting, characters = encoded + self._encoded(waiting), [], 0
        encoded += self._encoded(waiting)
        return [
            _as_pair(ids) if each.rejected and ids is not None else ids
            for each, ids in zip(conversations, encoded, strict=True)
        ]

    def _examples(self, conversation: Conversation) -> list[Example]:
        examples = lay_out(conversation, template := self._template_for(conversation))
        if conversation.rejected and len(examples := examples + lay_out(conversation.rejected, template)) > 2:
            raise TemplateRefusal(
                "Its two conversations differ in several answers, and the chat template rewrites earlier ones, so "
                "they cannot be scored as one text each. End both after the first answer that differs."
            )
        return examples

    def _template_for(self, conversation: Conversation) -> Template:
        switches = {name: value for name, value in conversation.variables.items() if name != "documents"}
        key = conversation.tools is not None, json.dumps(switches) if switches else ""
        if key not in self._templates:
            if len(self._templates) == _MOST_DIALECTS:
                self._templates.clear()
            dialect = Dialect(self._tokenizer, with_tools=key[0], variables=switches)
            self._templates[key] = Template(self._tokenizer, dialect, self._ends, self._terminators)
        return self._templates[key]

    def _encoded(self, conversations: list[list[Example]]) -> list[Ids | None]:
        examples = [(example, _answers_of(example)) for own in conversations for example in own]
        texts = [text for example, answers in examples for text in (example.text, *(lead for _, lead in answers))]
        encoded = iter(self._tokenizer.encode_rendered(texts))
        marked = (self._marked(len(example.ends), answers, encoded) for example, answers in examples)
        return [np.concatenate([next(marked) for _ in own]) if own else None for own in conversations]

    def _marked(self, terminators: int, answers: list[_Answer], encoded: Iterator[list[int]]) -> Ids:
        """Mark the answers in the next example. A token that spans the start of an answer counts as part of it."""
        ids = np.array(next(encoded), np.uint32)
        places = np.flatnonzero((ids[:, None] == self._ends.ids).any(axis=1)).tolist()
        if len(places) != terminators:
            raise InputError(
                "The tokenizer gives ordinary text the id that ends a turn. Set data.end_token to a special token."
            )
        marked = ids.copy()
        for terminator, _ in answers:
            first, end = places[terminator - 1] if terminator else 0, places[terminator] + 1
            lead = next(encoded)[: end - 1 - first]
            differing = np.flatnonzero(ids[first : first + len(lead)] != lead)
            start = first + (differing[0] if len(differing) else len(lead))
            marked[max(start, 1) : end] |= TRAINED  # nothing predicts an example's first token
        marked[-1] |= LAST
        return marked


def _as_pair(marked: Ids) -> Ids:
    """Score both examples from the same token on, and up to the end of the template's text, as TRL does."""
    examples = np.split(marked, np.flatnonzero(marked & LAST)[:1] + 1)
    targets = [np.flatnonzero(example & TRAINED) for example in examples]
    for example, own in zip(examples, targets, strict=True):
        example[min(each[0] for each in targets) : own[0]] |= TRAINED
        example[own[-1] :] |= TRAINED
    return marked


def _answers_of(example: Example) -> list[_Answer]:
    ends = [(bisect_left(example.ends, start), start) for start in example.answers]
    return [_Answer(end, example.text[example.ends[end - 1] if end else 0 : start]) for end, start in ends]
