"""The model card. It is made to be published, so it has no path, URL, host name or free text from the run."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from nightrun.export.hf.writing import has_own_code
from nightrun.export.history import History, read_history
from nightrun.models.decoder import Decoder
from nightrun.models.loading.sources import Source
from nightrun.observe.scores import is_share, main_metric

_LONGEST_NAME = 100
_PATH = re.compile(r"[/~\\]|\.\.?[/\\]|[A-Za-z]:[/\\]")

_LOAD = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "path/to/this/folder"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name{})"""
# Unlike transformers' loader, peft's follows `revision` and makes room for added tokens.
_LOAD_ADAPTER = """\
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, GenerationConfig

name = "path/to/this/folder"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoPeftModelForCausalLM.from_pretrained(name{})
model.get_base_model().generation_config = GenerationConfig.from_pretrained(name)"""
_ROUNDING = {  # what has peft round the model as training did
    "bf16": 'dtype="bfloat16"',
    "nf4": 'quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")',
}
_CHAT = """\
messages = [{"role": "user", "content": "Hello!"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")"""
_PROMPT = 'inputs = tokenizer("Once upon a time", return_tensors="pt")'
_GENERATE = """\
output = model.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :]
print(tokenizer.decode(output, skip_special_tokens=True))"""


def write_card(folder: Path, title: str, source: Source, dtype: str, context: int, *, adapter: bool) -> None:
    history = read_history(source)
    base = history.config["model"].get("base") if history else None
    base = base if base and base.get("seed") is None else None  # A config.json alone gave no weights.
    kind = "A LoRA adapter for a causal language model" if adapter else "A causal language model"
    blocks = [
        _front_matter(source, base, adapter),
        f"# {_name(title)}",
        f"{kind}, {'trained' if history else 'exported'} with nightrun.",
        _table(["Model", ""], _model_rows(source, base, dtype, None if adapter else context)),
        *_usage(source, adapter),
        *([*_training(history), *_mix(history), *_scores(history), *_incidents(history)] if history else []),
    ]
    (folder / "README.md").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def _name(given: object) -> str:
    """Formats a name as code, which Markdown leaves alone. A path or a URL is cut so that it reveals no place."""
    text = "a URL" if "://" in str(given) else re.sub(r"\?.*=.*", "", str(given), flags=re.DOTALL)
    text = re.split(r"[/\\]", text.rstrip("/\\"))[-1] if _PATH.match(text) else text
    text = "".join(each if each.isprintable() else " " for each in text[:_LONGEST_NAME])
    return "`" + (text.translate({ord("`"): "'", ord("\\"): "/", ord("|"): "\\|"}).strip() or "?") + "`"


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _hub_name(base: dict[str, Any] | None) -> str | None:
    place = base and (base.get("adapter_base") or base["location"])
    return place if place and not os.path.isabs(place) else None


def _front_matter(source: Source, base: dict[str, Any] | None, adapter: bool) -> str:
    chats = source.tokenizer is not None and source.tokenizer.chat_template
    fields = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["nightrun", *(["conversational"] if chats else [])],
        "base_model": _hub_name(base),
    }
    return "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in fields.items() if value), "---"])


def _model_rows(source: Source, base: dict[str, Any] | None, dtype: str, context: int | None) -> list[list[str]]:
    module: Any = source.predictor.module
    rows = [
        ["Architecture", module.architecture.title if isinstance(module, Decoder) else _name(module.config.model_type)],
        ["Parameters", f"{sum(parameter.numel() for parameter in module.parameters()):,}"],
        ["Precision", dtype],
        ["Vocabulary", f"{source.predictor.vocab_size:,}"],
    ]
    if context and (isinstance(module, Decoder) or source.predictor.max_length):
        rows.append(["Longest text", f"{context:,} tokens"])
    if base:
        local = "A local model" if base.get("step") is None else f"Step {base['step']:,} of another run"
        rows.append(["Tuned from", _name(name) if (name := _hub_name(base)) else local])
    return rows


def _usage(source: Source, adapter: bool) -> list[str]:
    if source.tokenizer is None:
        return ["It has no tokenizer."]
    inputs = _CHAT if source.tokenizer.chat_template else _PROMPT
    trust = ", trust_remote_code=True" if has_own_code(source.predictor.module) else ""
    load = (_LOAD_ADAPTER if adapter else _LOAD).format(trust)
    if adapter and source.adapter and (rounding := _ROUNDING.get(source.adapter.base_form)):
        load = _LOAD_ADAPTER.format(f"{trust}, {rounding}")
        load = load.replace("AutoTokenizer, ", "AutoTokenizer, BitsAndBytesConfig, ") if "Bits" in rounding else load
    title = "## Use\n\nThis needs peft, and the model that `adapter_config.json` names." if adapter else "## Use"
    return [title, "\n".join(["```python", load, inputs, _GENERATE, "```"])]


def _training(history: History) -> list[str]:
    settings, config = history.settings, history.config
    name = config["optimizer"]["name"]
    rows = [
        ["Steps", f"{history.step:,} of {history.total_steps:,}"],
        ["Tokens", f"{history.tokens:,}, with any padding"],
        ["Batch", f"{history.batch_size:,} sequences of {history.seq_len:,} tokens"],
        ["Optimizer", f"{_name(name)}, with weight decay {settings.weight_decay:g}" if name else "The task's own"],
        ["Learning rate", f"{settings.lr:g}, {_name(settings.schedule)}, {settings.warmup_steps:,} steps of warm-up"],
        ["Seed", f"{config['seed']:d}"],
    ]
    if dpo := config.get("dpo"):
        supervised = f", and {dpo['sft_weight']:g} of the chosen answers' cross-entropy" if dpo["sft_weight"] else ""
        rows.append(["Loss", f"DPO with beta {dpo['beta']:g}{supervised}"])
    if lora := config["model"].get("lora"):
        rows.append(["LoRA", f"Rank {lora['rank']:d}, alpha {_figure(lora['alpha'], 'g')}"])
        if (form := lora.get("base", "fp32")) != "fp32":
            rows.append(["Frozen weights", f"Rounded to {_name(form)}"])
    if history.fingerprint:
        device, precision, release = (_name(history.fingerprint[key]) for key in ("device", "precision", "torch"))
        rows.append(["Computed on", f"{device} in {precision}, with torch {release}"])
    if latest := history.validation:
        rows.append(["Validation loss", f"{_figure(latest['loss'], '.4f')} at step {latest['step']:,}"])
    if history.weights_sha256:
        rows.append(["The run's `weights_sha256`", _name(history.weights_sha256)])
    return ["## Training", _table(["Run", ""], rows)]


def _mix(history: History) -> list[str]:
    losses = (history.validation or {}).get("sources") or {}
    rows = [
        [_name(name), f"{tokens:,}", f"{tokens / history.tokens:.1%}", _figure(losses.get(name), ".4f")]
        for name, tokens in history.mix.items()
    ]
    return ["## Data", _table(["Source", "Tokens", "Share", "Validation loss"], rows)] if rows else []


def _scores(history: History) -> list[str]:
    if not history.scores:
        return []
    rows = [
        [
            _name(name),
            _figure(task.get("shots"), "d"),
            f"{_figure(task.get('rows'), ',')} of {_figure(task.get('total_rows'), ',')}",
            _main_score(task),
            _figure(task.get("chance"), ".1%"),
            _figure(task.get("bits_per_byte"), ".3f"),
        ]
        for name, task in history.scores["tasks"].items()
    ]
    return [
        "## Scores",
        f"Measured in the run at step {history.scores['step']:,}, ± one standard error.",
        _table(["Task", "Shots", "Rows", "Score", "Chance", "Bits per byte"], rows),
    ]


def _main_score(task: dict[str, Any]) -> str:
    metric = main_metric(task)
    style = ".1%" if is_share(metric) else ".3f"
    score = f"{_figure(task[metric], style)} ± {_figure(task.get(f'{metric}_stderr'), style)}"
    return score if metric == "acc" else f"{score} ({_name(metric)})"


def _incidents(history: History) -> list[str]:
    rows = [[_name(kind), f"{n:,}", f"{history.steps_lost[kind]:,}"] for kind, n in history.incidents.most_common()]
    table = _table(["In the logbook", "Times", "Steps computed again"], rows)
    return ["## Incidents", table if rows else "The run had none."]
