"""Trained tokens a second in a full fine-tune of SmolLM2-135M on a CPU, beside TRL's SFTTrainer. It needs `trl`.

Both read the same conversations, which ask for the functions of Python's own library, and train only on the answers.
"""

import argparse
import ast
import json
import os
import sys
import sysconfig
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from benchmarks.frame import check, option_parser, positive, print_table, run_benchmark
from benchmarks.job import Job
from benchmarks.nightrun_job import NightrunJob
from benchmarks.turns import seconds_a_step
from benchmarks.workload import ENDLESS
from nightrun.config.load import config_from
from nightrun.drills.doctor.plain_loop import precisions_to_try
from nightrun.lm.feed import TokenFeed
from nightrun.lm.job import prepare_language_model_job
from nightrun.store.run_config import first_history

_MODEL, _LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024
_EXAMPLES, _MOST_CHARACTERS = 600, 2000  # so that each fits in a sample
_GROUP = 4  # examples that take the place of a sample when TRL does not pack


def conversations(most_characters: int) -> Iterator[list[dict[str, str]]]:
    for source in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.parse(source.read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and node.body[1:] and (description := ast.get_docstring(node)):
                node.body = node.body[1:]
                turns = {"user": f"Write `{node.name}` in Python. {description}", "assistant": ast.unparse(node)}
                if sum(map(len, turns.values())) <= most_characters:
                    yield [{"role": key, "content": turns[key]} for key in turns]


def download_model() -> str:
    return snapshot_download(_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def write_examples(folder: Path) -> Path:
    lines = [json.dumps({"messages": each}) for each in islice(conversations(_MOST_CHARACTERS), _EXAMPLES)]
    file = folder / "examples.jsonl"
    file.write_text("\n".join(lines) + "\n")
    return file


def jobs_of(options: argparse.Namespace, folder: Path) -> dict[str, Job]:
    model = download_model()
    examples, jobs = write_examples(folder), {}
    sizes = {"length": _LENGTH, "batch": options.batch, "microbatch": 1}
    if options.baseline == "grouped":
        sizes |= {"batch": _GROUP * options.batch, "microbatch": _GROUP}
    for precision in precisions_to_try(torch.device("cpu")):
        values = {"model": model, "precision": precision, "examples": examples, "folder": folder / precision, **sizes}
        command = [sys.executable, "-m", "benchmarks.trl_trainer", *(f"--{key}={values[key]}" for key in values)]
        command += ["--grouped"] * (options.baseline == "grouped")
        jobs[precision] = Job(
            command, folder / precision, folder / precision / "metrics.jsonl", {"HF_HUB_OFFLINE": "1"}
        )
    config = {
        "model": {"from": model},
        "data": {"seq_len": _LENGTH, "holdout": 0, "sources": {"chat": str(examples)}},
        "train": {"duration": f"{ENDLESS} steps", "batch_size": options.batch},
    }
    return jobs | {"nightrun": NightrunJob(config, folder / "nightrun")}


def targets_of_ours(job: NightrunJob, steps: int) -> int:
    """Count the trained tokens of the timed steps, by reading them as a worker does."""
    prepared = prepare_language_model_job(config_from(job.resolved_config()), None)
    config, batch = prepared.config, prepared.config.train.batch_size
    targets = TokenFeed(config, prepared.corpus, first_history(config)).read(batch, steps * batch).targets
    return int((targets >= 0).sum())


def targets_of_theirs(folder: Path, steps: int) -> int:
    return sum(
        json.loads(line)["targets"] for line in (folder / "metrics.jsonl").read_text().splitlines()[1 : 1 + steps]
    )


def measure(options: argparse.Namespace, folder: Path) -> None:
    check(find_spec("trl"), "this needs TRL: pip install trl")
    os.environ["NIGHTRUN_CACHE"] = str(folder / "cache")  # the job's, from which its samples are read again
    jobs, steps = jobs_of(options, folder), options.steps
    seconds, ours = seconds_a_step(jobs, warmup=1, steps=steps), jobs.pop("nightrun")
    assert isinstance(ours, NightrunJob)
    ours.check_quiet_between_turns()
    results = {
        f"SFTTrainer, {options.baseline}, {name}": (targets_of_theirs(folder / name, steps), steps * seconds[name])
        for name in jobs
    }
    best, precision = (
        max(count / time for count, time in results.values()),
        ours.resolved_config()["train"]["precision"],
    )
    results[f"nightrun, {precision}"] = targets_of_ours(ours, steps), steps * seconds["nightrun"]
    print(f"{_MODEL}, {steps} steps of {options.batch} samples of {_LENGTH} tokens\n")
    rows = [["", "trained tokens", "seconds", "a second", "ratio"]]
    for name, (count, time) in results.items():
        rows.append([name, f"{count:,}", f"{time:.1f}", f"{count / time:.1f}", f"{count / time / best:.2f}x"])
    print_table(rows)


if __name__ == "__main__":
    parser = option_parser(__doc__)
    parser.add_argument("--batch", type=positive, default=4, help="packed samples a step")
    batching = "whether TRL packs the examples, or batches those of like length, which spares it a masked attention"
    parser.add_argument("--baseline", choices=("grouped", "packed"), default="grouped", help=batching)
    parser.add_argument("--steps", type=positive, default=2, help="timed steps of each job, after one of warm-up")
    run_benchmark(measure, parser)
