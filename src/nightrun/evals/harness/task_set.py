"""The `harness:` arguments of `nightrun eval`."""

import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from nightrun.evals.harness.encoding import check_tokenizer_files
from nightrun.evals.harness.results import mark
from nightrun.evals.harness.target import Target, as_exported
from nightrun.evals.harness.tasks import HarnessRequest, HarnessTasks, first_rows
from nightrun.evals.kinds import Options, Scored

if TYPE_CHECKING:
    from nightrun.evals.runner import Runner

_RESAMPLES = 100_000  # the harness's own number


class HarnessTaskSet:
    """Loads the tasks once, and scores any number of models on them."""

    def __init__(self, arguments: Sequence[str], options: Options) -> None:
        settings = (options.shots, options.answer_tokens, options.chat_template, options.seed)
        self._tasks = HarnessTasks.load([HarnessRequest(each, *settings) for each in dict.fromkeys(arguments)])
        self._limit = options.limit

    @property
    def files(self) -> Sequence[str]:
        return [file for entry in range(len(self._tasks.requests)) for file in self._tasks.call(entry, "files")]

    def score(self, runner: "Runner") -> Scored:
        from nightrun.evals.harness.scoring import HarnessScorer

        target = _target_of(runner)
        packed = self._tasks.pack(target, partial(first_rows, self._limit), runner.tokenizer)
        layout, table = packed.layout, np.zeros(packed.layout.cells)
        runner.map(lambda model, pause: HarnessScorer(layout, table, model, target.codec, pause).run, packed.packs)
        return mark(self._tasks, layout, table, target.codec, resamples=_RESAMPLES)


def _target_of(runner: "Runner") -> Target:
    from nightrun.models.decoder import Decoder
    from nightrun.models.loading.end_tokens import GENERATION_CONFIG
    from nightrun.models.loading.model_files import ModelFiles

    source, predictor, tokenizer = runner.source, runner.predictor, runner.tokenizer
    module: Any = predictor.module
    length, config = predictor.window, {}
    if isinstance(module, Decoder):
        config = module.inherited.get(GENERATION_CONFIG, {})
        length = module.spec.declared_length() if source.selection else length
    elif hasattr(module, "generation_config"):
        config, shape = module.generation_config.to_diff_dict(), module.config.get_text_config()
        lengths = (getattr(shape, key, None) for key in ("n_positions", "max_position_embeddings", "n_ctx"))
        length = next(filter(None, lengths), None)
    if source.selection:
        config = as_exported(config, tokenizer, predictor.vocab_size)
    else:
        files = ModelFiles(os.path.expanduser(source.name))
        settings, spec = (files.read_json(file) or {} for file in ("tokenizer_config.json", "tokenizer.json"))
        check_tokenizer_files(source.name, settings, spec)
    return Target.of(tokenizer, runner.hardware.device, length, predictor.reach, config)
