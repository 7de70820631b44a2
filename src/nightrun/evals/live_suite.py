"""The suite that a run evaluates while it trains. It is tokenised once, and stored in the run directory."""

import io
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import xxhash
from pydantic import TypeAdapter

from nightrun.config import LanguageModelConfig
from nightrun.config.evaluation import EvalConfig
from nightrun.data.eval_tasks import Form, read_tasks
from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.errors import InputError
from nightrun.evals.budget import FEWEST_ROWS, affords, cost_of, rows_that_fit
from nightrun.evals.packs import Pack
from nightrun.evals.prompts import check_shots, shuffled
from nightrun.evals.suite import Request, Suite, SuiteBuilder, SuiteTask, named
from nightrun.files import write_atomically
from nightrun.store.checkpoints.base_model import BaseModelInfo

SUITE_FORMAT = 2  # the file is only a cache, so one of another format is made again
_ARRAYS = [field.name for field in fields(Pack) if field.name not in ("task", "new_tokens")]
_ABOUT = TypeAdapter(tuple[tuple[SuiteTask, ...], tuple[str, ...]])


def read_requests(settings: EvalConfig) -> list[Request]:
    requests = []
    for index, entry in enumerate(settings.tasks):
        shots = settings.shots if entry.shots is None else entry.shots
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
) -> None:
    """Sample and tokenise the tasks into `file`, unless it already holds them for these settings."""
    settings, device = config.eval, config.train.device
    recipe = [SUITE_FORMAT, settings, config.total_steps, config.tokens_per_step, device, tokenizer.digest, requests]
    recipe += [tokenizer.start_ids, tokenizer.chat_digest]
    key = xxhash.xxh3_128_hexdigest(ascii(recipe).encode())
    with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(file) as stored:
        if stored["key"].tobytes().decode() == key and stored.zip.testzip() is None:
            return
    builder, most, new_tokens = SuiteBuilder(tokenizer, device), settings.rows, settings.prompt_tokens
    limit, reach = (base.max_length, base.reach) if base else (None, None)
    seq_len = max(config.data.seq_len, base.trained_length if base and base.seed is None else 0)
    window = limit or config.model.spec(seq_len=seq_len).window()
    builder = replace(builder, max_length=window, reach=reach, limit_is_soft=not limit)
    builder = replace(builder, chat_template=settings.chat_template)
    new_tokens = min(new_tokens, max(1, window // 2)) if window else new_tokens
    if settings.is_budgeted and settings.budget and requests:
        costs = _row_costs(builder, requests)
        # A model that has learnt little writes until the limit, so the budget must hold all of it.
        if not affords(config, costs, most or FEWEST_ROWS):
            builder = replace(builder, brief=True)
            costs = _row_costs(builder, requests)
        most = most or rows_that_fit(config, costs)
    suite = builder.build([_sample(request, most) for request in requests], settings.prompts, new_tokens)
    _write(file, suite, key, cost_of(suite.packs, device))


def _row_costs(builder: SuiteBuilder, requests: Sequence[Request]) -> list[tuple[int, float]]:
    """Return each task's number of rows and the cost of one row."""
    trials = [_sample(request, FEWEST_ROWS) for request in requests]
    costs = [cost_of(builder.build([trial]).packs, builder.device) / len(trial.numbers) for trial in trials]
    return [(len(request.numbers), cost) for request, cost in zip(requests, costs, strict=True)]


def _sample(request: Request, most: int | None) -> Request:
    """Choose at most `most` rows of a task. A larger sample contains every smaller one."""
    return replace(request, numbers=sorted(shuffled(len(request.task.rows), "sample")[:most]))


def _write(file: Path, suite: Suite, key: str, cost: int) -> None:
    trunks = {pack.trunk.tobytes(): pack.trunk for pack in suite.packs}
    places = {trunk: place for place, trunk in enumerate(trunks)}
    ragged = {name: [getattr(pack, name) for pack in suite.packs] for name in _ARRAYS} | {"trunk": [*trunks.values()]}
    about = json.dumps(_ABOUT.dump_python((suite.tasks, suite.prompts), mode="json"))
    arrays = {
        "key": np.frombuffer(key.encode(), np.uint8),
        "cost": np.array(cost),
        "about": np.frombuffer(about.encode(), np.uint8),
        "packs": np.array([(pack.task, pack.new_tokens, places[pack.trunk.tobytes()]) for pack in suite.packs]),
    }
    for name, parts in ragged.items():
        arrays |= {name: np.concatenate(parts), f"{name}_ends": np.cumsum([len(part) for part in parts])}
    content = io.BytesIO()
    np.savez(content, **arrays)  # type: ignore[arg-type]
    write_atomically(file, content.getvalue())


def read_cost(file: Path) -> int:
    with np.load(file) as stored:
        return int(stored["cost"])


def read_suite(file: Path) -> Suite:
    with np.load(file) as stored:
        tasks, prompts = _ABOUT.validate_python(json.loads(stored["about"].tobytes()))
        ragged = {name: np.split(stored[name], stored[f"{name}_ends"][:-1]) for name in _ARRAYS}
        trunks = ragged.pop("trunk")
        packs = [
            Pack(task, trunks[trunk], new_tokens=new_tokens, **{name: parts[index] for name, parts in ragged.items()})
            for index, (task, new_tokens, trunk) in enumerate(stored["packs"].tolist())
        ]
    return Suite(tasks, prompts, tuple(packs))
