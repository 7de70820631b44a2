"""The config's `eval.tasks` and `eval.prompts`, scored during a run."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from nightrun.config import LanguageModelConfig
from nightrun.data.tokenizers.loading import load_tokenizer
from nightrun.data.tokenizers.tokenizer import Tokenizer
from nightrun.evals.harness.encoding import Codec
from nightrun.evals.harness.live import Kept, Marker
from nightrun.evals.harness.scoring import HarnessScorer
from nightrun.evals.live_suite import read_cost, read_harness_tasks, read_suite
from nightrun.evals.metrics import Table, new_table, task_scores, with_average
from nightrun.evals.packs import Pack
from nightrun.evals.scoring import Scorer
from nightrun.evals.suite import PROMPTS, Suite
from nightrun.models.plain_predictor import predictor_for
from nightrun.store.run import RunDir
from nightrun.store.run.live_files import read_when_restored


class LiveSuite:
    """Reads the suite that `train` wrote into the run, and scores one rank's share of it."""

    def __init__(self, config: LanguageModelConfig) -> None:
        self._config, self._run = config, RunDir(Path(config.run_dir))
        self._answers: dict[int, str] = {}

    @cached_property
    def _suite(self) -> Suite:
        return read_when_restored(partial(read_suite, self._run.suite))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return read_when_restored(partial(load_tokenizer, str(self._run.tokenizer), as_written=True))

    @cached_property
    def _harness(self) -> tuple[Kept, tuple[Pack, ...]]:
        return read_when_restored(partial(read_harness_tasks, self._run.suite))

    @cached_property
    def _codec(self) -> Codec:
        return Codec(self._tokenizer)

    @cached_property
    def _marker(self) -> Marker:
        return Marker(self._harness[0], self._codec)

    def cost(self) -> int:
        return read_when_restored(partial(read_cost, self._run.suite))

    def score(self, model: Any, rank: int, ranks: int, leader: int, pause: Callable[[], None]) -> Table:
        config = self._config
        predictor = predictor_for(model, config.model.vocab_size, config.sample_length)
        temperature, chat = config.eval.temperature, config.eval.chat_template
        scorer = Scorer(
            self._suite, predictor, self._tokenizer, temperature=temperature, chat_prompts=chat, pause=pause
        )
        for index, pack in enumerate(self._suite.packs):
            # The leader has the answers to report, so it gets the tasks' packs last.
            if rank == (leader if pack.task == PROMPTS else (leader + 1 + index) % ranks):
                scorer.run(pack)
        self._answers = scorer.results.answers
        kept, packs = self._harness
        cells = np.zeros(kept.layout.cells)
        if mine := packs[(rank - leader - 1 - len(self._suite.packs)) % ranks :: ranks]:
            harness_scorer = HarnessScorer(kept.layout, cells, predictor, self._codec, pause)
            for pack in mine:
                harness_scorer.run(pack)
        return np.concatenate([scorer.results.table.ravel(), cells])

    def results(self, table: Table, pause: Callable[[], None]) -> tuple[dict[str, Any], tuple[tuple[str, str], ...]]:
        answers = tuple((self._suite.prompts[number], answer) for number, answer in sorted(self._answers.items()))
        own = new_table(self._suite)
        tasks = task_scores(self._suite, table[: own.size].reshape(own.shape))
        if self._harness[0].requests:
            tasks |= self._marker.scores(table[own.size :], pause)
        return with_average(tasks) if tasks else {}, answers
