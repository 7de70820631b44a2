"""The recipes in `examples/`, run as their page says."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.harness import nightrun, write_story

from nightrun.plan.planner import make_plan
from nightrun.plan.request import Request
from nightrun.store.run.journal import read_journal
from nightrun.store.run_config import load_config

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["base", "instruct", "chat", "long-context", "mpt-7b"])
def test_each_recipe_is_a_valid_config_on_the_page(name):
    assert load_config(EXAMPLES / f"{name}.yaml").run_dir == f"runs/{name}"
    assert f"({name}.yaml)" in (EXAMPLES / "README.md").read_text()


def test_the_7b_recipe_has_the_whole_mix_and_fits_its_gpus(tmp_path):
    sources = load_config(EXAMPLES / "mpt-7b.yaml").data.sources
    assert sum(each.weight for each in sources.values()) == pytest.approx(1)
    story = write_story(tmp_path / "story.txt", 15_000)
    overrides = [f"data.sources.{name}.path={story}" for name in sources]
    overrides += ["data.tokenizer=bytes", f"run_dir={tmp_path / 'run'}"]
    calm = ["failure_rate=0", "outage_days=1e6"]
    plan = make_plan(Request(EXAMPLES / "mpt-7b.yaml", overrides, gpu="a100-40gb", assume=calm)).as_json()
    assert 6.6e9 < plan["parameters"] < 6.7e9 and plan["tokens"] >= 1e12 and plan["memory_bytes"] < 36 * 2**30


@pytest.mark.slow
@pytest.mark.extended
def test_the_recipes_train_one_from_the_other(tmp_path):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    subprocess.run([sys.executable, "examples/make_data.py"], cwd=tmp_path, check=True)
    mpt = ("model.preset=mpt-tiny", "run_dir=runs/base-mpt", "train.duration=5")
    assert nightrun("train", "examples/base.yaml", *mpt, cwd=tmp_path).returncode == 0
    for name, steps in (("base", 20), ("instruct", 5), ("long-context", 1), ("chat", 2)):
        trained = nightrun("train", f"examples/{name}.yaml", f"train.duration={steps}", cwd=tmp_path)
        assert trained.returncode == 0, trained.stderr
        assert json.loads(nightrun("status", f"runs/{name}", "--json", cwd=tmp_path).stdout)["step"] == steps


@pytest.mark.slow
def test_the_script_goes_from_nothing_to_a_chat_model(tmp_path):
    """Too short to learn anything. Where llama.cpp is installed, the export checks itself against it."""
    (tmp_path / "examples").symlink_to(EXAMPLES)
    path = [Path(sys.executable).parent, EXAMPLES.parent / ".tools" / "llama-cpp" / "bin", os.environ["PATH"]]
    environment = os.environ | {"PATH": os.pathsep.join(map(str, path)), "OVERRIDES": "train.duration=4"}
    script = ["examples/from-scratch/run.sh"]
    done = subprocess.run(script, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    out = tmp_path / "runs" / "from-scratch"
    assert [*read_journal(out / "dpo" / "validation.jsonl")][-1]["metrics"]["reward_margin"] > 0
    assert (out / "chat.gguf").read_bytes().startswith(b"GGUF")
    assert all(word in done.stdout for word in ("perplexity", "runs/from-scratch/dpo@4", "  unknown", "Atlantis"))

    def records(name):
        return [json.loads(line) for line in (out / "data" / f"{name}.jsonl").read_text().splitlines()]

    conversations = [each["messages"] for each in records("chats")] + [each["prompt"] for each in records("pairs")]
    trained = {message["content"] for messages in conversations for message in messages}
    assert trained.isdisjoint(row["context"] for row in records("questions"))
