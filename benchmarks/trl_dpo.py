"""A baseline: TRL's DPOTrainer with fused AdamW, and with no gradient checkpointing or saving."""

import argparse
import json
import time
from pathlib import Path

import datasets
import torch
import transformers
import trl

from benchmarks.frame import usable_cores
from benchmarks.plain_gpt import record_step
from benchmarks.workload import ENDLESS


class Recorder(transformers.TrainerCallback):
    def __init__(self, folder: Path) -> None:
        self._folder, self._began = folder, time.time()

    def on_log(self, args: object, state: transformers.TrainerState, control: object, logs: dict, **_: object) -> None:
        record_step(self._folder, state.global_step, self._began, loss=logs["loss"])
        self._began = time.time()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--pairs", type=Path, required=True, help="all of them make one step")
    parser.add_argument("--microbatch", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--precompute", action="store_true", help="score the reference ahead, and not at each step")
    parser.add_argument("--folder", type=Path, required=True, help="where to write")
    options = parser.parse_args()
    torch.set_num_threads(usable_cores())
    pairs = datasets.Dataset.from_list([*map(json.loads, options.pairs.read_text().splitlines())])
    arguments = trl.DPOConfig(
        output_dir=str(options.folder / "trainer"),
        model_init_kwargs={"dtype": torch.float32, "attn_implementation": "sdpa"},
        precompute_ref_log_probs=options.precompute,
        pad_to_multiple_of=None,
        max_steps=ENDLESS,
        per_device_train_batch_size=options.microbatch,
        gradient_accumulation_steps=len(pairs) // options.microbatch,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=options.lr,
        lr_scheduler_type="constant",
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        logging_steps=1,
        report_to=[],
        disable_tqdm=True,
    )
    trl.DPOTrainer(options.model, args=arguments, train_dataset=pairs, callbacks=[Recorder(options.folder)]).train()


if __name__ == "__main__":
    main()
