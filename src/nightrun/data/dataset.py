"""Maps a sample number to tokens, as a pure function of the corpus, the seed and the mix."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from nightrun.data.chat.marks import IGNORED
from nightrun.data.chat.packing import PackedSamples, read_row
from nightrun.data.chat.pair_packing import rows_of_pairs
from nightrun.data.corpus import Corpus, Split, StoredSource
from nightrun.data.mixing import EpochOrder, Mix, Phases
from nightrun.data.shards.reader import ShardReader
from nightrun.data.tokenizers.tokenizer import Ids


@dataclass(frozen=True)
class Batch:
    """Samples as contiguous arrays of shape [samples, seq_len]."""

    inputs: NDArray[np.int64]
    targets: NDArray[np.int64]
    documents: NDArray[np.int64] | None = None
    """Each token's document number. If it is given, a token attends only within its own document."""
    examples: NDArray[np.int64] | None = None
    """For preference pairs, whose samples have two rows each: the example that each target belongs to. They count
    through the batch, so that pair `i` has the chosen example `2 * i` and the rejected one `2 * i + 1`."""


def whole_samples(corpus: Corpus, name: str, seq_len: int) -> int:
    """Return how many samples hold all of a validation set. For plain text the last one is padded."""
    packing = corpus.packings.get(name)
    return packing.training if packing else -(-(corpus.sources[name].tokens - 1) // seq_len)


class Dataset:
    """Reads training and validation samples by number, in any order.

    `phases` lists each mix as (first sample number, weights by source). In a new phase, each source continues where it
    was.
    """

    def __init__(
        self,
        corpus: Corpus,
        *,
        seq_len: int,
        holdout: float,
        seed: int,
        shuffle: bool,
        phases: Phases,
        reader: ShardReader | None = None,
        mask_documents: bool = False,
    ) -> None:
        separate = corpus.validation or Corpus(sources={})
        self.validation_sets = sorted(separate.sources)
        self._sources, self._packings = corpus.sources | separate.sources, corpus.packings | separate.packings
        self._mask_documents, self._start_id = mask_documents, corpus.start_id
        self._seq_len = seq_len
        self._seed = seed
        self._shuffle = shuffle
        self._splits = {name: corpus.split(name, seq_len, holdout) for name in corpus.sources}
        self._splits |= {name: Split(0, whole_samples(separate, name, seq_len)) for name in separate.sources}
        for _, weights in phases:
            for name, weight in weights.items():
                if weight > 0 and not (name in self._splits and self._splits[name].training):
                    raise ValueError(f"source {name!r} has a weight and no training samples")
        self._mix = Mix(phases)
        self._shards = reader or ShardReader()
        self._orders: dict[str, dict[int, EpochOrder]] = {name: {} for name in corpus.sources}
        self._stored = {name: source for name, source in corpus.sources.items() if isinstance(source, StoredSource)}
        self._wanted: dict[str, range] = {}  # the draws that each source's last prefetch covers

    def locate(self, sample: int) -> tuple[str, int]:
        """Return a sample's source and its index there, counted in the order of the files."""
        name, drawn = self._mix.draw(sample)
        return name, self.drawn_at(name, drawn)

    def drawn_at(self, name: str, drawn: int) -> int:
        """Return the index of the sample that a source gives after `drawn` others."""
        epoch, position = divmod(drawn, self._splits[name].training)
        return self._order(name, epoch)[position] if self._shuffle else position

    def drawn_before(self, sample: int) -> Counter[str]:
        return self._mix.drawn_before(sample)

    def read(self, first: int, count: int) -> Batch:
        return self._batch([*map(self.locate, range(first, first + count))])

    def read_pairs(self, samples: Sequence[tuple[str, int]]) -> Batch:
        """Read samples of preference pairs, each given as a source and an index there."""
        inputs, targets, documents, examples = np.empty((4, 2 * len(samples), self._seq_len), np.int64)
        before = 0
        for place, (name, index) in enumerate(samples):
            own = list(self.packed(name).examples(index))
            for row, numbers in enumerate(rows_of_pairs([length for _, length in own], self._seq_len), 2 * place):
                out = inputs[row], targets[row], documents[row]
                read_row([own[number] for number in numbers], self._shards.read_into, self._sources[name], out)
                examples[row] = before + np.array([*numbers, 0])[documents[row]]  # the last document is padding
            before += len(own)
        is_packed = any(self._packings[name].pack for name, _ in samples)
        return Batch(inputs, targets, documents if is_packed else None, examples)

    def packed(self, name: str) -> PackedSamples:
        return self._shards.rows(self._sources[name], self._packings[name])

    def marked_examples(self, name: str, index: int) -> list[Ids]:
        """Return the examples of a chat source's sample, with their marks."""
        examples = []
        for start, length in self.packed(name).examples(index):
            examples.append(np.empty(length, np.uint32))
            self._shards.read_into(examples[-1], self._sources[name], start)
        return examples

    def digest_of(self, name: str) -> str:
        return self._sources[name].digest

    def training_samples(self, source: str) -> int:
        return self._splits[source].training

    def validation_samples(self, source: str) -> int:
        return self._splits[source].validation

    def read_validation(self, source: str, first: int, count: int) -> Batch:
        split = self._splits[source]
        if not 0 <= first <= first + count <= split.validation:
            raise IndexError(f"{source} has {split.validation} validation samples, not {first} to {first + count - 1}")
        samples = [(source, split.training + i) for i in range(first, first + count)]
        return self._batch(samples, shift=0 if source in self.validation_sets else 1)

    def look_ahead(self, first: int, soon: int, end: int, validation_samples: int) -> None:
        """Prefetch shards of the sources that the samples from `first` to `soon` draw on. The run ends at `end`."""
        if not self._stored:
            return
        drawn, drawn_soon, drawn_last = map(self._mix.drawn_before, (first, min(soon, end), end))
        active = [name for name in self._stored if drawn_soon[name] > drawn[name]]
        if all(drawn[name] in self._wanted.get(name, ()) for name in active):
            return
        now, later, self._wanted = [], [], {}
        for name in active:
            shards, until = self._window(name, drawn[name])
            self._wanted[name] = range(drawn[name], until)
            now.append([(self._stored[name], shard) for shard in shards])
            if until < drawn_last[name]:
                later.append([(self._stored[name], shard) for shard in self._window(name, until)[0]])
        held_out = [self._held_out(name, validation_samples) for name in self._stored]
        self._shards.prefetch_in_order(
            request for group in (now, held_out, later) for row in zip_longest(*group) for request in row if request
        )

    def _window(self, name: str, drawn: int) -> tuple[list[int], int]:
        """Return the shards that a source reads after `drawn` draws, and the draw at which it moves on."""
        samples, stored = self._splits[name].training, self._shards.stored(self._stored[name])
        epoch, position = divmod(drawn, samples)
        if name in self._packings:
            shards, until = list(range(len(stored.catalog.rows))), samples
        elif self._shuffle:
            shards, until = self._order(name, epoch).window_at(position)
        else:
            shard = stored.shard_of(position * self._seq_len)
            shards, until = [shard], min(samples, -(-int(stored.catalog.first_tokens[shard + 1]) // self._seq_len))
        return shards, epoch * samples + until

    def _held_out(self, name: str, most: int) -> list[tuple[StoredSource, int]]:
        """Return the shards that hold a source's first `most` validation samples."""
        source, (training, validation) = self._stored[name], self._splits[name]
        if not (count := min(most, validation)) or name in self._packings:
            return []
        first, last = (
            self._shards.stored(source).shard_of(n * self._seq_len + 1) for n in (training, training + count)
        )
        return [(source, shard) for shard in range(first, last + 1)]

    def _order(self, name: str, epoch: int) -> EpochOrder:
        orders = self._orders[name]
        if epoch not in orders:
            if len(orders) > 1:
                del orders[max(orders, key=lambda other: abs(other - epoch))]
            samples = self._splits[name].training
            whole = samples * self._seq_len  # a chat source is shuffled as one shard
            orders[epoch] = EpochOrder(
                samples,
                seq_len=self._seq_len,
                shard_tokens=whole if name in self._packings else self._shards.shard_tokens(self._sources[name]),
                key=f"{self._seed}/{epoch}/{name}",
            )
        return orders[epoch]

    def _batch(self, samples: list[tuple[str, int]], shift: int = 0) -> Batch:
        """Read (source, index) pairs into a batch. Samples of plain text start `shift` tokens later."""
        rows = np.empty((len(samples), self._seq_len + 1), np.uint32)
        short = {}  # the length of each row that is not full, which only the end of a validation set gives
        for row, (name, index) in enumerate(samples):
            if name not in self._packings:
                source, first = self._sources[name], index * self._seq_len + shift
                if (left := source.tokens - first) <= self._seq_len:
                    rows[row], short[row] = source.end_id, left
                self._shards.read_into(rows[row, :left], source, first)
        # One block: the allocator would hand two back to the system after each batch, and fault them in again.
        inputs, targets = np.empty((2, len(samples), self._seq_len), np.int64)
        inputs[:], targets[:] = rows[:, :-1], rows[:, 1:]
        for row, left in short.items():
            targets[row, left - 1 :] = IGNORED
        if not self._mask_documents and self._packings.keys().isdisjoint(name for name, _ in samples):
            return Batch(inputs, targets)
        documents, separate = np.zeros_like(inputs), self._mask_documents
        for row, (name, index) in enumerate(samples):
            source = self._sources[name]
            if packing := self._packings.get(name):
                out = inputs[row], targets[row], documents[row]
                read_row(self.packed(name).examples(index), self._shards.read_into, source, out)
                separate |= packing.pack
            elif self._mask_documents:
                documents[row] = np.cumsum(self._first_tokens(inputs[row], source.end_id))
        return Batch(inputs, targets, documents if separate else None)

    def _first_tokens(self, ids: NDArray[np.int64], end_id: int) -> NDArray[np.bool_]:
        """Mark where each document begins: at its start token, or else at the end token before it.

        Either way its first token is predicted as from an empty prompt.
        """
        if self._start_id is None:
            return ids == end_id
        return np.append(False, (ids[:-1] == end_id) & (ids[1:] == self._start_id))

    def example_lengths(self, name: str, index: int) -> list[int] | None:
        """Return how many input tokens each example of a sample fills, or None for plain text."""
        if name not in self._packings:
            return None
        return [min(length, self._seq_len) for _, length in self.packed(name).examples(index)]
