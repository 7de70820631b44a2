"""Tasks of lm-evaluation-harness that read local files, and the harness's own results on them."""

import random
from importlib.metadata import distribution

import pytest
import yaml
from helpers.task_files import DOES, WHAT, WHO, write_rows

CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "{{who}} {{does}}",
    "doc_to_choice": "choices",
    "doc_to_target": "gold",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}
WRITING = {
    "output_type": "generate_until",
    "doc_to_text": "{{who}} {{does}}",
    "doc_to_target": "{{choices[gold]}}",
    "generation_kwargs": {"until": ["\n", "ee"], "max_gen_toks": 10},
    "metric_list": [{"metric": "exact_match"}],
}
_FILTERS = [
    {"name": "whole", "filter": [{"function": "take_first"}]},
    {"name": "word", "filter": [{"function": "regex", "regex_pattern": "([a-z]+)"}, {"function": "take_first"}]},
]
TASKS = {
    "choice": CHOICE | {"metric_list": [*CHOICE["metric_list"], {"metric": "acc_mutual_info"}]},
    "letters": CHOICE
    | {
        "description": "Say which letter is right, please.\n",
        "doc_to_text": "{{who}}? ",
        "doc_to_choice": ["A", "B", "C"],
        "fewshot_config": {"sampler": "first_n"},
    },
    "schema": CHOICE | {"doc_to_text": "gold", "doc_to_target": "{{who}}"},
    "cloze": {"output_type": "loglikelihood", "doc_to_text": "{{start}}", "doc_to_target": " {{who}}"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text", "num_fewshot": 0},
    "writing": WRITING | {"filter_list": _FILTERS, "repeats": 2, "num_fewshot": 1},
    "prefixed": WRITING
    | {"gen_prefix": "it is", "generation_kwargs": {"until": "t", "max_new_tokens": 6, "repetition_penalty": 1.5}},
}
GROUP = {"group": "both", "task": ["letters", "schema"], "aggregate_metric_list": [{"metric": "acc"}]}


def _rows(count, seed):
    draw = random.Random(seed)
    for number in range(count):
        sentences = (" ".join(map(draw.choice, (WHO, DOES, WHAT))) for _ in range(number * 3))
        yield {
            "who": draw.choice(WHO),
            "does": draw.choice(DOES),
            "choices": draw.sample(WHAT, 3),
            "gold": draw.randrange(3),
            "start": ["", "café <|endoftext|> then", "ends in a space "][number % 3],
            "text": " ".join(sentences) or "<|endoftext|>a",
            "day": "2024-02-29 12:00:00",  # read as a date, which JSON could not keep
        }


def write_task(folder, name, config, rows=7):
    files = {
        split: str(write_rows(folder / "data" / f"{split}-{rows}.jsonl", _rows(rows, split)))
        for split in ("train", "test")
    }
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": files}}
    splits = {"test_split": "test", "fewshot_split": "train"}
    (file := folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | data | splits | config))
    return file


def write_tasks(folder):
    for name, config in TASKS.items():
        write_task(folder, name, config)
    (folder / "both.yaml").write_text(yaml.safe_dump(GROUP))
    return folder


def write_shipped_tasks(folder):
    """Gives some of the harness's own tasks local rows, in the form of their datasets. Returns their names."""
    draw = random.Random(0)

    def text():
        return " ".join(map(draw.choice, (WHO, DOES, WHAT)))

    def four():
        return [*draw.sample(WHAT, 3), text()]

    row_of = {
        "hellaswag/hellaswag": lambda: {
            "activity_label": "Owls",
            "ctx_a": f"[title] {text()}",
            "ctx_b": text(),
            "endings": four(),
            "label": str(draw.randrange(4)),
        },
        "winogrande/default": lambda: {"sentence": f"{text()} _ won", "option1": "Al", "option2": "Bo", "answer": "2"},
        "lambada/lambada_openai": lambda: {"text": text()},
        "mmlu/default/mmlu_anatomy": lambda: {"question": text(), "choices": four(), "answer": draw.randrange(4)},
        "gsm8k/gsm8k": lambda: {"question": text(), "answer": f"{text()}\n#### 3"},
        "wikitext/wikitext": lambda: {"page": " @-@ ".join(text() for _ in range(20))},
        "triviaqa/default": lambda: {"question": text(), "answer": {"aliases": four()}},
        "truthfulqa/truthfulqa_mc2": lambda: {
            "question": text(),
            "mc2_targets": {"choices": four(), "labels": [1, 1, 0, 0]},
        },
    }
    names = [path.partition("/")[0] for path in row_of]
    for name, (path, row) in zip(names, row_of.items(), strict=True):
        rows = str(write_rows(folder / f"{name}.jsonl", [row() for _ in range(4)]))
        config = {
            "include": str(distribution("lm_eval").locate_file(f"lm_eval/tasks/{path}.yaml")),
            "task": name,
            "tag": [],
            "dataset_path": "json",
            "dataset_name": None,
            "dataset_kwargs": {"data_files": dict.fromkeys(("train", "validation", "test", "dev"), rows)},
        }
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return names


@pytest.fixture(scope="module")
def without_hub(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        yield


def by_the_harness(model, folder, names, **options):
    """Runs `lm_eval`'s own `hf` model."""
    import datasets
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / ".cache")
        patch.setenv("DISABLE_MULTIPROC", "1")
        patch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # it runs pip and a compiler
        manager = TaskManager(include_path=str(folder), include_defaults=False)
        theirs = HFLM(str(model), device="cpu", dtype="float32")
        return lm_eval.simple_evaluate(theirs, tasks=names, task_manager=manager, **options)
