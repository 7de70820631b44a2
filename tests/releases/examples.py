"""What the maker of a release's examples and their tests share: where they lie, and how a run is looked at."""

import json
import platform
import re
from pathlib import Path

from helpers.harness import merged
from typer.testing import CliRunner

import nightrun
from nightrun.cli import app

STORED = Path(__file__).parent / "stored"
ARCHIVE, EXPECTED = "examples.tar.xz", "expected.json"
MADE_IN = Path("/srv/nightrun-example")
STEPS = 16
PROMPT, IDS = "the heron", [5, 120, 33, 250, 78, 101]
TEXT = "the heron <tide> mends a café’s net"

# These make torch, MKL and oneDNN choose the same code on every x86 processor with AVX2.
ONE_INSTRUCTION_SET = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_CBWR": "COMPATIBLE", "ONEDNN_MAX_CPU_ISA": "AVX2"}
# Rounding moves a loss by far less. On other processors, torch also draws other dropout masks.
LOSS_TOLERANCE = 1e-4 if platform.machine() == "x86_64" else 0.1

_SYSTEM_PATH = re.compile(rb"(?<![\w.-])/(?:home|root|tmp|usr|opt|var|mnt|srv|work|Users)/[\w./-]*")


def printed(*arguments):
    """The output of a `nightrun` command that starts no worker, run in this process."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def samples_of(config, *overrides):
    return json_lines(printed("data", "peek", config, "--steps", f"1:{STEPS}", *overrides))


def documents_of(shards):
    as_text, as_ids = (json_lines(printed("data", "cat", shards, *option)) for option in ([], ["--tokens"]))
    return [merged(text, ids) for text, ids in zip(as_text, as_ids, strict=True)]


def record_of(run):
    return json.loads(Path(run, "run.json").read_bytes())


def by_step(journal, key):
    return {line["step"]: line[key] for line in json_lines(Path(journal).read_text())}


def outcome_of(run):
    """What the training of a finished run came to."""
    status = json.loads(printed("status", run, "--json"))
    losses = by_step(Path(run, "metrics.jsonl"), "loss")
    return {
        "weights_sha256": status["weights_sha256"],
        "val_loss": status["val_loss"],
        "losses": [losses[step] for step in range(1, status["step"] + 1)],
    }


def behaviour_of(run):
    """What the newest checkpoint gives. Every eighth logit is enough to tell one model from another."""
    model = nightrun.load(run)
    return {
        "ids": model.tokenizer.encode(TEXT),
        "logits": model(IDS)[-1, ::8].tolist(),
        "greedy": model.generate(PROMPT, temperature=0, max_new_tokens=8),
    }


def traces_in(folder, *names):
    """The paths of a real machine that the files hold, and any of these names."""
    for file in sorted(path for path in Path(folder).rglob("*") if path.is_file()):
        content = file.read_bytes()
        paths = [path for path in _SYSTEM_PATH.findall(content) if not path.startswith(bytes(MADE_IN))]
        for trace in (*paths, *(name for name in map(str.encode, names) if name in content)):
            yield f"{file.relative_to(folder)}: {trace.decode()}"
