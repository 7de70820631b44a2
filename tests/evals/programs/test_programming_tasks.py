"""From a task's file, through a model's text, to pass@k."""

import json
import math
from itertools import combinations

import pytest
from helpers.harness import nightrun
from helpers.reciter import Reciter
from helpers.saved_models import attentive_model, save_run
from helpers.task_files import story_rows, write_rows

from nightrun.config.evaluation import EvalConfig
from nightrun.data.eval_tasks import read_tasks
from nightrun.data.tokenizers.loading import load_tokenizer
from nightrun.errors import InputError
from nightrun.evals.kinds import Options
from nightrun.evals.live_suite import read_requests
from nightrun.evals.offline import evaluate
from nightrun.evals.programs.completions import answered, chat_request, continued
from nightrun.evals.programs.options import CodeOptions, limits_of
from nightrun.evals.programs.tasks import pass_at_k
from nightrun.evals.programs.writing import write_samples
from nightrun.evals.reading import read_task_sets
from nightrun.evals.runner import Hardware, Runner
from nightrun.models.loading.sources import Source
from nightrun.models.predictor import DecoderPredictor

BYTES = load_tokenizer("bytes")
DOUBLE = {
    "task_id": "own/0",
    "prompt": 'import math\n\n\ndef double(x):\n    """Return twice x."""\n',
    "canonical_solution": "    return 2 * x\n",
    "test": "def check(candidate):\n    assert candidate(3) == 6\n",
    "entry_point": "double",
}
WHOLE = "def double(x):\n    return 2 * x\n"
USES_TWO = "```python\ndef double(x):\n    return two() * x\n```"


def runner_of(model, tokenizer=BYTES, workers=1):
    return Runner(Source("model", model, tokenizer), Hardware("cpu", workers, "fp32"))


def scored(file, model, tokenizer=BYTES, chat=False, **code):
    options = Options(chat_template=chat, code=CodeOptions(run=True, **code))
    return evaluate(runner_of(model, tokenizer), read_task_sets([str(file)], options), options)


def row_of(tmp_path, fields=DOUBLE):
    return read_tasks([str(write_rows(tmp_path / "task.jsonl", [fields]))])[0].rows[0]


def passes(parts):
    """Run a program that is the test's own, and so needs no sandbox."""
    module = {}
    try:
        for _, source in parts:
            exec(source, module)
    except (AssertionError, SyntaxError):
        return False
    return True


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    for passed in range(7):
        for k in range(1, 7):
            subsets = [*combinations(range(6), k)]
            assert pass_at_k(6, passed, k) == pytest.approx(sum(min(each) < passed for each in subsets) / len(subsets))
    assert pass_at_k(10_000, 1, 100) == pytest.approx(0.01)


def test_samples_are_stopped_run_and_counted(tmp_path, bubblewrap):
    other = DOUBLE | {"prompt": 'def double(y):\n    """Twice y."""\n', "category": "hard"}
    right, wrong = "    return 2 * x\n\nprint(input())", "    return 3 * x\n\ndef more(:"
    model = Reciter([DOUBLE["prompt"] + right, DOUBLE["prompt"] + wrong, other["prompt"] + "    return y"])
    found = scored(write_rows(tmp_path / "own.jsonl", [DOUBLE, other]), model, samples=12)
    task, passed = found.summary["tasks"]["own"], sum(line["right"] for line in found.answers)
    assert {(line["row"], line["answer"], line["result"]) for line in found.answers} == {
        (0, "    return 2 * x\n", "passed"),
        (0, "    return 3 * x\n", "raised AssertionError"),
        (1, "    return y", "raised AssertionError"),
    }
    assert task["pass_at_1"] == found.summary["average"] == pytest.approx(passed / 24)
    assert task["pass_at_5"] == pytest.approx((1 - math.comb(12 - passed, 5) / math.comb(12, 5)) / 2)
    assert (task["pass_at_12"], task["categories"]["hard"]["pass_at_12"]) == (0.5, 0)
    assert task["results"] == {"passed": passed, "raised AssertionError": 24 - passed}


def test_samples_depend_on_the_seed_and_not_on_the_workers_or_the_other_rows(tmp_path):
    rows = [row_of(tmp_path, DOUBLE | {"prompt": f"def double(x{number}):\n"}) for number in range(3)]

    def texts(rows, workers=1, seed=0, samples=40):
        options = Options(seed=seed, code=CodeOptions(samples=samples))
        runner = runner_of(DecoderPredictor(attentive_model()), workers=workers)
        runner.predictor.window = None
        return [[sample.text for sample in row] for row in write_samples(runner, rows, options, 20)]

    alone = texts(rows)
    assert len({text for row in alone for text in row}) > 100
    assert texts(rows, workers=3) == alone != texts(rows, seed=1)
    assert texts(rows[:1], samples=2) == [alone[0][:2]]
    assert texts(rows, samples=1) == texts(rows, samples=1, seed=1)


def test_a_prompt_that_is_too_long_loses_its_start_only_for_the_model(tmp_path):
    model = DecoderPredictor(attentive_model())
    model.window = 40
    ((sample,),) = write_samples(runner_of(model), [row_of(tmp_path)], Options(), 512)
    assert sample.prompt_cut
    assert dict(sample.parts)["program"].startswith(DOUBLE["prompt"])
    assert len(sample.text) <= 10


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        (f"Here it is:\n\n```python\n{WHOLE}```\n\nIt doubles.", True),
        (f"```\n{WHOLE}```", True),
        (f"Sure: ```Python\n{WHOLE.rstrip()}```", True),
        (f"```py\r\n{WHOLE}```".replace("x\n", "x\r\n"), True),
        (f"```python\n{WHOLE}", True),
        (WHOLE, True),
        ("```python\n    return 2 * x\n```", True),
        ("```python\nreturn 2 * x\n```", True),
        ("1. Write it:\n   ```python\n   def double(x):\n       return math.floor(2 * x)\n   ```", True),
        (f"```bash\npip install x\n```\n```python\n{WHOLE}```\nUse it:\n```python\nprint(double(input()))\n```", True),
        (f"```python\nfrom __future__ import annotations\n{WHOLE}\nassert double(1) == 3\n```", True),
        (f"```python\n{WHOLE}\nnumber = input()\nprint(double(number))\n```", True),
        (f"```python\n{WHOLE}\ndef main():\n    input()\n\nmain()\n```", True),
        ("```python\ndef two():\n    return 2\ndef double(x):\n    return TWO * x\nTWO = two()\n```", True),
        ("```python\ndef two():\n    return 2\n```\nThen:\n```python\ndef double(x):\n    return two() * x\n```", True),
        (f"```python\ndef double(x):\n    return x\n```\nNo, rather:\n```python\n{WHOLE}```", True),
        (f"```python\n{WHOLE}```\nOr:\n```python\ndef double(x):\n    return (x +", True),
        (f"<think>\n```python\ndef double(x): return x\n```\n</think>\n```python\n{WHOLE}```", True),
        (f"```python\n{WHOLE}\nprint(double(1))\nprint(dou", True),
        (f"```python\n{WHOLE}\n>>> double(1)\n2\n```", True),
        (f"{WHOLE}\nThis doubles it.", True),
        (f"{USES_TWO}\nwith\n```python\nfrom operator import neg\ndef two():\n    return neg(-2)\ninput()\n```", True),
        (f"```python\nfrom functools import *\n@cache\ndef two():\n    return 2\n```\n{USES_TWO}", True),
        (f"```python\nimport absent\ndef double(x):\n    return absent.twice(x)\n```\n```python\n{WHOLE}```", True),
        (f"```python\n{WHOLE}```\n```python\nfrom solution import double\ndef test():\n    double(1)\n```", True),
        (f"```python\n{WHOLE}    return (x +", False),
        (f"<think>\n```python\n{WHOLE}```", False),
        ("```python\ndef double(x):\n    return x\n```", False),
        ("I cannot do that.", False),
        ("", False),
    ],
)
def test_the_code_is_taken_from_a_chat_reply(tmp_path, reply, right):
    assert passes(answered(row_of(tmp_path), reply)) == right


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("    return 2 * x\n\nassert double(1) == 3\n", True),
        ("    return 2 * x\n\nassert double(1) == 2\nassert double(", True),
        ("    return 2 * x\n\nnumber = int(input())", True),
        ("    return TWO * x\n\nTWO = 2\nThat is all.", True),
        ("    return 2 * x\n    return (", False),
        ("That is all.", False),
    ],
)
def test_what_a_base_model_writes_after_the_function_does_not_fail_it(tmp_path, text, right):
    assert passes(continued(row_of(tmp_path), DOUBLE["prompt"], text)) == right


def chat_reciter(tokenizer, replies):
    asked = [tokenizer.render_chat([{"role": "user", "content": chat_request(row)}], prompt=True) for row in replies]
    return Reciter([question + reply for question, reply in zip(asked, replies.values(), strict=True)], tokenizer)


def test_a_chat_model_is_asked_in_its_template(tmp_path, bubblewrap):
    tokenizer = BYTES.with_chat_template()
    model = chat_reciter(tokenizer, {row_of(tmp_path): f"Here:\n```python\n# Doubling\n{WHOLE}```"})
    (line,) = scored(tmp_path / "task.jsonl", model, tokenizer, chat=True).answers
    assert (line["final"], line["right"]) == (f"# Doubling\n{WHOLE}", True)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["continued", pytest.param("in a chat", marks=pytest.mark.extended)])
def test_humanevals_own_solutions_all_pass(reference_data, bubblewrap, way):
    file = reference_data / "tasks/human_eval.jsonl"
    whole = {row: row.contexts[0] + row.answers[0] for row in read_tasks([str(file)])[0].rows}
    if way == "continued":
        found = scored(file, Reciter([f"{text}\n\ndef more(:" for text in whole.values()]))
    else:
        tokenizer = BYTES.with_chat_template()
        model = chat_reciter(tokenizer, {row: f"Here:\n```python\n{text}\n```\nDone." for row, text in whole.items()})
        found = scored(file, model, tokenizer, chat=True)
    task = found.summary["tasks"]["human_eval"]
    assert (task["results"], task["pass_at_1"]) == ({"passed": 164}, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"language": "cpp"}, "only Python"),
        ({"entry_point": "triple"}, "the name of the function"),
        ({"entry_point": "double); (1"}, "the name of the function"),
        ({"test": "def check(:"}, "not valid Python"),
        ({"test": "assert double(3) == 6"}, "no `def check"),
        ({"prompt": DOUBLE["prompt"].replace(" ", "\u00a0")}, "`prompt` is not valid Python"),
        ({"test": None}, "`test` is null"),
    ],
)
def test_a_problem_that_no_sample_could_pass_is_refused(tmp_path, change, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        row_of(tmp_path, DOUBLE | change)


@pytest.mark.parametrize(
    ("make", "option"),
    [
        (lambda: CodeOptions(samples=2, temperature=0), "temperature"),
        (lambda: CodeOptions(temperature=math.nan), "temperature"),
        (lambda: limits_of(0, "1GiB", 1), "seconds"),
        (lambda: limits_of(1, "512", 1), "memory"),
        (lambda: limits_of(1, "much", 1), "memory"),
    ],
)
def test_bad_options_are_named(make, option):
    with pytest.raises(InputError, match=f"--code-{option}"):
        make()


def test_without_run_code_a_task_is_refused_if_named_and_left_out_of_a_folder(tmp_path, capsys):
    file = write_rows(tmp_path / "own.jsonl", [DOUBLE])
    with pytest.raises(InputError, match="--run-code"):
        read_task_sets([str(tmp_path)], Options())
    other = write_rows(tmp_path / "cloze.jsonl", story_rows("cloze", 2))
    with pytest.raises(InputError, match="--run-code"):
        read_task_sets([str(other), str(file)], Options())
    assert [each.files for each in read_task_sets([str(tmp_path)], Options())] == [[str(other)]]
    assert "Left out own" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"eval.tasks.0.*own.jsonl is a programming task"):
        read_requests(EvalConfig(tasks=[str(tmp_path)]))


def test_the_command_scores_a_folder_and_tries_the_sandbox_before_the_model(tmp_path, bubblewrap, monkeypatch):
    write_rows(tmp_path / "tasks/own.jsonl", [DOUBLE])
    write_rows(tmp_path / "tasks/cloze.jsonl", story_rows("cloze", 2))
    run, options = save_run(tmp_path / "run", attentive_model()), ["--run-code", "--code-samples", 2, "--json"]
    tasks = json.loads(nightrun("eval", run, tmp_path / "tasks", *options, "--shots", 1, check=True).stdout)["tasks"]
    assert (tasks["own"]["pass_at_1"], tasks["own"]["pass_at_2"], tasks["own"]["shots"]) == (0, 0, 0)
    assert tasks["cloze"]["shots"] == 1
    monkeypatch.setenv("PATH", str(tmp_path))
    refused = nightrun("eval", tmp_path / "no-model", tmp_path / "tasks", *options)
    assert (refused.returncode, "apt install bubblewrap" in refused.stderr) == (2, True)
