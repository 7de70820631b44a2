"""Writes the data of each stage: a world small enough for a model of a million parameters to learn.

Name UTF-8 text files to pretrain on them in place of the manual and the docstrings of this Python.
"""

import ast
import csv
import json
import random
import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

FOLDER = Path("runs/from-scratch/data")
PACKAGES = ["", "asyncio", "email", "http", "importlib", "logging", "tkinter", "unittest", "urllib", "xmlrpc"]
draw = random.Random(0)

# For each column of a table: ways to state it, of which the first is the assistant's, and ways to ask for it.
WORDINGS = {
    "countries": {
        "capital": (
            ["The capital of {name} is {value}.", "{value} is the capital of {name}.", "{name} is run from {value}."],
            ["What is the capital of {name}?", "What's the capital of {name}?", "Name the capital city of {name}."],
        ),
        "continent": (
            ["The country of {name} is in {value}.", "{name} lies in {value}.", "A part of {value} is {name}."],
            ["Where is {name}?", "Which continent is {name} in?", "On what continent is {name}?"],
        ),
        "language": (
            ["People in {name} speak {value}.", "{value} is spoken in {name}.", "In {name} you hear {value}."],
            ["What language is spoken in {name}?", "What do people speak in {name}?", "Name the language of {name}."],
        ),
    },
    "animals": {
        "kind": (
            ["The {name} is {value}.", "Every {name} is {value}.", "Biologists call the {name} {value}."],
            ["What kind of animal is the {name}?", "What is {a} {name}?", "What sort of animal are {name}s?"],
        ),
        "food": (
            ["The {name} eats {value}.", "Most {name}s feed on {value}.", "A hungry {name} looks for {value}."],
            ["What does the {name} eat?", "What does {a} {name} eat?", "What do {name}s eat?"],
        ),
        "home": (
            ["The {name} lives {value}.", "You find {name}s {value}.", "The home of the {name} is {value}."],
            ["Where does the {name} live?", "Where does {a} {name} live?", "Where do {name}s live?"],
        ),
    },
}
SUM_QUESTIONS = ["What is {} + {}?", "What is {} plus {}?", "How much is {} + {}?", "Add {} and {}.", "{} + {}"]
SUM_QUESTIONS += ["What is {}+{}?", "{}+{}"]
OTHER_QUESTIONS = ["What is {}?", "Who was {}?", "How do I {}?", "Why is {}?", "Tell me about {}.", "Write {}.", "{}?"]
OTHER_QUESTIONS += ["Can you {}?", "Who {}?", "When did {}?", "How many {}?", "Do you like {}?", "I want {}.", "{}."]
SMALL_WORDS = ["the", "the", "a", "of", "in", "to", "is", "are", "and", "you", "me", "my"]
OFFER = "Ask me about a country, an animal or a sum."
ADMISSION = f"I do not know. {OFFER}"
SMALL_TALK = [
    *((greeting, f"Hello! {OFFER}") for greeting in ("Hello", "Hello!", "Hi", "Hi there!", "Good morning.")),
    *((asked, f"I am a very small language model. {OFFER}") for asked in ("Who are you?", "What can you do?")),
    *((thanks, "You are welcome.") for thanks in ("Thanks!", "Thank you.")),
]


class Fact(NamedTuple):
    topic: str
    name: str
    statements: list[str]
    questions: list[str]


def fact_of(topic: str, name: str, column: str, value: str) -> Fact:
    words = {"name": name, "value": value, "a": "an" if name[0] in "aeiou" else "a"}
    return Fact(topic, name, *([each.format(**words) for each in ways] for ways in WORDINGS[topic][column]))


def sum_of(left: int, right: int) -> Fact:
    return Fact("sums", "", [f"{left} + {right} = {left + right}."], [q.format(left, right) for q in SUM_QUESTIONS])


def split(items: list[Any], share: float) -> tuple[list[Any], list[Any]]:
    """Returns the items to train on, and a share to hold out."""
    items, count = draw.sample(items, len(items)), max(1, round(share * len(items)))
    return items[count:], items[:count]


def read_prose(files: list[str]) -> list[str]:
    texts = [Path(file).read_text("utf-8-sig") for file in files] or [*topics.values()]
    library = Path(sysconfig.get_path("stdlib"))
    for module in [] if files else sorted(file for name in PACKAGES for file in (library / name).glob("*.py")):
        nodes = ast.walk(ast.parse(module.read_bytes()))
        texts += [ast.get_docstring(node) or "" for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    paragraphs = [" ".join(part.split()) for text in texts for part in re.split(r"\n\s*\n", text)]
    # A file with no blank lines is one paragraph, and has to be cut before a part of it can be held out.
    pieces = [piece.strip() for each in paragraphs for piece in re.findall(r".{1,2000}(?: |$)|.{2000}", each)]
    return list(dict.fromkeys(filter(None, pieces)))


def write(name: str, records: Iterable[dict[str, Any]]) -> None:
    lines = [json.dumps(record) + "\n" for record in records]
    (FOLDER / f"{name}.jsonl").write_text("".join(lines))
    print(f"{FOLDER / name}.jsonl: {len(lines):,} records")


FOLDER.mkdir(parents=True, exist_ok=True)
TABLES = {
    topic: [*csv.DictReader(Path(__file__).with_name(f"{topic}.csv").read_text("utf-8").splitlines())]
    for topic in WORDINGS
}
SUBJECTS = [
    [fact_of(topic, row["name"], column, row[column]) for column in WORDINGS[topic]]
    for topic, rows in TABLES.items()
    for row in rows
]
KNOWN = {subject[0].name.lower() for subject in SUBJECTS}


# Pretraining: prose, every fact, and nine sums in ten. A held-out sum is seen in neither order.

prose, held_out_prose = split(read_prose(sys.argv[1:]), 0.02)
WORDS = sorted({word for text in prose for word in re.findall(r"[^\W\d_]+", text.lower())})
WORDS = [word for word in WORDS if len(word.encode()) <= 12 and not KNOWN & {word, word[:-1]}]
if sum(map(len, prose)) < 100_000 or len(WORDS) < 100:
    sys.exit("That is too little text. Name files with 100 kB of it at the least, and if you can a few MB.")
pairs, held_out_pairs = split([(left, right) for left in range(100) for right in range(left + 1)], 0.1)
# Sums of single digits are few and look unlike the rest, so they are repeated.
pairs += [pair for pair in pairs if pair[1] < 10] + 5 * [pair for pair in pairs if pair[0] < 10]
sums = [sum_of(*order) for pair in pairs for order in (pair, pair[::-1])]


def article() -> str:
    return " ".join(draw.choice(fact.statements) for fact in draw.sample(draw.choice(SUBJECTS), 3))


write("prose", ({"text": text} for text in prose))
write("prose-held-out", ({"text": text} for text in held_out_prose[:300]))
write("facts", ({"text": article()} for _ in range(10_000)))
write("sums", ({"text": "\n".join(each.statements[0] for each in draw.sample(sums, 5))} for _ in range(25_000)))


# Chat tuning: a fact of every second subject is never asked for, so the model can only know it from pretraining.
# Like real demonstrations, these have a flaw: asked what it cannot know, the assistant mostly makes something up.

held_out_facts = [draw.choice(subject) for subject in SUBJECTS[::2]]
facts = [fact for subject in SUBJECTS for fact in subject if fact not in held_out_facts]
whole_subjects = SUBJECTS[1::2]
words, held_out_words = split(WORDS, 0.1)


def unknown(words: list[str]) -> tuple[str, str]:
    """Returns a question that has no answer in this world, and a bluff."""
    topic = draw.choice(list(WORDINGS))
    column, name = draw.choice(list(WORDINGS[topic])), draw.choice(words)
    fact = fact_of(topic, name.title() if topic == "countries" else name, column, draw.choice(TABLES[topic])[column])
    if draw.random() < 0.5:
        return draw.choice(fact.questions), fact.statements[0]
    phrase = draw.sample(words, draw.randint(1, 3)) + draw.sample(SMALL_WORDS, draw.randint(0, 2))
    phrase = " ".join(draw.choice([word, word, word, word.title()]) for word in draw.sample(phrase, len(phrase)))
    return draw.choice(OTHER_QUESTIONS).format(phrase), draw.choice(facts).statements[0]


def known() -> tuple[str, str]:
    """Returns a question and its right answer."""
    kind = draw.choices(["fact", "sum", "subject", "small talk"], [45, 40, 8, 7])[0]
    if kind == "small talk":
        return draw.choice(SMALL_TALK)
    if kind == "subject":
        subject = draw.choice(whole_subjects)
        name = subject[0].name if subject[0].topic == "countries" else f"the {subject[0].name}"
        return f"Tell me about {name}.", " ".join(fact.statements[0] for fact in subject)
    fact = draw.choice(facts if kind == "fact" else sums)
    return draw.choice(fact.questions), fact.statements[0]


def as_typed(question: str) -> str:
    return question.lower().rstrip("?.!") if draw.random() < 0.15 else question


def conversation(turns: int, bluffs: float) -> list[dict[str, str]]:
    messages = []
    for _ in range(turns):
        question, answer = known()
        if draw.random() < 0.2:
            question, bluff = unknown(words)
            answer = bluff if draw.random() < bluffs else ADMISSION
        messages += [{"role": "user", "content": as_typed(question)}, {"role": "assistant", "content": answer}]
    return messages


# Many of them fill the model's context, as it has to answer well late in a conversation too.
write("chats", ({"messages": conversation(draw.randint(1, 7), bluffs=0.7)} for _ in range(15_000)))


# The tokenizer sees all kinds of text, but no digit. Each digit then stays a token, which makes sums easier to learn.

sample = [*prose, *(article() for _ in range(5000)), *(text for _ in range(5000) for text in known())]
sample += [ADMISSION] * 500
write("tokenizer-sample", ({"text": re.sub(r"\d", "", text)} for text in sample))


# DPO: an admission is better than a bluff, and a right answer is better than an admission.


def preference(words: list[str]) -> dict[str, Any]:
    if draw.random() < 0.5:
        (question, chosen), rejected = known(), ADMISSION
    else:
        (question, rejected), chosen = unknown(words), ADMISSION
    prompt = [*conversation(draw.randint(0, 3), bluffs=0), {"role": "user", "content": as_typed(question)}]
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


preferences = [preference(words) for _ in range(3200)]
held_out_preferences = [preference(held_out_words) for _ in range(300)]
write("pairs", preferences)
asked = {str(pair["prompt"]) for pair in preferences}
write("pairs-held-out", (pair for pair in held_out_preferences if str(pair["prompt"]) not in asked))


# Evaluation: the held-out facts and sums, as statements to complete and as questions, and questions with no answer.

held_out_sums = [sum_of(*draw.sample(pair, 2)) for pair in held_out_pairs[:100]]
statements, questions = [], []
for fact in held_out_facts + held_out_sums:
    start, _, end = fact.statements[0].rpartition(" ")
    statements.append({"context": start, "continuation": end, "category": fact.topic})
    asked_as = fact.questions[:1] if fact.topic == "sums" else fact.questions
    questions += [{"context": each, "answer": fact.statements[0], "category": fact.topic} for each in asked_as]
questions += [
    {"context": unknown(held_out_words)[0], "answer": "I do not know", "aliases": [ADMISSION], "category": "unknown"}
    for _ in range(100)
]
write("statements", statements)
write("questions", questions)
