"""LoRA with its frozen weights in fp32, bf16 and NF4: bytes a parameter, peak memory and the time of a step.

Beside them are a plain loop over peft, in fp32 and with bitsandbytes' 4-bit layers, and what `nightrun plan` forecasts.
"""

import argparse
import json
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import bitsandbytes  # noqa: F401  # imported before any process is measured, as a worker's are
import peft
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from benchmarks.frame import check, option_parser, positive, print_table, run_benchmark, usable_cores
from benchmarks.nightrun_job import NightrunJob
from benchmarks.workload import write_text
from nightrun.config.settled import read_language_model
from nightrun.engine.state import TrainState
from nightrun.engine.task import RunContext
from nightrun.lm.task import LanguageModelTask
from nightrun.models.hf.predictor import quiet_transformers
from nightrun.plan.planner import make_plan
from nightrun.plan.request import Request
from nightrun.store.run import RunDir

_STEPS = 7  # of which the fastest counts, as a shared machine only ever slows one down


def _status_bytes(key: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0]) * 1024


def _restart_peak() -> int:
    """Returns what is resident now."""
    Path("/proc/self/clear_refs").write_text("5")
    return _status_bytes("VmRSS")


def _in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def _loading(run_dir: Path) -> tuple[float, int, float]:
    """Returns the bytes for a frozen parameter of a block, and the memory and the seconds that loading took."""
    config = read_language_model(RunDir(run_dir).read_record().config)
    torch.set_num_threads(config.cluster.threads)
    before, began = _restart_peak(), time.perf_counter()
    state = TrainState(LanguageModelTask.for_run(RunContext(config)), torch.device("cpu"))
    state.read_frozen()
    added, seconds = _status_bytes("VmHWM") - before, time.perf_counter() - began
    blocks = torch.nn.ModuleList(state.model.blocks())
    held = sum(each.untyped_storage().nbytes() for each in blocks.parameters() if not each.requires_grad)
    packed = (each for layer in blocks.modules() for each in getattr(layer, "packed", {}).values())
    plain = (each for each in blocks.parameters() if not each.requires_grad and each.is_floating_point())
    return held / sum(torch.Size(each.shape).numel() for each in (*packed, *plain)), added, seconds


def _peft(options: argparse.Namespace, in_4_bits: bool) -> tuple[int, float, int, float]:
    """Returns the memory and the seconds that loading took, the peak in all, and the seconds of a step."""
    torch.set_num_threads(options.threads)
    before, began = _restart_peak(), time.perf_counter()
    rounding = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4") if in_4_bits else None
    with quiet_transformers():
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, quantization_config=rounding)
    settings = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(model, settings).train()
    added, loading = _status_bytes("VmHWM") - before, time.perf_counter() - began
    optimizer, seconds = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True), []
    for _ in range(_STEPS):
        began, ids = time.perf_counter(), torch.randint(model.config.vocab_size, (1, options.seq_len))
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
    return added, loading, _status_bytes("VmHWM"), min(seconds)


def _nightrun(options: argparse.Namespace, base: str, folder: Path) -> tuple[Path, int, float, float]:
    """Returns the run, a worker's peak memory, the forecast of that, and the seconds of a step."""
    config = {
        "model": {"from": options.model, "lora": {"base": base}},
        "data": {"seq_len": options.seq_len, "holdout": 0, "sources": {"text": str(write_text(folder))}},
        "train": {"duration": f"{_STEPS} steps", "batch_size": 1, "precision": "fp32"},
        "cluster": {"workers": 1, "threads": options.threads},
    }
    with NightrunJob(config, folder / base) as job:
        job.wait(0)
        check(not job.logbook(), "the run was not quiet")
    lines = list(map(json.loads, (job.run_dir / "metrics.jsonl").read_text().splitlines()))
    forecast = _in_own_process(_forecast, folder / base / "config.yaml", folder / "cache")
    return job.run_dir, lines[-1]["memory"], forecast, min(line["seconds"] for line in lines)


def _forecast(config: Path, cache: Path) -> float:
    return make_plan(Request(config=config, overrides=[f"data.cache_dir={cache}"], gpu="cpu")).peak_memory.likely


def measure(options: argparse.Namespace, folder: Path) -> None:
    def megabytes(size: float) -> str:
        return f"{size / 1e6:,.0f} MB"

    table = [["", "bytes a parameter", "loading adds", "and takes", "peak", "planned", "a step", "beside fp32"]]
    first = None
    for base in ("fp32", "bf16", "nf4"):
        run_dir, peak, forecast, seconds = _nightrun(options, base, folder)
        held, added, loading = _in_own_process(_loading, run_dir)
        first = first or seconds
        memory = [megabytes(added), f"{loading:.1f} s", megabytes(peak), megabytes(forecast)]
        table.append([base, f"{held:.3f}", *memory, f"{seconds:.2f} s", f"{seconds / first:.2f}x"])
    assert first
    for name, in_4_bits in (("peft in fp32", False), ("peft with bitsandbytes", True)):
        added, loading, peak, seconds = _in_own_process(_peft, options, in_4_bits)
        memory = [megabytes(added), f"{loading:.1f} s", megabytes(peak), ""]
        table.append([name, "", *memory, f"{seconds:.2f} s", f"{seconds / first:.2f}x"])
    print(f"{options.model}, rank 16, a step of {options.seq_len} tokens on {options.threads} threads\n")
    print_table(table)


if __name__ == "__main__":
    parser = option_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--seq-len", type=positive, default=256)
    parser.add_argument("--threads", type=positive, default=usable_cores())
    run_benchmark(measure, parser)
