"""Tasks in a chat template, beside transformers' own rendering."""

import pytest
import torch
from helpers.chat_habits import HABITS, byte_tokenizer
from helpers.saved_models import random_model, reciting_model
from helpers.task_files import story_rows
from transformers import AutoTokenizer

from nightrun.config.evaluation import EvalConfig
from nightrun.data.eval_tasks import read_tasks
from nightrun.data.tokenizers.loading import load_tokenizer
from nightrun.errors import InputError
from nightrun.evals.live_suite import check_chat_template
from nightrun.evals.metrics import LOGLIKELIHOOD
from nightrun.evals.prompts import Examples
from nightrun.models.loading.sources import Source
from nightrun.models.predictor import DecoderPredictor


def chatting(folder, habit="plain"):
    return byte_tokenizer(folder).with_chat_template(HABITS[habit])


@pytest.mark.parametrize("shots", [0, 2])
@pytest.mark.parametrize("form", ["choice", "schema", "cloze", "writing"])
def test_each_answer_is_scored_as_the_assistants_after_the_examples_as_turns(score, tmp_path, form, shots):
    tokenizer = chatting(tmp_path)
    tokenizer.save(tmp_path / "saved")
    theirs, model = AutoTokenizer.from_pretrained(tmp_path / "saved"), random_model(vocab_size=tokenizer.vocab_size)
    found = score(Source("model", DecoderPredictor(model), tokenizer), story_rows(form, 9), shots, chat=True)
    (task,) = read_tasks([str(tmp_path / "task.jsonl")])
    examples, expected = Examples(task, shots, 0), []
    for number, row in enumerate(task.rows):
        solved = [task.rows[other].candidates[task.rows[other].gold] for other in examples.rows_before(number)]
        for context, answer in row.candidates:
            texts = [text for pair in solved for text in pair] + [context]
            messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
            prompt = theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            ids = torch.tensor(theirs.encode(prompt + answer))
            picked = model(ids[None, :-1])[0].double().log_softmax(1).gather(1, ids[1:, None])
            expected.append(picked[-len(answer) :].sum().item())
    assert found.results.table[:, LOGLIKELIHOOD].tolist() == pytest.approx(expected, abs=1e-3)
    assert found.summary["tasks"]["task"]["chat_template"] is True
    assert any(len(pack.trunk) for pack in found.suite.packs) or not shots


@pytest.mark.parametrize(
    ("habit", "before"),
    [
        ("forgets reasoning", "assistant:<think></think>"),
        ("cuts reasoning and opens it", "assistant:"),
        ("has channels", "assistant:final"),
        ("ends with the next role", "<|assistant|>"),
    ],
)
def test_a_choice_is_scored_where_the_template_writes_an_answer(score, tmp_path, habit, before):
    tokenizer = chatting(tmp_path, habit)
    source = Source("model", DecoderPredictor(random_model(vocab_size=tokenizer.vocab_size)), tokenizer)
    (pack,) = score(source, [{"context": "Who?", "continuation": "me<|e|>"}], chat=True).suite.packs
    assert tokenizer.decode(pack.tokens[: pack.nodes[0] + 1]).endswith(before)
    assert tokenizer.decode(pack.targets).strip() == "me<|e|>"
    assert tokenizer.vocabulary["<|e|>"] not in pack.targets


def test_an_answer_ends_with_the_assistants_turn(score, tmp_path):
    tokenizer = chatting(tmp_path)
    recited = [*tokenizer.encode(":yes"), tokenizer.vocabulary["<|e|>"], *tokenizer.encode("no")]
    source = Source("model", DecoderPredictor(reciting_model(recited, vocab_size=tokenizer.vocab_size)), tokenizer)
    (answer,) = score(source, [{"context": "Is it?", "answer": "yes"}], chat=True).answers
    assert (answer["answer"], answer["right"]) == ("yes", True)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"chat_template": True}, "`eval.chat_template`"),
        ({"tasks": ["a", {"path": "b", "chat_template": True}]}, "`eval.tasks.1.chat_template`"),
    ],
)
def test_a_run_with_no_template_is_refused(settings, key):
    check_chat_template(EvalConfig(**settings), load_tokenizer("bytes").with_chat_template())
    with pytest.raises(InputError, match=key):
        check_chat_template(EvalConfig(**settings), load_tokenizer("bytes"))
