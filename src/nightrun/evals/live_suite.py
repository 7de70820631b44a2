"""The suite that a run evaluates while it trains. It is tokenised once, and stored in the run directory."""

import io
import json
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import xxhash
from pydantic import TypeAdapter

from nightrun.config import LanguageModelConfig
from nightrun.config.evaluation import EvalConfig, is_harness_task
from nightrun.data.eval_tasks import Form, read_tasks
from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.errors import InputError
from nightrun.evals.budget import FEWEST_ROWS, affords, cost_of, rows_that_fit
from nightrun.evals.harness.live import Kept, Preparation
from nightrun.evals.harness.target import Target, as_exported
from nightrun.evals.packs import NO_TOKENS, Pack
from nightrun.evals.prompts import check_shots, shuffled
from nightrun.evals.suite import Request, Suite, SuiteBuilder, SuiteTask, named
from nightrun.files import write_atomically
from nightrun.store.checkpoints.base_model import BaseModelInfo

SUITE_FORMAT = 3  # the file is only a cache, so one of another format is made again
_ARRAYS = [field.name for field in fields(Pack) if field.name not in ("task", "new_tokens")]
_ABOUT = TypeAdapter(tuple[tuple[SuiteTask, ...], tuple[str, ...]])
_HARNESS = TypeAdapter(Kept)


def read_requests(settings: EvalConfig) -> list[Request]:
    requests = []
    for index, entry in enumerate(settings.tasks):
        if is_harness_task(entry.path):
            continue
        shots = (settings.shots or 0) if entry.shots is None else entry.shots
        answer_tokens = entry.answer_tokens or settings.answer_tokens
        chat = settings.chat_template if entry.chat_template is None else entry.chat_template
        try:
            for task in read_tasks([entry.path], encoding=entry.encoding or settings.encoding):
                if task.form is Form.PROGRAMMING:
                    raise InputError(
                        f"{task.location} is a programming task, and a run never runs generated code. Name the other "
                        "tasks without it, and score it with `nightrun eval RUN TASK --run-code`."
                    )
                check_shots(task, shots)
                requests.append(Request(task.name, task, shots, range(len(task.rows)), answer_tokens, chat))
        except InputError as error:
            raise InputError(f"`eval.tasks.{index}`: {error}") from error
    return named(requests)


def check_chat_template(settings: EvalConfig, tokenizer: Tokenizer) -> None:
    asking = [f"eval.tasks.{index}.chat_template" for index, each in enumerate(settings.tasks) if each.chat_template]
    if tokenizer.chat_template is None and (asking := ["eval.chat_template"] if settings.chat_template else asking):
        raise InputError(
            f"`{asking[0]}` is set, and the run's tokenizer has no chat template. Remove the key, train on chat data, "
            "or set `data.chat_template`."
        )


def prepare_suite(
    file: Path,
    config: LanguageModelConfig,
    requests: Sequence[Request],
    tokenizer: Tokenizer,
    base: BaseModelInfo | None = None,
    harness: Preparation | None = None,
    generation_config: Mapping[str, Any] | None = None,
) -> None:
    """Sample and tokenise the tasks into `file`, unless it already holds them for these settings."""
    settings, device = config.eval, config.train.device
    recipe = [SUITE_FORMAT, settings, config.total_steps, config.tokens_per_step, device, tokenizer.digest, requests]
    harness = harness or Preparation(settings)
    recipe += [tokenizer.start_ids, tokenizer.chat_digest, harness.recipe()]
    key = xxhash.xxh3_128_hexdigest(ascii(recipe).encode())
    with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(file) as stored:
        if stored["key"].tobytes().decode() == key and stored.zip.testzip() is None:
            harness.close()
            return
    builder, most, new_tokens = SuiteBuilder(tokenizer, device), settings.rows, settings.prompt_tokens
    limit, reach = (base.max_length, base.reach) if base else (None, None)
    seq_len = max(config.data.seq_len, base.trained_length if base and base.seed is None else 0)
    window = limit or config.model.spec(seq_len=seq_len).window()
    builder = replace(builder, max_length=window, reach=reach, limit_is_soft=not limit)
    builder = replace(builder, chat_template=settings.chat_template)
    new_tokens = min(new_tokens, max(1, window // 2)) if window else new_tokens
    target = _target_of(config, tokenizer, base, seq_len, generation_config or {}) if harness.requests else None
    with closing(harness):
        if settings.is_budgeted and settings.budget and settings.tasks:
            more = harness.row_costs(target, tokenizer) if target else []
            costs = _row_costs(builder, requests) + more
            # A model that has learnt little writes until the limit, so the budget must hold all of it.
            if not affords(config, costs, most or FEWEST_ROWS):
                builder = replace(builder, brief=True)
                costs = _row_costs(builder, requests) + more
            most = most or rows_that_fit(config, costs)
        kept, packs = harness.build(target, tokenizer, most) if target else (Kept(), ())
    suite = builder.build([_sample(request, most) for request in requests], settings.prompts, new_tokens)
    arrays = {
        "key": np.frombuffer(key.encode(), np.uint8),
        "cost": np.array(cost_of([*suite.packs, *packs], device)),
        "about": np.frombuffer(
            json.dumps(_ABOUT.dump_python((suite.tasks, suite.prompts), mode="json")).encode(), np.uint8
        ),
        "harness": np.frombuffer(json.dumps(_HARNESS.dump_python(kept, mode="json")).encode(), np.uint8),
    }
    content = io.BytesIO()
    np.savez(content, **arrays, **_as_arrays(suite.packs, ""), **_as_arrays(packs, "harness_"))  # type: ignore[arg-type]
    write_atomically(file, content.getvalue())


def _target_of(
    config: LanguageModelConfig,
    tokenizer: Tokenizer,
    base: BaseModelInfo | None,
    seq_len: int,
    generation_config: Mapping[str, Any],
) -> Target:
    length, reach = (base.max_length, base.reach) if base else (None, None)
    if not length and (base is None or base.native):
        length = config.model.spec(seq_len=seq_len).declared_length()
    exported = as_exported(generation_config, tokenizer, config.model.vocab_size)
    return Target.of(tokenizer, config.train.device, length, reach, exported)


def _row_costs(builder: SuiteBuilder, requests: Sequence[Request]) -> list[tuple[int, float]]:
    """Return each task's number of rows and the cost of one row."""
    trials = [_sample(request, FEWEST_ROWS) for request in requests]
    costs = [cost_of(builder.build([trial]).packs, builder.device) / len(trial.numbers) for trial in trials]
    return [(len(request.numbers), cost) for request, cost in zip(requests, costs, strict=True)]


def _sample(request: Request, most: int | None) -> Request:
    """Choose at most `most` rows of a task. A larger sample contains every smaller one."""
    return replace(request, numbers=sorted(shuffled(len(request.task.rows), "sample")[:most]))


def _as_arrays(packs: Sequence[Pack], prefix: str) -> dict[str, Any]:
    trunks = {pack.trunk.tobytes(): pack.trunk for pack in packs}
    places = {trunk: place for place, trunk in enumerate(trunks)}
    ragged = {name: [getattr(pack, name) for pack in packs] for name in _ARRAYS} | {"trunk": [*trunks.values()]}
    arrays = {"packs": np.array([(pack.task, pack.new_tokens, places[pack.trunk.tobytes()]) for pack in packs])}
    for name, parts in ragged.items():
        ends = np.cumsum([len(part) for part in parts], dtype=np.int64)
        arrays |= {name: np.concatenate([NO_TOKENS, *parts]), f"{name}_ends": ends}
    return {prefix + name: array for name, array in arrays.items()}


def _read_packs(stored: Mapping[str, Any], prefix: str) -> tuple[Pack, ...]:
    ragged = {name: np.split(stored[prefix + name], stored[f"{prefix}{name}_ends"][:-1]) for name in _ARRAYS}
    trunks = ragged.pop("trunk")
    return tuple(
        Pack(task, trunks[trunk], new_tokens=new_tokens, **{name: parts[index] for name, parts in ragged.items()})
        for index, (task, new_tokens, trunk) in enumerate(stored[f"{prefix}packs"].tolist())
    )


def read_cost(file: Path) -> int:
    with np.load(file) as stored:
        return int(stored["cost"])


def read_suite(file: Path) -> Suite:
    with np.load(file) as stored:
        tasks, prompts = _ABOUT.validate_python(json.loads(stored["about"].tobytes()))
        return Suite(tasks, prompts, _read_packs(stored, ""))


def read_harness_tasks(file: Path) -> tuple[Kept, tuple[Pack, ...]]:
    with np.load(file) as stored:
        return _HARNESS.validate_python(json.loads(stored["harness"].tobytes())), _read_packs(stored, "harness_")
