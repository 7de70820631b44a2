"""Batches of preference pairs by sample number, each with the reference model's log-probabilities."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nightrun.config import LanguageModelConfig
from nightrun.config.resume import FIXED
from nightrun.config.values import value_at
from nightrun.data.cache.files import digest_of
from nightrun.data.corpus import Corpus
from nightrun.data.dataset import Batch
from nightrun.data.shards.reader import ShardReader
from nightrun.engine.feed import DataShift, ReferenceSet
from nightrun.errors import RunFailed
from nightrun.lm.feed import TokenFeed
from nightrun.store.history import SettingsHistory
from nightrun.store.run import RunDir
from nightrun.store.run.reference_table import ReferenceTable

Samples = Sequence[tuple[str, int]]
"""Each as its source and its index there."""


class PairBatch(NamedTuple):
    """The first four tensors have the shape [2 x samples, seq_len], and mean what they do in `dataset.Batch`."""

    inputs: Tensor
    targets: Tensor
    documents: Tensor | None
    examples: Tensor
    reference: Tensor
    """The starting model's log-probability of each example's answer, in float64."""


class PairFeed(TokenFeed):
    """The pairs of any step of a run. `tables` outlives the feed, so that a new group need not fill it again."""

    least_reference_count = 64  # a pair's loss varies about as much as a token's, and there are far fewer

    def __init__(
        self,
        config: LanguageModelConfig,
        corpus: Corpus,
        history: SettingsHistory,
        reader: ShardReader,
        tables: dict[str, ReferenceTable],
    ) -> None:
        super().__init__(config, corpus, history, reader)
        self._tables, self._keys = tables, {}
        # A score's bits may depend on the shape of its batch, so a later change of the microbatch does not count.
        self._size = history.settings_after(0).microbatch_size
        base, packings = config.model.base, corpus.packings | (corpus.validation.packings if corpus.validation else {})
        run = [base and base.digest, self._size, *(repr(value_at(config, key)) for key in FIXED)]
        for name in (*config.data.sources, *config.data.validation):
            # The packing is named for the tokens and their split, which changes if a validation set becomes a source.
            packing = Path(packings[name].path).name
            for is_held_out in (False, True):
                self._keys[name, is_held_out] = digest_of(run, name, packing, is_held_out)

    @property
    def count_per_step(self) -> int:
        """Count one pair a sample. The true mean would change with a new source, and so move earlier steps' bits."""
        return self.batch_size

    def read(self, first: int, count: int) -> PairBatch:  # type: ignore[override]
        return self._with_reference([*map(self.locate, range(first, first + count))], is_held_out=False)

    def read_validation(self, name: str, first: int, count: int) -> PairBatch:  # type: ignore[override]
        return self._with_reference(self._held_out(name, range(first, first + count)), is_held_out=True)

    def idle_batch(self) -> PairBatch:  # type: ignore[override]
        inputs, targets = np.zeros((2, 2, 2), np.int64)
        return _as_tensors(Batch(inputs, targets, None, np.array([[0, 0], [1, 1]])), np.zeros(2))

    def shift(self, earlier_steps: Sequence[int], later_steps: Sequence[int]) -> DataShift:
        """Other words say nothing of other preferences, and no pair is junk."""
        return DataShift()

    def reference_sets(self, last_step: int) -> list[ReferenceSet]:
        """A source is scored in the order of its first epoch, so a short run scores only what it reads."""
        drawn, sets = self.dataset.drawn_before(self.first_sample(last_step + 1)), []
        for name in sorted(name for name, count in drawn.items() if count):
            sets.append(self._reference_set(name, drawn[name], self.dataset.training_samples(name), is_held_out=False))
        for name, each in self.validation_sets().items():
            if each.samples:
                whole = self.dataset.validation_samples(name)
                sets.append(self._reference_set(name, each.samples, whole, is_held_out=True))
        return sets

    def _reference_set(self, name: str, wanted: int, most: int, *, is_held_out: bool) -> ReferenceSet:
        def samples(batch: int) -> Samples:
            numbers = range(batch * self._size, min(most, (batch + 1) * self._size))
            if is_held_out:
                return self._held_out(name, numbers)
            return [(name, self.dataset.drawn_at(name, number)) for number in numbers]

        def places(batch: int) -> NDArray[np.int64]:
            return np.concatenate([self._places(*sample) for sample in samples(batch)])

        def read(batch: int) -> PairBatch:
            return _as_tensors(self.dataset.read_pairs(samples(batch)), np.zeros(len(places(batch))))

        return ReferenceSet(name, self._table(name, is_held_out), -(-min(wanted, most) // self._size), places, read)

    def _held_out(self, name: str, numbers: range) -> Samples:
        return [(name, self.dataset.training_samples(name) + number) for number in numbers]

    def _places(self, name: str, index: int) -> NDArray[np.int64]:
        """Return the numbers of a sample's examples within their source."""
        return np.arange(*self.dataset.packed(name).firsts[index : index + 2])

    def _table(self, name: str, is_held_out: bool) -> ReferenceTable:
        if (key := self._keys[name, is_held_out]) not in self._tables:
            path = RunDir(Path(self._config.run_dir)).reference / key
            self._tables[key] = ReferenceTable(path, len(self.dataset.packed(name).starts))
        return self._tables[key]

    def _with_reference(self, samples: Samples, *, is_held_out: bool) -> PairBatch:
        scores = np.concatenate([*map(partial(self._scores, is_held_out=is_held_out), samples)])
        return _as_tensors(self.dataset.read_pairs(samples), scores)

    def _scores(self, sample: tuple[str, int], *, is_held_out: bool) -> NDArray[np.float64]:
        table, places = self._table(sample[0], is_held_out), self._places(*sample)
        if np.isnan(table.scores[places]).any():  # on a spare, which has been in no group
            table.load()
        if np.isnan(scores := table.scores[places]).any():
            raise RunFailed(f"The reference model's scores of `{sample[0]}` are missing. Run the same command again.")
        return scores


def _as_tensors(batch: Batch, reference: NDArray[np.float64]) -> PairBatch:
    arrays = batch.inputs, batch.targets, batch.documents, batch.examples, reference
    return PairBatch(*(None if each is None else torch.from_numpy(each) for each in arrays))  # type: ignore[arg-type]
