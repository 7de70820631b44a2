"""`nightrun eval` beside lm-evaluation-harness: the same model, rows, examples and scores, on all cores.

With the model loaded, each side is timed from the rows' text to their scores; the harness's own setting up is left
out. It gets the batch size that was fastest in a trial.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.frame import check, option_parser, positive, print_table, run_benchmark
from nightrun.data.eval_tasks import Form, Task, read_tasks
from nightrun.evals.in_context import InContextTasks
from nightrun.evals.prompts import shuffled
from nightrun.evals.runner import Hardware, Runner
from nightrun.evals.suite import Request
from nightrun.models.loading.sources import Source, read_source

_BATCH_SIZES = (2, 8, 32)
_TRIAL_ROWS = 8


def write_for_harness(task: Task, folder: Path) -> Path:
    """In the order in which we draw examples, of which the harness takes the first."""
    rows = (task.rows[number] for number in shuffled(len(task.rows), 0))
    lines = (json.dumps({"query": row.contexts[0], "choices": row.answers, "gold": row.gold}) for row in rows)
    folder.mkdir(exist_ok=True)
    (file := folder / f"{task.name}.jsonl").write_text("\n".join(lines))
    return file


def run_harness(options: argparse.Namespace, file: Path, shots: int, batch_size: int) -> dict[str, Any]:
    script = Path(__file__).with_name("harness_side.py")
    command = [sys.executable, "-P", script, options.model, str(shots), str(batch_size), file]
    done = subprocess.run(command, capture_output=True, text=True)
    check(done.returncode == 0, f"the harness failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])[file.stem]


def compare(
    options: argparse.Namespace, source: Source, task: Task, shots: int, batch_size: int, folder: Path
) -> tuple[float, float, list[str]]:
    theirs = run_harness(options, write_for_harness(task, folder), shots, batch_size)
    began = time.perf_counter()
    tasks = InContextTasks([Request(task.name, task, shots, range(len(task.rows)))])
    ours = tasks.score(Runner(source, Hardware.choose("cpu", None, "fp32")))
    scores, seconds = ours.tasks[task.name], time.perf_counter() - began
    samples = [line["loglikelihoods"] for line in ours.samples]
    pairs = zip((samples[number] for number in shuffled(len(samples), 0)), theirs["loglikelihoods"], strict=True)
    error = max(abs(one - other) for pair in pairs for one, other in zip(*pair, strict=True))
    check(error < 2e-3, f"{task.name}: the log-likelihoods differ by {error}")
    for name in ("acc", "acc_per_char"):
        check(abs(scores[name] - theirs[name]) < 1e-9, f"{task.name}: {name} is {scores[name]}, not {theirs[name]}")
    times = [f"{theirs['seconds']:.1f} s", f"{seconds:.1f} s", f"{theirs['seconds'] / seconds:.2f}x"]
    return theirs["seconds"], seconds, [f"{len(task.rows):,}", f"{scores['acc']:.4f}", f"{error:.0e}", *times]


def measure(options: argparse.Namespace, folder: Path) -> None:
    tasks, source = read_tasks(options.tasks), read_source(options.model)
    check(all(task.form is Form.MULTIPLE_CHOICE for task in tasks), "every task must be multiple choice")
    table = [["task", "shots", "rows", "acc of both", "largest difference", "harness", "nightrun", "speed"]]
    for shots, rows in ((0, options.rows), (5, options.five_shot_rows)):
        trial = write_for_harness(
            Task(tasks[0].location, tasks[0].rows[: _TRIAL_ROWS * (1 if shots else 5)]), folder / "trial"
        )
        batch_size = min(_BATCH_SIZES, key=lambda size: run_harness(options, trial, shots, size)["seconds"])
        totals = [0.0, 0.0]
        for task in tasks:
            *seconds, cells = compare(options, source, Task(task.location, task.rows[:rows]), shots, batch_size, folder)
            totals = [total + more for total, more in zip(totals, seconds, strict=True)]
            table.append([task.name, str(shots), *cells])
        times = [*(f"{total:.1f} s" for total in totals), f"{totals[0] / totals[1]:.2f}x"]
        table.append([f"all, harness at batch {batch_size}", str(shots), "", "", "", *times])
    print_table(table)


if __name__ == "__main__":
    parser = option_parser(__doc__)
    parser.add_argument("tasks", nargs="+", help="multiple-choice task files")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--rows", type=positive, default=200, help="the first rows of each task, at zero shots")
    parser.add_argument("--five-shot-rows", type=positive, default=40, help="and at five")
    run_benchmark(measure, parser)
