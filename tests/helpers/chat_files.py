"""Small files of chat data."""

import json
import random


def talk(*contents):
    """The user and the assistant by turns."""
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def pairs(count, longest=30):
    """Each answer starts with its number. With the `bytes` tokenizer, an example has 19 tokens beside its text."""
    chance = random.Random(count)
    return [{"prompt": f"q{n}", "response": f"{n}:" + "ab"[n % 2] * chance.randint(0, longest)} for n in range(count)]


def preferences(count, noise=0.0, seed=0):
    """Pairs of many lengths, in which the chosen answer is in small letters, but for a share `noise` of them."""
    chance, records = random.Random(seed), []
    for number in range(count):
        answers = [" ".join(chance.choices(["owl", "fox", "moth", "bell"], k=chance.randint(1, 4))) for _ in range(2)]
        good, bad = answers[0], answers[1].upper()
        good, bad = (bad, good) if chance.random() < noise else (good, bad)
        records.append({"prompt": f"{seed}.{number}?", "chosen": good, "rejected": bad})
    return records
