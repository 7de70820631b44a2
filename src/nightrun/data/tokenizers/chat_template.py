"""Renders chat templates in a Jinja sandbox, with the variables and filters that transformers offers them."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from nightrun.errors import InputError

Message = Mapping[str, Any]  # `role` and `content`, and whatever else a template may read

# Plain text, so that it suits any vocabulary. The answer starts after a line end, where tokenizers start a new token.
DEFAULT_TEMPLATE = """\
{%- if bos_token is defined and bos_token != eos_token %}{{ bos_token }}{% endif %}
{%- for message in messages %}
    {{- message['role'] | capitalize + ':\\n' + message['content'] }}
    {{- eos_token if message['role'] == 'assistant' else '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"""

# Prompts and answers with nothing around them but the end token, as an MDS folder of examples is trained on.
BARE_TEMPLATE = (
    "{% for message in messages %}{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{% endfor %}"
)

TEMPLATE_FILE = "chat_template.jinja"
PLACEHOLDER = "5820174963058"  # stands for a text in a template; no filter changes digits
TODAY = datetime(2025, 1, 1)  # the same files must give the same tokens on any day
_HIDDEN = re.compile("[\udc00-\udcff]+")
_BEYOND_ASCII = re.compile("[^\x00-\x7e\udc00-\udcff]+")


class TemplateRefusal(InputError):
    """A valid template does not accept this conversation."""


class Hidden(str):
    """A text that `hide` leaves alone, because its special tokens are markup and the user's are escaped already."""


def any_of(tokens: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))


def hide(value: Any, special: re.Pattern[str]) -> Any:
    """Escape special tokens in a user's text as lone surrogates, which no template and no well-formed text holds."""
    if isinstance(value, Hidden):
        return str(value)
    if isinstance(value, str):
        return special.sub(lambda found: "".join(chr(0xDC00 + byte) for byte in found[0].encode()), well_formed(value))
    if isinstance(value, Mapping):
        return {hide(key, special): hide(each, special) for key, each in value.items()}
    return [hide(each, special) for each in value] if isinstance(value, list | tuple) else value


def reveal(text: str) -> str:
    """Undo `hide`."""
    if text.isascii():
        return text
    shown = _HIDDEN.sub(lambda found: bytes(ord(each) - 0xDC00 for each in found[0]).decode(errors="replace"), text)
    return well_formed(shown)


def well_formed(text: str) -> str:
    """Replace lone surrogates, which JSON escapes and command lines can hold and UTF-8 cannot, with U+FFFD."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)


def render(template: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    compiled = compile_template(template)
    try:
        return compiled.render({"messages": messages, "tools": None, "documents": None, **variables})
    except Exception as error:  # a template is a program, and can fail in any way
        raise TemplateRefusal(
            f"The chat template does not take this conversation ({reveal(str(error))[:300]})."
        ) from error


@lru_cache(maxsize=8)
def compile_template(template: str) -> Any:
    from jinja2 import TemplateSyntaxError, nodes
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """Marks the assistant's text for transformers. Here that is found from the generation prompt."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> nodes.Node:
            line = next(parser.stream).lineno
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)

    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_raise_exception, strftime_now=TODAY.strftime)
    try:
        return sandbox.from_string(template)
    except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
        place = f"line {error.lineno}: " if isinstance(error, TemplateSyntaxError) else ""
        raise InputError(
            f"The chat template is not valid Jinja ({place}{error}). Set data.chat_template to a file with a sound one."
        ) from error


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """The `tojson` filter. Unlike Jinja's, it escapes neither HTML nor what `hide` wrote, which `reveal` must find."""
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys)
    return _BEYOND_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text) if ensure_ascii else text


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)
