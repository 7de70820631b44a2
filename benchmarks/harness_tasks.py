"""`harness:` tasks beside the harness's own `hf` model: the same tasks, prompts and scores, on all cores.

With the model and the data loaded, each side is timed from wording the prompts to the scores. The harness runs each
task at several batch sizes, and the fastest counts.
"""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

from benchmarks.frame import check, option_parser, positive, print_table, run_benchmark
from nightrun.evals.harness.task_set import HarnessTaskSet
from nightrun.evals.kinds import Options
from nightrun.evals.runner import Hardware, Runner
from nightrun.models.loading.sources import read_source

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0", TQDM_DISABLE="1")

_BATCH_SIZES = (1, 4, 8)
_QUESTION = "{{query.strip()}}\n"
_LISTED = _QUESTION + "{% for each in choices %}{{'ABCDE'[loop.index0]}}. {{each}}\n{% endfor %}Answer:"
_LETTERS = {"doc_to_text": _LISTED, "doc_to_choice": "{{['A', 'B', 'C', 'D', 'E'][: choices | length]}}"}
STYLES = {
    "choices": {"doc_to_text": _QUESTION + "Answer:", "doc_to_choice": "choices"},  # as ARC, PIQA and HellaSwag
    "letters": _LETTERS | {"fewshot_config": {"sampler": "first_n"}},  # as MMLU
    "drawn-letters": _LETTERS,  # one token an answer, and new examples for each row, as BoolQ
}


def write_task(rows: Path, style: str, folder: Path) -> Path:
    lines = rows.read_text().splitlines()
    files = {split: str(folder / f"{rows.stem}-{split}.jsonl") for split in ("test", "train")}
    Path(files["test"]).write_text("\n".join(lines[: len(lines) // 2]))
    Path(files["train"]).write_text("\n".join(lines[len(lines) // 2 :]))
    config = {
        "task": (name := f"{rows.stem}-{style}"),
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "fewshot_split": "train",
        "output_type": "multiple_choice",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (file := folder / f"{name}.yaml").write_text(json.dumps(config | STYLES[style]))
    return file


def run_harness(model: Any, file: Path, shots: int, rows: int, batch_size: int) -> tuple[float, Any]:
    from lm_eval import evaluate
    from lm_eval.tasks import TaskManager

    loaded, model.batch_size_per_gpu = TaskManager(include_defaults=False).load([str(file)]), batch_size
    loaded["tasks"][file.stem].set_config("num_fewshot", shots)
    loaded["tasks"][file.stem].set_fewshot_seed(1234)
    began = time.perf_counter()
    output = evaluate(model, loaded, limit=rows)
    return time.perf_counter() - began, output


def compare(options: argparse.Namespace, model: Any, runner: Runner, file: Path) -> list[str]:
    shots, rows = options.shots, options.rows
    runs = {size: run_harness(model, file, shots, rows, size) for size in options.batch_size or _BATCH_SIZES}
    size = min(runs, key=lambda size: runs[size][0])
    their_seconds, theirs = runs[size]
    tasks = HarnessTaskSet([f"harness:{file}"], Options(shots=shots, limit=rows))
    began = time.perf_counter()
    ours = tasks.score(runner)
    seconds, (scores,) = time.perf_counter() - began, ours.tasks.values()
    error = max(
        abs(one - other)
        for line, row in zip(ours.samples, theirs["samples"][file.stem], strict=True)
        for one, (other, _) in zip(line["loglikelihoods"], row["filtered_resps"], strict=True)
    )
    check(error < 2e-3, f"{file.stem}: the log-likelihoods differ by {error}")
    for name in ("acc", "acc_norm"):
        check(scores[name] == theirs["results"][file.stem][f"{name},none"], f"{file.stem}: {name} differs")
    times = [f"{their_seconds:.1f} s", f"{seconds:.1f} s", f"{their_seconds / seconds:.2f}x"]
    return [file.stem, f"{scores['acc']:.3f}", f"{error:.0e}", str(size), *times]


def measure(options: argparse.Namespace, folder: Path) -> None:
    from lm_eval.models.huggingface import HFLM

    model = HFLM(options.model, device="cpu", dtype="float32")
    runner = Runner(read_source(options.model), Hardware.choose("cpu", None, "fp32"))
    model.model(model.tok_batch_encode(["Warm up."])[0])  # both sides read their weights from the disk when first used
    runner.predictor.logits(model.tok_batch_encode(["Warm up."])[0])
    runner.predictor.branches([])  # which tries once whether the model takes trees
    table = [["task", "acc of both", "largest difference", "batch", "harness", "nightrun", "speed"]]
    for task in options.tasks:
        path, _, style = task.partition(":")
        table.append(compare(options, model, runner, write_task(Path(path), style or "choices", folder)))
    print(f"{options.model}; {options.rows} rows of each task at {options.shots} shots\n")
    print_table(table)


if __name__ == "__main__":
    parser = option_parser(__doc__)
    parser.add_argument("tasks", nargs="+", help=f"multiple-choice JSONL files, as FILE or FILE:{'|'.join(STYLES)}")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--shots", type=int, default=5)
    parser.add_argument("--rows", type=positive, default=16, help="the first rows of each task")
    parser.add_argument("--batch-size", type=positive, action="append", help="the harness's, to try; repeat for more")
    run_benchmark(measure, parser)
