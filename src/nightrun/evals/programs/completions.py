"""What a model is asked for a programming problem, and how its answer becomes a program."""

import ast
import re
import textwrap
import warnings
from contextlib import suppress
from itertools import takewhile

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
    return [("program", _without_examples(prompt + text, row.entry_point)), _tests(row)]


def answered(row: Row, reply: str) -> Parts:
    """Return the program in a chat model's reply, with its tests. It may rely on the prompt's imports and helpers."""
    prompt, name, blocks = row.contexts[0].rstrip(), row.entry_point, _code_blocks(reply)
    dedented = [*map(textwrap.dedent, blocks)]
    versions = [_without_examples(block, name) for block in dedented if _defines(block, name)]
    if not versions:  # It may have written only the body.
        body = next(iter(blocks), "")
        is_indented = body.lstrip("\n")[:1].isspace()
        return continued(row, prompt, "\n" + (body if is_indented else textwrap.indent(body, " " * 4)))
    # A later version corrects an earlier one, unless it was cut short.
    program = ([each for each in versions if _statements(each)] or versions)[-1]
    given = [("prompt", source) for source in (prompt, f"{prompt} pass") if _statements(source)][:1]
    return [*given, ("helpers", _helpers(program, dedented)), ("program", program), _tests(row)]


def _tests(row: Row) -> tuple[str, str]:
    return "tests", f"{row.tests}\n\ncheck({row.entry_point})\n"


def _code_blocks(reply: str) -> list[str]:
    """Return the fenced blocks that may be Python. A reply with no fence is taken for code, and a thought never is."""
    reply = reply.replace("\r\n", "\n").rpartition("</think>")[2].partition("<think>")[0]
    if not (found := _BLOCK.findall(reply)):
        return [reply]
    python = [(indent, code) for indent, _, language, code in found if re.fullmatch(r"(?i)(py(thon)?3?)?", language)]
    return [re.sub(rf"(?m)^{indent}", "", code) for indent, code in python]


def _statements(source: str) -> list[ast.stmt]:
    """Return the statements at the top level. Source that is not valid Python has none."""
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        return ast.parse(source).body
    return []


def _defines(source: str, name: str) -> bool:
    return bool(re.search(rf"(?m)^(?:(?:async )?def |class ){name}\b|^{name} ?=", source))


def _names_given(statement: ast.stmt) -> list[str]:
    if isinstance(statement, _IMPORTS):
        return [each.asname or each.name.partition(".")[0] for each in statement.names]
    return [statement.name] if isinstance(statement, _DEFINITIONS) else []


def _helpers(program: str, blocks: list[str]) -> str:
    """Return the definitions and imports in the reply's blocks that the program uses and lacks.

    The rest is left out, as it may be a test or another version that needs a package which the sandbox does not have.
    """
    offered = [(block, each) for block in blocks for each in _statements(block)]
    by_name = {name: each for _, each in offered for name in _names_given(each)}
    needed = _statements(program)
    for name in (name for each in needed for name in _names_given(each)):
        by_name.pop(name, None)
    needed += [each for _, each in offered if "*" in by_name and "*" in _names_given(each)]
    for statement in needed:  # which grows, as a helper may use another
        used = [each.id for each in ast.walk(statement) if isinstance(each, ast.Name)]
        needed += [by_name.pop(name) for name in used if name in by_name]
    return "\n".join("\n".join(block.split("\n")[_lines(each)]) for block, each in offered if each in needed)


def _lines(statement: ast.stmt) -> slice:
    first = min(each.lineno for each in [statement, *getattr(statement, "decorator_list", ())])
    return slice(first - 1, statement.end_lineno)


def _without_examples(source: str, entry_point: str) -> str:
    """Cut off the examples after the last definition. They may read input, assert wrongly or break off at the limit."""
    source = _valid_start(source, entry_point)
    body = _statements(source)
    defined = {each.name: place for place, each in enumerate(body) if isinstance(each, _DEFINITIONS)}
    for statement in body[max(defined.values(), default=len(body)) + 1 :]:
        calls = [each.func for each in ast.walk(statement) if isinstance(each, ast.Call)]
        called = {each.id for each in calls if isinstance(each, ast.Name)}
        if called & {entry_point, "print", "input", *(defined if isinstance(statement, ast.Expr) else ())}:
            return "\n".join(source.split("\n")[: statement.lineno - 1])
    return source


def _valid_start(source: str, entry_point: str) -> str:
    """Drop what is not Python after the function. Only a line with no indent ends it, so a broken one stays broken."""
    ends = [*(line.start() for line in re.finditer(r"(?m)^[^\s#]", source)), len(source)]
    starts = takewhile(lambda start: _defines(start, entry_point), (source[:end] for end in reversed(ends)))
    return next(filter(_statements, starts), source)
