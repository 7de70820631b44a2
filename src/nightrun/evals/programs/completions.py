"""What a model is asked for a programming problem, and how its answer becomes a program."""

import ast
import re
import textwrap
import warnings
from contextlib import suppress

from nightrun.data.eval_tasks import Row
from nightrun.evals.programs.sandbox.launch import Parts

# A base model's function is over at the next line of these kinds. The first five are those of HumanEval's paper.
STOP_STRINGS = ("\nclass", "\ndef", "\n#", "\nif", "\nprint", "\n@", "\n```")

_BLOCK = re.compile(r"(?ms)^( *)(?:[^\n`]*:[ \t]*)?(`{3,}|~{3,})[ \t]*([\w+#-]*)[^\n`]*\n(.*?)(?:^ *\2|\2[ \t]*$|\Z)")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)


def chat_request(row: Row) -> str:
    code = row.contexts[0].strip("\n")
    return f"Complete this Python function. Answer with the whole function in one code block.\n\n```python\n{code}\n```"


def continued(row: Row, prompt: str, text: str) -> Parts:
    """Return the program in which `text` follows the prompt, with its tests."""
    return [("program", prompt + text), _tests(row)]


def answered(row: Row, reply: str) -> Parts:
    """Return the program in a chat model's reply, with its tests. It may rely on the prompt's imports and helpers."""
    prompt, blocks = row.contexts[0].rstrip(), _code_blocks(reply)
    defines = re.compile(rf"(?m)^(?:(?:async )?def |class ){row.entry_point}\b|^{row.entry_point} ?=")
    whole = [place for place, block in enumerate(blocks) if defines.search(textwrap.dedent(block))]
    if not whole:  # It may have written only the body.
        body = next(iter(blocks), "")
        is_indented = body.lstrip("\n")[:1].isspace()
        return continued(row, prompt, "\n" + (body if is_indented else textwrap.indent(body, " " * 4)))
    # A later version corrects an earlier one, unless it was cut short. Blocks before it may hold its helpers.
    blocks = [*map(textwrap.dedent, blocks)]
    last = ([place for place in whole if _parsed(blocks[place])] or whole)[-1]
    helpers = [block for block in blocks[:last] if _only_defines(block)]
    given = [("prompt", source) for source in (prompt, f"{prompt} pass") if _parsed(source)][:1]
    program = _without_demo(blocks[last], row.entry_point)
    return [*given, *(("helpers", block) for block in helpers), ("program", program), _tests(row)]


def _tests(row: Row) -> tuple[str, str]:
    return "tests", f"{row.tests}\n\ncheck({row.entry_point})\n"


def _code_blocks(reply: str) -> list[str]:
    """Return the fenced blocks that may be Python. A reply with no fence is taken for code, and a thought never is."""
    reply = reply.replace("\r\n", "\n").rpartition("</think>")[2].partition("<think>")[0]
    if not (found := _BLOCK.findall(reply)):
        return [reply]
    python = [(indent, code) for indent, _, language, code in found if re.fullmatch(r"(?i)(py(thon)?3?)?", language)]
    return [re.sub(rf"(?m)^{indent}", "", code) for indent, code in python]


def _parsed(source: str) -> ast.Module | None:
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        return ast.parse(source)
    return None


def _only_defines(source: str) -> bool:
    module = _parsed(source)
    return module is not None and all(isinstance(each, _DEFINITIONS + _IMPORTS) for each in module.body)


def _without_demo(source: str, entry_point: str) -> str:
    """Cut off the examples after the last definition, as stop strings do. They may read input, or assert wrongly."""
    body = module.body if (module := _parsed(source)) else []
    defined = {each.name: place for place, each in enumerate(body) if isinstance(each, _DEFINITIONS)}
    for statement in body[max(defined.values(), default=len(body)) + 1 :]:
        calls = [each.func for each in ast.walk(statement) if isinstance(each, ast.Call)]
        called = {each.id for each in calls if isinstance(each, ast.Name)}
        if called & {entry_point, "print", "input", *(defined if isinstance(statement, ast.Expr) else ())}:
            return "\n".join(source.split("\n")[: statement.lineno - 1])
    return source
