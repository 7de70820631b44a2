"""Real DPO runs learn the preference, and end with the weights of an undisturbed run whatever happens."""

import math
import shutil
import subprocess

import psutil
import pytest
import torch
from helpers.chat_files import jsonl, preferences
from helpers.harness import COMMAND, Run, merged, nightrun

from nightrun import load
from nightrun.models.layers.loss import CPU_CHUNK_ROWS
from nightrun.store.run import RunDir
from nightrun.store.run.journal import read_journal

pytestmark = pytest.mark.slow


@pytest.fixture(scope="session")
def config(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    for name, records in {"pairs": preferences(600), "held_out": preferences(30, seed=1)}.items():
        (folder / f"{name}.jsonl").write_text(jsonl(records))
    files = {"sources": {"pairs": str(folder / "pairs.jsonl")}, "validation": str(folder / "held_out.jsonl")}
    return {
        "model": {"from": str(saved("mpt"))},
        "data": {"seq_len": 80, **files},
        "train": {"duration": "24 steps", "batch_size": 8, "microbatch_size": 3},
        "optimizer": {"lr": 2e-3},
        "checkpoint": {"every": "8 steps"},
        "cluster": {"workers": 1, "threads": 1},
    }


@pytest.fixture
def dpo(run_of_config, config):
    return lambda **changes: run_of_config(merged(config, changes))


@pytest.fixture(scope="session")
def plain(config, tmp_path_factory):
    return Run(tmp_path_factory.mktemp("plain"), config).train()


def last_validation(run):
    line = list(read_journal(run.dir.validation))[-1]
    return line["loss"], line["metrics"]


def test_it_starts_at_chance_and_learns_what_holds_on_other_pairs(plain):
    first = plain.metrics[0]
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5) and abs(first["metrics"]["reward_margin"]) < 1e-5
    loss, metrics = last_validation(plain)
    assert loss < 0.3 and metrics["reward_accuracy"] > 0.9
    assert metrics["reward_margin"] == pytest.approx(metrics["reward_chosen"] - metrics["reward_rejected"])
    assert plain.logbook == [] and "validation reward_accuracy" in plain.text
    assert nightrun("replay", plain.dir.path, "--steps", "9:11").returncode == 0


def test_three_workers_go_through_kills_while_scoring_the_reference_and_while_training(dpo, plain):
    faults = [{"kind": "kill", "step": 1, "rank": 1, "during": "reference"}, {"kind": "kill", "step": 11, "rank": 0}]
    run = dpo(cluster={"workers": 3, "spares": 1}, faults=faults, eval={"on_spare": True}).train()
    assert run.weights == plain.weights and last_validation(run) == last_validation(plain)
    assert run.kinds.count("crash") == 2 and "eval_failed" not in run.kinds


def test_a_resume_that_has_lost_the_references_scores_computes_them_again_sharded(dpo, plain):
    run = dpo()
    run.train("faults=[{kind: kill, step: 14}]", "cluster.max_restarts=0", expect=1)
    shutil.rmtree(run.dir.reference)
    run.train("cluster.workers=2", "train.sharding=full", "faults=[{kind: kill, step: 2, during: reference}]")
    assert run.weights == plain.weights and last_validation(run) == last_validation(plain)


@pytest.mark.parametrize("sharding", ["none", pytest.param("full", marks=pytest.mark.extended)])
def test_a_run_that_is_stopped_while_it_scores_the_reference_says_so_and_goes_on_later(dpo, plain, sharding):
    run = dpo(cluster={"workers": 2}, train={"sharding": sharding})
    run.start("faults=[{kind: freeze, step: 1, during: reference}]")
    run.until(lambda: run.status.reference_scored == 0, "the scoring")
    frozen = run.until(lambda: [each for each in run.family() if each.status() == psutil.STATUS_STOPPED], "the fault")
    run.process.terminate()
    run.until(lambda: run.status.phase == "stopping")
    frozen[0].resume()
    assert run.wait(75).metrics == [] and run.train().weights == plain.weights


@pytest.mark.extended
@pytest.mark.parametrize("sharding", ["none", "full"])
def test_an_evicted_worker_is_replaced_while_the_reference_is_scored(dpo, plain, tmp_path, sharding):
    (many := tmp_path / "many.jsonl").write_text(jsonl(preferences(20_000, seed=3)))
    run = dpo(cluster={"workers": 2, "spares": 1}, train={"sharding": sharding}).start(f"data.validation={many}")
    evicted = psutil.Process(run.until_workers(2, spares=1).workers[0]["pid"])
    evicted.terminate()
    run.until(lambda: not evicted.is_running(), "the replacement")
    share = run.until(lambda: run.status.reference_scored, "the scoring")
    run.until(lambda: run.status.reference_scored != share, "more of it")
    run.process.terminate()
    assert run.wait(75).metrics == [] and run.train().weights == plain.weights


@pytest.mark.parametrize("kind", ["corrupt", pytest.param("bitflip", marks=pytest.mark.extended)])
def test_a_node_that_scores_the_reference_wrongly_is_found_before_the_first_step(dpo, plain, kind):
    run = dpo(cluster={"workers": 3}, faults=[{"kind": kind, "step": 1, "rank": 2, "during": "reference"}]).train()
    found = next(entry for entry in run.logbook if entry["kind"] == "corruption")
    assert (found["step"], found["node"]) == (1, "node2") and "reference" in str(found)
    assert run.weights == plain.weights


def test_a_longer_run_with_a_new_source_scores_only_then_what_it_now_reads(dpo, tmp_path):
    (more := tmp_path / "more.jsonl").write_text(jsonl(preferences(40, seed=2)))
    changes = ["train.duration=16 steps", f"data.sources.more={more}"]
    kept, lost = dpo(train={"duration": "4 steps"}).train(), dpo()
    shutil.copytree(kept.dir.path, lost.dir.path, ignore=shutil.ignore_patterns("reference"))
    assert kept.train(*changes).weights == lost.train(*changes).weights


@pytest.mark.extended
@pytest.mark.parametrize(("kind", "base"), [("llama", "nf4"), ("gpt2", "fp32"), ("mixtral", "bf16")])
def test_lora_gives_the_same_bits_sharded_and_through_a_kill(dpo, saved, kind, base):
    changes = {"model": {"from": str(saved(kind)), "lora": {"rank": 4, "base": base}}, "data": {"seq_len": 64}}
    alone, run = dpo(**changes).train(), dpo(**changes, cluster={"workers": 3}, faults=[{"kind": "kill", "step": 10}])
    assert run.train("train.sharding=full").weights == alone.weights
    assert alone.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-5) and last_validation(alone)[0] < 0.6


@pytest.mark.extended
def test_dpo_on_nf4_goes_on_from_the_adapters_of_a_run_on_nf4(dpo, saved):
    data, train = {"seq_len": 64}, {"duration": "6 steps"}
    model = {"from": str(saved("llama")), "lora": {"rank": 4, "base": "nf4"}}
    first = dpo(model=model, data=data, train=train).train()
    changes = {"model": {"from": str(first.dir.path), "lora": {"base": "nf4"}}, "data": data, "train": train}
    alone, run = dpo(**changes).train(), dpo(**changes, cluster={"workers": 2}, faults=[{"kind": "kill", "step": 3}])
    assert run.train("train.sharding=full").weights == alone.weights
    assert alone.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert alone.metrics[0]["metrics"]["chosen_loss"] != first.metrics[0]["metrics"]["chosen_loss"]


def test_the_guard_goes_back_from_a_rate_that_ruins_the_model(dpo):
    optimizer = {"lr": 30.0, "warmup_steps": 400, "clip": 0}
    run = dpo(optimizer=optimizer, train={"duration": "90 steps"}).train()
    assert "rollback" in run.kinds and last_validation(run)[0] < math.log(2)


def likelier_chosen(name, records):
    """Count the pairs whose chosen answer the model itself finds likelier, with no reference."""
    model = load(name)

    def log_probability(record, side):
        prompt = model.tokenizer.chat_prompt([{"role": "user", "content": record["prompt"]}])
        answer = torch.tensor(model.tokenizer.encode(record[side]))
        logits = model([*prompt, *answer.tolist()])[len(prompt) - 1 : -1]
        return -torch.nn.functional.cross_entropy(logits, answer, reduction="sum")

    return sum(bool(log_probability(each, "chosen") > log_probability(each, "rejected")) for each in records)


@pytest.mark.extended
@pytest.mark.timeout(1800)
def test_smollm2_learns_to_prefer_numbers_in_words_with_the_defaults_of_init(tmp_path):
    words = ["two", "three", "four", "five", "six", "seven", "eight", "nine"]
    for name, things in {"pairs": "cats dogs pens cups hats keys", "held_out": "owls lamps bells"}.items():
        records = [
            {
                "prompt": f"Ann has {number - 1} {thing} and gets 1 more. How many has she now?",
                "chosen": f"She has {word} {thing}.",
                "rejected": f"She has {number} {thing}.",
            }
            for thing in things.split()
            for number, word in enumerate(words, 2)
        ]
        (tmp_path / f"{name}.jsonl").write_text(jsonl(records))
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    written = nightrun("init", "pairs.jsonl", "--from", model, "--validation", "held_out.jsonl", cwd=tmp_path)
    assert written.returncode == 0, written.stderr
    subprocess.run([*COMMAND, "train", "nightrun.yaml"], cwd=tmp_path, check=True)
    run = RunDir(tmp_path / "runs" / "pairs")
    assert list(read_journal(run.validation))[-1]["metrics"]["reward_accuracy"] > 0.95
    assert not list(read_journal(run.logbook))

    assert likelier_chosen(model, records) <= 4 and likelier_chosen(str(run.path), records) >= 20


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["mpt", "llama", "gpt2"])
def test_a_head_of_several_chunks_gives_the_same_bits_sharded_in_bf16(dpo, saved, tmp_path, kind):
    records = [{"prompt": f"{n}", "chosen": "owl " * 9, "rejected": "FOX " * 9} for n in range(40)]
    (long := tmp_path / "long.jsonl").write_text(jsonl(records))
    changes = {
        "model": {"from": str(saved(kind))},
        "data": {"seq_len": 64, "sources": {"pairs": str(long)}},
        "train": {"duration": "2 steps", "batch_size": 32, "microbatch_size": 16, "precision": "bf16"},
    }
    assert 2 * 16 * len(records[0]["chosen"]) > 2 * CPU_CHUNK_ROWS
    assert dpo(**changes).train("cluster.workers=2", "train.sharding=full").weights == dpo(**changes).train().weights
