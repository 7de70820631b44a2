"""Joins the spill files into shards in the order of the input files, without the documents that cleaning removes."""

from collections.abc import Callable, Iterator
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from nightrun.data.chat.marks import TRAINED, bare
from nightrun.data.cleaning.rules import EXAMPLES, Rule, Verdicts
from nightrun.data.prepare.batches import Frame, unpack
from nightrun.data.prepare.recipe import Recipe
from nightrun.data.prepare.report import Example, Removed, Report
from nightrun.data.prepare.shares import Share, read_spill_file, spill_file_size
from nightrun.data.readers.input_file import InputFile
from nightrun.data.shards.format import ShardWriter
from nightrun.data.tokenizers.chat_template import well_formed
from nightrun.data.tokenizers.tokenizer import Ids
from nightrun.privacy import without_credentials

Progress = Callable[[str, int, int], None]  # a stage, its bytes done and its bytes in all
Files = tuple[InputFile, ...]

_EXAMPLE_CHARACTERS = 80


def join(plan: list[list[Share]], work: Path, recipe: Recipe, writer: ShardWriter, progress: Progress) -> Report:
    files = [file for group in plan for file in group[0].files]
    report = Report(files=len(files), bytes=sum(file.size for file in files), pairs=recipe.reading == "pairs")
    document_filter, targets = None, 0
    if recipe.cleaner.rules:
        document_filter = _DocumentFilter(recipe, writer.directory, _frames(plan, work, "cleaning", progress))
    for frame, frame_files in _frames(plan, work, "writing shards", progress):
        report.bad_records.add(frame.bad_records.count, frame.bad_records.first)
        report.titles.add(frame.titles.count, frame.titles.first)
        if not recipe.skip_bad_records:
            report.bad_records.refuse()
        ids, documents = document_filter.apply(frame, frame_files) if document_filter else (frame.ids, frame.documents)
        writer.append(ids)
        report.documents += documents
        report.tokens += len(ids)
        if recipe.chat:
            report.targets = targets = targets + int(np.count_nonzero(ids & TRAINED))
            report.unanswered.add(frame.unanswered.count, frame.unanswered.first)
    if document_filter:
        report.removed = {rule.name.lower(): removed for rule, removed in document_filter.removed.items()}
        report.task_rows_too_short = recipe.cleaner.tasks.rows_too_short if recipe.cleaner.tasks else 0
    return report


def _frames(plan: list[list[Share]], work: Path, stage: str, progress: Progress) -> Iterator[tuple[Frame, Files]]:
    done, total = 0, sum(spill_file_size(work, share) for group in plan for share in group)
    for group in plan:
        for one_of_each in zip_longest(*(read_spill_file(work, share) for share in group)):
            for packed in filter(None, one_of_each):
                yield unpack(packed), group[0].files
                done += len(packed)
                progress(stage, done, total)


def _printable(place: str) -> str:
    return without_credentials(well_formed(place))


class _DocumentFilter:
    """Judges all documents in one pass over the frames, and removes the rejected ones in a second."""

    def __init__(self, recipe: Recipe, draft: Path, frames: Iterator[tuple[Frame, Files]]) -> None:
        with TemporaryDirectory(dir=draft) as scratch:
            verdicts = Verdicts(recipe.cleaner, Path(scratch))
            for frame, _ in frames:
                pieces, on_whole, fragments = frame.cleaning
                verdicts.add(pieces["whole"], pieces["ends"], on_whole, fragments)
            self._rules: NDArray[np.uint8] = verdicts.final_rules()
        self._reasons = verdicts.reasons
        self._tokenizer = recipe.tokenizer
        self._documents_passed = 0
        self._between_documents = True
        self.removed = {rule: Removed() for rule in recipe.cleaner.rules}

    def apply(self, frame: Frame, files: Files) -> tuple[Ids, int]:
        """Return the ids that are kept, and the number of kept documents that end in them."""
        pieces = frame.cleaning[0]
        tokens, ends = pieces["tokens"], pieces["ends"]
        rules = self._rules[self._documents_passed + np.cumsum(ends) - ends]
        boundaries = np.append(self._between_documents, ends)
        starts, offsets = boundaries[:-1], np.cumsum(tokens) - tokens
        for rule, removed in self.removed.items():
            removed.documents += int(ends[rules == rule].sum())
            removed.tokens += int(tokens[rules == rule].sum())
            for index in np.flatnonzero(starts & (rules == rule))[: EXAMPLES - len(removed.examples)]:
                ids = frame.ids[offsets[index] :][: min(tokens[index] - ends[index], 4 * _EXAMPLE_CHARACTERS)]
                example = Example(
                    file=_printable(files[pieces["file"][index]].location),
                    document=int(pieces["document"][index]),
                    reason=_printable(self._reasons[rule].pop(0)) if self._reasons[rule] else None,
                    start=self._tokenizer.decode(bare(ids))[:_EXAMPLE_CHARACTERS],
                )
                removed.examples.append(example)
        self._documents_passed += frame.documents
        self._between_documents = boundaries[-1]
        kept = rules == Rule.KEPT
        return frame.ids[np.repeat(kept, tokens)], int(ends[kept].sum())
