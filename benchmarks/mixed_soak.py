"""Detached runs under every kind of fault at once. Each must end by itself, with an undisturbed run's weights."""

import argparse
import json
import os
import random
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import yaml

from benchmarks.frame import Failure, check, option_parser, positive, print_table, run_benchmark
from benchmarks.job import PATIENCE, adopt_orphans, send
from benchmarks.nightrun_job import COMMAND
from benchmarks.outside_faults import WEIGHTS, OutsideFaults, our_processes
from benchmarks.workload import Shape

SHAPE = Shape(width=54, layers=1, heads=3, length=16, batch=8)
STEPS, JUNK = 400, range(201, 261)  # the guard goes back from the junk, in the undisturbed run too
WORKERS, SPARES = 3, 2
_PHRASES = ("the keeper wakes", "a slow river", "counts every star", "follows the owl", "one moth", "forgets her lamp")
_OUTSIDE_A_RUN = 35
_MOMENTS = {"any": 6, "a save": 2, "a rollback": 1}
_LONGEST_WAIT = 40  # steps that a fault waits for a save

Config = dict[str, Any]


class Planned(NamedTuple):
    step: int
    kind: str
    moment: str


def write_data(folder: Path) -> Path:
    """Text so easy that the junk in it does harm, and so short that the run reads any damage to its shard."""
    choose, batch, path = random.Random(0), SHAPE.length * SHAPE.batch, folder / "text.txt"
    text = " ".join(choose.choices(_PHRASES, k=STEPS * batch // 10))
    noise = "".join(choose.choices("0123456789ABCDEFGHIJ#$%&*+=", k=len(JUNK) * batch))
    start = (JUNK.start - 1) * batch
    path.write_text(text[:start] + noise + text[start:])
    return path


def base_config(text: Path) -> Config:
    config = SHAPE.config(text, STEPS)
    config["model"]["dropout"] = 0.1
    config["data"]["shuffle"] = False
    config["train"]["microbatch_size"] = 3
    return config | {"checkpoint": {"every": "20 steps"}, "guard": {"audit_every": "25 steps"}}


def rehearsed_faults(choose: random.Random) -> list[Config]:
    """One node computes wrong numbers for good, and is killed or loses its GPU before an audit may have found it."""

    def fault(kind: str, **more: Any) -> Config:
        return {"kind": kind, "step": choose.randrange(5, STEPS - 10), "rank": choose.randrange(WORKERS), **more}

    corrupt = fault("corrupt")
    soon = {"step": corrupt["step"] + choose.randrange(1, 9), "rank": corrupt["rank"]}
    return [
        corrupt,
        fault(choose.choice(["kill", "gpu_lost"]), **soon),
        fault("gpu_lost", lasts="1 seconds"),
        fault(choose.choice(["bitflip", "nan", "node_down"])),
        *(fault("oom") for _ in range(2)),
        *(fault("kill", during=moment) for moment in ("save", "audit", "reduce")),
    ]


def outside_faults(choose: random.Random) -> list[Planned]:
    kinds = choose.choices(list(WEIGHTS), list(WEIGHTS.values()), k=_OUTSIDE_A_RUN)
    moments = choose.choices(list(_MOMENTS), list(_MOMENTS.values()), k=_OUTSIDE_A_RUN)
    steps = (JUNK.start if each == "a rollback" else choose.randrange(1, STEPS - _LONGEST_WAIT) for each in moments)
    return sorted(map(Planned, steps, kinds, moments))


class DetachedRun:
    def __init__(self, config: Config, folder: Path) -> None:
        folder.mkdir(parents=True)
        self.dir, self.cache, self._config = folder / "run", folder / "cache", folder / "config.yaml"
        self._config.write_text(yaml.safe_dump({"run_dir": str(self.dir), **config}))
        self.high_water = self._read_bytes = 0
        self._moved_at = time.monotonic()

    def command(self, *arguments: object) -> str:
        environment = os.environ | {"NIGHTRUN_CACHE": str(self.cache), "CUDA_VISIBLE_DEVICES": ""}
        words = [*COMMAND, *map(str, arguments)]
        done = subprocess.run(words, capture_output=True, text=True, env=environment, timeout=PATIENCE)
        check(done.returncode == 0, f"`nightrun {arguments[0]}` failed: {done.stderr}")
        return done.stdout

    def start(self) -> None:
        self.command("train", self._config, "--detach")

    def is_going(self) -> bool:
        """Reads the new steps, and says whether any process of the run is left."""
        with suppress(FileNotFoundError), (self.dir / "metrics.jsonl").open("rb") as file:
            file.seek(self._read_bytes)
            for line in file.read().split(b"\n")[:-1]:
                self._read_bytes, self._moved_at = self._read_bytes + len(line) + 1, time.monotonic()
                self.high_water = max(self.high_water, json.loads(line)["step"])
        if time.monotonic() > self._moved_at + PATIENCE:
            raise Failure(f"{self.dir} has taken no step for {PATIENCE:.0f} s")
        return bool(our_processes())

    def is_at(self, moment: str) -> bool:
        with suppress(OSError):
            if moment == "a save":
                return any(self.dir.glob("checkpoints/.staging/*/*"))
            return moment == "any" or b'"rollback"' in (self.dir / "run.json").read_bytes()
        return False

    def finish(self) -> dict[str, Any]:
        while self.is_going():
            time.sleep(0.1)
        return json.loads(self.command("status", self.dir, "--json"))


def disturb(run: DetachedRun, planned: list[Planned], seed: str) -> Counter[str]:
    """Faults come when the run reaches their step, whether or not it has recovered from the last."""
    faults, done = OutsideFaults(run.dir, run.cache, seed), Counter[str]()
    while planned and run.is_going():
        for fault in [each for each in planned if each.step <= run.high_water]:
            is_time = run.is_at(fault.moment)
            is_overdue = fault.moment == "a save" and run.high_water > fault.step + _LONGEST_WAIT
            if (is_time or is_overdue) and faults.strike(fault.kind):
                planned.remove(fault)
                done.update(
                    [fault.kind, *([f"(of these, during {fault.moment})"] * (is_time and fault.moment != "any"))]
                )
        time.sleep(0.01)
    return done


def measure(options: argparse.Namespace, folder: Path) -> None:
    adopt_orphans()
    config, began = base_config(write_data(folder)), time.monotonic()
    cluster = {"workers": WORKERS, "spares": SPARES, "threads": 1, "reprobe_after": "0.01 seconds"}
    done, wrong, number = Counter[str](), [], options.seed
    try:
        (calm := DetachedRun(config | {"cluster": {"workers": 1, "threads": 1}}, folder / "undisturbed")).start()
        expected = calm.finish()["weights_sha256"]
        check(expected and calm.is_at("a rollback"), "the undisturbed run did not finish after a rollback")
        while sum(count for kind, count in done.items() if not kind.startswith("(")) < options.faults:
            choose = random.Random(number)
            run = DetachedRun(config | {"cluster": cluster, "faults": rehearsed_faults(choose)}, folder / f"{number}")
            run.start()
            done += disturb(run, outside_faults(choose), f"victims {number}")
            status = run.finish()
            done.update(f"rehearse {mark.name.partition('-')[0]}" for mark in run.dir.glob("drill/*.fired"))
            verdict = "the same bits" if status["weights_sha256"] == expected else "WRONG"
            reason = f": {status['reason']}" if status["reason"] else ""
            print(
                f"seed {number}: {status['state']}{reason}, {status['steps_redone']} steps redone, {verdict}",
                flush=True,
            )
            wrong += [number] * (verdict == "WRONG")
            number += 1
    finally:
        for process in (left := our_processes()):
            send(process, signal.SIGKILL)
        psutil.wait_procs(left, timeout=10)
    total = sum(count for kind, count in done.items() if not kind.startswith("("))
    print(f"\n{total} faults in {number - options.seed} runs of {STEPS} steps, in {time.monotonic() - began:.0f} s\n")
    print_table(sorted(done.items(), key=lambda item: (item[0].startswith("("), -item[1])))
    check(not wrong, f"the runs of these seeds did not end with the undisturbed weights: {wrong}")
    print("\nEvery run ended by itself, with the same bits.")


if __name__ == "__main__":
    parser = option_parser(__doc__)
    parser.add_argument("--faults", type=positive, default=300, help="runs are added until so many have struck")
    parser.add_argument("--seed", type=int, default=0, help="that of the first run; each further run takes the next")
    run_benchmark(measure, parser)
