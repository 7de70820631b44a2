"""Converts an MDS folder of fine-tuning examples into chat data in the token cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from nightrun.data.cache.files import digest_of, remembered
from nightrun.data.cache.tokens import load_or_build
from nightrun.data.chat.marks import LAST, TRAINED
from nightrun.data.corpus import PreparedSource
from nightrun.data.mds import labels
from nightrun.data.mds.columns import ONE_COLUMN, Role, Roles, roles_in
from nightrun.data.mds.format import check_token_ids, column_sets, is_mds_index, read_mds_rows
from nightrun.data.mds.labels import Convention, Example, Sample, Unreadable
from nightrun.data.prepare.report import BadRecords, Report
from nightrun.data.shards.format import SHARD_TOKENS, ShardWriter
from nightrun.data.tokenizers.loading import MAX_VOCABULARY
from nightrun.data.tokenizers.tokenizer import Ids, Tokenizer
from nightrun.errors import InputError

VERSION = 1  # raise it whenever the same folder would give other tokens or marks


class MdsExamples:
    """The examples of an MDS folder whose samples say which of their tokens are trained on."""

    def __init__(self, location: str, index: dict[str, Any], roles: Roles, key: str, notes: Path) -> None:
        """`key` is a hash of the folder's content. The kind of its labels is cached in the folder `notes`."""
        self.location, self.roles = location, roles
        self.samples = sum(int(entry["samples"]) for entry in index["shards"])
        self.samples_read = 0
        self.unanswered = BadRecords()
        self._index, self._key, self._notes = index, digest_of(VERSION, key), notes

    @property
    def holds_text(self) -> bool:
        return "prompt" in self.roles.names

    @property
    def is_plain(self) -> bool:
        """Whether every token is trained on, so that the ids can be read in place. Finding out takes one pass."""
        return self.roles.can_stream and self._convention == "plain"

    def converted(self, tokenizer: Tokenizer, cache: Path) -> PreparedSource:
        """Return the examples' entry in the token cache, and build it first if it is missing."""

        def build(_: Path, out: Path) -> None:
            writer = ShardWriter(
                out, vocab_size=tokenizer.vocab_size, end_id=tokenizer.end_id, shard_tokens=SHARD_TOKENS, reading="chat"
            )
            examples = tokens = targets = 0
            for marked in self.examples(tokenizer):
                writer.append(marked)
                examples, tokens = examples + 1, tokens + len(marked)
                targets += int(np.count_nonzero(marked & TRAINED))
            if not examples:
                raise InputError(
                    f"No target is left to train on: the labels and masks of {self.location} leave none in any sample. "
                    "Write it again with the ids of the answers in `labels`."
                )
            report = Report(files=0, bytes=0, documents=examples, tokens=tokens, targets=targets)
            writer.finish(examples, report=report.model_copy(update={"unanswered": self.unanswered}).model_dump())

        name = digest_of(self._key, tokenizer.digest, tokenizer.start_ids)
        return load_or_build(cache / name, cache / f"{name}.work", build)

    def examples(self, tokenizer: Tokenizer | None) -> Iterator[Ids]:
        """Yield the marked ids of each example that has a target. Without a tokenizer, no end token is added."""
        self.unanswered = BadRecords()
        with self._naming_the_sample():
            for in_sample in self._by_sample(tokenizer):
                # Nothing predicts an example's first token.
                if not (kept := [each for each in in_sample if each.trained[1:].any()]):
                    self.unanswered.add(1, [f"{self.location}, sample {self.samples_read:,}"])
                for ids, trained in kept:
                    limit = tokenizer.vocab_size if tokenizer else MAX_VOCABULARY
                    check_token_ids(int(ids.min()), int(ids.max()), limit, self.location)
                    marked = ids.astype(np.uint32)
                    marked[1:][trained[1:]] |= TRAINED
                    marked[-1] |= LAST
                    yield marked

    def _by_sample(self, tokenizer: Tokenizer | None) -> Iterator[list[Example]]:
        names, end_id = self.roles.names, tokenizer.end_id if tokenizer else None
        if self.holds_text:
            assert tokenizer is not None
            for cells in self._cells():
                # llm-foundry uses no template here, so the texts have their special tokens spelt out.
                prompt, answer = tokenizer.encode_rendered([cells["prompt"], cells["response"]])
                turn = np.array(tokenizer.start_ids + prompt, np.int64), np.array(answer, np.int64)
                yield [labels.joined([turn], end_id)]
        elif "turns" in names:
            for cells in self._cells():
                yield [labels.joined(labels.turns_of(cells["turns"], names["turns"]), end_id)]
        else:
            convention: Convention = "aligned" if self._convention == "plain" else self._convention
            samples = self._samples()
            for sample in labels.checked_as_answers(samples, names) if convention == "answers" else samples:
                yield labels.examples_in(sample, convention, names, end_id)

    @cached_property
    def _convention(self) -> Convention:
        def find() -> str:
            with self._naming_the_sample():
                return labels.find_convention(self._samples(), self.roles.names)

        return cast("Convention", remembered(self._notes / f"{self._key}.labels", find))

    def _samples(self) -> Iterator[Sample]:
        return (labels.sample_of(cells, self.roles.names) for cells in self._cells())

    def _cells(self) -> Iterator[dict[Role, Any]]:
        names = self.roles.names
        for number, row in enumerate(read_mds_rows(self.location, self._index, names.values()), 1):
            self.samples_read = number
            yield {role: row[name] for role, name in names.items()}

    @contextmanager
    def _naming_the_sample(self) -> Iterator[None]:
        try:
            yield
        except Unreadable as problem:
            raise InputError(
                f"{self.location}, sample {self.samples_read:,}: {problem}. Write the folder with input_ids, and "
                f"labels that repeat them with -100 where there is no loss, {ONE_COLUMN}."
            ) from None


def find_examples(location: str, index: Any, key: str, notes: Path) -> MdsExamples | None:
    """Return the examples of an MDS folder with labels, masks, turns, or prompts and responses; else None."""
    if not is_mds_index(index):
        return None
    first, *others = [roles_in(location, columns) for columns in column_sets(location, index)]
    if any(other != first for other in others):
        raise InputError(f"{location} merges shards with different labels or masks. Make each a source of its own.")
    return first and MdsExamples(location, index, first, key, notes)
