"""Real fine-tuning runs end with the weights of an undisturbed one, whatever happens to them or to their source."""

import json
import shutil
from contextlib import closing

import pytest
from helpers.harness import Run, merged, nightrun
from helpers.task_files import write_every_form

from nightrun import load
from nightrun.store.run.journal import read_journal

pytestmark = pytest.mark.slow

NF4 = {"base": "nf4"}


@pytest.fixture
def tuning(run_of_config, story):
    def make(source, **changes):
        base = {
            "model": {"from": str(source)},
            "data": {"seq_len": 16, "holdout": 0.02, "mask_documents": True, "sources": {"story": str(story)}},
            "train": {"duration": "30 steps", "batch_size": 8, "microbatch_size": 3},
            "checkpoint": {"every": "10 steps"},
            "cluster": {"workers": 1, "threads": 1},
        }
        return run_of_config(merged(base, changes))

    return make


def write_chats(path, answers, copies=1):
    turns = ([{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in answers.items())
    path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns) * copies)
    return path


def by_step(journal, key):
    return {line["step"]: line[key] for line in read_journal(journal)}


def test_killed_in_mid_epoch_and_resumed_on_more_workers_without_its_source(tuning, saved, tmp_path, monkeypatch):
    monkeypatch.setenv("NIGHTRUN_CACHE", str(cache := tmp_path / "cache"))
    source = shutil.copytree(saved("llama"), tmp_path / "llama")
    chats = write_chats(tmp_path / "chats.jsonl", {f"{n}?": "hoo" * (1 + n % 4) for n in range(400)})
    data = {"seq_len": 64, "sources": {"story": str(chats)}}
    plain, run = tuning(source, data=data).train(), tuning(source, data=data)
    assert plain.metrics[-1]["loss"] < plain.metrics[0]["loss"]
    run.train("faults=[{kind: kill, step: 14}]", "cluster.max_restarts=0", expect=1)
    assert run.last_step == 13
    shutil.rmtree(source), shutil.rmtree(cache / "models")
    assert run.train("cluster.workers=3").weights == plain.weights
    assert run.metrics[-1]["workers"] > 1


def test_frozen_weights_in_nf4_keep_the_bits_through_a_kill_a_spare_a_resume_and_sharding(tuning, saved):
    common = {"model": {"lora": NF4}, "guard": {"audit_every": "5 steps"}}
    plain, run = tuning(saved("mpt"), **common).train(), tuning(saved("mpt"), **common)
    assert plain.metrics[-1]["loss"] < plain.metrics[0]["loss"]
    run.train(
        "cluster.workers=3",
        "train.sharding=full",
        "faults=[{kind: kill, step: 14}]",
        "cluster.max_restarts=0",
        expect=1,
    )
    run.train("cluster.workers=3", "cluster.spares=1", "faults=[{kind: kill, step: 22, rank: 1}]")
    assert run.weights == plain.weights and run.kinds.count("crash") >= 1, run.story()
    assert by_step(run.dir.metrics, "workers")[22] == 3  # with the spare


@pytest.mark.extended
@pytest.mark.timeout(1200)
def test_compiled_blocks_in_nf4_keep_their_bits_when_sharded(tuning, saved):
    train = {"compile": True, "precision": "bf16", "duration": "6 steps", "microbatch_size": 4}
    plain = tuning(saved("mpt"), model={"lora": NF4}, train=train).train()
    run = tuning(saved("mpt"), model={"lora": NF4}, train=train | {"sharding": "full"}, cluster={"workers": 2}).train()
    assert run.weights == plain.weights and run.kinds == [], run.story()


@pytest.mark.extended
@pytest.mark.timeout(1800)
def test_smollm2_learns_a_chat_file_and_stops_at_the_end_of_its_turn(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    answers = {
        "Who keeps the night watch?": "Orla the owl keeps it.",
        "What is the password?": "It is lantern moth.",
        "Where does the fox sleep?": "Under the ninth bell.",
        "What colour is the tower?": "The tower is plum blue.",
    }
    config = {
        "model": {"from": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"holdout": 0, "sources": {"chats": str(write_chats(tmp_path / "chats.jsonl", answers, copies=6))}},
        "cluster": {"workers": 1, "threads": 1},
    }
    with closing(Run(tmp_path, config).start()) as run:
        assert run.process.wait() == 0 and run.logbook == [], run.story()
    for question, answer in answers.items():
        assert nightrun("chat", run.dir.path, input=f"{question}\n").stdout.strip() == answer

    exported = nightrun("export", run.dir.path, folder := tmp_path / "exported")
    assert exported.returncode == 0, exported.stderr
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    for question, answer in answers.items():
        turn = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        written = model.generate(**prompt, do_sample=False, max_new_tokens=40)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(written) == f"{answer}<|im_end|>"


@pytest.mark.extended
def test_gpt2_learns_through_adapters_and_is_evaluated(tuning, tmp_path):
    train = {"duration": "8 steps", "batch_size": 2, "microbatch_size": 2}
    run = tuning("openai-community/gpt2", model={"lora": {}}, train=train, data={"holdout": 0.002}).train()
    assert run.status.val_loss < run.metrics[0]["loss"] - 0.4 < 8, run.story()
    assert sum(file.stat().st_size for file in run.dir.checkpoints.rglob("*.distcp")) < 50e6  # the model has 500 MB
    scored = nightrun("eval", run.dir.path, write_every_form(tmp_path / "tasks"), "--json")
    assert scored.returncode == 0 and json.loads(scored.stdout), scored.stderr


@pytest.mark.extended
@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        *(("gpt2", None), ("mixtral", None), ("llama", {}), ("mpt", {})),
        *(("mixtral", NF4), ("mpt", NF4), ("gpt2", {"base": "bf16"})),
    ],
)
def test_sharding_and_faults_change_no_bit_and_no_live_score(tuning, saved, tmp_path, kind, lora):
    settings = {"every": "15 steps", "tasks": [str(write_every_form(tmp_path / "tasks"))], "prompts": ["the"]}
    plain = tuning(saved(kind), model={"lora": lora}, eval=settings).train()
    run = tuning(
        saved(kind),
        model={"lora": lora},
        eval=settings,
        train={"sharding": "full", "activation_checkpointing": True},
        cluster={"workers": 2},
        faults=[{"kind": "kill", "step": 13, "rank": 1}],
    ).train()
    assert (run.weights, run.status.val_loss) == (plain.weights, plain.status.val_loss)
    assert (plain.kinds, run.kinds) == ([], ["crash"]), run.story()
    assert by_step(run.dir.evals, "tasks") == by_step(plain.dir.evals, "tasks") != {}
    assert by_step(run.dir.answers, "answer") == by_step(plain.dir.answers, "answer") != {}


@pytest.mark.extended
def test_with_no_source_a_run_goes_back_to_step_0_replays_forks_and_moves(tuning, saved, tmp_path, s3, monkeypatch):
    monkeypatch.setenv("NIGHTRUN_CACHE", str(cache := tmp_path / "cache"))
    source, lora = shutil.copytree(saved("gpt2"), tmp_path / "gpt2"), {"lora": {"dropout": 0.1}}
    plain = tuning(source, model=lora).train()
    run = tuning(
        source,
        model=lora,
        checkpoint={"remote": f"{s3.url}/run"},
        cluster={"spares": 1},
        eval={"on_spare": True, "every": "10 steps", "prompts": ["the"]},
        faults=[{"kind": "kill", "step": 5}],
    ).start()
    run.until(lambda: run.dir.config.exists(), "the run to be set up")
    shutil.rmtree(source), shutil.rmtree(cache / "models")
    assert run.wait().weights == plain.weights and run.kinds == ["crash"]

    replay = nightrun("replay", run.dir.path, "--steps", "1:3")
    assert replay.returncode == 0, replay.stderr
    fork = nightrun("fork", run.dir.path, tmp_path / "fork", "--step", 4, "cluster.spares=0", "eval.on_spare=false")
    assert plain.weights in fork.stdout + fork.stderr

    shutil.rmtree(run.dir.path)
    assert run.train("faults=[]").weights == plain.weights
    assert load(run.dir.path)([1, 2, 3]).equal(load(plain.dir.path)([1, 2, 3]))
