"""Preference pairs: their layouts, what is trained of them, and their packing."""

import csv
import io
import json

import numpy
import pyarrow
import pyarrow.parquet
import pytest
from helpers.chat_files import jsonl, preferences, talk
from helpers.harness import nightrun
from hypothesis import given, settings
from hypothesis import strategies as st

from nightrun.config.data import DataConfig
from nightrun.data.chat.pair_packing import fit_pairs, rows_of_pairs
from nightrun.data.dataset import Dataset
from nightrun.data.listing import list_documents
from nightrun.data.prepare.report import Report
from nightrun.data.sources import prepare_corpus
from nightrun.data.tokenizers.loading import load_tokenizer
from nightrun.errors import InputError

END = "<|endoftext|>"
GOOD, BAD = talk("Hi", "Hello."), talk("Hi", "Go.")
SYSTEM = {"role": "system", "content": "s"}
LAYOUTS = {
    "texts": {"prompt": "Hi", "chosen": "Hello.", "rejected": "Go."},
    "whole lists": {"chosen": GOOD, "rejected": BAD},
    "whole lists and their prompt": {"prompt": "Hi", "chosen": GOOD, "rejected": BAD},
    "UltraFeedback": {"prompt": "Hi", "chosen": GOOD, "rejected": BAD, "messages": GOOD, "score_chosen": 8},
    "a listed prompt": {"prompt": GOOD[:1], "chosen": GOOD[1:], "rejected": BAD[1:]},
    "a listed prompt and texts": {"prompt": GOOD[:1], "chosen": "Hello.", "rejected": "Go."},
    "a listed prompt and whole lists": {"prompt": GOOD[:1], "chosen": GOOD, "rejected": BAD},
    "a text and listed answers": {"prompt": "Hi", "chosen": GOOD[1:], "rejected": BAD[1:]},
    "Orca": {"system": "", "question": "Hi", "chosen": "Hello.", "rejected": "Go."},
    "Alpaca": {"Instruction": "Hi", "Input": "", "Chosen": "Hello.", "Rejected": "Go."},
    "a lone input": {"input": "Hi", "chosen_response": "Hello.", "rejected_response": "Go."},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "Hi"}],
        "chosen": {"from": "gpt", "value": "Hello."},
        "rejected": {"from": "gpt", "value": "Go."},
    },
    "HH-RLHF": {"chosen": "\n\nHuman: Hi\n\nAssistant: Hello.", "rejected": "\n\nHuman: Hi\n\nAssistant: Go."},
    "HH-RLHF, split": {"prompt": "\n\nHuman: Hi\n\nAssistant:", "chosen": "Hello.", "rejected": "Go."},
    "HH-RLHF, split before the space": {
        "prompt": "\n\nHuman: Hi\n\nAssistant:",
        "chosen": " Hello.",
        "rejected": " Go.",
    },
    "HH-RLHF and its prompt": {
        "prompt": "Hi",
        "chosen": "\n\nHuman: Hi\n\nAssistant: Hello.",
        "rejected": "\n\nHuman: Hi\n\nAssistant: Go.",
    },
    "a listed input": {"input": GOOD[:1], "chosen": "Hello.", "rejected": "Go."},
    "Capybara": {"conversation": [{"input": "Hi", "output": "Hey."}], "prompt": "Hi", "chosen": GOOD, "rejected": BAD},
    "OpenAI": {"input": {"messages": GOOD[:1]}, "preferred_output": GOOD[1:], "non_preferred_output": BAD[1:]},
}
EXPECTED = {
    "chosen": {"text": f"User:\nHi\nAssistant:\nHello.{END}", "trained": [f"Hello.{END}"]},
    "rejected": {"text": f"User:\nHi\nAssistant:\nGo.{END}", "trained": [f"Go.{END}"]},
}


def shown(path, **options):
    return list(list_documents(str(path), field=None, tokenizer=None, ids=False, **options))


def as_csv(record, separator):
    writer = csv.writer(out := io.StringIO(), delimiter=separator)
    writer.writerows([record, [each if isinstance(each, str) else json.dumps(each) for each in record.values()]])
    return out.getvalue()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_pair_in_every_format(write, tmp_path, layout):
    record = LAYOUTS[layout]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    files = [write("a.jsonl", jsonl([record])), write("a.json", json.dumps([record])), tmp_path / "a.parquet"]
    for file in [*files, write("a.csv", as_csv(record, ",")), write("b.csv", as_csv(record, ";"))]:
        assert shown(file) == [EXPECTED], file
    assert shown(files[0], form="chat") == [EXPECTED]


def test_only_the_answers_after_the_shared_turns_are_trained(write):
    record = {"system": "s", "chosen": talk(*"abcdef"), "rejected": talk(*"abcx", "unanswered")}
    (pair,) = shown(write("a.jsonl", jsonl([record])))
    assert (pair["chosen"]["trained"], pair["rejected"]["trained"]) == ([f"d{END}", f"f{END}"], [f"x{END}"])
    assert all(side["text"].startswith("System:\ns\nUser:\na") for side in pair.values())


@pytest.mark.parametrize(
    "form", ['{"from": "%s", "to": "Rome"}', '[{"role": "%s"}]', '{"m": {"role": "%s", "value": 1}}']
)
def test_an_answer_in_json_is_text(write, form):
    (pair,) = shown(write("a.jsonl", jsonl([{"prompt": "Hi", "chosen": form % "a", "rejected": form % "b"}])))
    assert pair["chosen"]["trained"] == [form % "a" + END]


def test_a_file_with_no_chosen_answer_is_not_pairs(write):
    flags = {"chosen": "", "rejected": "yes"}
    assert shown(write("a.jsonl", jsonl([{"text": "Hi"} | flags]))) == [{"text": "Hi"}]
    assert shown(write("b.jsonl", jsonl([{"messages": GOOD} | flags]))) == [EXPECTED["chosen"]]


def test_pairs_without_a_preference_are_dropped_and_counted(write):
    usual, report = LAYOUTS["texts"], Report(files=0, bytes=0)
    records = [usual | {"chosen": " "}, usual | {"rejected": ""}, usual | {"chosen": "Go."}, usual | {"train": False}]
    (pair,) = shown(write("a.jsonl", jsonl(records)), report=report)
    assert pair["rejected"]["trained"] == [END] and report.unanswered.count == 3


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": None}, "it has no 'rejected'"),
        ({"prompt": "a", "response": "b"}, "it has no 'chosen' and 'rejected'"),
        ({"chosen": "b", "rejected": "c"}, "plain text, and it has no 'prompt'"),
        ({"chosen": GOOD[1:], "rejected": BAD[1:]}, "follow no prompt"),
        ({"chosen": GOOD, "rejected": talk("Ho", "Go.")}, "they part at message 1"),
        ({"chosen": GOOD, "rejected": talk("Hi", "Hello.", "a", "b")}, "they part at message 3"),
        ({"chosen": GOOD, "rejected": GOOD[:1]}, "'rejected' has no message of the assistant"),
        ({"prompt": talk("Ho"), "chosen": GOOD, "rejected": BAD}, "other messages than its prompt"),
        (LAYOUTS["texts"] | {"messages": talk("a", "b")}, "'prompt' is in none of its messages"),
        ({"prompt": "Hi", "chosen": [SYSTEM, *GOOD[1:]], "rejected": [SYSTEM, *BAD[1:]]}, "other messages than its"),
        ({"prompt": "Hi", "chosen": str(numpy.array(GOOD)), "rejected": str(numpy.array(BAD))}, "is not JSON"),
        (LAYOUTS["texts"] | {"prompt": str(numpy.array(talk(*"abc")))}, "'prompt' looks like messages"),
        ({"prompt": "Hi", "chosen": json.dumps(GOOD), "rejected": "[]"}, "'rejected' has no message"),
        (LAYOUTS["texts"] | {"reasoning": "hm, well"}, "could belong to either answer"),
        (LAYOUTS["texts"] | {"images": ["a.png"]}, "only text is trained on"),
    ],
)
def test_a_bad_pair_is_refused_by_its_line(write, prepare, record, cause):
    path = write("a.jsonl", jsonl([LAYOUTS["texts"], record]))
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        prepare(path)
    assert prepare({"path": path, "skip_bad_records": True}).documents == 1


def test_a_pair_among_conversations_is_refused(write, prepare):
    with pytest.raises(InputError, match="line 2: it is a preference pair"):
        prepare(write("a.jsonl", jsonl([{"messages": GOOD}, LAYOUTS["UltraFeedback"]])))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(1, 20), min_size=2, max_size=2), max_size=60))
def test_each_pair_is_packed_once_with_an_example_in_each_row(lengths):
    samples = fit_pairs(lengths, 20)
    assert sorted(pair for sample in samples for pair in sample) == list(range(len(lengths)))
    for sample in samples:
        own = [length for pair in sample for length in lengths[pair]]
        for row in rows_of_pairs(own, 20):
            assert [example // 2 for example in row] == list(range(len(sample))) and sum(
                own[each] for each in row
            ) <= 20


@pytest.mark.parametrize("long_examples", ["drop", "cut"])
def test_a_batch_says_whose_each_target_is(write, tmp_path, long_examples):
    records = [*preferences(80), {"prompt": "long", "chosen": "a", "rejected": "B" * 200}]
    sources, tokenizer = {"one": write("a.jsonl", jsonl(records))}, load_tokenizer("bytes")
    config = DataConfig(sources=sources, cache_dir=str(tmp_path), seq_len=100, holdout=0, long_examples=long_examples)
    corpus = prepare_corpus(config, tokenizer)
    dataset = Dataset(corpus, seq_len=100, holdout=0, seed=0, shuffle=True, phases=[(0, {"one": 1})])
    batch = dataset.read_pairs([*map(dataset.locate, range(corpus.packings["one"].training))])
    answers = [
        tokenizer.decode(batch.targets[(batch.examples == number) & (batch.targets >= 0)].tolist())
        for number in range(batch.examples.max() + 1)
    ]
    expected = [(each["chosen"] + END, each["rejected"] + END) for each in records[:-1]]
    expected += [(f"a{END}", "B" * 79)] * (long_examples == "cut")
    assert sorted(zip(answers[::2], answers[1::2], strict=True)) == sorted(expected)


def test_prepared_shards_keep_the_pairs(write, tmp_path):
    path = write("a.jsonl", jsonl([LAYOUTS["texts"]] * 2))
    done = nightrun("data", "prepare", path, "--out", out := tmp_path / "shards", "--tokenizer", "bytes")
    assert "2 pairs" in done.stdout and json.loads((out / "index.json").read_text())["format"] == 3, done.stderr
    assert shown(out) == [EXPECTED] * 2
    refused = nightrun("init", out, cwd=tmp_path)
    assert refused.returncode == 2 and "--from" in refused.stderr
