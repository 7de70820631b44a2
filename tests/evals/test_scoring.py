"""Packed and shared, each candidate gets the score that it would get alone."""

import json
import math
import random

import numpy as np
import pytest
import torch
from helpers.evaluating import evaluated
from helpers.saved_models import random_model, reciting_model
from helpers.task_files import story_rows
from tokenizers import Tokenizer, models

from nightrun.data.eval_tasks import read_tasks
from nightrun.data.tokenizers.loading import load_tokenizer
from nightrun.errors import InputError
from nightrun.evals import packs
from nightrun.evals.metrics import LOGLIKELIHOOD, task_scores, with_average
from nightrun.evals.prompts import Examples, joined
from nightrun.evals.suite import Request
from nightrun.generate.language_model import LanguageModel
from nightrun.models.branches import DecoderBranches
from nightrun.models.hf.branches import MaskedBranches, reach_of
from nightrun.models.loading.sources import read_source


def alone(logits_of, context, answer, max_length=None):
    """Compute the reference score with a plain pass and the bytes tokenizer."""
    ids = torch.tensor(list((context + answer).encode()))[-(max_length + 1) if max_length else 0 :]
    count = len(answer.encode())
    return logits_of(ids[None, :-1])[0, -count:].double().log_softmax(1).gather(1, ids[-count:, None]).sum().item()


def expected_scores(logits_of, tmp_path, shots, max_length=None):
    (task,) = read_tasks([str(tmp_path / "task.jsonl")])
    examples = Examples(task, shots, 0)

    def before(number):
        solved = (task.rows[other] for other in examples.rows_before(number))
        return "".join("".join(joined(*row.candidates[row.gold])) + "\n\n" for row in solved)

    return [
        alone(logits_of, *joined(before(number) + context, answer), max_length)
        for number, row in enumerate(task.rows)
        for context, answer in row.candidates
    ]


def found_scores(evaluation):
    return evaluation.results.table[:, LOGLIKELIHOOD].tolist()


@pytest.mark.parametrize("shots", [0, 3])
@pytest.mark.parametrize("form", ["choice", "schema", "cloze", "writing"])
def test_every_form_scores_as_a_plain_pass_does(score, tmp_path, form, shots):
    model = random_model(qk_ln=True, clip_qkv=2.0)
    found = found_scores(score(model, story_rows(form, 40), shots))
    assert found == pytest.approx(expected_scores(model, tmp_path, shots), abs=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_long_short_equal_and_nested_texts(score, tmp_path, monkeypatch, seed):
    draw, model = random.Random(seed), random_model()
    monkeypatch.setitem(packs._PACK_TOKENS, "cpu", draw.choice([8, 40, 400]))

    def text():
        return "".join(draw.choices("ab", k=draw.choice([1, 2, 3, 5, 60, 150])))

    rows = [{"query": text(), "choices": [text() for _ in range(draw.randint(2, 4))], "gold": 0} for _ in range(12)]
    shots = seed % 3
    assert found_scores(score(model, rows, shots)) == pytest.approx(expected_scores(model, tmp_path, shots), abs=2e-3)


def test_a_shared_context_is_computed_once(score):
    suite = score(random_model(), story_rows("choice", 200), shots=5).suite
    trunks = {pack.trunk.tobytes() for pack in suite.packs if len(pack.trunk)}
    questions = sum(len(pack.tokens) for pack in suite.packs if len(pack.trunk))
    assert (
        len(trunks) == 1
        and questions < sum(len(f"{row['query']}{row['choices']}") for row in story_rows("choice", 200)) / 2
    )


def test_no_row_is_its_own_example_and_examples_keep_to_its_category(score, tmp_path):
    score(random_model(), [row | {"category": "ab"[n % 2]} for n, row in enumerate(story_rows("cloze", 9))])
    examples = Examples(*read_tasks([str(tmp_path / "task.jsonl")]), 3, seed=0)
    for number in range(9):
        others = examples.rows_before(number)
        assert len(set(others) - {number}) == 3 and {other % 2 for other in others} == {number % 2}


@pytest.fixture
def merging_tokenizer(tmp_path):
    """Its token "a b" spans the join of "...a" and "b..."."""
    vocabulary = {token: number for number, token in enumerate(["a", "b", "c", " ", "a ", "a b", "</s>"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", " "), ("a ", "b")]))
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path / "tokenizer.json"


def test_a_token_that_spans_the_join_is_scored_whole_wherever_the_space_is(score, merging_tokenizer):
    model = random_model()
    spacings = [
        ("cca", ["b", "c"]),
        ("cca ", ["b", "c"]),
        ("cca", [" b", " c"]),
        ("cca ", [" b", " c"]),
        ("a", ["b", "c"]),
    ]
    rows = [{"query": query, "choices": choices, "gold": 0} for query, choices in spacings]
    *same, at_the_start = (line["loglikelihoods"] for line in score(model, rows, tokenizer=merging_tokenizer).samples)
    after = model(torch.tensor([[2, 2, 4]]))[0].log_softmax(1)
    for scores in same:  # both from the same place, so that they can be compared
        assert scores == pytest.approx([after[1, 5].item(), (after[1, 4] + after[2, 2]).item()], abs=1e-4)
    assert at_the_start[0] == pytest.approx(model(torch.tensor([[6]]))[0, 0].log_softmax(0)[5].item(), abs=1e-4)


@pytest.mark.parametrize("form", ["choice", "writing"])
def test_seven_rows_on_any_number_of_workers(score, monkeypatch, form):
    monkeypatch.setitem(packs._PACK_TOKENS, "cpu", 30)
    model = random_model()
    first, *others = (
        score(model, story_rows(form, 7), workers=count).summary["tasks"]["task"] for count in (1, 2, 3, 8)
    )
    assert first["rows"] == 7
    assert all(other == pytest.approx(first) for other in others)


def test_the_three_accuracies_differ_as_defined(score):
    """Two-byte letters make a choice longer in tokens than in characters."""
    rows = [{"query": "q", "choices": ["a", "bbbb", "ééé"], "gold": gold} for gold in (0, 1, 1, 2, 2, 2, 2)]
    suite = score(random_model(), rows).suite
    table = np.tile([[-4.0, 1, 0, 0], [-5.0, 1, 0, 0], [-6.0, 1, 0, 0]], (7, 1))
    summary = with_average(task_scores(suite, table))
    task = summary["tasks"]["task"]
    assert [task[name] * 7 for name in ("acc", "acc_per_char", "acc_per_token")] == pytest.approx([1, 2, 4])
    assert task["chance"] == pytest.approx(1 / 3)
    assert task["acc_stderr"] == pytest.approx(math.sqrt(1 / 7 * 6 / 7 / 6))
    assert task["bits_per_byte"] == pytest.approx((4 / 2 + 2 * 5 / 5 + 4 * 6 / 7) / 7 / math.log(2))
    assert summary["average"] == pytest.approx((1 / 7 - 1 / 3) / (2 / 3))
    assert summary["average_stderr"] == pytest.approx(task["acc_stderr"] * 1.5)


def test_a_generated_100_does_not_answer_1(score):
    model = reciting_model(list(b": 102\nx"))
    evaluation = score(model, [{"context": "How many:", "answer": answer} for answer in ("1", "102", "10")])
    assert [(line["answer"], line["right"]) for line in evaluation.answers] == [
        ("102", False),
        ("102", True),
        ("102", False),
    ]
    cloze = score(model, [{"context": "How many:", "continuation": answer} for answer in ("102", "103", "202", "10")])
    assert cloze.summary["tasks"]["task"]["acc"] == 0.5


def test_an_empty_choice_after_an_empty_query_is_a_document_that_ends_at_once(score):
    model, end = random_model(), load_tokenizer("bytes").end_id
    found = found_scores(score(model, [{"query": "", "choices": ["", "b"], "gold": 1}]))
    assert found == pytest.approx(model(torch.tensor([[end]]))[0, 0].log_softmax(0)[[end, ord("b")]].tolist(), abs=1e-4)


def test_a_model_with_non_finite_weights_gets_no_score(score):
    model = random_model()
    model.transformer.norm_f.weight.fill_(math.nan)
    for form in ("choice", "cloze"):
        summary = json.loads(json.dumps(score(model, story_rows(form, 3)).summary, allow_nan=False))
        assert (
            summary["average"] is summary["tasks"]["task"]["acc"] is summary["tasks"]["task"]["bits_per_byte"] is None
        )


def hf_model(folder, kind, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.3}
    config = AutoConfig.for_model(kind, vocab_size=257, bos_token_id=256, eos_token_id=256, **shape, **settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    load_tokenizer("bytes").save(folder)
    return read_source(folder)


@pytest.mark.parametrize(
    ("kind", "settings", "takes_trees"),
    [
        ("gpt2", {"n_positions": 100}, True),  # some rows do not fit
        ("llama", {"intermediate_size": 32, "num_key_value_heads": 2}, True),
        ("mistral", {"intermediate_size": 32, "num_key_value_heads": 2, "sliding_window": 100}, True),
        ("bloom", {}, False),  # its ALiBi counts places in the sequence
    ],
)
def test_other_architectures_score_and_write_as_they_do_alone(score, tmp_path, kind, settings, takes_trees):
    source = hf_model(tmp_path / "model", kind, **settings)
    predictor = source.predictor
    assert isinstance(predictor.branches([]), MaskedBranches | DecoderBranches) == takes_trees
    for shots in (0, 2, 3):
        evaluation = score(source, story_rows("choice", 12), shots)
        with torch.no_grad():
            expected = expected_scores(predictor.logits, tmp_path, shots, predictor.max_length)
        assert found_scores(evaluation) == pytest.approx(expected, abs=2e-3)
    assert (evaluation.summary["tasks"]["task"]["rows_cut"] > 0) == (kind == "gpt2")
    rows = list(story_rows("writing", 4))
    evaluation = score(source, rows, answer_tokens=20)
    for row, line in zip(rows, evaluation.answers, strict=True):
        most = evaluation.suite.tasks[0].questions[line["row"]].answer_tokens
        text = LanguageModel(source).generate(row["context"], max_new_tokens=most, temperature=0)
        assert line["answer"] == text.lstrip().partition("\n")[0]


def test_trees_keep_within_a_window_wherever_the_config_has_it():
    from transformers import AutoConfig

    assert reach_of(AutoConfig.for_model("gemma3", text_config={"sliding_window": 100})) == 100
    assert reach_of(AutoConfig.for_model("phi3", original_max_position_embeddings=100)) == 100


def test_a_tokenizer_in_the_older_form_gives_the_same_scores(score, tmp_path):
    folder = tmp_path / "model"
    expected = found_scores(score(hf_model(folder, "gpt2"), story_rows("choice", 3)))
    (folder / "vocab.json").write_text(
        json.dumps(json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"])
    )
    (folder / "merges.txt").write_text("#version: 0.2\n")
    for file in folder.glob("tokenizer*"):
        file.unlink()
    assert found_scores(score(str(folder), story_rows("choice", 3))) == expected


def test_examples_that_a_file_repeats_in_every_row_are_computed_once(score):
    rows = [row | {"query": "A worked example. " * 40 + row["query"]} for row in story_rows("choice", 20)]
    assert len({pack.trunk.tobytes() for pack in score(random_model(), rows).suite.packs}) == 1


def test_an_answer_longer_than_the_model_is_refused_by_line(score, tmp_path):
    source = hf_model(tmp_path / "model", "gpt2", n_positions=16)
    with pytest.raises(InputError, match=r"task.jsonl, line 2: its answer alone is longer than the 16 tokens"):
        score(source, [{"context": "a", "continuation": "b" * length} for length in (3, 30)])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("form", ["choice", "writing"])
def test_a_gpu_gives_the_cpus_scores(score, form):
    on_cpu, on_gpu = (score(random_model(), story_rows(form, 40), 3, device=device) for device in ("cpu", "cuda"))
    assert found_scores(on_gpu) == pytest.approx(found_scores(on_cpu), abs=1e-2)


@pytest.mark.slow
@pytest.mark.extended
def test_gpt2_has_the_harnesss_loglikelihoods(reference_data):
    expected = json.loads((reference_data / "tasks" / "expected_gpt2.json").read_text())
    try:
        source = read_source(expected["model"])
    except InputError as error:
        pytest.skip(str(error))
    tasks = read_tasks([str(reference_data / "tasks" / f"{name}.jsonl") for name in expected["tasks"]])
    evaluation = evaluated(source, [Request(task.name, task, 0, range(50)) for task in tasks], workers=1)
    samples = evaluation.samples
    assert len(samples) == 250
    for line in samples:
        wanted = expected["tasks"][line["task"]]["loglikelihoods"][line["row"]]
        assert line["loglikelihoods"] == pytest.approx(wanted, abs=1e-3), line
    for name, task in evaluation.summary["tasks"].items():
        assert task["acc"] == expected["tasks"][name]["acc"]


@pytest.mark.parametrize("form", ["choice", "cloze"])
def test_each_category_has_the_scores_of_its_rows_alone(score, form):
    model, names = random_model(), ["b", "a", "b", None, "b"] * 4
    rows = [row | {"category": name} for row, name in zip(story_rows(form, 20), names, strict=True)]
    whole = score(model, rows).summary["tasks"]["task"]
    assert list(whole["categories"]) == ["(no category)", "a", "b"]
    for name, scores in zip((None, "a", "b"), whole["categories"].values(), strict=True):
        apart = score(model, [row | {"category": None} for row in rows if row["category"] == name]).summary["tasks"]
        assert "categories" not in apart["task"]
        assert scores == pytest.approx({key: apart["task"][key] for key in scores}, abs=1e-4)
    assert whole["acc_macro"] == pytest.approx(np.mean([each["acc"] for each in whole["categories"].values()]))
