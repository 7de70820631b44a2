"""`harness:` tasks give what lm-evaluation-harness gives with its own model, or are refused."""

import json
import random
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.exportable import save_bpe
from helpers.harness import nightrun
from helpers.harness_tasks import (
    CHOICE,
    TASKS,
    WRITING,
    by_the_harness,
    without_hub,  # noqa: F401
    write_shipped_tasks,
    write_task,
    write_tasks,
)
from helpers.hf_models import save_hf_model
from helpers.saved_models import random_model, reciting_model, save_run
from helpers.task_files import story_rows, write_rows

from nightrun import InputError
from nightrun.data.tokenizers.loading import load_tokenizer
from nightrun.errors import NightrunError
from nightrun.evals import pack_reader
from nightrun.evals.harness import task_set
from nightrun.evals.harness.encoding import check_tokenizer_files
from nightrun.evals.harness.process import HarnessProcess
from nightrun.evals.harness.task_set import HarnessTaskSet
from nightrun.evals.harness.writing import writing_for
from nightrun.evals.kinds import Options
from nightrun.evals.packs import Text, with_trunks
from nightrun.evals.runner import Hardware, Runner
from nightrun.export.hf.exporting import export_huggingface
from nightrun.models.loading.sources import Source, read_source
from nightrun.observe.scores import describe_scores
from nightrun.store.relative_paths import relative_paths

pytestmark = pytest.mark.usefixtures("without_hub")
NAMES = ["both", "choice", "cloze", "prefixed", "rolling", "writing"]
FIRST_LETTER = {"name": "letter", "filter": [{"function": "regex", "regex_pattern": "(.)"}, {"function": "take_first"}]}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    "{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


def score(tasks, model, workers=1):
    source = model if isinstance(model, Source) else read_source(str(model))
    return tasks.score(Runner(source, Hardware("cpu", workers, "fp32")))


def source_of(module):
    """It is named by a folder with no tokenizer's files, as any other name would be looked up on the hub."""
    return Source(str(Path(__file__).parent), module.predictor(), load_tokenizer("bytes"))


def assert_same(ours, theirs):
    scores = {name.removeprefix("harness:"): each for name, each in ours.tasks.items()}
    scores |= scores.get("both", {}).get("categories", {})
    assert scores.keys() == theirs["results"].keys()
    for name, result in theirs["results"].items():
        for key, value in result.items():
            metric, _, filter_name = key.partition(",")
            if filter_name:
                plain = metric.removesuffix("_stderr")
                own = plain + (f",{filter_name}" if name in ("writing", "gsm8k") else "") + metric[len(plain) :]
                assert scores[name][own] == (None if value == "N/A" else pytest.approx(value, rel=1e-3)), (name, key)
    for name, logged in theirs["samples"].items():
        assert scores[name]["shots"] == theirs["n-shot"][name]
        rows = [row["resps"] for row in logged if row["filter"] == logged[0]["filter"]]
        lines = [line for line in (*ours.samples, *ours.answers) if line.get("category", line["task"][8:]) == name]
        if "answer" in lines[0]:
            assert [line["answer"] for line in lines] == [row[0][0] for row in rows]
        else:
            expected = [np.ravel(each[0])[0] for row in rows for each in row]
            assert [each for line in lines for each in line["loglikelihoods"]] == pytest.approx(expected, rel=1e-5)


def test_every_output_type_has_the_harness_s_scores_and_responses(folder, tmp_path, monkeypatch):
    """The model's 64 positions cut most prompts, and the long texts take several windows."""
    save_hf_model(tmp_path, "gpt2", initializer_range=0.5)
    state = random.getstate()
    tasks = HarnessTaskSet([f"harness:{folder}"], Options(shots=2))
    ours = score(tasks, tmp_path, workers=2)
    assert random.getstate() == state and list(ours.tasks) == [f"harness:{name}" for name in NAMES]
    assert_same(ours, by_the_harness(tmp_path, folder, NAMES, num_fewshot=2))
    assert ours == score(tasks, tmp_path, workers=1)
    choice, both, rolling = (ours.tasks[f"harness:{name}"] for name in ("choice", "both", "rolling"))
    assert choice["rows_cut"] == 7 and choice["chance"] == pytest.approx(1 / 3) == both["chance"]
    assert (both["rows"], rolling["shots"], rolling["chance"], rolling["main_metric"]) == (
        14,
        0,
        None,
        "word_perplexity",
    )
    assert len({line["answer"] for line in ours.answers}) > 3
    monkeypatch.setattr(pack_reader, "_MOST_LOGITS", 257 * 5)
    for in_parts, whole in zip(score(tasks, tmp_path).samples, ours.samples, strict=True):
        assert in_parts["loglikelihoods"] == pytest.approx(whole["loglikelihoods"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("chat", [False, True])
def test_a_start_token_a_chat_template_and_the_model_s_settings_count_as_in_the_harness(folder, tmp_path, chat):
    tokenizer = save_bpe(tmp_path / "tokenizer", starts=True, template=TEMPLATE)
    model = save_hf_model(
        tmp_path, "llama", vocab_size=tokenizer.vocab_size, max_position_embeddings=300, initializer_range=0.5
    )
    tokenizer.save(tmp_path)
    ends = [tokenizer.end_id, *range(40, 60)]
    model.generation_config.update(repetition_penalty=1.3, eos_token_id=ends, suppress_tokens=[*range(60, 150)])
    model.generation_config.update(max_new_tokens=12, do_sample=True, top_k=3)
    model.generation_config.save_pretrained(tmp_path)
    options = Options(shots=3, limit=6, seed=5, chat_template=chat)
    ours = score(HarnessTaskSet([f"harness:{folder}"], options), tmp_path)
    seeds = {f"{name}_seed": 5 for name in ("random", "numpy_random", "fewshot_random")}
    assert_same(
        ours, by_the_harness(tmp_path, folder, NAMES, num_fewshot=3, limit=6, apply_chat_template=chat, **seeds)
    )
    assert {line["cut"] for line in ours.answers} == {False, True}


@pytest.mark.slow
def test_a_run_has_the_scores_of_its_export_beside_other_tasks_and_models(folder, tmp_path):
    save_run(tmp_path / "run", random_model(vocab_size=320))
    export_huggingface(str(tmp_path / "run"), tmp_path / "export", dtype="fp32")
    ours = score(HarnessTaskSet([f"harness:{folder}"], Options()), tmp_path / "run")
    assert_same(ours, by_the_harness(tmp_path / "export", folder, NAMES))
    own = write_rows(tmp_path / "choice.jsonl", story_rows("choice", 5))
    tasks = [own, f"harness:{folder}/both.yaml", f"harness:{folder}/writing.yaml"]
    files = ["--samples", tmp_path / "samples", "--answers", tmp_path / "answers"]
    done = nightrun("eval", tmp_path / "run", *tasks, "--against", tmp_path / "export", "--json", *files)
    summary = json.loads(done.stdout)
    assert list(summary["tasks"]) == ["choice", "harness:both", "harness:writing"] and summary["average"] is not None
    for each in (summary, *summary["against"]):
        assert each["tasks"]["harness:both"] == ours.tasks["harness:both"]
    assert [len((tmp_path / name).read_text().splitlines()) for name in ("samples", "answers")] == [2 * 19, 2 * 7]


@pytest.mark.slow
def test_tasks_that_come_with_the_harness_have_its_scores(tmp_path, monkeypatch):
    monkeypatch.setattr(task_set, "_RESAMPLES", 1000)
    save_hf_model(tmp_path, "llama", max_position_embeddings=300, initializer_range=0.5)
    names = write_shipped_tasks(tmp_path)
    ours = score(HarnessTaskSet([f"harness:{tmp_path}"], Options(shots=2, answer_tokens=6)), tmp_path)
    options = {"num_fewshot": 2, "gen_kwargs": {"max_gen_toks": 6}, "bootstrap_iters": 1000}
    assert_same(ours, by_the_harness(tmp_path, tmp_path, names, **options))


def test_right_answers_sampling_and_a_damaged_model(tmp_path):
    fixed = WRITING | {"doc_to_text": "a", "doc_to_target": "{{'bc' if gold else 'b'}}"}
    write_task(tmp_path, "fixed", fixed)
    drawn = {"until": [], "do_sample": True, "temperature": 50, "top_k": 3, "max_gen_toks": 4}
    write_task(tmp_path, "drawn", fixed | {"repeats": 3, "generation_kwargs": drawn})
    write_task(tmp_path, "choice", CHOICE)
    write_task(tmp_path, "member", fixed | {"filter_list": [TASKS["writing"]["filter_list"][0], FIRST_LETTER]})
    by_letter = [{"metric": "exact_match", "filter_list": "letter"}]
    (tmp_path / "group.yaml").write_text(
        json.dumps({"group": "group", "task": ["member"], "aggregate_metric_list": by_letter})
    )
    tasks, model = HarnessTaskSet([f"harness:{tmp_path}"], Options()), reciting_model([*b"abc\nd"])
    found = score(tasks, source_of(model))
    greedy, sampled = (
        [line for line in found.answers if line["task"] == f"harness:{name}"] for name in ("fixed", "drawn")
    )
    assert {(line["answer"], line["final"], line["cut"]) for line in greedy} == {("bc", "bc", False)}
    assert 0 < found.tasks["harness:fixed"]["exact_match"] == sum(line["right"] for line in greedy) / 7 < 1
    assert len(sampled) == 21 and len({line["answer"] for line in sampled}) > 5
    assert [name for name, each in found.tasks.items() if each["sampled"]] == ["harness:drawn"]
    # A member is shown by its group's filter, and not by its own first one.
    group = found.tasks["harness:group"]
    assert group["exact_match"] == pytest.approx(1 - found.tasks["harness:fixed"]["exact_match"])
    summary = {"model": "model", "step": None, "tasks": {"group": group}, "texts": {}, "average": None}
    for summaries in ([summary], [summary, summary]):
        rows = [line.split() for line in describe_scores(summaries).splitlines()]
        whole, member = (next(row for row in rows if row[:1] == [name]) for name in ("group", "member"))
        assert whole[-2:] == member[-2:] and member[3] == "0.0"
    assert score(tasks, source_of(model), workers=2) == found
    model.head_weight().data.fill_(torch.nan)
    damaged = score(tasks, source_of(model)).tasks
    assert damaged["harness:choice"]["acc"] is None and damaged["harness:fixed"]["exact_match"] is None


@pytest.fixture(scope="module")
def load():
    process = HarnessProcess()
    yield lambda name="", path=None: process.call(0, "load", name=name, path=path and str(path), shots=None, seed=None)
    process.close()


def test_tasks_that_would_run_code_are_refused_before_their_own_code_is_imported(load, tmp_path):
    (tmp_path / "utils.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef marks(doc, results): return {{}}")
    file = write_task(tmp_path, "coding", WRITING | {"unsafe_code": True})
    file.write_text(file.read_text() + "process_results: !function utils.marks\n")
    (tmp_path / "all.yaml").write_text("group: all\ntask: [coding]")
    for path in (file, tmp_path / "all.yaml", tmp_path):
        with pytest.raises(InputError, match=r"coding is an `unsafe_code` task.*--run-code"):
            load(path=path)
    assert not (tmp_path / "ran").exists()


def test_a_task_that_evaluates_answers_without_saying_so_is_refused(tmp_path):
    (tmp_path / "utils.py").write_text("def marks(doc, results):\n    return {'exact_match': eval(results[0]) == 1}")
    file = write_task(tmp_path, "sums", WRITING)
    file.write_text(file.read_text() + "process_results: !function utils.marks\n")
    with pytest.raises(InputError, match=r"sums may run what the model writes.*utils.py calls `eval` in line 2"):
        HarnessTaskSet([f"harness:{file}"], Options())


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (
            {"dataset_path": "someone/something", "dataset_kwargs": None},
            "data cannot be loaded.*needs the network once",
        ),
        ({"dataset_kwargs": {"data_files": {"test": "nowhere.jsonl"}}}, "data cannot be loaded.*nowhere.jsonl"),
        ({"doc_to_text": "{{nothing}}"}, "The harness failed with UndefinedError: 'nothing' is undefined"),
        ({"doc_to_image": "who"}, "has images or sound"),
        ({"task": ["a", "b"]}, "Make `task` one name"),
        ({"task": None}, "holds no task of the harness"),
    ],
)
def test_a_faulty_task_is_refused_with_its_cause(load, tmp_path, change, complaint):
    with pytest.raises(InputError, match=complaint):
        load(path=write_task(tmp_path, "faulty", CHOICE | change))


def test_a_folder_hides_no_faulty_file_and_data_is_found_from_anywhere(load, tmp_path):
    file = write_task(tmp_path, "mine", CHOICE)
    file.write_text(file.read_text().replace(f"{tmp_path}/", ""))
    assert load(path=tmp_path) == [{"name": "mine", "tasks": [{"name": "mine", "shots": 0, "total_rows": 7}]}]
    (tmp_path / "copy.yml").write_text(file.read_text())
    with pytest.raises(InputError, match=r"defines mine, which is also in .*copy\.yml"):
        load(path=tmp_path)
    (tmp_path / "copy.yml").write_text("task: [")
    with pytest.raises(InputError, match=r"Cannot read .*copy\.yml"):
        load(path=tmp_path)


@pytest.mark.slow
def test_the_harness_s_own_names(load, tmp_path):
    documented = "lambada_openai hellaswag piqa arc_easy arc_challenge boolq copa wsc273 winogrande triviaqa mmlu"
    for name in [*documented.split(), "ai2_arc", "mmlu_high_school_b*y"]:
        with pytest.raises(InputError, match="data cannot be loaded"):  # so the name was found
            load(name)
    for name in ("humaneval", "mbpp", "longproc"):
        with pytest.raises(InputError, match="is an `unsafe_code` task"):
            load(name)
    with pytest.raises(InputError, match="no such task, group or tag"):
        load("jeopardy")
    with pytest.raises(InputError, match="Did you mean hellaswag"):
        load("helaswag")
    rows = write_rows(tmp_path / "rows.jsonl", [{"goal": "g", "sol1": "a", "sol2": "b", "label": 0}] * 3)
    files = {"data_files": {"train": str(rows), "validation": str(rows)}}
    member = {"task": "piqa", "dataset_path": "json", "dataset_kwargs": files}
    (tmp_path / "local.yaml").write_text(json.dumps({"group": "local", "task": [member]}))
    assert [each["name"] for each in load(path=tmp_path / "local.yaml")] == ["piqa"]


@pytest.mark.parametrize(
    ("asked", "of_model", "complaint"),
    [
        ({"num_beams": 4}, {}, "task's `generation_kwargs` have `num_beams: 4`"),
        ({"max_length": 100}, {}, "`max_length: 100`"),
        ({}, {"no_repeat_ngram_size": 3}, "generation_config.json has `no_repeat_ngram_size: 3`"),
        ({"do_sample": True, "temperature": 1}, {"min_p": 0.1}, "`min_p: 0.1`"),
        ({"do_sample": True}, {}, "without a `temperature`"),
        ({"num_beams": 1, "top_p": 0.9}, {"min_p": 0.1, "max_length": 20, "temperature": 0.6}, None),
    ],
)
def test_settings_of_generation_are_followed_or_refused(asked, of_model, complaint):
    asked = {"until": [], "max_gen_toks": 8, "do_sample": False} | asked
    if complaint is None:
        assert writing_for(asked, of_model, "end", None, 0).temperature == 0
        return
    with pytest.raises(InputError, match=complaint):
        writing_for(asked, of_model, "end", None, 0)


def test_a_tokenizer_that_ends_each_text_is_refused():
    text, token = {"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "</s>"}}
    check_tokenizer_files("model", {}, {"post_processor": {"single": [token, text]}})
    with pytest.raises(InputError, match="puts a token after each text"):
        check_tokenizer_files("model", {}, {"post_processor": {"processors": [{}, {"single": [text, token]}]}})


def test_a_missing_dead_or_silent_harness_is_reported(monkeypatch):
    process = HarnessProcess()
    with pytest.raises(NightrunError, match="did not answer within"):
        process.call(0, "files", seconds=1e-9)
    assert not process.is_open
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(NightrunError, match="ended with status 1"):
        HarnessProcess().call(0, "files")
    monkeypatch.setattr(metadata, "version", lambda name: metadata.distribution("no such package"))
    with pytest.raises(InputError, match=r"pip install 'nightrun\[harness\]'"):
        HarnessTaskSet(["harness:piqa"], Options())


def test_rows_with_the_same_examples_get_them_as_a_trunk():
    examples = {0: [1] * 100, 1: [2] * 200, 2: []}
    rows = [[Text(n, np.array([*examples[n % 3], 10 + n, 0], np.int32), len(examples[n % 3]) + 1)] for n in range(30)]
    assert all(trunk.tolist() == examples[texts[0].slot % 3] for trunk, texts in with_trunks(rows))


def test_only_a_path_moves_with_a_run(tmp_path):
    content = {"eval": {"tasks": [{"path": "harness:piqa"}, {"path": "harness:mine.yaml"}]}}
    for path in relative_paths(content):
        path.anchor(tmp_path)
    assert content["eval"]["tasks"] == [{"path": "harness:piqa"}, {"path": f"harness:{tmp_path}/mine.yaml"}]
