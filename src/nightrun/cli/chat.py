"""`nightrun chat`. torch is imported only when it runs."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from nightrun.cli.chat_terminal import Terminal, remark, reply_to
from nightrun.cli.encoding import Encoding
from nightrun.cli.generate import (
    Device,
    MaxNewTokens,
    Model,
    OnDevice,
    Penalty,
    Seed,
    Stop,
    TopK,
    TopP,
    load_for,
    show,
)
from nightrun.errors import InputError

if TYPE_CHECKING:
    from nightrun.inference.conversation import Conversation
    from nightrun.inference.settings import Options


def chat(
    model: Model,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    system_file: Annotated[str | None, typer.Option(metavar="FILE", help="A file with the system prompt.")] = None,
    encoding: Encoding = None,
    max_new_tokens: MaxNewTokens = 512,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 is greedy. Default: 0.8 at a terminal, 0 with piped input.")
    ] = None,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: Penalty = 1.0,
    stop: Stop = None,
    seed: Seed = None,
    max_length: Annotated[
        int | None,
        typer.Option(min=2, help="Forget the oldest turns past this many tokens. Default: the model's limit."),
    ] = None,
    device: OnDevice = Device.cpu,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each piped message.")] = False,
) -> None:
    """Chat in the terminal. With piped input, each line is a message and only the replies are printed."""
    typed = sys.stdin is not None and sys.stdin.isatty()
    if typed and as_json:
        raise InputError("--json is for piped messages, as in `nightrun chat MODEL --json < messages.txt`.")
    system = _system_prompt(system, system_file, encoding)
    options: Options = {
        "max_new_tokens": max_new_tokens,
        "temperature": (0.8 if typed else 0) if temperature is None else temperature,
        "top_k": top_k,
        "top_p": top_p,
        "repetition_penalty": repetition_penalty,
        "stop": stop,
        "seed": seed,
    }
    language_model = load_for(model, device, options)
    conversation = language_model.conversation(system, max_length=max_length)
    if language_model.tokenizer and language_model.tokenizer.chat_template is None:
        remark(f"{model} has no chat template, so the default one is used. It may not have been tuned for chat.")
    if typed:
        Terminal(conversation, options).run()
    else:
        _answer_lines(conversation, options, as_json, encoding)


def _system_prompt(text: str | None, file: str | None, encoding: str | None) -> str | None:
    from nightrun.cli.prompt_files import STANDARD_INPUT, read_prompt

    if file is None:
        return text
    if text is not None:
        raise InputError("Give the system prompt in one way: by --system or by --system-file.")
    if file == STANDARD_INPUT:
        raise InputError("Standard input holds the messages. Name a file for --system-file.")
    return read_prompt(file, encoding).rstrip("\n")


def _answer_lines(conversation: "Conversation", options: "Options", as_json: bool, encoding: str | None) -> None:
    from nightrun.cli.prompt_files import piped_lines

    for number, message in piped_lines(encoding):
        try:
            pieces = reply_to(conversation, message, options)
        except InputError as error:
            raise InputError(f"standard input, line {number}: {error}") from error
        for piece in pieces:
            if not as_json:
                show(piece)
        assert conversation.last_reply is not None
        print(json.dumps({"message": message, **asdict(conversation.last_reply)}) if as_json else "", flush=True)
