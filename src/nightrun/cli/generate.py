"""`nightrun generate`, and what `nightrun chat` shares with it. torch is imported only when it runs."""

import json
import sys
from dataclasses import asdict
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from nightrun.cli.options import Encoding
from nightrun.errors import InputError
from nightrun.text import printable

if TYPE_CHECKING:
    from nightrun.generate.language_model import LanguageModel
    from nightrun.generate.sampling import Options


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run directory, RUN@STEP, RUN@best, a folder or a Hugging Face name.")
]
MaxNewTokens = Annotated[int, typer.Option(min=0, help="Stop after this many tokens.")]
TopK = Annotated[int | None, typer.Option(min=1, help="Sample among this many likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Sample among the fewest tokens that hold this much probability.")]
Penalty = Annotated[float, typer.Option(help="Above 1, tokens that the text already has are less likely.")]
Stop = Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Stop before this text. Repeat for more.")]
Seed = Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")]
OnDevice = Annotated[Device, typer.Option(help="Where to compute.")]


def generate(
    model: Model,
    prompt: Annotated[
        list[str] | None,
        typer.Argument(metavar="PROMPT", help="The texts to continue. An empty one starts a new document."),
    ] = None,
    prompt_file: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="A file that is one prompt; - is standard input. Repeat for more."),
    ] = None,
    batch_file: Annotated[
        str | None, typer.Option(metavar="FILE", help='A prompt on each line, as text or as {"prompt": ...}.')
    ] = None,
    encoding: Encoding = None,
    max_new_tokens: MaxNewTokens = 200,
    temperature: Annotated[float, typer.Option(min=0, help="Lower is more predictable; 0 is greedy.")] = 0.8,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: Penalty = 1.0,
    stop: Stop = None,
    seed: Seed = None,
    batch_size: Annotated[int, typer.Option(min=1, help="The most prompts to compute at once.")] = 16,
    device: OnDevice = Device.cpu,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each prompt.")] = False,
) -> None:
    """Continue a prompt, and print only the continuation."""
    prompts = _gather(prompt or [], prompt_file or [], batch_file, encoding)
    options: Options = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "repetition_penalty": repetition_penalty,
        "stop": stop,
        "seed": seed,
    }
    language_model = load_for(model, device, options)
    if len(prompts) == 1 and not as_json:
        for piece in language_model.stream(prompts[0], **options):
            show(piece)
        print()
        return
    for index, completion in enumerate(language_model.completions(prompts, batch_size=batch_size, **options)):
        if as_json:
            print(json.dumps({"prompt": prompts[index], **asdict(completion)}), flush=True)
        else:
            show(("\n" if index else "") + completion.text + "\n")


def _gather(texts: list[str], files: list[str], batch_file: str | None, encoding: str | None) -> list[str]:
    from nightrun.cli.prompt_files import STANDARD_INPUT, read_prompt, read_prompts

    if sum(map(bool, (texts, files, batch_file is not None))) != 1:
        raise InputError(
            'Give the prompts in one way: as arguments ("" is empty), by --prompt-file or by --batch-file.'
        )
    if files.count(STANDARD_INPUT) > 1:
        raise InputError("Standard input can be read only once. Give `--prompt-file -` once.")
    if batch_file is not None:
        return read_prompts(batch_file, encoding)
    return texts or [read_prompt(file, encoding) for file in files]


def load_for(model: str, device: Device, options: "Options") -> "LanguageModel":
    """Check the sampling options and the device, and then load the model."""
    import torch

    from nightrun.generate.language_model import LanguageModel
    from nightrun.generate.sampling import Settings
    from nightrun.models.loading.sources import read_source

    Settings(**options)  # A mistake in them should not wait for the weights.
    if device == Device.cuda and not torch.cuda.is_available():
        raise InputError("torch finds no CUDA device on this machine. Leave out --device.")
    language_model = LanguageModel(read_source(model, runs_on=device.value))
    language_model.module.to(device.value)
    return language_model


def show(text: str) -> None:
    """Print a model's text, with control characters escaped if it goes to a terminal."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
