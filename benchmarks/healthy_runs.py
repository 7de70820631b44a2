"""Healthy but awkward runs: the guard must drop no step and make no intervention, so that it changes no bit."""

import argparse
import json
import random
import string
from pathlib import Path
from typing import Any

from benchmarks.frame import check, option_parser, print_table, run_benchmark
from benchmarks.side_by_side import train_all
from benchmarks.workload import write_text

STEPS, LENGTH, BATCH = 500, 32, 8
EPOCH = STEPS * LENGTH * BATCH  # bytes
CYRILLIC = str.maketrans(string.ascii_letters, 2 * "".join(map(chr, range(0x430, 0x430 + 26))))

Config = dict[str, Any]


def write_sources(folder: Path) -> None:
    from pydoc_data.topics import topics

    draw, prose, code = random.Random(0), "\n".join(topics.values()), write_text(folder).read_text("utf-8")

    def foreign(start: float, end: float) -> str:
        """Prose with these shares of the run in Cyrillic, whose letters take two bytes."""
        first, last = int(start * EPOCH), int(end * EPOCH)
        middle = prose[first:last].translate(CYRILLIC).encode()[: last - first].decode(errors="ignore")
        return prose[:first] + middle + prose[last:EPOCH]

    def chats(answers: list[tuple[str, str]]) -> str:
        return "\n".join(json.dumps({"prompt": prompt, "response": response}) for prompt, response in answers)

    def alarms(share: float) -> str:
        calm = [(draw.choice(["rain", "wind", "snow", "mist", "calm"]), "ok") for _ in range(6000)]
        return chats([("fire", "ALARM") if draw.random() < share else usual for usual in calm])

    easy = "".join(f"the {draw.choice(['owl', 'fox', 'cat'])} sat on the mat. " for _ in range(EPOCH // 24))
    sums = "".join(f"{a}+{b}={a + b}\n" for a, b in (draw.choices(range(1000), k=2) for _ in range(EPOCH // 10)))
    files = {
        "code.txt": code,
        "prose.txt": prose,
        "tiny.txt": prose[:3000],
        "easy.txt": easy,
        "digits.txt": "".join(draw.choices("0123456789,\n", k=EPOCH)),
        "one-in-100.jsonl": alarms(0.01),
        "three-in-1000.jsonl": alarms(0.003),
        "labels.jsonl": chats([(f"{word} {n}", word.upper()) for word in ("yes", "no", "maybe") for n in range(1400)]),
        "topics.txt": "".join(text[: EPOCH // 4] for text in (prose, sums, code, easy)),
        "easy-first.txt": easy[: EPOCH * 4 // 5] + prose[: EPOCH // 5],
        "lines.txt": "\n".join(sorted(code[: 2 * EPOCH].splitlines()[::2], key=str.strip)),
        "last-seventh.txt": foreign(6 / 7, 1),
        "last-steps.txt": foreign(0.985, 1),
        "middle.txt": foreign(0.5, 0.65),
        "near-the-end.txt": foreign(0.9, 0.96),
    }
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8")


def cases(folder: Path) -> dict[str, Config]:
    def run(sources: str | dict[str, float], batch: int = BATCH, *, shuffle: bool = True, **optimizer: Any) -> Config:
        weights = {sources: 1.0} if isinstance(sources, str) else sources
        named = {Path(name).stem: {"path": str(folder / name), "weight": weight} for name, weight in weights.items()}
        return {
            "model": {"d_model": 32, "n_layers": 2, "n_heads": 4},
            "data": {"seq_len": LENGTH, "shuffle": shuffle, "holdout": 0.0, "sources": named},
            "train": {"duration": STEPS, "batch_size": batch, "microbatch_size": batch},
            "optimizer": optimizer,
        }

    def chat(file: str, **options: Any) -> Config:
        config = run(file, **options)
        config["data"] |= {"seq_len": 64, "pack": False}
        return config

    found = {
        "a rare answer, 1%": chat("one-in-100.jsonl"),
        "a rare answer, 1%, AdamW": chat("one-in-100.jsonl", name="adamw"),
        "a rare answer, 0.3%": chat("three-in-1000.jsonl"),
        "a rare answer, 0.3%, AdamW": chat("three-in-1000.jsonl", name="adamw"),
        "a rare answer, 1%, batch 1": chat("one-in-100.jsonl", batch=1),
        "easy text, 2% prose": run({"easy.txt": 0.98, "prose.txt": 0.02}),
        "easy text, 10% digits, batch 1": run({"easy.txt": 0.9, "digits.txt": 0.1}, 1),
        "easy text, 3% code, batch 2, Lion": run({"easy.txt": 0.97, "code.txt": 0.03}, 2, name="lion"),
        "sorted by answer": chat("labels.jsonl", shuffle=False),
        "sorted by topic": run("topics.txt", shuffle=False),
        "sorted by topic, AdamW": run("topics.txt", shuffle=False, name="adamw"),
        "sorted lines": run("lines.txt", shuffle=False),
        "easy text, then prose": run("easy-first.txt", shuffle=False),
        "Cyrillic in the last seventh": run("last-seventh.txt", shuffle=False),
        "Cyrillic in the last steps": run("last-steps.txt", shuffle=False),
        "Cyrillic in the middle, AdamW": run("middle.txt", shuffle=False, name="adamw"),
        "Cyrillic near the end": run("near-the-end.txt", shuffle=False),
        "batch 1": run({"code.txt": 1, "prose.txt": 1}, 1),
        "batch 1, in order": run("code.txt", 1, shuffle=False),
        "overfitting": run("tiny.txt", 16),
        "extended: overfitted, cosine": run("tiny.txt", 16),
        "extended: a rare answer, wsd": chat("one-in-100.jsonl", schedule="wsd"),
    }
    return {name: config | {"seed": seed} for seed, (name, config) in enumerate(found.items())}


def measure(options: argparse.Namespace, folder: Path) -> None:
    write_sources(folder)
    configs = {name: config for name, config in cases(folder).items() if options.only in name}
    check(configs, f"no run has {options.only!r} in its name")
    results = train_all(configs, folder)
    longer = {
        name: config | {"train": config["train"] | {"duration": 3 * STEPS}}
        for name, config in configs.items()
        if name.startswith("extended")
    }
    results |= train_all(longer, folder)
    rows: list[list[object]] = [["", "state", "steps", "last loss", "dropped", "interventions"]]
    for name, result in results.items():
        kinds = ", ".join(entry["kind"] for entry in result.logbook if entry["kind"] != "config_changed")
        dropped, status = sum(not line["applied"] for line in result.metrics), result.status
        rows.append([name, status.state, status.step, f"{status.loss or 0:.3f}", dropped, kinds or "none"])
    print_table(rows)
    check(all((row[1], *row[-2:]) == ("finished", 0, "none") for row in rows[1:]), "the guard touched a healthy run")


if __name__ == "__main__":
    parser = option_parser(__doc__)
    parser.add_argument("--only", default="", help="the runs with this in their names")
    run_benchmark(measure, parser)
