"""Stores tiny examples of all that users keep, and what they gave, as made by the nightrun that Python imports.

    PYTHONPATH=tests python -m releases.make_examples RELEASE

It works in namespaces of its own, under a made-up folder and host name, so that the files hold nothing of this machine.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import psutil
import yaml
from helpers.harness import COMMAND, merged, wait_until
from releases import examples, inputs
from releases.examples import MADE_IN, STEPS, printed

import nightrun
from nightrun.config.data import DataConfig

STOP_AT = 8
_INSIDE = "NIGHTRUN_EXAMPLES_INSIDE"
_COMMON = {
    "data": {"seq_len": 32, "holdout": 0.05},
    "train": {"duration": f"{STEPS} steps", "batch_size": 4, "microbatch_size": 3},
    "checkpoint": {"keep": 1},
    "cluster": {"workers": 1, "threads": 1, "peak_tflops": 0.1},
}
_MPT = {"d_model": 16, "n_layers": 1, "n_heads": 2}
RUNS = {
    # Muon, on a mix of text shards and chat shards.
    "finished": {
        "model": _MPT,
        "data": {
            "tokenizer": "tokenizer",
            "chat_template": "template.jinja",
            "sources": {"pages": {"path": "shards/text", "weight": 2}, "chats": {"path": "shards/chat", "weight": 1}},
        },
    },
    # It has a rate and no optimizer's name, in a model for which the default is Muon.
    "stopped": {
        "model": _MPT | {"dropout": 0.1},
        "data": {"sources": {"story": "story.txt"}},
        "optimizer": {"lr": 0.01},
        "eval": {"every": "4 steps", "tasks": ["task.jsonl"], "prompts": [examples.PROMPT], "prompt_tokens": 6},
        "faults": [{"kind": "kill", "step": 3}],
    },
    "sharded": {
        "model": _MPT,
        "data": {"tokenizer": "tokenizer", "sources": {"pages": "pages.jsonl"}},
        "train": {"sharding": "full"},
        "cluster": {"workers": 2, "nodes": 1},
    },
    # Some of its chats are longer than a sample. Its bucket is an example too.
    "lora": {
        "model": {"from": "llama", "lora": {"rank": 2}},
        "data": {"seq_len": 48, "sources": {"chats": "chats.jsonl"}},
        "optimizer": {"lr": 0.02},
        "checkpoint": {"remote": f"file://{MADE_IN}/bucket"},
    },
    # Plain text, under a tokenizer with a start token and a token that tokenizer.json lacks.
    "tuned": {"model": {"from": "llama"}, "data": {"sources": {"pages": "pages.jsonl"}}, "optimizer": {"lr": 0.01}},
    # Its file is in Windows-1252. Its token cache is an example too.
    "cp1252": {"model": _MPT, "data": {"sources": {"notes": "notes.txt"}}, "optimizer": {"name": "lion"}},
    # Shards of preference pairs, the reference's scores, and frozen weights in NF4.
    "dpo": {
        "model": {"from": "llama", "lora": {"rank": 2, "base": "nf4"}},
        "data": {"seq_len": 48, "sources": {"pairs": "shards/pairs"}},
        "optimizer": {"lr": 0.02},
    },
    # A user's own model, dataset and optimizer.
    "task": {"task": "line.py:Line"},
}
# The first release did these unasked, and had no keys for them.
_CUT = {"data": {"long_examples": "cut"}}
_ONCE_GUESSED = {
    "finished": _CUT,
    "lora": _CUT,
    "cp1252": {"data": {"sources": {"notes": {"path": "notes.txt", "encoding": "cp1252"}}}},
}


def command(*arguments):
    subprocess.run([*COMMAND, *arguments], check=True)


def train_until_stopped(name, config):
    """A fault freezes the worker at a step, and the signal is sent meanwhile, as the steps are too short to aim at."""
    faults = [*config.get("faults", ()), {"kind": "freeze", "step": STOP_AT}]
    supervisor = psutil.Popen([*COMMAND, "train", f"{name}.yaml", f"faults={json.dumps(faults)}"])

    def frozen():
        assert supervisor.poll() is None, f"{name} ended before step {STOP_AT}"
        try:
            return [each for each in supervisor.children(recursive=True) if each.status() == psutil.STATUS_STOPPED]
        except psutil.NoSuchProcess:
            return []

    (worker,) = wait_until(frozen, f"step {STOP_AT}")
    supervisor.send_signal(signal.SIGTERM)
    time.sleep(0.5)  # for the order to reach the worker's socket, of which there is no sign
    worker.resume()
    assert supervisor.wait() == 75


def what_it_shows(run):
    status = json.loads(printed("status", run, "--json"))
    return {"status": status, "logbook": json.loads(printed("logbook", run, "--json"))}


def make_run(name, scratch):
    config = merged(_COMMON, RUNS[name]) | {"run_dir": (run := f"runs/{name}")}
    if name == "task":
        del config["data"]
    os.environ["NIGHTRUN_CACHE"] = str(MADE_IN / "cache" if name == "cp1252" else scratch / "cache")
    if "long_examples" in DataConfig.model_fields:
        config = merged(config, _ONCE_GUESSED.get(name, {}))
    Path(f"{name}.yaml").write_text(yaml.safe_dump(config))
    undisturbed = scratch / name
    if name == "finished":
        command("train", f"{name}.yaml")
        shutil.copytree(run, undisturbed)
        command("train", f"{name}.yaml", f"run_dir={undisturbed}", f"train.duration={STEPS + 4} steps")
    else:
        train_until_stopped(name, config)
        alone = ["faults=[]", "checkpoint.remote=null", "train.sharding=none", "cluster.workers=1"]
        command("train", f"{name}.yaml", f"run_dir={undisturbed}", *alone)
    shown = what_it_shows(run)
    assert name == "finished" or STOP_AT <= shown["status"]["checkpoint_step"] < STEPS - 4, "it stopped late: try again"
    return {
        **shown,
        "fingerprint": examples.record_of(run)["fingerprint"],
        "model": None if name == "task" else examples.behaviour_of(run),
        "undisturbed": examples.outcome_of(undisturbed),
    }


def make_all(scratch):
    """Fills the working directory. Returns what the examples gave."""
    os.environ["NIGHTRUN_CACHE"] = str(scratch / "cache")
    inputs.write_data()
    special = ["--special", "<s>", "--special", "<|turn|>"]
    command("data", "tokenizer", "story.txt", "--out", "tokenizer", "--vocab-size", "320", *special)
    inputs.write_llama("llama", "tokenizer")
    prepare = ["data", "prepare", "--tokenizer", "tokenizer", "--shard-tokens", "1024", "--cores", "1"]
    command(*prepare, "pages.jsonl", "--out", "shards/text")
    command(*prepare, "chats.jsonl", "--out", "shards/chat", "--chat-template", "template.jinja")
    command("data", "prepare", "pairs.jsonl", "--out", "shards/pairs", "--tokenizer", "llama")
    command("watch", "--run-dir", "runs/watched", "--workers", "1", "--cpu", "--", "script.py")
    runs, samples = {}, {}
    for name in RUNS:
        runs[name] = make_run(name, scratch)
        samples[name] = None if name == "task" else examples.samples_of(f"{name}.yaml")
    # These are long, so they go into the archive.
    documents = {kind: examples.documents_of(f"shards/{kind}") for kind in ("text", "chat", "pairs")}
    Path("samples.json").write_text(json.dumps(samples))
    Path("documents.json").write_text(json.dumps(documents))
    return runs | {"watched": what_it_shows("runs/watched")}


def _as_stored(member):
    if member.name.endswith("/.reserve"):  # random bytes that only hold room on the disk, and outweigh all the rest
        return None
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", int(member.mtime)
    return member


def pack(file):
    with tarfile.open(file, "w:xz") as archive:
        for path in sorted(Path().iterdir()):
            archive.add(path, filter=_as_stored)


def make_inside_namespaces(destination):
    host = socket.gethostname()
    socket.sethostname("example")
    subprocess.run(["mount", "-t", "tmpfs", "none", MADE_IN.parent], check=True)
    MADE_IN.mkdir()
    os.chdir(MADE_IN)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_STATE_HOME"] = scratch
        expected = make_all(Path(scratch))
    ours = [scratch, sys.prefix, str(Path(nightrun.__file__).parent), str(examples.STORED.parent), f'"{host}"']
    if traces := list(examples.traces_in(MADE_IN, *ours)):
        sys.exit("Nothing was stored, as the examples hold traces of this machine:\n" + "\n".join(traces))
    destination.mkdir(parents=True)
    pack(destination / examples.ARCHIVE)
    (destination / examples.EXPECTED).write_text(json.dumps(expected, indent=1) + "\n")


def main(release):
    destination = examples.STORED / release
    if destination.exists():
        sys.exit(f"{destination} is there already, and a release's examples are never made again. Give another name.")
    if _INSIDE in os.environ:
        make_inside_namespaces(destination)
        return
    print(f"Making the examples of {release} with {Path(nightrun.__file__).parent}", flush=True)
    paths = os.pathsep.join(map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    environment = os.environ | examples.ONE_INSTRUCTION_SET | {_INSIDE: "1", "PYTHONPATH": paths}
    unshare = ["unshare", "--map-root-user", "--mount", "--uts"]
    os.execvpe("unshare", [*unshare, sys.executable, "-m", __spec__.name, release], environment)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(sys.argv[1])
