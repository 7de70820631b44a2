"""Runs every benchmark whose result is a ratio, one after another. Each times its own baseline."""

import argparse
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.frame import option_parser
from benchmarks.workload import write_text

_MULTIPLE_CHOICE = ("copa.jsonl", "piqa.jsonl", "arc_easy.jsonl")
_HARNESS_TASKS = ("arc_easy.jsonl", "arc_easy.jsonl:letters", "piqa.jsonl", "arc_easy.jsonl:drawn-letters")
_SELF_CONTAINED = ("throughput", "save_stall", "recovery", "goodput", "guard_cost", "loader", "prepare", "decoding")
NAMES = (*_SELF_CONTAINED, "dashboard", "sharded_memory", "slow_link", "quality", "long_attention", "forecasts")
NAMES += ("exact_sum", "architectures", "precision", "tuning", "dpo", "frozen_weights", "evaluation", "harness_tasks")
NAMES += ("live_eval", "mfu")


class Lacking(Exception):
    """What a benchmark needs and was not given."""


def arguments_of(name: str, options: argparse.Namespace) -> list[object]:
    if name in ("evaluation", "harness_tasks", "live_eval") and not options.tasks:
        raise Lacking("--tasks")
    match name:
        case "quality" | "long_attention" | "architectures" | "exact_sum" | "precision":
            return [options.text]
        case "forecasts":
            return ["--text", options.text]
        case "live_eval":
            return sorted(options.tasks.glob("*.jsonl"))[:15]
        case "evaluation" | "harness_tasks" if not find_spec("lm_eval"):
            raise Lacking("lm-eval")
        case "evaluation":
            return [options.tasks / file for file in _MULTIPLE_CHOICE]
        case "harness_tasks":
            return [options.tasks / task for task in _HARNESS_TASKS]
        case "tuning" | "dpo" if not find_spec("trl"):
            raise Lacking("trl")
        case "mfu" if not torch.cuda.is_available():
            raise Lacking("a GPU")
    return []


def outcome_of(name: str, options: argparse.Namespace) -> str:
    try:
        command = ["-m", f"benchmarks.{name}", *map(str, arguments_of(name, options))]
    except Lacking as lacking:
        return f"skipped: it needs {lacking}"
    print(f"\n== python {shlex.join(command)}\n", flush=True)
    return "FAILED" if subprocess.run([sys.executable, *command]).returncode else "done"


def main() -> None:
    parser = option_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, metavar="NAME", help="the ones to run")
    parser.add_argument("--text", type=Path, help="tiny Shakespeare, for the docs' figures; or else Python's source")
    parser.add_argument("--tasks", type=Path, help=f"a folder of task files, with {', '.join(_MULTIPLE_CHOICE)}")
    options = parser.parse_args()
    for flag in ("text", "tasks"):
        if (path := getattr(options, flag)) and not Path(path).exists():
            parser.error(f"--{flag}: there is no {path}")
    with TemporaryDirectory(prefix="nightrun-benchmark-") as folder:
        options.text = options.text or write_text(Path(folder))
        outcomes = {name: outcome_of(name, options) for name in options.only}
    print("", *(f"{name:16}{outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit("FAILED" in outcomes.values())


if __name__ == "__main__":
    main()
