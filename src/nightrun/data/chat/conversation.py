"""The one form in which a conversation is held, whatever form its record had."""

import json
from typing import Any, NamedTuple

MAX_MESSAGES = 1000  # a template is rendered once for each answer, with all that came before it
MAX_CHARACTERS = 2**24

ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")


class Call(NamedTuple):
    """A call of a tool."""

    name: str
    arguments: dict[str, Any] | None
    """The parsed arguments, or None if they are text that is not a JSON object."""
    text: str | None = None
    """The arguments as the record wrote them, if that was as a string."""
    given: dict[str, Any] | None = None
    """The call as the record had it, with its `id` and whatever else a template may read."""

    @property
    def arguments_text(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False) if self.text is None else self.text


class Turn(NamedTuple):
    """One message."""

    role: str
    content: str
    trained: bool = False
    name: str = ""
    reasoning: str = ""
    frame: tuple[str, str] | None = None
    """The text before and after the reasoning, if the record wrote the reasoning inside the content."""
    calls: tuple[Call, ...] = ()
    call_id: Any = None
    """For a tool's message, the id of the call that it answers."""
    result: Any = None
    """What a tool gave, if that was an object or a list. `content` then has it as JSON."""

    @property
    def texts(self) -> list[str]:
        calls = [f"{call.name} {call.arguments_text}" for call in self.calls]
        return [*filter(None, [self.reasoning]), self.content, *calls]


class Conversation(NamedTuple):
    """The messages of one record. `place` names its file and line."""

    place: str
    turns: list[Turn]
    """The turns up to the last that is trained on. Empty if none is."""
    tools: list[Any] | None
    variables: dict[str, Any]
    """Further variables for the template: the record's `documents` and `chat_template_kwargs`."""
    rejected: "Conversation | None" = None
    """In a preference pair, the worse conversation. Each is trained on only from where the two part."""

    @property
    def text(self) -> str:
        """All its text, which cleaning judges and a tokenizer is trained on."""
        worse = [turn for turn in self.rejected.turns if turn.trained] if self.rejected else []
        return "\n\n".join(text for turn in (*self.turns, *worse) for text in turn.texts)


def function_of(given: Any) -> Any:
    """Return the part of a call or a definition that has its name, which may be the whole of it."""
    return given["function"] if isinstance(given, dict) and isinstance(given.get("function"), dict) else given


def wrapped(function: Any) -> dict[str, Any]:
    return {"type": "function", "function": function}


def parameters_of(tool: Any) -> dict[str, Any] | None:
    """Return a tool's parameters by name, or None if its definition does not list them."""
    function = function_of(tool)
    schema = function.get("parameters") if isinstance(function, dict) else None
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties if isinstance(properties, dict) else None
