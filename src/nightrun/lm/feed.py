"""A language model's batches by sample number: the mix of sources, their held-out tails and the validation sets."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nightrun.config import LanguageModelConfig
from nightrun.data.corpus import Corpus
from nightrun.data.dataset import Batch, Dataset
from nightrun.data.shards.reader import ShardReader
from nightrun.engine.feed import DataShift, Feed, ValidationSet, spread
from nightrun.lm.token_statistics import Sample, compare
from nightrun.store.history import SettingsHistory

if TYPE_CHECKING:
    from torch import Tensor

_STEPS_AHEAD = 100  # of a phase that brings in a source, at which fetching it starts
_COMPARED_TOKENS = 16_384  # read of a stretch of data
_FEWEST_SAMPLES = 8
_PIECE = 256  # tokens; a longer sample is cut up, so that a few long ones still give a standard error


class TokenBatch(NamedTuple):
    """What a `LanguageModelTask`'s loss is given. Each tensor has the shape [samples, seq_len]."""

    inputs: "Tensor"
    targets: "Tensor"
    """The token that follows each input, or -100 where nothing is trained."""
    documents: "Tensor | None" = None
    """If given, a token attends only to those with its own number."""


def _as_tensors(batch: Batch) -> TokenBatch:
    import torch  # only here, as `nightrun data peek` reads a feed without it

    documents = None if batch.documents is None else torch.from_numpy(batch.documents)
    return TokenBatch(torch.from_numpy(batch.inputs), torch.from_numpy(batch.targets), documents)


class TokenFeed(Feed):
    """The tokens of any step of a run."""

    def __init__(
        self, config: LanguageModelConfig, corpus: Corpus, history: SettingsHistory, reader: ShardReader | None = None
    ) -> None:
        super().__init__(config, history)
        self._config, self.is_shuffled = config, config.data.shuffle
        self.tokens_per_sample = self._length = config.sample_length
        self._most_held_out = max(1, config.eval.validation_tokens // self._length)
        self.dataset = Dataset(
            corpus,
            seq_len=config.data.seq_len,
            holdout=config.data.holdout,
            seed=config.seed,
            shuffle=config.data.shuffle,
            mask_documents=config.data.mask_documents,
            phases=[(self.first_sample(step + 1) if step else 0, weights) for step, weights in history.mixes],
            reader=reader or ShardReader(config.data),
        )

    def read(self, first: int, count: int) -> TokenBatch:
        return _as_tensors(self.dataset.read(first, count))

    def locate(self, sample: int) -> tuple[str, int]:
        return self.dataset.locate(sample)

    def validation_sets(self) -> dict[str, ValidationSet]:
        samples, digest_of = self.dataset.validation_samples, self.dataset.digest_of
        tails = {
            name: ValidationSet(min(self._most_held_out, samples(name)), digest_of(name), is_whole=False)
            for name in sorted(self._config.data.sources)
        }
        return tails | {name: ValidationSet(samples(name), digest_of(name)) for name in self.dataset.validation_sets}

    def read_validation(self, name: str, first: int, count: int) -> TokenBatch:
        return _as_tensors(self.dataset.read_validation(name, first, count))

    def look_ahead(self, step: int) -> None:
        steps = (step, step + _STEPS_AHEAD, self.history.latest.total_steps + 1)
        first, soon, end = map(self.first_sample, steps)
        self.dataset.look_ahead(first, soon, end, self._most_held_out)

    def idle_batch(self) -> TokenBatch:
        length = self._length if self._config.task else 2  # a transformers model's own loss needs two
        return _as_tensors(Batch(*np.zeros((2, 1, length), np.int64)))

    def shift(self, earlier_steps: Sequence[int], later_steps: Sequence[int]) -> DataShift:
        return compare(self._samples(earlier_steps), self._samples(later_steps), self._config.model.vocab_size)

    def _samples(self, steps: Sequence[int]) -> list[Sample]:
        size, length, piece = self.batch_size, self._length, min(self._length, _PIECE)
        samples: list[Sample] = []
        for place in spread(range(len(steps) * size), max(_FEWEST_SAMPLES, _COMPARED_TOKENS // length)):
            batch = self.dataset.read(self.first_sample(steps[place // size]) + place % size, 1)
            inputs, targets = batch.inputs[0].tolist(), batch.targets[0].tolist()
            pieces = [Sample(inputs[at : at + piece], targets[at : at + piece]) for at in range(0, length, piece)]
            trained = [each for each in pieces if max(each.targets) >= 0]
            samples += spread(trained, _COMPARED_TOKENS // _FEWEST_SAMPLES // piece)
        return samples
