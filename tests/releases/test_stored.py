"""What each release stored still opens, exports, replays and resumes, and gives what it gave then."""

import hashlib
import json
import os
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from helpers.harness import nightrun
from helpers.one_thread import one_thread  # noqa: F401
from releases import examples
from releases.examples import IDS, LOSS_TOLERANCE, STEPS, by_step, printed, record_of

from nightrun.store.checkpoints.folders import CheckpointStore
from nightrun.store.checkpoints.tensors import read_weights
from nightrun.store.checkpoints.weights_digest import weights_sha256
from nightrun.store.run import RunDir, read_status

RELEASES = sorted(folder.name for folder in examples.STORED.iterdir())
LANGUAGE_MODELS = ["finished", "stopped", "sharded", "lora", "tuned", "cp1252", "dpo"]
TRAINED = [*LANGUAGE_MODELS, "task"]
BY_FOLDER = ["finished", "stopped", "lora"]  # the others are resumed by their configs
# What the changelog tells users to add to a config of that release. All else must work as it was.
UPGRADE_STEPS = {("e1c5140", "cp1252"): ["data.sources.notes={path: notes.txt, encoding: cp1252}"]}

pytestmark = pytest.mark.parametrize("release", RELEASES)


def unpack(release, folder):
    with tarfile.open(examples.STORED / release / examples.ARCHIVE) as archive:
        archive.extractall(folder, filter="data")


@pytest.fixture(autouse=True)
def in_a_copy(release, tmp_path, monkeypatch):
    """The examples in another folder, with an empty cache, and without the model that two of them started from."""
    unpack(release, tmp_path)
    shutil.rmtree(tmp_path / "llama")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NIGHTRUN_CACHE", str(tmp_path / "empty-cache"))
    if examples.MADE_IN.is_dir():  # a replay would look for the data there
        for file in tmp_path.glob("runs/*/run.json"):
            file.write_text(json.dumps(record_of(file.parent) | {"folder": str(tmp_path)}))


@pytest.fixture
def expected(release):
    return json.loads((examples.STORED / release / examples.EXPECTED).read_bytes())


@pytest.fixture(autouse=True)
def if_the_release_had_it(request, expected):
    if (name := request.node.callspec.params.get("name")) and name not in expected:
        pytest.skip("this kind of run came with a later release")


def settings_for(release, name):
    bucket = [f"checkpoint.remote={Path('bucket').absolute().as_uri()}"] if name == "lora" else []
    return [*bucket, *UPGRADE_STEPS.get((release, name), ())]


def stored_samples(name):
    return json.loads(Path("samples.json").read_bytes())[name]


def assert_holds(found, stored):
    """Fields may be added to what a command prints, but none may change or go."""
    if isinstance(stored, dict):
        assert stored.keys() <= found.keys()
        for key in stored:
            assert_holds(found[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(found, stored, strict=True):
            assert_holds(*pair)
    else:
        assert found == stored


def command(*arguments, statuses=(0,)):
    done = nightrun(*arguments, env=os.environ | examples.ONE_INSTRUCTION_SET)
    assert done.returncode in statuses, done.stdout + done.stderr
    return done.stdout


def computes_as_then(name, stored):
    """Whether the run's latest worker had the numerics fingerprint of the release's."""
    return stored["fingerprint"].items() <= record_of(f"runs/{name}")["fingerprint"].items()


def assert_ends_as_undisturbed(name, stored):
    found, wanted = examples.outcome_of(f"runs/{name}"), stored["undisturbed"]
    assert len(found["losses"]) > stored["status"]["step"]
    assert found["losses"] == pytest.approx(wanted["losses"], abs=LOSS_TOLERANCE)
    assert found["val_loss"] == pytest.approx(wanted["val_loss"], abs=LOSS_TOLERANCE)
    if computes_as_then(name, stored):
        assert found == wanted


def new_incidents(name, stored):
    """Without the resume itself, and those that another machine or a busy one may add."""
    logbook = json.loads(printed("logbook", f"runs/{name}", "--json"))
    assert_holds(logbook[: len(stored["logbook"])], stored["logbook"])
    kinds = [entry["kind"] for entry in logbook[len(stored["logbook"]) :]]
    return [kind for kind in kinds if kind not in ("fingerprint", "straggler", "resumed")]


def test_the_examples_hold_no_path_of_a_real_machine(release, tmp_path):
    unpack(release, whole := tmp_path / "whole")
    assert [*examples.traces_in(whole), *examples.traces_in(examples.STORED / release)] == []
    (whole / "note").write_bytes(b"\x00/home/me/runs\x00")
    assert list(examples.traces_in(whole)) == ["note: /home/me/runs"]


@pytest.mark.parametrize("name", [*TRAINED, "watched"])
def test_a_run_shows_its_status_logbook_and_dashboard(expected, name):
    run, stored = f"runs/{name}", expected[name]
    assert_holds(json.loads(printed("status", run, "--json")), stored["status"])
    assert_holds(json.loads(printed("logbook", run, "--json")), stored["logbook"])
    assert stored["status"]["state"] in printed("status", run).lower()
    assert ("SIGKILL" in printed("logbook", run)) == (name in ("stopped", "watched"))

    printed("dashboard", run, "--save", "page.html")
    page = Path("page.html").read_text()
    saved = json.JSONDecoder().raw_decode(page, re.search(r'\{"overview":', page).start())[0]
    (summary,), (parts,) = saved["overview"]["runs"], saved["parts"]
    assert (summary["problem"], summary["status"]["step"]) == (None, stored["status"]["step"])
    losses = by_step(f"{run}/metrics.jsonl", "loss")
    assert parts["levels"][0]["kept"]["loss"]["mean"] == pytest.approx(list(losses.values()), rel=1e-4)
    assert len(parts["logbook"]["lines"]) == len(stored["logbook"])
    if name == "stopped":
        assert parts["validation"]["lines"] and parts["evals"]["lines"] and parts["answers"]["prompts"]


@pytest.mark.parametrize("name", TRAINED)
def test_a_damaged_status_is_rebuilt(expected, name, tmp_path):
    run = RunDir(shutil.copytree(f"runs/{name}", tmp_path / "damaged"))
    run.status.write_bytes(bytes(100))
    names = ("state", "step", "loss", "val_loss", "weights_sha256", "checkpoint_step", "steps_redone")
    assert_holds(vars(read_status(run)), {key: expected[name]["status"][key] for key in names})


def test_a_sharded_checkpoints_weights_have_the_same_sha256_without_torch():
    checkpoint, digest = CheckpointStore(Path("runs/sharded/checkpoints")).newest_first()[0], hashlib.sha256()
    for name, weight in sorted(read_weights(checkpoint.folder)[0].items()):
        digest.update(name.encode() + weight.numpy().tobytes())
    assert weights_sha256(checkpoint) == digest.hexdigest()


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_run_has_the_samples_that_it_had(release, name):
    found = examples.samples_of(f"{name}.yaml", *settings_for(release, name))
    assert len(found) == 4 * STEPS
    assert_holds(found, stored_samples(name))


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_run_has_them_by_its_folder_too_from_another_directory(release, name, monkeypatch):
    run, settings, stored = Path("runs", name).absolute(), settings_for(release, name), stored_samples(name)
    monkeypatch.chdir("shards")
    assert_holds(examples.samples_of(str(shutil.copytree(run, run.with_name("copy"))), *settings), stored)


def test_a_bucket_alone_gives_the_samples_of_its_run(release):
    shutil.rmtree("runs")
    assert_holds(examples.samples_of("lora.yaml", *settings_for(release, "lora")), stored_samples("lora"))


def test_a_run_needs_no_upgrade_step_while_its_token_cache_is_there(monkeypatch):
    monkeypatch.setenv("NIGHTRUN_CACHE", str(Path("cache").absolute()))
    assert_holds(examples.samples_of("cp1252.yaml"), stored_samples("cp1252"))


def test_shards_give_their_documents():
    documents = json.loads(Path("documents.json").read_bytes())
    assert {"text", "chat"} <= documents.keys()
    for kind, stored in documents.items():
        assert len(stored) >= 50
        assert_holds(examples.documents_of(f"shards/{kind}"), stored)


def test_shards_serve_a_new_run_with_the_tokenizer_that_made_them():
    config = yaml.safe_load(Path("finished.yaml").read_text()) | {"run_dir": "runs/new"}
    for kind, source in (("text", "pages"), ("chat", "chats")):
        data = {"tokenizer": f"shards/{kind}/tokenizer", "seq_len": 256, "sources": {source: f"shards/{kind}"}}
        Path("new.yaml").write_text(yaml.safe_dump(config | {"data": data}))
        seen = "".join(sample["text"] for sample in examples.samples_of("new.yaml"))
        documents = json.loads(Path("documents.json").read_bytes())[kind]
        assert sum(document["text"] in seen for document in documents) > len(documents) / 2


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_run_generates_and_exports_the_model_that_it_was(expected, name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    run, stored = f"runs/{name}", expected[name]["model"]
    logits = pytest.approx(stored["logits"], abs=1e-4)
    assert examples.behaviour_of(run) == stored | {"logits": logits}
    printed("export", run, "exported")
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained("exported")
        assert model(torch.tensor([IDS])).logits[0, -1, ::8].tolist() == logits
    assert AutoTokenizer.from_pretrained("exported").encode(examples.TEXT, add_special_tokens=False) == stored["ids"]


def test_a_lora_run_exports_its_adapter(expected):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    printed("export", "runs/lora", "adapter", "--adapter")
    with torch.no_grad():
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("runs/lora/base"), "adapter")
        logits = model(torch.tensor([IDS])).logits[0, -1, ::8].tolist()
    assert logits == pytest.approx(expected["lora"]["model"]["logits"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINED)
def test_a_run_replays_and_resumes_to_the_end_of_an_undisturbed_one(release, expected, name, monkeypatch):
    run, stored, settings = f"runs/{name}", expected[name], settings_for(release, name)
    last, optimizer = stored["status"]["step"], record_of(run)["config"]["optimizer"]["name"]
    with monkeypatch.context() as patch:
        if name == "cp1252":  # a replay takes no settings
            patch.setenv("NIGHTRUN_CACHE", str(shutil.copytree("cache", Path("replay-cache").absolute())))
        replay = json.loads(command("replay", run, "--steps", f"1:{last}", "--workers", 1, "--json", statuses=(0, 1)))
    replayed = [step["loss"] for step in replay["steps"]]
    assert replayed == pytest.approx(stored["undisturbed"]["losses"][:last], abs=LOSS_TOLERANCE)

    if name == "finished":
        assert stored["status"]["weights_sha256"] in command("train", "finished.yaml")
        settings.append(f"train.duration={len(stored['undisturbed']['losses'])} steps")
    earlier_lines = len(Path(run, "metrics.jsonl").read_text().splitlines())
    command("train", run if name in BY_FOLDER else f"{name}.yaml", *settings)
    assert examples.json_lines(Path(run, "metrics.jsonl").read_text())[earlier_lines]["step"] == last + 1
    if name == "finished":  # an extension warms its rate up again, so only its first loss is that of the release's
        lines, wanted = examples.json_lines(Path(run, "metrics.jsonl").read_text()), stored["undisturbed"]["losses"]
        assert lines[earlier_lines]["loss"] == pytest.approx(wanted[last], abs=LOSS_TOLERANCE)
        assert lines[-1]["step"] == len(wanted)
    else:
        assert_ends_as_undisturbed(name, stored)
    assert new_incidents(name, stored) == ["config_changed"] * (name == "finished")
    assert record_of(run)["config"]["optimizer"]["name"] == optimizer
    assert replay["matches"] or not computes_as_then(name, stored)
    if name not in ("finished", "task"):  # and once today's code has written its record, it is still that run
        assert_holds(examples.samples_of(f"{name}.yaml", *settings), stored_samples(name))


@pytest.mark.slow
def test_a_run_resumes_from_its_token_cache_with_no_upgrade_step(expected, monkeypatch):
    monkeypatch.setenv("NIGHTRUN_CACHE", str(Path("cache").absolute()))
    command("train", "cp1252.yaml")
    assert_ends_as_undisturbed("cp1252", expected["cp1252"])
    assert_holds(examples.samples_of("cp1252.yaml"), stored_samples("cp1252"))


@pytest.mark.slow
def test_a_new_machine_resumes_from_the_bucket_alone(release, expected):
    shutil.rmtree("runs")
    command("train", "lora.yaml", *settings_for(release, "lora"))
    assert_ends_as_undisturbed("lora", expected["lora"])
    assert new_incidents("lora", expected["lora"]) == ["restored"]
    assert json.loads(Path("bucket/latest.json").read_bytes())["checkpoints"][0]["step"] == STEPS


@pytest.mark.slow
def test_a_watched_run_goes_on(expected):
    command("watch", "--run-dir", "runs/watched", "--workers", 1, "--cpu", "--", "script.py")
    status, stored = json.loads(printed("status", "runs/watched", "--json")), expected["watched"]
    assert (status["state"], status["step"]) == ("finished", stored["status"]["step"] + 3)
    assert new_incidents("watched", stored) == []
