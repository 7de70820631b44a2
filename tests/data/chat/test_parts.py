"""Every part of a record reaches the tokens, after the prompt of inference, or the record is refused by name."""

import io
import json
import random
import re
from collections import Counter

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers.chat_files import jsonl, talk
from helpers.chat_habits import HABITS, SPECIAL, byte_tokenizer, examples_of, split

from nightrun.data.chat import layout
from nightrun.data.chat.dialect import Dialect
from nightrun.data.chat.encoding import ChatEncoder
from nightrun.data.chat.files import read_conversations
from nightrun.data.chat.forms import conversation_in
from nightrun.data.chat.marks import TRAINED, bare
from nightrun.data.readers.input_file import InputFile, format_of
from nightrun.data.readers.record import BadRecord
from nightrun.data.tokenizers.loading import load_tokenizer
from nightrun.errors import InputError

TIDE = {"name": "tide", "description": "High tide.", "parameters": {"properties": {"port": {"type": "string"}}}}
TOOL = {"type": "function", "function": TIDE}
CALL = {"name": "tide", "arguments": {"port": "Oban"}}
AS_STRING = {"name": "tide", "arguments": '{"port": "Oban"}'}


@pytest.fixture(scope="module")
def under(tmp_path_factory):
    tokenizer = byte_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    return lambda habit: tokenizer.with_chat_template(HABITS.get(habit, habit))


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*functions, content=None):
    return said("assistant", content, tool_calls=[{"type": "function", "function": each} for each in functions])


def trained(record, tokenizer):
    return [example["trained"] for example in examples_of(record, tokenizer)]


def random_record(chance):
    """A record, the words that must be in its examples, and for each trained answer those that must be its targets."""
    numbers, context, answers = iter(range(100, 999)), [], []

    def word(into):
        into.append(f"w{next(numbers)}x")
        return into[-1]

    def text(into):
        return chance.choice(["", " ", "é "]) + word(into) + chance.choice(["", "\n", ' "q" \\', " <|e|>", "\nb"])

    def answer(calls):
        words, is_trained = [], chance.random() < 0.85
        message = said("assistant", text(words) if not calls or chance.random() < 0.3 else None)
        for _ in range(calls):
            arguments = {word(words): text(words).replace("<|e|>", ""), word(words): [1, {word(words): None}]}
            function = {"name": word(words), "arguments": chance.choice([arguments, json.dumps(arguments)])}
            message.setdefault("tool_calls", []).append(chance.choice([function, {"id": "c", "function": function}]))
        key = chance.choice([None, None, "inline", "reasoning", "reasoning_content", "thinking"])
        trace = key and text(words if is_trained else [])
        if key == "inline":
            message["content"] = f"<think>\n{trace}\n</think>\n\n{message['content'] or ''}"
        elif key:
            message[key] = trace
        answers.append(words) if is_trained else context.extend(words)
        return message | {"train": is_trained}

    messages = [said("system", text(context))] if chance.random() < 0.4 else []
    record = {"messages": messages}
    if chance.random() < 0.5:
        function = {"name": word(context), "description": word(context)}
        record["tools"] = [
            {"type": "function", "function": function | {"parameters": {"properties": {word(context): {}}}}}
        ]
    for _ in range(chance.randint(0, 2)):
        messages.append(said("user", text(context)))
        if "tools" in record and (calls := chance.choice([0, 1, 1, 2])):
            messages += [answer(calls), *(said("tool", text(context)) for _ in range(calls))]
        messages.append(answer(0))
    answers.append([])
    messages += talk(text(context), text(answers[-1]))
    return record, context, answers


# What each template cannot carry. The others must take every record.
CANNOT = {
    "cuts reasoning and opens it": "leaves out the tool call",  # beside text
    "drops the system prompt": r"leaves out the text of message 1 \(system\)",
    "writes one call and no text beside it": "leaves out the (tool call|text of|reasoning of)",
    "knows no tools": "leaves out the (tool call|definition)",
}


@pytest.mark.parametrize("habit", HABITS)
def test_no_part_is_lost_and_each_answer_follows_its_inference_prompt(under, habit):
    tokenizer, chance, refusals = under(habit), random.Random(habit), []
    encoder, ends = ChatEncoder(tokenizer), tokenizer.turn_end_ids
    for _ in range(40):
        record, context, answers = random_record(chance)
        conversation = conversation_in(record, "here")
        (marked,) = encoder.encode([conversation], refusals.append)
        if marked is None:
            assert re.search(CANNOT[habit], refusals[-1]), record
            continue
        dialect = Dialect(tokenizer, with_tools="tools" in record, variables={})
        messages = dialect.messages([dialect.with_reasoning_apart(turn) for turn in conversation.turns])
        places = [
            number for number, each in enumerate(record["messages"]) if each.get("train", each["role"] == "assistant")
        ]
        runs = [
            (bare(example).tolist(), *run)
            for example in split(marked)
            for run in np.flatnonzero(np.diff(example & TRAINED != 0, prepend=False, append=False)).reshape(-1, 2)
        ]
        for (ids, start, end), place, words in zip(runs, places, answers, strict=True):
            prompt = tokenizer.render_chat(messages[:place], prompt=True, tools=record.get("tools"))
            assert ids[:start] == tokenizer.encode_rendered([prompt])[0], record
            assert Counter(re.findall(r"w\d+x", tokenizer.decode(ids[start:end]))) == Counter(words), record
            assert [token in ends for token in ids[start:end]] == [False] * (end - start - 1) + [True]
        assert set(context) <= set(re.findall(r"w\d+x", tokenizer.decode(bare(marked).tolist()))), record
    assert bool(refusals) == (habit in CANNOT) and len(refusals) < 30


@pytest.mark.parametrize(
    ("habit", "expected"),
    [
        ("plain", [["<think>\nR\n</think>\n\nb<|e|>", "d<|e|>"]]),
        ("forgets reasoning", [["<think>R</think>b<|e|>"], ["<think></think>d<|e|>"]]),
        ("cuts reasoning and opens it", [["R\n</think>\n\nb<|e|>"], ["</think>\n\nd<|e|>"]]),
        ("has channels", [["analysis R<|e|><|s|>assistant:final b</s>"], ["final d</s>"]]),
        ("ends with the next role", [[" <think>\nR\n</think>\n\nb<|user|>", " d<|user|>"]]),
    ],
)
def test_reasoning_is_trained_in_the_templates_own_form_however_it_is_spelt(under, habit, expected):
    parts = [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "b"}]
    spellings = [said("assistant", "b", **{key: "R"}) for key in ("reasoning_content", "reasoning", "thinking")]
    for answer in [*spellings, said("assistant", parts)]:
        assert trained({"messages": [*talk("a"), answer, *talk("c", "d")]}, under(habit)) == expected
    assert trained({"prompt": "a", "response": "b", "Reasoning": "R"}, under(habit)) == [expected[0][:1]]
    if habit != "forgets reasoning":  # which keeps the line ends inside the tags
        assert trained({"messages": talk("a", "<think>\nR\n</think>\n\nb", "c", "d")}, under(habit)) == expected


def test_reasoning_tags_are_the_special_tokens_if_there_are_such(tmp_path):
    tokenizer = byte_tokenizer(tmp_path, [*SPECIAL, "<think>", "</think>"]).with_chat_template(HABITS["plain"])
    record = {"messages": talk("<think>", "<think>a <think> b</think>c")}
    (marked,) = ChatEncoder(tokenizer).encode([conversation_in(record, "")], None)
    assert [token for token in bare(marked).tolist() if token >= 256 + len(SPECIAL)] == [264, 265]


@pytest.mark.parametrize(
    ("habit", "ends"),
    [
        ("plain", ["<|e|>", "</s>"]),
        ("has channels", ["</s>", "<|call|>"]),
        ("ends with the next role", ["<|user|>", "<|tool|>", "</s>"]),
        (HABITS["has channels"].replace("m.thinking and loop.last", "false"), ["</s>", "<|e|>", "<|call|>"]),
    ],
    ids=range(4),
)
def test_generation_stops_at_each_end_of_a_turn_that_no_answer_holds(under, habit, ends):
    assert list(map(under(habit).spelling, under(habit).turn_end_ids)) == ends


def test_a_message_that_follows_an_answer_with_no_end_between_is_no_target(under):
    record = {"messages": [*talk("a", "b"), said("system", "s"), *talk("c", "d")]}
    assert trained(record, under("ends with the next role")) == [[" b<|user|>"], [" d<|user|>"]]


@pytest.mark.parametrize(
    ("habit", "reply", "message"),
    [
        ("plain", " <think>R</think> b", said("assistant", " <think>R</think> b")),
        ("has channels", "analysis R<|e|><|s|>assistant:final b", said("assistant", "b")),
        ("ends with the next role", " b", said("assistant", "b")),
        ("cuts reasoning and opens it", "R</think>b", said("assistant", "<think>\nR</think>b")),
    ],
)
def test_a_reply_goes_into_later_prompts_without_what_the_template_writes_itself(under, habit, reply, message):
    assert Dialect(under(habit), with_tools=False, variables={}).reply_as_message(reply) == message


def test_every_form_of_a_tool_call_gives_the_same_example(under):
    ask, result, reply = said("user", "a"), said("tool", "6"), said("assistant", "b")
    use = {"type": "tool_use", "id": "1", "name": "tide", "input": CALL["arguments"]}
    anthropic = {"name": "tide", "description": "High tide.", "input_schema": TIDE["parameters"]}
    sharegpt = [("human", "a"), ("function_call", json.dumps(CALL)), ("observation", "6"), ("gpt", "b")]
    records = [
        {"tools": [TOOL], "messages": [ask, calling(AS_STRING), result, reply]},
        {"tools": [json.dumps(TOOL)], "messages": [ask, said("assistant", "", tool_calls=[CALL]), result, reply]},
        {"tools": json.dumps([TOOL]), "conversations": [{"from": who, "value": text} for who, text in sharegpt]},
        {
            "functions": [TIDE],
            "messages": [
                ask,
                said("assistant", None, function_call=AS_STRING),
                said("function", "6", name="tide"),
                reply,
            ],
        },
        {
            "tools": [anthropic],
            "messages": [ask, said("assistant", [use]), said("user", [{"type": "tool_result", "content": "6"}]), reply],
        },
    ]
    for habit in ("plain", "cuts reasoning and opens it"):
        expected = examples_of({"tools": [TOOL], "messages": [ask, calling(CALL), result, reply]}, under(habit))
        assert expected[0]["trained"][0].endswith('CALL tide {"port": "Oban"}<|e|>')
        assert [examples_of(record, under(habit)) for record in records] == [expected] * len(records)


def test_a_single_call_is_ended_as_several_are_if_the_template_forgets_to(under):
    template = HABITS["plain"].replace("{% endfor %}<|e|>", "{% endfor %}{{ '<|e|>' if m.tool_calls | length != 1 }}")
    record = {"messages": [*talk("a"), calling(CALL), said("tool", "6"), said("assistant", "b")]}
    assert trained(record, under(template)) == [[' CALL tide {"port": "Oban"}<|e|>'], ["b<|e|>"]]


def test_a_conversation_with_tools_gets_the_tool_template(under):
    tokenizer = under("knows no tools")
    tokenizer.tool_template = HABITS["plain"]
    record = {"tools": [TOOL], "messages": [*talk("a"), calling(AS_STRING)]}
    assert trained(record, tokenizer) == [[' CALL tide {"port": "Oban"}<|e|>']]


def test_only_the_nulls_and_floats_that_a_table_made_are_taken_out(write):
    def conversations_in(name, content):
        return read_conversations(InputFile(write(name, content), 0, "", format_of(name), named=True))

    def arguments_in(name, content):
        return json.dumps([each.turns[1].calls[0].arguments for each in conversations_in(name, content)])

    given = [{"n": 2, "port": "Oban"}, {"n": 2.5, "seats": {"at": 1}}]
    records = [
        {"messages": [*talk("a"), calling({"name": "tide", "arguments": each})], "label": True} for each in given
    ]
    table = pyarrow.Table.from_pylist([*records, records[0] | {"label": False}])
    pyarrow.parquet.write_table(table.slice(0, 2), content := io.BytesIO())
    assert arguments_in("a.parquet", content.getvalue()) == arguments_in("a.jsonl", jsonl(records)) == json.dumps(given)
    pyarrow.parquet.write_table(table, content := io.BytesIO())
    assert [len(each.turns) for each in conversations_in("marked.data", content.getvalue())] == [2, 2, 0]
    null = {"messages": [*talk("a"), calling({"name": "tide", "arguments": {"port": None, "seats": None, "n": 2.0}})]}
    assert arguments_in("b.jsonl", jsonl([null, null | {"tools": [TOOL]}])) == json.dumps(
        [{"port": None, "seats": None, "n": 2.0}, {"port": None, "n": 2.0}]
    )


@pytest.mark.parametrize(
    ("habit", "record", "message"),
    [
        ("drops the system prompt", {"system": "a", "messages": talk("a", "b")}, r"text of message 1 \(system\)"),
        ("plain", {"messages": [said("user", "Ann", name="Ann"), said("assistant", "b")]}, "'name' of message 1"),
        ("plain", {"messages": talk("a", "b"), "documents": [{"text": "a"}]}, "leaves out its 'documents'"),
        ("plain", {"messages": talk("a", "b"), "chat_template_kwargs": {"rules": "c"}}, "leaves out 'rules'"),
        ("plain", {"messages": [*talk("a"), calling({"name": "f", "arguments": "{"})]}, "'arguments' of its call"),
        ("knows no tools", {"messages": talk("tide port High tide.", "b"), "tools": [TOOL]}, "definition of 'tide'"),
        ("writes one call and no text beside it", {"messages": [*talk("a"), calling(CALL, CALL)]}, "call 'tide'"),
        ("writes one call and no text beside it", {"messages": [*talk("a"), calling(CALL, content="Oban")]}, "text of"),
        ("cuts reasoning and opens it", {"messages": talk("a </think> b", "c")}, r"text of message 1 \(user\)"),
        (
            HABITS["forgets reasoning"].replace("assistant:{% endif", "assistant:<think></think>{% endif"),
            {"prompt": "a", "response": "b", "reasoning": "R"},
            "switches reasoning off",
        ),
    ],
    ids=range(10),
)
def test_what_a_template_cannot_carry_is_refused_by_name(under, habit, record, message):
    with pytest.raises(InputError, match=f"here: .*{message}"):
        examples_of(record, under(habit))


def test_the_default_template_carries_reasoning_and_refuses_tools():
    tokenizer = load_tokenizer("bytes")
    expected = [["<think>\nR\n</think>\n\nb<|endoftext|>"]]
    assert trained({"messages": [*talk("a"), said("assistant", "b", thinking="R")]}, tokenizer) == expected
    with pytest.raises(InputError, match="leaves out the tool call 'tide'"):
        trained({"messages": [*talk("a"), calling(CALL)]}, tokenizer)


def test_a_template_gets_a_records_documents_and_variables(under):
    template = "{% for d in documents or [] %}{{ d.text }};{% endfor %}{{ mood }};" + HABITS["plain"]
    record = {"messages": talk("a", "b"), "documents": ["x"], "chat_template_kwargs": '{"mood": "y", "other": true}'}
    assert examples_of(record, under(template))[0]["text"].startswith("x;y;<|s|>user:a")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"system": "s", "messages": [said("system", "t"), *talk("a", "b")]}, "'system' differs"),
        ({"context": "c"}, "'context' is in none of its messages"),
        ({"images": ["a.png"]}, "it has 'images'"),
        ({"label": 0}, "may mark a bad answer or be a class"),
        ({"messages": [*talk("a"), said("assistant", "b", weight=0.5)]}, "'weight' 0.5"),
        ({"messages": [*talk("a"), said("assistant", "b", thinking="c", reasoning="d")]}, "reasoning in several"),
        ({"messages": None, "prompt": "a", "response": "b", "output": "c"}, "'response' and 'output' differ"),
        ({"conversations": None, "messages": [*talk("a"), said("function_call", "tide(")]}, "is a tool call, and not"),
    ],
    ids=range(8),
)
def test_a_part_that_has_no_place_in_the_conversation_is_refused_by_name(more, message):
    with pytest.raises(BadRecord, match=message):
        conversation_in({"messages": talk("a", "b")} | more, "here")


def test_answers_that_are_marked_bad_are_not_trained_on(under):
    marks = [
        {"train": False},
        {"weight": "0"},
        {"loss_mask": 0},
        {"masked": True},
        {"training": False},
        {"loss": False},
    ]
    for mark in marks:
        record = {"messages": [*talk("a"), said("assistant", "BAD", **mark), *talk("c", "d")]}
        assert trained(record, under("plain")) == [["d<|e|>"]]
    assert trained({"messages": talk("a", "BAD", "c", "d"), "loss_mask": [0, 0, 0, 1]}, under("plain")) == [["d<|e|>"]]
    for mark in ({"label": False}, {"Label": "FALSE"}, {"kto_tag": False}, {"kto_tag": "0"}):
        assert trained({"prompt": "a", "completion": "BAD", **mark}, under("plain")) == []
    for mark in ({"label": "True"}, {"label": "geography"}, {"label": None}):
        assert trained({"prompt": "a", "completion": "b", **mark}, under("plain")) == [["b<|e|>"]]


def test_a_file_whose_only_prompt_is_null_says_so(write, prepare):
    with pytest.raises(InputError, match="line 1: the field 'prompt' is null"):
        prepare(write("a.jsonl", jsonl([{"prompt": None, "response": "b"}])))


def test_the_examples_of_one_conversation_are_bounded(under, monkeypatch):
    monkeypatch.setattr(layout, "MAX_CHARACTERS", 1000)
    with pytest.raises(InputError, match="more than 1,000 characters in all"):
        examples_of({"messages": talk(*"ab" * 20)}, under("has channels"))
