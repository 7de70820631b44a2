"""Commands that start a run or look at one."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[
    Path, typer.Argument(metavar="CONFIG", help="A YAML config, or a run directory.", readable=False)
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Override dotted config keys with YAML values.")
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory.", readable=False)]
PrintJob = Annotated[bool, typer.Option("--print-job", help="Print the job for the cluster, and submit nothing.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]


def train(
    config: ConfigFile,
    overrides: Overrides = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Go on in the background, and restart a supervisor that dies or freezes.")
    ] = False,
    print_job: PrintJob = False,
) -> None:
    """Train to the end under the watchdog. The same command again resumes, and so does naming the run directory."""
    from nightrun.launch.train import describe_job
    from nightrun.launch.train import train as train_to_the_end

    if print_job:
        print(describe_job(config, *overrides or ()), end="")
    elif detach:
        from nightrun.launch.detach.command import train_detached

        raise typer.Exit(train_detached(config, overrides or ()))
    else:
        train_to_the_end(config, *overrides or ())


def stop(run: Run) -> None:
    """Have a run save and stop, and wait until it has."""
    from nightrun.launch.stop import stop as stop_run
    from nightrun.rundir import RunDir

    stop_run(RunDir(run), lambda line: print(line, flush=True))


def status(run: Run, as_json: AsJson = False) -> None:
    """Show where a run stands."""
    from nightrun.report.status import describe_status
    from nightrun.rundir import RunDir, read_status

    if os.path.isfile(RunDir(run).scheduler):
        from nightrun.launch.standing import standing

        found = standing(RunDir(run))
    else:
        found = read_status(RunDir.open(run))
    print(json.dumps(asdict(found)) if as_json else describe_status(found))


def logbook(run: Run, as_json: AsJson = False) -> None:
    """Tell a run's incidents in plain words."""
    from nightrun.report.logbook import whole_logbook
    from nightrun.rundir import RunDir
    from nightrun.rundir.journal import read_journal

    entries = list(read_journal(RunDir.open(run).logbook))
    print(json.dumps(entries) if as_json else whole_logbook(entries))
