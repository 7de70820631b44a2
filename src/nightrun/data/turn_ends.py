"""Finds the tokens with which a chat template ends the assistant's turn."""

from typing import TYPE_CHECKING

from nightrun.data.chat_template import TemplateRefusal

if TYPE_CHECKING:
    from nightrun.data.tokenizer import Tokenizer


def turn_end_ids(tokenizer: "Tokenizer") -> list[int]:
    """The token that the template puts after an answer, and the end token."""
    probe = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Ansvar"}]
    try:
        after = tokenizer.render_chat(probe, prompt=False).rpartition("Ansvar")[2]
    except TemplateRefusal:
        after = ""
    markers = {token["id"] for token in tokenizer.spec.get("added_tokens", []) if token["content"].strip()}
    ends = [token for token in tokenizer.encode_rendered([after])[0] if token in markers]
    return list(dict.fromkeys([*ends[:1], tokenizer.end_id]))
