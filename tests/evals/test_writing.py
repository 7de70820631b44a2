"""What the model may write for a row: where it is stopped, and what is counted."""

import pytest
import torch
from helpers.saved_models import random_model
from helpers.settling import settled_from
from helpers.task_files import write_rows

from nightrun.data.tokenizers.loading import load_tokenizer
from nightrun.evals.live_suite import prepare_suite, read_cost, read_requests, read_suite
from nightrun.models.loading.sources import Source
from nightrun.models.predictor import DecoderPredictor
from nightrun.observe.scores import describe_scores

BYTES = load_tokenizer("bytes")
NEXT_QUESTION = "\n\nTom has 3 cats and gets 4 more. How many has he now? The answer is 7." * 50


class Scripted(DecoderPredictor):
    """Writes the script after a question mark, and then ends."""

    def __init__(self, script, max_length=None):
        super().__init__(random_model())
        self.script, self.longest = [*script.encode(), BYTES.end_id], 0
        self.max_length = self.window = max_length

    def branches(self, trunk):
        return self

    def logits(self, tree, first, wanted):
        logits = torch.zeros(len(wanted), BYTES.vocab_size)
        for row, node in zip(logits, wanted, strict=True):
            text = bytes(tree.tokens[each] for each in tree.path(node))
            self.longest = max(self.longest, tree.trunk_length + len(text))
            row[self.script[min(len(text.rpartition("¿".encode())[2]), len(self.script) - 1)]] = 1
        return logits


def rows(**fields):
    return [{"context": f"{number} and more¿", "answer": "11", **fields} for number in (1, 2)]


def first_answer(score, model, rows, **options):
    evaluation = score(Source("model", model, BYTES), rows, **options)
    return evaluation.answers[0], evaluation.summary


@pytest.mark.parametrize("fields", [{"chain_of_thought": "5+6"}, {}])
def test_long_reasoning_with_blank_lines_is_read_to_its_answer_and_no_further(score, fields):
    reasoning = "We add 5 and 6.\n\n" * 20 + "So the answer is 11."
    model = Scripted(f" {reasoning}{NEXT_QUESTION}")
    line, summary = first_answer(score, model, rows(**fields))
    assert line == {"task": "task", "row": 0, "answer": reasoning, "final": "11", "right": True, "cut": False}
    assert model.longest < len(reasoning) + 70
    assert (summary["tasks"]["task"]["answer_tokens"], summary["tasks"]["task"]["answers_cut"]) == (1024, 0)


@pytest.mark.parametrize(("script", "cut"), [(" 11", False), (" 11\nmore", False), (" 110", True)])
def test_answers_that_reach_the_limit_are_counted_and_a_prefix_is_not_right(score, script, cut):
    line, summary = first_answer(score, Scripted(script), rows(), answer_tokens=3)
    assert (line["answer"], line["right"], line["cut"]) == ("11", not cut, cut)
    assert summary["tasks"]["task"]["answers_cut"] == 2 * cut
    assert ("limit on length in 2 answers of task: 3 tokens" in describe_scores([summary])) == cut


def test_an_answer_has_the_room_that_its_prompt_leaves_in_the_model(score):
    model = Scripted(" Well" * 100, max_length=80)
    line, summary = first_answer(score, model, rows(chain_of_thought="5+6"))
    assert (line["cut"], model.longest, summary["tasks"]["task"]["rows_cut"]) == (True, 80, 0)


def test_a_run_shortens_the_default_limit_only_if_its_budget_has_no_room(tmp_path):
    task, file = write_rows(tmp_path / "task.jsonl", rows(chain_of_thought="5+6") * 50), tmp_path / "suite"

    def limit(steps, **settings):
        train = {"duration": f"{steps} steps", "batch_size": 16, "device": "cpu"}
        data, settings = {"sources": {"a": "a"}, "seq_len": 64}, {"tasks": [str(task)], **settings}
        config = settled_from({"run_dir": "run", "data": data, "train": train, "eval": settings})
        prepare_suite(file, config, read_requests(config.eval), BYTES)
        return read_suite(file).tasks[0].answer_tokens

    for steps, tokens in ((10_000, len(" 5+6 The answer is 11") + 8), (300_000, 1024)):
        assert limit(steps) == tokens
        assert read_cost(file) <= 1.1 * 0.02 * steps * 1024 / 10  # the last pack may be part empty
    assert (limit(100, every="50 steps"), limit(100, answer_tokens=500)) == (1024, 500)


TURNS = "{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"


def test_a_chat_template_that_opens_the_reasoning_has_it_read_to_its_end(score):
    tokenizer = BYTES.with_chat_template(TURNS + "{% if add_generation_prompt %}<think>\n{% endif %}")
    model = Scripted("<think>\nMaybe Rome.\n" + "No.\n" * 30 + "</think>\n\nParis")
    (answer, _) = score(Source("model", model, tokenizer), rows(answer="Paris"), chat=True).answers
    assert (answer["final"], answer["right"], answer["cut"]) == ("Paris", True, False)
