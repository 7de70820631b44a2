"""Files of instruction and chat data: which are recognised, what they give, and how a bad row is named."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from helpers.chat_files import jsonl, talk

from nightrun.data.listing import list_documents
from nightrun.data.prepare.report import read_report
from nightrun.errors import InputError

END = "<|endoftext|>"
PAIRS = [('Add, "please"\n\n1 + 2', "drei: 3 é"), ("Hi", "Hello\nthere")]
EXPECTED = [{"text": f"User:\n{ask}\nAssistant:\n{answer}{END}", "trained": [answer + END]} for ask, answer in PAIRS]
SPLIT = [(*ask.partition("\n\n")[::2], answer) for ask, answer in PAIRS]
FORMS = {
    "response": [{"prompt": ask, "response": answer} for ask, answer in PAIRS],
    "completion": [{"Prompt": ask, "Completion": answer, "id": 7} for ask, answer in PAIRS],
    "alpaca": [{"instruction": ask, "input": more, "output": answer} for ask, more, answer in SPLIT],
    "dolly": [{"instruction": ask, "context": more, "response": to, "category": "qa"} for ask, more, to in SPLIT],
    "messages": [{"prompt": "also here", "messages": talk(*pair)} for pair in PAIRS],
    "sharegpt": [
        {"id": "x", "conversations": [{"from": "human", "value": ask}, {"from": "gpt", "value": answer}]}
        for ask, answer in PAIRS
    ],
}


def as_csv(records, cell=json.dumps):
    writer = csv.writer(text := io.StringIO())
    rows = [[cell(each) if isinstance(each, list) else each for each in record.values()] for record in records]
    writer.writerows([list(records[0]), *rows])
    return text.getvalue()


def as_parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), content := io.BytesIO())
    return content.getvalue()


FILES = {
    "a.jsonl": jsonl,
    "a.jsonl.gz": lambda records: gzip.compress(jsonl(records).replace("\n", "\r\n").encode("utf-8-sig")),
    "a.json": lambda records: json.dumps(records, indent=2),
    "wrapped.json": lambda records: json.dumps({"data": records}),
    "a.csv": as_csv,
    "pandas.csv": lambda records: "\ufeff" + as_csv(records, repr),
    "a.parquet": as_parquet,
}


def shown(path, **options):
    return list(list_documents(path, **{"field": None, "tokenizer": None, "ids": False, **options}))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_examples_in_every_format(write, prepare, form):
    paths = [write(name, content(FORMS[form])) for name, content in FILES.items()]
    for path in paths:
        assert shown(path) == EXPECTED, path
    assert len({prepare(path).digest for path in paths}) == 1


@pytest.mark.parametrize(
    ("record", "text", "trained"),
    [
        ({"system": "S", "prompt": "a", "response": 4}, "System:\nS\nUser:\na\nAssistant:\n4$", ["4$"]),
        ({"instruction": "a", "input": float("nan"), "output": "b"}, "User:\na\nAssistant:\nb$", ["b$"]),
        ({"instruction": "c", "output": "d", "history": [["a", "b"]]}, None, ["b$", "d$"]),
        ({"prompt": talk("a", "b", "c"), "completion": talk("", "d")[1:]}, None, ["d$"]),
        ({"messages": [*talk("a"), {"role": "assistant", "content": "b", "weight": 0}, *talk("c", "d")]}, None, ["d$"]),
        ({"messages": talk("a", [{"type": "text", "text": "b"}], "c", "d", "unanswered")}, None, ["b$", "d$"]),
        ({"conversations": {"from": ["human", "gpt"] * 2, "value": list("abcd")}}, None, ["b$", "d$"]),
        ({"messages": talk("", "hi", "a", "b")[1:]}, "Assistant:\nhi$User:\na\nAssistant:\nb$", ["b$"]),
        ({"messages": talk(*"abcd"), "instruction": "A ", "completion": "User: c\nAI: d"}, None, ["b$", "d$"]),
        ({"system": [{"text": "S"}], "messages": talk("a", "b")}, "System:\nS\nUser:\na\nAssistant:\nb$", ["b$"]),
    ],
    ids=["system", "pandas", "history", "listed", "weight", "parts", "columns", "answer first", "copies", "blocks"],
)
def test_the_variations_that_datasets_have(write, record, text, trained):
    (example,) = json.loads(json.dumps(shown(write("a.jsonl", jsonl([record])))).replace(END, "$"))
    assert example == {"text": text or "User:\na\nAssistant:\nb$User:\nc\nAssistant:\nd$", "trained": trained}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"prompt": "x"}', "there is no field 'response' or 'completion' or 'output'; the record has 'prompt'"),
        ('{"prompt": "x", "response": null}', "the field 'response' is null"),
        ('{"prompt": null, "response": "y"}', "the field 'prompt' is null"),
        ('{"prompt": {"a": 1}, "response": "y"}', "the field 'prompt' does not hold a string"),
        ('{"prompt": "x", "response": "y', "not valid JSON"),
        ('{"messages": "hello"}', "the field 'messages' does not hold a list"),
        (json.dumps({"messages": "[" * 100_000}), "the field 'messages' does not hold a list"),
        ('{"messages": ["hello"]}', "message 1 of 'messages' is not an object"),
        ('{"messages": [{"role": "user"}]}', "message 1 of 'messages' has no 'content'"),
        ('{"messages": [{"role": "asistant", "content": "x"}]}', "message 1 of 'messages' has the role 'asistant'"),
        (json.dumps({"messages": talk([{"type": "image"}], "b")}), "message 1 of 'messages' holds something other"),
        (json.dumps({"messages": talk(*"ab" * 501)}), "it has more than 1,000 messages"),
        (json.dumps({"messages": [*talk("a"), {"role": "assistant", "tool_calls": [{}]}]}), "message 2 of .* not like"),
        (json.dumps({"messages": talk("a", "b"), "instruction": "x"}), "its 'instruction' is in none of its messages"),
        (json.dumps({"messages": talk("a", "b"), "response": "x"}), "its 'response' is in none of its messages"),
        (json.dumps({"messages": '[{"role": "user", "role": "gpt"}]'}), "one object has the key 'role' twice"),
    ],
    ids=range(16),
)
def test_a_malformed_row_is_named_by_file_and_line(write, prepare, row, message):
    good = jsonl(FORMS["response"])
    for line, content in ((1, f"{row}\n{good}"), (4, f"{good}\n{row}\n")):
        path = write(f"{line}.jsonl", content)
        with pytest.raises(InputError, match=f"{path}, line {line}: {message}"):
            prepare(path)
        source = prepare({"path": path, "skip_bad_records": True})
        assert (source.is_chat, source.documents, read_report(source.directory).bad_records.count) == (True, 2, 1)


@pytest.mark.parametrize(
    "reasoning",
    [
        {"reasoning_details": [{"type": "reasoning.text", "text": "so"}, {"type": "reasoning.encrypted", "data": "x"}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "so", "signature": "x"}]},
        {"reasoning": "so", "reasoning_details": [{"type": "reasoning.summary", "summary": "so"}]},
    ],
)
def test_reasoning_in_a_list_of_blocks_is_trained_on(write, reasoning):
    record = {"messages": [*talk("a"), {"role": "assistant", "content": "b", **reasoning}]}
    assert shown(write("a.jsonl", jsonl([record])))[0]["trained"] == [f"<think>\nso\n</think>\n\nb{END}"]


def test_a_row_of_an_array_or_a_table_is_named_too(write, prepare):
    records = [*FORMS["messages"], {"prompt": "", "messages": [{"role": "narrator", "content": "x"}]}]
    for name, place in (("a.json", "line 28"), ("a.csv", "line 4"), ("a.parquet", "row 3")):
        with pytest.raises(InputError, match=f"{name}, {place}: message 1 of 'messages' has the role 'narrator'"):
            prepare(write(name, FILES[name](records)))


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("a.jsonl", jsonl([{"instruction": "a", "output": "b", "text": "all"}]), "all"),
        ("a.parquet", as_parquet([{"messages": talk("a", "b"), "text": "all"}]), "all"),
        ("a.csv", "prompt,response\nAdd 2 and 2,4\n", "Add 2 and 2"),
        ("a.txt", '{"prompt": "a", "response": "b"}', '{"prompt": "a", "response": "b"}'),
    ],
    ids=range(4),
)
def test_a_file_that_could_be_text_or_chat_needs_its_form(write, documents, prepare, name, content, text):
    path = write(name, content)
    assert documents({"path": path, "form": "text"}) == [text]
    assert prepare({"path": path, "form": "chat"}).is_chat
    with pytest.raises(InputError, match=r"reads as plain text too\. Set the source's `form`"):
        prepare(path)


def test_a_field_or_the_form_switches_chat_off(write, documents):
    path = write("a.jsonl", jsonl(FORMS["response"]))
    assert documents({"path": path, "field": "response"}) == [answer for _, answer in PAIRS]
    with pytest.raises(InputError, match="there is no field 'text'"):
        documents({"path": path, "form": "text"})


def test_one_source_holds_one_kind(write, prepare):
    chat, text = write("a.jsonl", jsonl(FORMS["response"])), write("b.txt", "words")
    for paths in ([chat, text], [text, chat]):
        with pytest.raises(InputError, match="separate sources"):
            prepare(paths)
