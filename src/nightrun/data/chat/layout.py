"""Lays a conversation out as the texts of examples, in which each answer follows the prompt that it gets at inference.

One text holds as many answers as it can. An answer starts another where the template rewrites what came before, or
writes less of the answer once it is no longer the last.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from nightrun.data.chat.conversation import MAX_CHARACTERS, Conversation, Turn
from nightrun.data.chat.dialect import Dialect
from nightrun.data.chat.parts import TAGS, Part, RenderedText, TaggedConversation
from nightrun.data.tokenizers.chat_template import PLACEHOLDER, Message, TemplateRefusal
from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.data.tokenizers.turn_ends import TurnEnds

_WORDS = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)  # a heading is never cut inside one


class LeftOut(TemplateRefusal):
    """The template does not write a part of the conversation."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"The chat template leaves out {what}. Set data.chat_template to one that writes it, or take it out of "
            "the record."
        )


class Example(NamedTuple):
    """The rendered text of one training example, with the positions of its answers."""

    text: str
    ends: list[int]
    """Where each token that ends a turn starts."""
    answers: list[int]
    """Where each answer starts, from the last to the first. It runs through the next end of a turn."""


class Template(NamedTuple):
    """All that is known of the template that a conversation is rendered with."""

    tokenizer: Tokenizer
    dialect: Dialect
    ends: TurnEnds
    end_pattern: re.Pattern[str]

    def ends_in(self, text: str) -> list[int]:
        return [found.start() for found in self.end_pattern.finditer(text)]


def lay_out(conversation: Conversation, template: Template) -> list[Example]:
    """Render a conversation as examples. Raise `TemplateRefusal`, naming the part, if the template drops any."""
    return _Layout(conversation, template).examples()


class _Renderer:
    """A conversation, or its tagged copy, ready to be rendered up to any turn."""

    def __init__(self, template: Template, turns: Sequence[Turn], tools: Any, variables: dict[str, Any]) -> None:
        self._tokenizer, self._dialect, self.turns = template.tokenizer, template.dialect, turns
        self._messages = self._dialect.messages(turns)
        self._tools, self._variables = self._dialect.tools(tools), variables

    def prompt(self, answer: int) -> str:
        return self._render(self._messages[:answer], prompt=True)

    def through(self, answer: int) -> str:
        return self._render(self._messages[: answer + 1], prompt=False)

    def start_of(self, answer: int, last: int, prompt: str, text: str) -> int:
        """Return where an answer's targets start. Without a generation prompt, that is after the turn's heading."""
        if "add_generation_prompt" in self._dialect.template:
            return len(prompt)
        name = {"name": name} if (name := self.turns[answer].name) else {}
        later = [] if self.turns[answer].calls else self._messages[answer + 1 : last + 1]
        with suppress(TemplateRefusal):
            other = [*self._messages[:answer], {"role": "assistant", "content": PLACEHOLDER, **name}, *later]
            before, found, _ = self._render(other, prompt=False).partition(PLACEHOLDER)
            if found and text.startswith(before) and before[len(prompt) :].strip():
                return len(before)
        return len(prompt)

    def completion(self, answer: int, *, adding_reasoning: bool) -> str:
        """Return what the model should write after its prompt, if the template's text does not continue that.

        With `adding_reasoning`, the template cuts reasoning out of every answer, so it is put back here.
        """
        dialect, turn = self._dialect, self.turns[answer]
        asked, written = self._tails(answer, turn._replace(reasoning="", frame=None) if adding_reasoning else turn)
        opened = dialect.opens_reasoning(asked)
        heading = asked[: asked.rindex(dialect.opening)] if opened else asked
        shared = _shared_start(heading, written)
        body = written[shared:]
        closed = shared < len(heading.rstrip()) or asked.rstrip().endswith(dialect.closing)
        if turn.reasoning and not opened and (closed or (adding_reasoning and dialect.closing not in dialect.template)):
            switch = ", as its prompt switches reasoning off (see 'chat_template_kwargs')" if closed else ""
            raise LeftOut(f"the reasoning of message {answer + 1} (assistant){switch}")
        if not opened and not adding_reasoning:
            return body
        if body.lstrip().startswith(dialect.opening):
            body = body.lstrip().removeprefix(dialect.opening).lstrip()
        if turn.reasoning and not adding_reasoning:
            return body
        if not body.startswith(dialect.closing):
            body = f"{dialect.closing}\n\n" + body.lstrip("\n")
        reasoning = f"{dialect.hidden(turn.reasoning.strip())}\n" if turn.reasoning else ""
        return ("" if opened else f"{dialect.opening}\n") + reasoning + body

    def _tails(self, answer: int, turn: Turn) -> tuple[str, str]:
        """Return what follows the previous message in the prompt, and in the conversation with the answer."""
        before = self.turns[answer - 1]
        if before.calls:
            *others, call = before.calls
            before = before._replace(calls=(*others, call._replace(name=call.name + PLACEHOLDER)))
        else:
            before = before._replace(content=before.content + PLACEHOLDER, result=None)
        messages = self._dialect.messages([*self.turns[: answer - 1], before, turn])
        asked, written = self._render(messages[:-1], prompt=True), self._render(messages, prompt=False)
        if PLACEHOLDER not in asked or PLACEHOLDER not in written:
            raise LeftOut(f"message {answer} ({before.role})")
        return asked.rpartition(PLACEHOLDER)[2], written.rpartition(PLACEHOLDER)[2]

    def _render(self, messages: Sequence[Message], *, prompt: bool) -> str:
        return self._tokenizer.render_chat(messages, prompt=prompt, tools=self._tools, **self._variables)


def _shared_start(one: str, other: str) -> int:
    if other.startswith(one):
        return len(one)
    pairs = zip(_WORDS.finditer(one), _WORDS.finditer(other), strict=False)
    return sum(len(ours[0]) for ours, _ in takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))


class _TagPositions:
    """Where the tags stand in the tagged copy of an example."""

    def __init__(self, text: str, parts: list[Part], template: Template) -> None:
        found = [(each.start(), int(each[1])) for each in TAGS.finditer(text) if int(each[1]) < len(parts)]
        self._places, self._turns = [at for at, _ in found], [parts[number].turn for _, number in found]
        self.first = {number: at for at, number in reversed(found)}
        self._ends = template.ends_in(text)

    def has_as_one_turn(self, parts: list[Part]) -> bool:
        """Whether an end of a turn follows these parts of an answer, with no such end or other message among them."""
        places = [self.first[part.number] for part in parts]
        if not places:
            return True
        if (end := bisect_left(self._ends, min(places))) == len(self._ends) or self._ends[end] < max(places):
            return False
        within = slice(bisect_left(self._places, min(places)), bisect_left(self._places, self._ends[end]))
        return all(turn == parts[0].turn for turn in self._turns[within])


class _Layout:
    """Splits one conversation into examples, from its last answer back, and checks that each part is written."""

    def __init__(self, conversation: Conversation, template: Template) -> None:
        self._template, self._source = template, template.dialect.template
        turns = [template.dialect.with_reasoning_apart(turn) for turn in conversation.turns]
        for name, value in conversation.variables.items():
            if value and isinstance(value, str | list | dict) and name not in self._source:
                raise LeftOut("its 'documents'" if name == "documents" else f"{name!r} of its 'chat_template_kwargs'")
        tagged = TaggedConversation(turns, conversation.tools, conversation.variables)
        self._real = _Renderer(template, turns, conversation.tools, conversation.variables)
        self._copy = _Renderer(template, tagged.turns, tagged.tools, tagged.variables)
        self._parts = tagged.parts
        self._targets: dict[int, list[Part]] = defaultdict(list)
        for part in self._parts:
            if part.is_target:
                self._targets[part.turn].append(part)

    def examples(self) -> list[Example]:
        examples: list[Example] = []
        unseen, characters = [part for part in self._parts if not part.is_target], 0
        trace, last = None, 0
        for answer in reversed([number for number, turn in enumerate(self._real.turns) if turn.trained]):
            prompt = self._real.prompt(answer)
            if examples and examples[-1].text.startswith(prompt):
                start = self._real.start_of(answer, last, prompt, examples[-1].text)
                if self._fault(answer, start, examples[-1], trace) is None:
                    examples[-1].answers.append(start)
                    continue
            (example, trace), last = self._ending_with(answer, prompt), answer
            examples.append(example)
            rendered = RenderedText(example.text, self._source)
            unseen = [part for part in unseen if not (_is_in(trace, part) and rendered.holds(part))]
            if len(examples) > 1 and (characters := characters + len(example.text)) > MAX_CHARACTERS:
                raise TemplateRefusal(
                    "The chat template rewrites earlier turns, so its answers need examples of their own, and those "
                    f"have more than {MAX_CHARACTERS:,} characters in all. Split the conversation."
                )
        if unseen:
            raise LeftOut(unseen[0].name)
        return examples[::-1]

    def _ending_with(self, answer: int, prompt: str) -> tuple[Example, _TagPositions | None]:
        text, copy = self._real.through(answer), None
        with suppress(TemplateRefusal):  # a template that checks exact words refuses the tagged copy
            copy = self._copy.through(answer)
        reasoning = [part for part in self._targets[answer] if part.is_reasoning]
        cut = bool(reasoning) and not (
            RenderedText(text, self._source).holds(reasoning[0]) and _is_in(self._trace(copy), reasoning[0])
        )
        if text.startswith(prompt) and not cut:
            start = self._real.start_of(answer, answer, prompt, text)
        else:
            text, start = prompt + self._real.completion(answer, adding_reasoning=cut), len(prompt)
            copy = copy and self._copy.prompt(answer) + self._copy.completion(answer, adding_reasoning=cut)
        if not self._template.end_pattern.search(text, start):
            ends = self._template.ends
            closing = ends.after_call if self._real.turns[answer].calls else ends.after_answer
            text, copy = text + closing, copy and copy + closing
        example, trace = Example(text, self._template.ends_in(text), [start]), self._trace(copy)
        if fault := self._fault(answer, start, example, trace):
            raise fault
        return example, trace

    def _trace(self, copy: str | None) -> _TagPositions | None:
        return None if copy is None else _TagPositions(copy, self._parts, self._template)

    def _fault(self, answer: int, start: int, example: Example, trace: _TagPositions | None) -> TemplateRefusal | None:
        """Return an error unless the targets from `start` are that whole answer with its terminator."""
        parts, end = self._targets[answer], bisect_left(example.ends, start)
        if absent := [part for part in parts if not _is_in(trace, part)]:
            return LeftOut(absent[0].name)
        if end == len(example.ends) or (trace and not trace.has_as_one_turn(parts)):
            kind = "tool call" if self._real.turns[answer].calls else "answer"
            return TemplateRefusal(
                f"The chat template does not end each {kind} with a special token, such as {{{{ eos_token }}}}, "
                "so the model could not learn to stop."
            )
        targets = RenderedText(example.text[start : example.ends[end]], self._source)
        return next((LeftOut(part.name) for part in parts if not targets.holds(part)), None)


def _is_in(trace: _TagPositions | None, part: Part) -> bool:
    return trace is None or part.number in trace.first
