"""Reads a record in any of the usual layouts of preference data as two conversations that begin alike."""

import re
from functools import partial
from itertools import takewhile
from typing import Any

from nightrun.data.chat import forms
from nightrun.data.chat.conversation import REASONING_KEYS, Conversation, Turn
from nightrun.data.chat.messages import REPAIR, answer, as_text, listed_turns, parsed
from nightrun.data.readers.record import BadRecord, folded

_SPEAKERS = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # of Anthropic's HH-RLHF
_SPEAKER_KEYS = {"role", "from"}
_TEXT_KEYS = {"content", "value", "tool_calls", "function_call", "refusal"}
_LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|from|content)['"]\s*:""")
_PROMPTS = (*forms.PROMPTS, "question")
_OF_ONE_ANSWER = (*REASONING_KEYS, "tool_calls", "loss_mask")


def pair_in(record: dict[str, Any], place: str, *, columnar: bool = False) -> Conversation:
    """Return the chosen conversation, with the other as its `rejected`. It has no turns if it states no preference."""
    fields = forms.known_fields(record, columnar)
    names = next((pair for pair in forms.PREFERENCES if all(map(fields.__contains__, pair))), None)
    if names is None:
        good, bad = next((pair for pair in forms.PREFERENCES if any(map(fields.__contains__, pair))), ("", ""))
        lacks = f"{bad if good in fields else good!r}" if good else "'chosen' and 'rejected'"
        raise BadRecord(f"it has no {lacks}, and this source is preference pairs. {REPAIR}")
    if stray := next((name for name in _OF_ONE_ANSWER if fields.get(name) not in (None, "", [], False)), None):
        raise BadRecord(f"its {stray!r} could belong to either answer. Move it into that answer's message.")
    request = fields.get("input")
    request = parsed(request) if isinstance(request, str) and request.startswith("{") else request
    if isinstance(request, dict) and "messages" in request:  # as OpenAI has it
        fields |= forms.known_fields(request, columnar)
        del fields["input"]
    elif "input" in fields and all(fields.get(name, "") == "" for name in (*forms.TURNS, *_PROMPTS)):
        fields["prompt"] = fields.pop("input")
    values = [fields[name] for name in names]
    filled = [each for each in values if each not in ("", "[]")]
    if filled and all(map(_is_cell_of_messages, filled)):
        values = [_from_cell(value, name) for name, value in zip(names, values, strict=True)]
    chosen, rejected = (
        forms.conversation_of(fields, place, partial(_side, fields, name, value))
        for name, value in zip(names, values, strict=True)
    )
    if not chosen.turns:
        return chosen
    good_turns, bad_turns = _trained_where_they_differ(chosen.turns, rejected.turns, names)
    return chosen._replace(turns=good_turns, rejected=rejected._replace(turns=bad_turns) if good_turns else None)


def _is_cell_of_messages(value: Any) -> bool:
    """Whether a text is messages as JSON or as Python, even damaged. An answer in JSON may have a `role` too."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return False
    if (cell := parsed(value)) is None:
        return bool(_LIST_OF_MESSAGES.match(value))
    listed = cell if isinstance(cell, list) else [cell]
    keys = [{folded(str(key)) for key in each} if isinstance(each, dict) else set() for each in listed]
    return bool(keys) and all(each & _SPEAKER_KEYS for each in keys) and any(each & _TEXT_KEYS for each in keys)


def _from_cell(value: Any, name: str) -> Any:
    if not isinstance(value, str) or not value:
        return value
    if not isinstance(cell := parsed(value), list | dict):
        raise BadRecord(
            f"its {name!r} looks like messages, and is not JSON. It may be cut short, or lack its commas, as when "
            "pandas writes an array. Save the data as JSONL or Parquet."
        )
    return cell


def _side(fields: dict[str, Any], name: str, value: Any, tool_lists: list[Any]) -> list[Turn]:
    """Return the whole conversation of one answer."""
    if not isinstance(value, list | dict):
        return _side_of_text(fields, name, as_text(value, name), tool_lists)
    if not (own := _messages(value, name, tool_lists)):
        raise BadRecord(f"its {name!r} has no message. {REPAIR}")
    has_prompt = own[0].role != "assistant" and any(turn.role == "user" for turn in own)
    try:
        prompt, is_listed = _prompt(fields, tool_lists)
    except BadRecord:
        if has_prompt:  # what stands beside a whole conversation is often only what it was made from
            return own
        raise
    if prompt and _said(own[: len(prompt)]) == _said(prompt):
        return own
    if own[0].role == "assistant":
        return [*prompt, *own]
    if not prompt or (has_prompt and not is_listed):
        return own
    system = list(takewhile(lambda turn: turn.role in ("system", "developer"), prompt))
    if own[0].role != "user" or _said(own[: len(prompt) - len(system)]) != _said(prompt[len(system) :]):
        raise BadRecord(f"its {name!r} begins with other messages than its prompt. Keep one of the two.")
    return [*system, *own]


def _side_of_text(fields: dict[str, Any], name: str, text: str, tool_lists: list[Any]) -> list[Turn]:
    prompt, spoken = _prompt(fields, tool_lists)[0], _spoken(text)
    if spoken and (not prompt or spoken[0].content == prompt[0].content.strip()):
        return spoken
    if not prompt:
        raise BadRecord(
            f"its {name!r} is plain text, and it has no 'prompt'. Add that field, or write both answers as whole "
            "lists of messages."
        )
    # After HH-RLHF's `Assistant:`, an answer begins with a space that is not part of it.
    follows_speaker = any(str(fields.get(each, "")).endswith("\n\nAssistant:") for each in _PROMPTS)
    return [*prompt, answer(text.strip() if follows_speaker else text)]


def _messages(value: Any, name: str, tool_lists: list[Any]) -> list[Turn]:
    is_one = isinstance(value, dict) and not all(isinstance(each, list) for each in value.values())
    return listed_turns([value] if is_one else value, name, tool_lists)


def _prompt(fields: dict[str, Any], tool_lists: list[Any]) -> tuple[list[Turn], bool]:
    """Return the turns that stand beside the answers, and whether they are a list that is meant as the prompt."""
    listed = forms.first_filled(fields, forms.TURNS)
    if listed and fields[listed] not in ("", "[]", []):
        turns = listed_turns(fields[listed], listed, tool_lists)
        # Some datasets repeat the chosen conversation there, for supervised tuning.
        is_copy = bool(turns) and turns[-1].role == "assistant"
        turns = turns[:-1] if is_copy else turns
        forms.refuse_stray_texts(turns, fields, _PROMPTS)
        return turns, not is_copy
    names = (forms.first_filled(fields, forms.PROMPTS), "question", "input")
    name = next((each for each in names if each and fields.get(each, "") != ""), None)
    if name is None:
        return [], False
    if forms.holds_messages(given := fields[name]) or (_is_cell_of_messages(given) and given.lstrip().startswith("[")):
        return listed_turns(_from_cell(given, name), name, tool_lists), True
    parts = [as_text(fields[each], each) for each in dict.fromkeys((name, *forms.CONTEXTS)) if each in fields]
    text = "\n\n".join(part for part in parts if part.strip())
    if (turns := _spoken(text)) and turns[-1] == Turn("assistant", ""):
        return turns[:-1], False
    return [Turn("user", text)] if text else [], False


def _spoken(text: str) -> list[Turn]:
    """Parse a text of `Human:` and `Assistant:` paragraphs. Any other text gives no turns."""
    before, *parts = _SPEAKERS.split(text)
    if before or parts[:1] != ["Human"]:
        return []
    said = zip(parts[::2], map(str.strip, parts[1::2]), strict=True)
    return [Turn("user" if speaker == "Human" else "assistant", words) for speaker, words in said]


def _said(turns: list[Turn]) -> list[Turn]:
    return [turn._replace(trained=False) for turn in turns]


def _trained_where_they_differ(
    chosen: list[Turn], rejected: list[Turn], names: tuple[str, str]
) -> tuple[list[Turn], list[Turn]]:
    """Mark the answers after the turns that both have. Without a preference to learn, return no turns."""
    sides = [_said(chosen), _said(rejected)]
    for name, turns in zip(names, sides, strict=True):
        while turns and turns[-1].role != "assistant":
            turns.pop()
        if not turns:
            raise BadRecord(f"its {name!r} has no message of the assistant. {REPAIR}")
    if sides[0] == sides[1]:
        return [], []
    shared = len(list(takewhile(lambda both: both[0] == both[1], zip(*sides, strict=False))))
    if any(shared == len(turns) or turns[shared].role != "assistant" for turns in sides):
        raise BadRecord(
            f"its {names[0]!r} and {names[1]!r} are not two answers to one prompt: they part at message {shared + 1}, "
            f"which is not the assistant's in both. {REPAIR}"
        )
    if not shared:
        raise BadRecord("its answers follow no prompt. Add a 'prompt', or begin both lists with the user's message.")
    if not any("".join(turn.texts).strip() for turn in sides[0][shared:] if turn.role == "assistant"):
        return [], []
    good, bad = (
        [turn._replace(trained=at >= shared and turn.role == "assistant") for at, turn in enumerate(turns)]
        for turns in sides
    )
    return good, bad
