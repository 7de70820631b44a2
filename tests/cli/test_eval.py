import json
import re
import shutil
import weakref

import pytest
from helpers.harness import nightrun, write_story
from helpers.saved_models import random_model, save_run
from helpers.task_files import story_rows, write_every_form, write_rows
from typer.testing import CliRunner

from nightrun.cli import app
from nightrun.data.tokenizers.loading import load_tokenizer
from nightrun.errors import InputError
from nightrun.evals import offline
from nightrun.models.loading.sources import read_source
from nightrun.observe.scores import describe_scores


@pytest.mark.slow
def test_two_models_on_every_form(tmp_path):
    runs = [save_run(tmp_path / name, random_model(seed)) for seed, name in enumerate(("one", "two"))]
    tasks, samples, answers = write_every_form(tmp_path / "tasks"), tmp_path / "samples", tmp_path / "answers"
    write_rows(tasks / "red\x1b[31m.jsonl", story_rows("cloze", 7))
    options = ["--against", runs[1], "--shots", 2, "--limit", 5, "--samples", samples, "--answers", answers]
    done = nightrun("eval", runs[0], tasks, *options, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    found = json.loads(done.stdout)
    (other,) = found["against"]
    assert (found["model"], found["step"], other["model"]) == (str(runs[0]), 7, str(runs[1]))
    assert {(task["shots"], task["rows"], task["total_rows"]) for task in found["tasks"].values()} == {(2, 5, 7)}
    assert found["tasks"]["choice"]["bits_per_byte"] != other["tasks"]["choice"]["bits_per_byte"]
    lines = list(map(json.loads, samples.read_text().splitlines()))
    assert [(line["task"], line["row"], len(line["loglikelihoods"])) for line in lines[:5]] == [
        ("choice", n, 3) for n in range(5)
    ]
    assert (len(lines), len(answers.read_text().splitlines())) == (2 * 4 * 5, 2 * 5)
    for table in (describe_scores([found]), describe_scores([found, other])):
        assert f"{found['tasks']['choice']['bits_per_byte']:.3f} ±" in table and "red\\x1b[31m" in table


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--text", "missing.txt"], "--text missing.txt"),
        (["--window", "8"], "are for --text"),
        (["--shots", "7"], "Lower the shots to 6"),
        (["--samples", "task.jsonl"], "would be overwritten"),
        (["--answers", "nowhere/answers.jsonl"], "Cannot write nowhere/answers.jsonl"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_read(tmp_path, options, complaint):
    write_rows(tmp_path / "task.jsonl", story_rows("choice", 7))
    done = nightrun("eval", "./no-model", "task.jsonl", *options, cwd=tmp_path)
    assert done.returncode == 2 and complaint in done.stderr


def run_with_checkpoints(folder, steps):
    for step in steps:
        save_run(folder, random_model(step), step)
    write_rows(folder / "validation.jsonl", [{"step": step, "lineage": 0, "loss": abs(step - 20)} for step in steps])
    return str(folder)


def evaluated_here(*arguments):
    done = CliRunner().invoke(app, ["eval", *map(str, arguments), "--workers", "1"], catch_exceptions=False)
    return json.loads(done.stdout) if "--json" in arguments else done.stdout


def test_checkpoints_side_by_side_are_loaded_one_at_a_time(tmp_path, monkeypatch):
    run, loaded = run_with_checkpoints(tmp_path / "run", range(10, 80, 10)), []
    rows = [row | {"category": "ab"[number % 2]} for number, row in enumerate(story_rows("choice", 6))]
    task, text = write_rows(tmp_path / "task.jsonl", rows), write_story(tmp_path / "story.txt", 3)

    def read_alone(name, **options):
        assert not any(each() for each in loaded)
        if name.endswith("@10"):  # as a run that is training deletes its old checkpoints
            shutil.rmtree(next((tmp_path / "run" / "checkpoints").glob("*30")), ignore_errors=True)
        source = read_source(name, **options)
        loaded.append(weakref.ref(source.predictor.module))
        return source

    monkeypatch.setattr(offline, "read_source", read_alone)
    found = evaluated_here(f"{run}@all", task, f"{run}@best", "--text", text, "--json")
    models = [found, *found["against"]]
    assert [each["step"] for each in models] == [10, 20, 40, 50, 60, 70, 20]
    alone = evaluated_here(f"{run}@40", "--text", text, "--json")
    assert alone["texts"] == models[2]["texts"] != found["texts"] and alone["tasks"] == {}
    table = describe_scores(models)
    assert table.startswith(f"{run}\n") and "step 70\n" in table and "step 20 (best)\n" in table
    assert all(f"{each['texts'][str(text)]['bits_per_byte']:.4f}" in table for each in models)
    for table in (describe_scores(models), describe_scores([found])):
        assert re.search(rf"\n  b +3 +33.3 .*{100 * found['tasks']['task']['categories']['b']['acc']:.1f} ±", table)


def test_a_model_with_no_chat_template_is_refused_before_any_is_scored(tmp_path, monkeypatch):
    chat, base = save_run(tmp_path / "chat", random_model()), save_run(tmp_path / "base", random_model())
    load_tokenizer("bytes").with_chat_template().save(chat / "tokenizer")
    task = write_rows(tmp_path / "task.jsonl", story_rows("choice", 3))
    assert evaluated_here(chat, task, "--chat-template", "--json")["tasks"]["task"]["chat_template"]
    with pytest.raises(InputError, match="base has no chat template"):
        evaluated_here(base, task, "--chat-template")
    monkeypatch.setattr(offline, "read_source", None)
    with pytest.raises(InputError, match="base has no chat template"):
        evaluated_here(chat, base, task, "--chat-template")
