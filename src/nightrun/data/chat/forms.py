"""Reads a record in any of the usual forms of instruction and chat data as a conversation."""

from collections.abc import Callable, Iterator
from typing import Any

from nightrun.data.chat.conversation import MAX_CHARACTERS, MAX_MESSAGES, REASONING_KEYS, Conversation, Turn
from nightrun.data.chat.messages import (
    MEDIA,
    REPAIR,
    answer,
    as_flag,
    as_list,
    as_objects,
    as_text,
    is_missing,
    listed_turns,
    parsed,
    plain,
    text_of,
    tools_in,
    undo_columnar_changes,
    without_foreign_nulls,
)
from nightrun.data.readers.record import BadRecord, folded
from nightrun.data.tokenizers.chat_template import well_formed

TURNS = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt")
_ANSWERS = ("response", "completion", "output")
CONTEXTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
PREFERENCES = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("preferred_output", "non_preferred_output"),
)
_QUALITY_FIELDS = ("label", "kto_tag", "train", "weight")
_OTHERS = ("loss_mask", "functions", "tool_calls", "documents", "chat_template_kwargs", "question")

# `FIELDS` show that a file is chat data. `ALL_FIELDS` are all those that are read.
FIELDS: tuple[str, ...] = ("prompt", "instruction", *TURNS, *_ANSWERS, *CONTEXTS, *_SYSTEMS, "history", "tools")
FIELDS += tuple(name for pair in PREFERENCES for name in pair)
ALL_FIELDS = (*FIELDS, *REASONING_KEYS, *_QUALITY_FIELDS, *MEDIA, *_OTHERS)

_KNOWN = frozenset(ALL_FIELDS)
_REASONING_SWITCHES = ("on", "off", "true", "false", "none", "low", "medium", "high")
_RESERVED_VARIABLES = ("self", "messages", "prompt", "add_generation_prompt")


def is_a_form(names: set[str]) -> bool:
    """Whether these fields make a conversation: a list of messages, or a prompt and an answer."""
    return not names.isdisjoint(TURNS) or not (names.isdisjoint(PROMPTS) or names.isdisjoint(_ANSWERS))


def is_a_pair(fields: dict[str, Any]) -> bool:
    """Whether these fields are a better and a worse answer."""
    return any(
        all(isinstance(fields.get(name), str | list | dict) for name in pair) and fields[pair[0]]
        for pair in PREFERENCES
    )


def conversation_in(record: dict[str, Any], place: str, *, columnar: bool = False) -> Conversation:
    """Parse a record, or raise `BadRecord`. `columnar` says that it is a row of Parquet or Arrow."""
    fields = known_fields(record, columnar)
    if is_a_pair(fields):
        raise BadRecord("it is a preference pair, and the source's first record is not. Keep the two kinds apart.")

    def read_turns(tool_lists: list[Any]) -> list[Turn]:
        listed = first_filled(fields, TURNS)
        if not listed or (fields[listed] == "" and first_filled(fields, PROMPTS)):
            return list(_prompt_and_answer(fields, record, tool_lists))
        # A `prompt` may be what generated the messages.
        refuse_stray_texts(turns := _listed(fields, listed, tool_lists), fields, ("instruction", *_ANSWERS))
        return turns

    conversation = conversation_of(fields, place, read_turns)
    turns = conversation.turns
    if turns and turns[0].trained:  # an answer to nothing teaches nothing, and templates take no empty conversation
        turns[0] = turns[0]._replace(trained=False)
    while turns and not turns[-1].trained:
        turns.pop()
    return conversation


def conversation_of(fields: dict[str, Any], place: str, read_turns: Callable[[list[Any]], list[Turn]]) -> Conversation:
    """Complete the turns of `read_turns` from a record's other fields. That adds any tools it finds to its argument."""
    if media := next((name for name in MEDIA if fields.get(name)), None):
        raise BadRecord(f"it has {media!r}, and only text is trained on. Remove that field, or the record.")
    variables = _variables(fields)
    tool_lists = [
        (name, given[name]) for given in (fields, variables) for name in ("tools", "functions") if name in given
    ]
    turns = read_turns(tool_lists)
    turns = _with_last_answer(_with_system([*_history(fields), *turns], fields), fields)
    _refuse_stray_context(turns, fields)
    tools: list[Any] = []
    for name, tool_list in tool_lists:
        tools += [tool for tool in tools_in(tool_list, name) if tool not in tools]
    if len(turns) > MAX_MESSAGES or sum(len(text) for turn in turns for text in turn.texts) > MAX_CHARACTERS:
        raise BadRecord(f"it has more than {MAX_MESSAGES:,} messages or {MAX_CHARACTERS:,} characters. Split it.")
    turns = [] if _is_marked_bad(fields) else without_foreign_nulls(turns, tools)
    variables = {name: value for name, value in variables.items() if name not in ("tools", "functions")}
    return Conversation(well_formed(place), turns, tools or None, variables)


def known_fields(record: dict[str, Any], columnar: bool) -> dict[str, Any]:
    fields = {}
    for key, value in record.items():
        if (name := folded(key)) in _KNOWN and not is_missing(value):
            if name in fields:
                raise BadRecord(f"several fields are named {name!r}. Rename all but one.")
            fields[name] = undo_columnar_changes(value) if columnar and isinstance(value, list | dict) else value
    return fields


def first_filled(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """Return the first of `names` that is filled, or else present. Others must repeat it or be a formatted prompt."""
    if not (present := [name for name in names if name in fields]):
        return None
    first, *others = [name for name in present if fields[name] != ""] or present[:1]
    for other in others:
        one, two = (str(fields[name]).strip() for name in (first, other))
        if names is not TURNS and two not in one and not (names is PROMPTS and one in two):
            raise BadRecord(f"its {first!r} and {other!r} differ, and only one can be used. Remove or rename one.")
    return first


def _listed(fields: dict[str, Any], name: str, tool_lists: list[Any]) -> list[Turn]:
    turns = listed_turns(fields[name], name, tool_lists)
    if fields.get("loss_mask", "") != "":
        flags = [as_flag(each) for each in as_list(fields["loss_mask"], "loss_mask")]
        if len(flags) != len(turns) or None in flags:
            raise BadRecord(f"its 'loss_mask' is not a 0 or 1 for each message. {REPAIR}")
        turns = [turn if flag else turn._replace(trained=False) for turn, flag in zip(turns, flags, strict=True)]
    reply = first_filled(fields, _ANSWERS) if turns and turns[-1].role != "assistant" else None
    if reply and fields[reply] not in ["", *(turn.content for turn in turns if turn.role == "assistant")]:
        return [*(turn._replace(trained=False) for turn in turns), *_reply(fields, reply, tool_lists)]
    return turns


def _prompt_and_answer(fields: dict[str, Any], record: dict[str, Any], tool_lists: list[Any]) -> Iterator[Turn]:
    prompt, reply = first_filled(fields, PROMPTS), first_filled(fields, _ANSWERS)
    if not prompt or not reply:
        lacks = _ANSWERS if prompt else PROMPTS if reply else ("messages", "conversations", *PROMPTS)
        if null := next((key for key in record if folded(key) in lacks), None):
            raise BadRecord(f"the field {null!r} is null. Fill it in, or remove the record.")
        has = ", ".join([repr(key[:40]) for key, value in record.items() if value is not None][:12]) or "no fields"
        raise BadRecord(f"there is no field {' or '.join(map(repr, lacks))}; the record has {has}. {REPAIR}")
    if holds_messages(fields[prompt]):
        yield from (turn._replace(trained=False) for turn in listed_turns(fields[prompt], prompt, tool_lists))
    else:
        parts = [as_text(fields[name], name) for name in (prompt, *CONTEXTS) if name in fields]
        yield Turn("user", "\n\n".join(part for part in parts if part.strip()))
    yield from _reply(fields, reply, tool_lists, listed=holds_messages(fields[prompt]))


def holds_messages(value: Any) -> bool:
    """Whether it is a list of messages, which in a table's cell is written as JSON or as Python."""
    if isinstance(value, str) and value.startswith("[") and "role" in value and isinstance(cell := parsed(value), list):
        return all(isinstance(each, dict) and "role" in each for each in cell)
    return isinstance(value, list)


def _reply(fields: dict[str, Any], name: str, tool_lists: list[Any], *, listed: bool = False) -> list[Turn]:
    if isinstance(fields[name], list) or (listed and holds_messages(fields[name])):
        return listed_turns(fields[name], name, tool_lists)
    return [answer(as_text(fields[name], name))]


def _history(fields: dict[str, Any]) -> Iterator[Turn]:
    for pair in as_list(fields.get("history", []), "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord(f"'history' must be a list of [prompt, response] pairs. {REPAIR}")
        yield from (Turn("user", as_text(pair[0], "history")), answer(as_text(pair[1], "history")))


def _with_system(turns: list[Turn], fields: dict[str, Any]) -> list[Turn]:
    if (
        not (name := first_filled(fields, _SYSTEMS))
        or not (text := text_of(fields[name], f"the field {name!r}")).strip()
    ):
        return turns
    if not turns or turns[0].role not in ("system", "developer"):
        return [Turn("system", text), *turns]
    if not turns[0].content.strip():
        return [turns[0]._replace(content=text), *turns[1:]]
    if text.strip() not in turns[0].content:
        raise BadRecord(f"its {name!r} differs from the system message that its messages start with. Keep one.")
    return turns


def _with_last_answer(turns: list[Turn], fields: dict[str, Any]) -> list[Turn]:
    """Attach the reasoning and tool calls that stand beside the messages to the last answer."""
    last = next((number for number in reversed(range(len(turns))) if turns[number].role == "assistant"), None)
    if last is None or fields.keys().isdisjoint((*REASONING_KEYS, "tool_calls")):
        return turns
    turn = turns[last]
    for name in REASONING_KEYS:
        given = fields.get(name, False)
        # Some datasets say there only whether, or how hard, the model was asked to reason.
        if isinstance(given, bool) or folded(trace := as_text(given, name)) in ("", *_REASONING_SWITCHES):
            continue
        if trace.strip() not in turn.reasoning and not (len(trace.split()) > 1 and trace.strip() in turn.content):
            if turn.reasoning:
                raise BadRecord(f"its {name!r} differs from the reasoning that its last answer has. Keep one.")
            turn = turn._replace(reasoning=trace)
    if fields.get("tool_calls") and not any(each.calls for each in turns):
        message = {"role": "assistant", "content": "", "tool_calls": fields["tool_calls"]}
        turn = turn._replace(calls=listed_turns([message], "tool_calls", [])[0].calls)
    was_empty = not "".join(turns[last].texts).strip()
    turn = turn._replace(trained=bool("".join(turn.texts).strip())) if was_empty else turn
    return [*turns[:last], turn, *turns[last + 1 :]]


def _refuse_stray_context(turns: list[Turn], fields: dict[str, Any]) -> None:
    for name in CONTEXTS:
        given = fields.get(name) or ""
        texts = [str(each).strip() for each in (given if isinstance(given, list) else [given])]
        if not all(any(well_formed(text) in turn.content for turn in turns) for text in texts if text):
            raise _stray(name)


def refuse_stray_texts(turns: list[Turn], fields: dict[str, Any], names: tuple[str, ...]) -> None:
    """Refuse a text in one of these fields that no message repeats."""
    for name in names:
        if isinstance(given := fields.get(name), str) and (text := _letters(given)):
            said = filter(None, (_letters(each) for turn in turns for each in turn.texts))
            if not any(text in each or each in text for each in said):
                raise _stray(name)


def _letters(text: str) -> str:
    return "".join(well_formed(text).split()).casefold()


def _stray(name: str) -> BadRecord:
    return BadRecord(f"its {name!r} is in none of its messages. Put it into one, or remove that field.")


def _variables(fields: dict[str, Any]) -> dict[str, Any]:
    variables = {}
    if given := fields.get("chat_template_kwargs"):
        given = parsed(given) if isinstance(given, str) else given
        if not isinstance(given, dict):
            raise BadRecord(f"the field 'chat_template_kwargs' does not hold an object. {REPAIR}")
        variables = {name: value for name, value in plain(given).items() if value is not None}
        if reserved := next((name for name in _RESERVED_VARIABLES if name in variables), None):
            raise BadRecord(f"its 'chat_template_kwargs' set {reserved!r}, which a record cannot. Remove that key.")
    if fields.get("documents") and (documents := plain(as_objects(fields["documents"], "documents"))):
        variables["documents"] = [each if isinstance(each, dict) else {"text": each} for each in documents]
    return variables


def _is_marked_bad(fields: dict[str, Any]) -> bool:
    """Whether the record is marked as one not to train on. A `label` that may be a class is refused."""
    label = folded(str(fields.get("label", "")))
    if label in ("0", "0.0", "-1", "no", "bad"):
        raise BadRecord(
            f"its 'label' is {label}, which may mark a bad answer or be a class. Write true or false there if it says "
            "whether to train on the answer, or else rename the field."
        )
    others = (as_flag(fields[name]) for name in _QUALITY_FIELDS[1:] if name in fields)
    return label in ("false", "undesirable", "rejected") or False in others
