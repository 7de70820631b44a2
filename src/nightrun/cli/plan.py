"""`nightrun plan`: forecasts a run before it starts."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from nightrun.cli.options import AsJson
from nightrun.text import printable

_MOST = 65_536


def plan(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="CONFIG|KEY=VALUE", help="A YAML config, and then keys to override.")
    ] = None,
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="A preset such as llama-8b, or a Hugging Face name, folder or config.json."),
    ] = None,
    tokens: Annotated[
        str | None, Option(metavar="N", help="Such as 1T. Default: the config's, or the compute-optimal number.")
    ] = None,
    budget: Annotated[str | None, Option(metavar="USD", help="Choose the size and the length for this sum.")] = None,
    overtrain: Annotated[
        float | None, Option(metavar="TIMES", help="So many times the compute-optimal tokens, for cheap inference.")
    ] = None,
    gpu: Annotated[str | None, Option(metavar="NAME", help="Such as h100 or a100-40gb; or cpu.")] = None,
    gpus: Annotated[
        int | None, Option(metavar="N", min=1, max=_MOST, help="Without spares. Default: enough to take a week.")
    ] = None,
    spares: Annotated[int | None, Option(metavar="N", min=0, max=4096, help="Default: the best number.")] = None,
    price: Annotated[float | None, Option("--gpu-hour-price", metavar="USD", help="Default: a rough rent.")] = None,
    assume: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Replace one assumption.")] = None,
    trace: Annotated[str | None, Option(metavar="FILE", help="Replay a real cluster's failures.")] = None,
    trace_nodes: Annotated[
        int | None, Option(metavar="N", min=1, max=10**6, help="That cluster's nodes, with those that never failed.")
    ] = None,
    calibrate: Annotated[bool, Option("--calibrate", help="Time a few real steps of the config.")] = False,
    ladder: Annotated[bool, Option("--ladder", help="Train nine small runs, and fit a scaling law.")] = False,
    ladder_scale: Annotated[
        float | None, Option(metavar="SHARE", help="The largest of them, as a share of the run's width and length.")
    ] = None,
    law: Annotated[Path | None, Option(metavar="FILE", help="The law.json of a ladder.", readable=False)] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the planned config.", readable=False)] = None,
    force: Annotated[bool, Option("--force", help="Replace that file if it exists.")] = False,
    as_json: AsJson = False,
) -> None:
    """Forecast a run's time, cost, memory, loss and failures.

    It starts from a config, a model or a budget, and prints each assumption with its source.
    """
    from nightrun.config.output import check_destination
    from nightrun.plan.planner import make_plan
    from nightrun.plan.request import Request, parse_number
    from nightrun.plan.wording import describe_plan
    from nightrun.plan.writing import next_step, write_config

    overrides = list(arguments or ())
    has_config = bool(overrides) and ("=" not in overrides[0] or os.path.isfile(overrides[0]))
    request = Request(
        config=Path(overrides.pop(0)) if has_config else None,
        overrides=overrides,
        model=model,
        tokens=None if tokens is None else max(1, round(parse_number("--tokens", tokens, "20B or 1T"))),
        budget=None if budget is None else parse_number("--budget", budget, "500 or 200k"),
        overtrain=overtrain,
        gpu=gpu,
        gpus=gpus,
        spares=spares,
        price=price,
        assume=assume or (),
        trace=trace,
        trace_nodes=trace_nodes,
        calibrate=calibrate,
        ladder=ladder,
        ladder_scale=ladder_scale,
        law=law and law.expanduser(),
        progress=not as_json,
    )
    if out:
        check_destination(out := out.expanduser(), force=force)
    found = make_plan(request)
    print(json.dumps(found.as_json(), allow_nan=False) if as_json else describe_plan(found))
    if out:
        write_config(found, out)
        if not as_json:
            print(printable(f"\n{next_step(found, out)}"))
