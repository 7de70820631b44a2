"""Seconds a step of DPO on every weight of SmolLM2-135M, in fp32 on a CPU, beside TRL's DPOTrainer. It needs `trl`.

Each step of each job takes all the pairs, with the same optimizer, so their losses should agree too.
A pair asks for a function of Python's own library, and rejects the body of another.
"""

import argparse
import json
import os
import re
import sys
from importlib.util import find_spec
from itertools import islice, pairwise
from pathlib import Path

from benchmarks.frame import check, option_parser, positive, print_table, run_benchmark
from benchmarks.job import Job
from benchmarks.nightrun_job import NightrunJob
from benchmarks.tuning import conversations, download_model
from benchmarks.turns import seconds_a_step
from benchmarks.workload import ENDLESS
from nightrun.config.load import config_from
from nightrun.lm.job import prepare_language_model_job

_LENGTH, _MOST_CHARACTERS, _LR = 512, 600, 1e-6
_BASELINES = {"DPOTrainer": [], "DPOTrainer, reference scored ahead": ["--precompute"]}


def write_pairs(file: Path, count: int) -> Path:
    pairs = (
        {"prompt": own[:1], "chosen": own[1:], "rejected": other[1:]}
        for own, other in islice(pairwise(conversations(_MOST_CHARACTERS)), count)
    )
    file.write_text("".join(json.dumps(each) + "\n" for each in pairs))
    return file


def jobs_of(options: argparse.Namespace, folder: Path) -> dict[str, Job]:
    model, pairs, jobs = download_model(), write_pairs(folder / "pairs.jsonl", options.pairs), {}
    for number, (name, flags) in enumerate(_BASELINES.items()):
        own = folder / f"trl{number}"
        values = {"model": model, "pairs": pairs, "microbatch": options.microbatch, "lr": _LR, "folder": own}
        command = [sys.executable, "-m", "benchmarks.trl_dpo", *(f"--{key}={values[key]}" for key in values), *flags]
        jobs[name] = Job(command, own, own / "metrics.jsonl", {"HF_HUB_OFFLINE": "1"})
    config = {
        "model": {"from": model},
        "data": {"seq_len": _LENGTH, "holdout": 0, "sources": {"pairs": str(pairs)}},
        "optimizer": {"lr": _LR, "warmup_steps": 0, "schedule": "wsd", "weight_decay": 0, "betas": [0.9, 0.999]},
    }
    corpus = prepare_language_model_job(config_from({"run_dir": str(folder / "none"), **config}), None).corpus
    train = {"duration": f"{ENDLESS} steps", "batch_size": corpus.packings["pairs"].training, "precision": "fp32"}
    return jobs | {"nightrun": NightrunJob(config | {"train": train}, folder / "nightrun")}


def measure(options: argparse.Namespace, folder: Path) -> None:
    check(find_spec("trl"), "this needs TRL: pip install trl")
    os.environ["NIGHTRUN_CACHE"] = str(folder / "cache")
    jobs, steps = jobs_of(options, folder), options.steps
    seconds, ours = seconds_a_step(jobs, warmup=1, steps=steps), jobs["nightrun"]
    assert isinstance(ours, NightrunJob)
    ours.check_quiet_between_turns()
    logs = "".join(file.read_text() for file in (ours.run_dir / "logs").glob("*.log"))
    scoring = max(map(float, re.findall(r"scored the reference in (\S+) s", logs)))
    seconds["nightrun, with the scoring of its pairs"] = seconds["nightrun"] + scoring
    rows = [
        [name, f"{time:.1f}", *(f"{seconds[each] / time:.2f}x" for each in _BASELINES)]
        for name, time in seconds.items()
    ]
    print(f"{steps} steps of {options.pairs} pairs\n")
    print_table([["", "seconds a step", "beside the first", "beside the second"], *rows])
    files = {"DPOTrainer": folder / "trl0", "nightrun": ours.run_dir}
    lines = [[*map(json.loads, (each / "metrics.jsonl").read_text().splitlines())] for each in files.values()]
    rows = [[str(step + 1), *(f"{own[step]['loss']:.6f}" for own in lines)] for step in range(1 + steps)]
    print()
    print_table([["step", *(f"loss, {name}" for name in files)], *rows])


if __name__ == "__main__":
    parser = option_parser(__doc__)
    parser.add_argument("--pairs", type=positive, default=6, help="pairs a step")
    parser.add_argument("--microbatch", type=positive, default=1, help="pairs that TRL pads to one length")
    parser.add_argument("--steps", type=positive, default=2, help="timed steps of each job, after one of warm-up")
    run_benchmark(measure, parser)
