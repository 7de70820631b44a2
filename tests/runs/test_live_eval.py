"""Evaluation during a run: the same weights, the same scores on any layout, and no end to the run if it fails."""

import shutil

import psutil
import pytest
from helpers.evaluating import evaluated
from helpers.harness_tasks import CHOICE, without_hub, write_task, write_tasks  # noqa: F401
from helpers.task_files import write_every_form

from nightrun import InputError, load, train
from nightrun.config.evaluation import EvalConfig
from nightrun.evals.harness.task_set import HarnessTaskSet
from nightrun.evals.kinds import Options
from nightrun.evals.live_suite import read_requests
from nightrun.evals.runner import Hardware, Runner
from nightrun.models.loading.sources import read_source
from nightrun.store.run.journal import read_journal

PROMPTS = ["the owl", "", "the owl watches"]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    tasks = write_every_form(tmp_path_factory.mktemp("tasks"))
    return {"every": "20 steps", "tasks": [str(tasks)], "shots": 2, "prompts": PROMPTS, "prompt_tokens": 12}


def lines(path, *keys):
    return [[line[key] for key in keys] for line in read_journal(path)]


def by_step(run):
    evals = dict(lines(run.dir.evals, "step", "tasks"))
    answers = {(step, prompt): answer for step, prompt, answer in lines(run.dir.answers, "step", "prompt", "answer")}
    return evals, answers, dict(lines(run.dir.validation, "step", "sources"))


def test_live_scores_are_those_of_the_saved_model_and_the_weights_do_not_move(undisturbed, settings):
    run = undisturbed(eval=settings)
    assert run.weights == undisturbed().weights and run.logbook == []
    evals, answers, losses = by_step(run)
    assert list(evals) == list(losses) == [20, 40, 60] and len(answers) == 9
    assert evals[60]["choice"]["bits_per_byte"] < evals[20]["choice"]["bits_per_byte"]
    offline = evaluated(str(run.dir.path), read_requests(EvalConfig(**settings))).summary
    for name, scores in offline["tasks"].items():
        assert scores["rows"] == 7 and evals[60][name] == pytest.approx(scores)
    for prompt in PROMPTS:
        assert answers[60, prompt] == load(run.dir.path).generate(prompt, max_new_tokens=12, temperature=0)


@pytest.mark.parametrize(
    "workers", [3, pytest.param(2, marks=pytest.mark.slow), pytest.param(8, marks=pytest.mark.slow)]
)
def test_seven_rows_give_the_same_scores_on_any_number_of_ranks(new_run, undisturbed, settings, workers):
    run = new_run(eval=settings, cluster={"workers": workers, "nodes": 1, "gpu_hour_price": 3600}).train()
    assert by_step(run) == by_step(undisturbed(eval=settings))
    assert run.weights == undisturbed().weights and max(line["workers"] for line in run.metrics) == workers
    trained = sum(line["seconds"] for line in run.metrics)
    assert run.status.cost_usd > workers * trained and 0 < run.status.mfu < 1


@pytest.mark.slow
def test_errors_and_deaths_in_evaluation_leave_the_run_whole(new_run, undisturbed, settings):
    faults = [("crash", 10, 1), ("kill", 30, 0), ("kill", 40, 1)]
    run = new_run(
        eval=settings | {"every": "10 steps"},
        cluster={"workers": 2, "nodes": 1, "max_restarts": 0},
        faults=[{"kind": kind, "step": step, "rank": rank, "during": "eval"} for kind, step, rank in faults],
    ).train()
    assert run.weights == undisturbed().weights and run.status.val_loss == undisturbed().status.val_loss
    assert run.kinds == ["eval_failed", "crash", "crash", "eval_failed"]
    assert "a rehearsed error" in run.logbook[0]["cause"] and "switched evaluation off" in run.logbook[3]["action"]
    evals, _, losses = by_step(run)
    assert (list(evals), list(losses)) == ([10, 20], [20, 60])


@pytest.mark.slow
def test_a_spare_evaluates_and_can_still_be_called(new_run, undisturbed, settings):
    long = {"duration": "100000 steps"}
    run = new_run(eval=settings | {"on_spare": True}, train=long, cluster={"workers": 2, "spares": 1}).start()
    spare = run.until_workers(2, spares=1).spares[0]
    run.until(lambda: lines(run.dir.evals, "step"), "the spare's scores")
    psutil.Process(run.status.workers[1]["pid"]).kill()
    run.until(lambda: spare["pid"] in [worker["pid"] for worker in run.status.workers], "the spare's call")
    run.until(lambda: run.kinds == ["crash"], "the recovery")
    evaluated = len(lines(run.dir.evals, "step"))
    run.until(lambda: len(lines(run.dir.evals, "step")) > evaluated + 1, "a new spare's scores")
    run.process.terminate()
    evals, answers, losses = by_step(run.wait(75))
    assert all(step % 20 == 0 and step in losses and (step, "the owl") in answers for step in evals)
    assert run.kinds == ["crash"] and run.status.steps_redone == 0


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("eval.tasks=[nowhere.jsonl]", "`eval.tasks.0`: nowhere.jsonl does not exist"),
        ("eval.shots=7", "has 7 row.* Lower the shots to 6"),
        ("eval.on_spare=true", "needs a spare"),
    ],
)
def test_a_bad_suite_is_refused_before_the_run_exists(new_run, settings, change, complaint):
    run = new_run(eval=settings)
    with pytest.raises(InputError, match=complaint):
        train(run.config, change, progress=False)
    assert not run.dir.path.exists()


@pytest.mark.slow
@pytest.mark.usefixtures("without_hub")
def test_harness_tasks_have_their_offline_scores_on_any_number_of_ranks(new_run, undisturbed, settings, tmp_path):
    folder = write_tasks(tmp_path / "harness")
    tasks = [*settings["tasks"], f"harness:{folder}", {"path": f"harness:{folder}/choice.yaml", "shots": 0}]
    alone = new_run(eval={"every": "20 steps", "tasks": tasks, "shots": 1}).train()
    evals = by_step(alone)[0]
    assert alone.weights == undisturbed().weights and alone.logbook == [] and list(evals) == [20, 40, 60]
    assert {"choice", "harness:choice-0shot", "harness:choice-1shot"} < evals[60].keys()
    assert evals[60]["harness:rolling"]["bits_per_byte"] < evals[20]["harness:rolling"]["bits_per_byte"]
    runner = Runner(read_source(str(alone.dir.path)), Hardware("cpu", 1, "fp32"))
    for name, scores in HarnessTaskSet([f"harness:{folder}"], Options(shots=1)).score(runner).tasks.items():
        live = evals[60].get(name) or evals[60][f"{name}-1shot"]
        assert live.keys() == scores.keys()
        for key in scores.keys() - {"categories", "perplexity_stderr"}:  # a run resamples less
            assert live[key] == scores[key] or live[key] == pytest.approx(scores[key], rel=1e-4), (name, key)

    # The run goes on with the rows that it kept.
    several = new_run(eval={"every": "20 steps", "tasks": tasks, "shots": 1}, cluster={"workers": 3})
    several.start().until(several.dir.suite.exists, "the suite")
    shutil.rmtree(folder / "data")
    several.wait()
    assert by_step(several)[0] == evals and several.weights == alone.weights


@pytest.mark.slow
@pytest.mark.usefixtures("without_hub")
def test_a_harness_task_that_fails_or_dies_leaves_the_run_whole(new_run, undisturbed, tmp_path):
    (tmp_path / "utils.py").write_text(
        "import os, pathlib\n"
        "def share(marks):\n"
        "    with open(file := pathlib.Path(__file__).with_name('calls'), 'a') as calls: calls.write('.')\n"
        "    if file.read_text() == '..': os._exit(3)\n"
        "    return sum(marks) / len(marks) + 0 / (len(file.read_text()) - 1)\n"
    )
    file = write_task(tmp_path, "frail", CHOICE | {"metric_list": [{"metric": "acc", "aggregation": "SHARE"}]}, rows=40)
    file.write_text(file.read_text().replace("SHARE", "!function utils.share"))
    run = new_run(eval={"every": "20 steps", "rows": 9, "tasks": [f"harness:{file}"]}, cluster={"workers": 2}).train()
    assert run.weights == undisturbed().weights and set(run.kinds) == {"eval_failed"}
    assert "ZeroDivisionError" in run.logbook[0]["cause"]
    ((step, tasks),) = by_step(run)[0].items()
    assert (step, tasks["harness:frail"]["rows"], tasks["harness:frail"]["total_rows"]) == (60, 9, 40)
