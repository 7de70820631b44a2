"""lm-evaluation-harness on the same task files. It runs in a process of its own, and prints JSON."""

import json
import os
import sys
import time
from pathlib import Path

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0")


def task_config(file: Path) -> dict[str, object]:
    return {
        "task": f"bench_{file.stem}",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(file)}, "cache_dir": str(file.parent / "cache")},
        "test_split": "test",
        "fewshot_split": "test",
        "fewshot_config": {"sampler": "first_n"},
        "output_type": "multiple_choice",
        "doc_to_text": lambda row: row["query"].rstrip(" "),
        "doc_to_choice": lambda row: [choice.lstrip(" ") for choice in row["choices"]],
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }


def main(name: str, shots: str, batch_size: str, *files: str) -> None:
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    class Timed(HFLM):
        def loglikelihood(self, requests: list[object]) -> object:
            began = time.perf_counter()
            results = super().loglikelihood(requests)
            self.seconds = time.perf_counter() - began
            return results

    model = Timed(name, device="cpu", dtype="float32", batch_size=int(batch_size))
    found = {}
    for file in map(Path, files):
        config, manager = task_config(file), TaskManager(include_defaults=False)
        output = lm_eval.simple_evaluate(model, tasks=[config], num_fewshot=int(shots), task_manager=manager)
        scores = output["results"][config["task"]]
        rows = sorted(output["samples"][config["task"]], key=lambda row: row["doc_id"])
        found[file.stem] = {
            "seconds": model.seconds,
            "acc": scores["acc,none"],
            "acc_per_char": scores["acc_norm,none"],
            "loglikelihoods": [[score for score, _ in row["filtered_resps"]] for row in rows],
        }
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
