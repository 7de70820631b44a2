"""Tells what the columns of an MDS folder are for, from their names and encodings."""

import re
from collections.abc import Collection
from typing import Literal, NamedTuple

from nightrun.errors import InputError

Columns = dict[str, str]  # the encoding of each, by its name
Role = Literal["ids", "labels", "attention", "loss", "positions", "documents", "types", "turns", "prompt", "response"]

ONE_COLUMN = "or set `field` to one column of text or tokens to train on all of that"

_TOKEN_NAMES = ("tokens", "input_ids")
_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_BESIDE_TOKENS: dict[str, Role] = {
    **dict.fromkeys(("labels", "label_ids", "targets", "target_ids"), "labels"),
    **dict.fromkeys(("attention_mask", "attention_masks"), "attention"),
    **dict.fromkeys(("loss_mask", "loss_masks", "label_mask", "labels_mask", "target_mask"), "loss"),
    **dict.fromkeys(("completion_mask", "response_mask", "assistant_mask", "assistant_masks"), "loss"),
    **dict.fromkeys(("sequence_id", "sequence_ids", "seq_ids", "document_ids", "segment_ids"), "documents"),
    "position_ids": "positions",
    "token_type_ids": "types",
}
_ONLY_DESCRIBE_TOKENS = ("special_tokens_mask", "offset_mapping")
_ABOUT_THE_LOSS = re.compile(
    r"mask|weight|loss|chosen|rejected|reward|advantage|logp|logit|seq_?lens"
    r"|^(labels|targets)$|^(prompt|response|answer|completion|output|target)_(ids|tokens|len|length|start)$"
)
_CONVERSATIONS = {"messages", "conversations", "conversation", "chosen", "rejected"}
_CONVERSATIONS |= {"chosen_response", "response_chosen", "preferred_output"}
_PROMPTS, _ANSWERS = {"prompt", "instruction"}, {"response", "completion", "output"}


class NoColumn(InputError):
    """No one column of a folder holds its text or its tokens."""


class Roles(NamedTuple):
    """The columns that make up a folder's examples."""

    names: dict[Role, str]
    can_stream: bool = False
    """Whether the ids could be read in place, were the other columns to mark nothing."""


def one_column(location: str, columns: Columns, field: str | None) -> str:
    """Return the name of the column of text or tokens, for a source that reads only one."""
    usable = [name for name in columns if _is_text_or_tokens(columns[name])]
    for wanted in (field,) if field else (*_TOKEN_NAMES, "text"):
        if matches := [name for name in usable if name == wanted] or _named(usable, {wanted.lower()}):
            break
    else:
        # Beside a column of these names, a lone string is the sample's id or a part of it, and not its text.
        unreadable = _named(columns.keys() - usable, {*_TOKEN_NAMES, "text", "turns", *_CONVERSATIONS, *_ANSWERS})
        matches = [] if field or unreadable else usable
    if len(matches) == 1:
        return matches[0]
    if not field and _is_pair_of_texts(columns):
        raise NoColumn(
            f"{location} holds llm-foundry's prompts and responses. Name it as a source's only path to train on them "
            "as they are, or set `form` or --form to `chat` to put them through the chat template."
        )
    listed = ", ".join(f"{name} ({encoding})" for name, encoding in columns.items())
    problem = f"has no column {field!r} of text or tokens" if field else "has no one column of text or tokens"
    raise NoColumn(f"{location} {problem}; its columns are {listed}. Set `field` to a column of str or integers.")


def could_be_chat(columns: Columns) -> bool:
    """Whether the samples may be read like the records of any chat file."""
    if _named(columns, {*_TOKEN_NAMES, "turns"}):
        return False
    return bool(_named(columns, _CONVERSATIONS) or (_named(columns, _PROMPTS) and _named(columns, _ANSWERS)))


def roles_in(location: str, columns: Columns) -> Roles | None:
    """Return each column's role, or None unless the folder holds examples as llm-foundry or transformers write them."""
    if _is_pair_of_texts(columns):
        return Roles({"prompt" if name == "prompt" else "response": name for name in columns})
    turns = [name for name in _named(columns, {"turns"}) if columns[name] == "json"]
    if not (main := turns[0] if turns else _column_of_ids(location, columns)):
        return None
    has_text = any(columns[name] == "str" for name in _named(columns, {"text"}))
    has_labels = any(_BESIDE_TOKENS.get(name.lower()) in ("labels", "loss") for name in columns)
    if has_text and not (turns or has_labels or _is_text_or_tokens(columns[main])):
        return None  # the text says all that the ids do
    names: dict[Role, str] = {"turns" if turns else "ids": main}
    for name, encoding in columns.items():
        role = None if turns else _BESIDE_TOKENS.get(name.lower())
        if name == main or name.lower() in _ONLY_DESCRIBE_TOKENS:
            continue
        if role and role not in names and _holds_arrays(encoding):
            names[role] = name
        elif role or _may_mark_tokens(name.lower(), encoding):
            raise _unknown(location, columns, name, main)
    if not turns and len(names) == 1:
        return None
    if not _holds_arrays(columns[main]):
        raise InputError(
            f"{location} has its token ids in {main} ({columns[main]}), which is not read. Write them as an ndarray."
        )
    if quality_columns := _named(columns, {"label", "train"}):  # they rate a whole example, as in KTO's data
        raise _unknown(location, columns, quality_columns[0], main)
    return Roles(names, can_stream=_is_text_or_tokens(columns[main]))


def _column_of_ids(location: str, columns: Columns) -> str | None:
    named = [name for wanted in _TOKEN_NAMES for name in _named(columns, {wanted})]
    if arrays := [name for name in named if _holds_arrays(columns[name])]:
        return min(arrays, key=lambda name: not _is_text_or_tokens(columns[name]))
    if unreadable := _named(columns, {"input_ids"}):
        return unreadable[0]
    try:
        lone = one_column(location, columns, None)
    except NoColumn:
        return None
    return None if columns[lone] == "str" else lone


def _unknown(location: str, columns: Columns, name: str, main: str) -> InputError:
    return InputError(
        f"{location} has the column {name} ({columns[name]}) beside {main}. It may change what is to be trained on, "
        f"and nightrun cannot honour it. Write the folder without it, {ONE_COLUMN}."
    )


def _may_mark_tokens(name: str, encoding: str) -> bool:
    about_tokens = name in _TOKEN_NAMES or name.endswith("_ids") or name == "label"
    return bool(
        encoding.startswith("ndarray") or _ABOUT_THE_LOSS.search(name) or (about_tokens and _holds_arrays(encoding))
    )


def _is_pair_of_texts(columns: Columns) -> bool:
    """Whether the only columns are a prompt and its response, which is when llm-foundry reads them as such."""
    return set(columns.values()) == {"str"} and set(columns) in ({"prompt", "response"}, {"prompt", "completion"})


def _is_text_or_tokens(encoding: str) -> bool:
    kind, *details = encoding.split(":")
    return kind in ("str", "bytes") or (kind == "ndarray" and (not details or details[0] in _INTEGERS))


def _holds_arrays(encoding: str) -> bool:
    return encoding.partition(":")[0] in ("ndarray", "bytes", "json")


def _named(names: Collection[str], wanted: Collection[str]) -> list[str]:
    return [name for name in names if name.lower() in wanted]
