"""What a prepared corpus holds, and how it divides into training and validation samples."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from nightrun.errors import InputError

TokenType = Literal["uint16", "uint32", "marked", "paired"]  # the last two are chat data and preference pairs
MARKED_TYPES = ("marked", "paired")
Reading = Literal["text", "chat", "pairs"]
LongExamples = Literal["drop", "cut"]


class PreparedSource(BaseModel):
    """A source as one stream of tokens: its documents, each followed by the end token, or its chat examples."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    directory: str
    """The absolute path of the folder of shards."""
    digest: str
    """A hash of the tokens, whatever files they came from."""
    tokens: int = Field(ge=1)
    documents: int = Field(ge=1)
    end_id: int
    dtype: TokenType
    shard_tokens: int = Field(ge=1)
    """Shard k starts at token k times this."""

    @property
    def is_chat(self) -> bool:
        """Whether it holds examples with marked tokens, as preference pairs are too."""
        return self.dtype in MARKED_TYPES

    @property
    def is_paired(self) -> bool:
        """Whether its examples are a chosen and a rejected one by turns."""
        return self.dtype == "paired"


class StoredSource(PreparedSource):
    """A folder of prepared shards or of MDS tokens that is read where it is, so `directory` may be a URL.

    Its `Catalog` describes each shard. An MDS sample counts as a document. MDS shards vary in size, and `shard_tokens`
    is then the largest.
    """

    catalog: str
    """The hash under which the cache keeps this folder's catalog and shards."""
    field: str | None
    vocab_size: int


class Split(NamedTuple):
    """The number of samples in each part. A sample has `seq_len` + 1 tokens and shares its last with the next."""

    training: int
    validation: int


class Packing(BaseModel):
    """How a chat source's examples fill samples. `chat.packing.Counts` explains the counts."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    path: str
    seq_len: int
    holdout: float
    pack: bool
    long_examples: LongExamples
    training: int
    validation: int
    examples: int
    cut: int
    dropped: int
    first_dropped: int
    longest: int
    tokens: int
    targets: int
    paired: bool = False


class Corpus(BaseModel):
    """The prepared sources of a run. It is plain data, so the supervisor can send it to workers."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    sources: dict[str, StoredSource | PreparedSource]
    packings: dict[str, Packing] = {}  # one for each chat source
    validation: "Corpus | None" = None  # the sets of `data.validation`, prepared with no holdout
    start_id: int | None = None  # the token that starts each document of plain text

    @property
    def is_paired(self) -> bool:
        return any(source.is_paired for source in self.sources.values())

    def split(self, name: str, seq_len: int, holdout: float) -> Split:
        if not self.sources[name].is_chat:
            return split_samples(self.sources[name].tokens, seq_len, holdout)
        packing = self.packings.get(name)
        if packing is None or (packing.seq_len, packing.holdout) != (seq_len, holdout):
            raise ValueError(f"source {name!r} was not prepared for seq_len {seq_len} and holdout {holdout}")
        return Split(packing.training, packing.validation)


def held_out(count: int, holdout: float) -> int:
    """Return how many of `count` samples are held out: at least one, and never all."""
    return 0 if holdout == 0 or count < 2 else min(max(round(count * holdout), 1), count - 1)


def split_samples(tokens: int, seq_len: int, holdout: float) -> Split:
    # Validation starts one token after the last training target, so that the two parts share nothing.
    samples = (tokens - 2) // seq_len
    validation = held_out(samples, holdout)
    return Split(samples - validation, validation) if validation else Split((tokens - 1) // seq_len, 0)


def training_samples(corpus: Corpus, *, seq_len: int, holdout: float) -> dict[str, int]:
    """Return the number of samples in one epoch of each source."""
    return {name: corpus.split(name, seq_len, holdout).training for name in corpus.sources}


def check_enough_data(
    corpus: Corpus, *, seq_len: int, holdout: float, batch_size: int, weights: Mapping[str, float]
) -> None:
    """Refuse a source with no whole sample, and a mix with less than one batch."""
    samples = training_samples(corpus, seq_len=seq_len, holdout=holdout)
    used = [name for name in samples if weights.get(name, 0) > 0] or list(samples)
    for name in used:
        if samples[name] == 0:
            tokens = corpus.sources[name].tokens
            raise InputError(
                f"Too little data: data.sources.{name} has {tokens:,} tokens, and one sample needs {seq_len + 1:,} "
                f"(data.seq_len + 1). Add text to it, or lower data.seq_len."
            )
    total = sum(samples[name] for name in used)
    # A few dozen examples are a fair fine-tune, and may well pack into less than a batch.
    if total < batch_size and corpus.packings.keys().isdisjoint(used):
        tokens = sum(corpus.sources[name].tokens for name in used)
        raise InputError(
            f"Too little data: {tokens:,} tokens give {total:,} training samples with data.seq_len {seq_len:,} and "
            f"data.holdout {holdout:g}, and one batch needs {batch_size:,}. "
            f"Add text, lower train.batch_size to {total:,}, or lower data.seq_len."
        )
