"""Runs the two stages of preparing for both `data prepare` and `train`, and keeps every worker busy.

A worker reads when batches run short and tokenises otherwise. So one huge file has one reader that feeds all cores,
and many files have as many readers as it takes.
"""

from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nightrun.data.prepare.joining import Progress, join
from nightrun.data.prepare.recipe import Inputs, Recipe
from nightrun.data.prepare.report import Report
from nightrun.data.prepare.shares import Share, SpillFileWriter, assign_to_parts, is_finished, plan_shares
from nightrun.data.prepare.workers import JobResult, Processes, Read, ThisProcess, Tokenise, WorkerPool
from nightrun.data.shards.format import TOKENIZER, ShardWriter
from nightrun.data.tokenizers.tokenizer import ByteTokenizer
from nightrun.errors import InputError
from nightrun.resources import usable_resources

_AHEAD_A_WORKER = 4  # bounds the frames that wait behind a slow one
TOKENISING = "tokenising"
# The least input that is worth a process of its own.
BYTES_A_PROCESS = 2**21
BYTES_A_PROCESS_IF_ONLY_COPIED = 2**25


@dataclass(eq=False)
class _OpenShare:
    share: Share
    spill_file: SpillFileWriter
    batches_read: int
    exhausted: bool = False
    bytes_done: int = 0
    out_of_order: dict[int, tuple[bytes, int]] = field(default_factory=dict)


class _PendingBatch(NamedTuple):
    origin: _OpenShare
    number: int
    job: Tokenise


class Scheduler:
    """Gives workers batches to read or tokenise, and writes the frames to each share's spill file in order."""

    def __init__(self, pool: WorkerPool, shares: list[Share], work: Path, on_bytes: Callable[[int], None]) -> None:
        """`on_bytes` is called with the number of input bytes whose frames are on disk."""
        self._pool, self._work, self._on_bytes = pool, work, on_bytes
        self._unopened = deque(shares)
        self._open: list[_OpenShare] = []
        self._reads: dict[int, _OpenShare] = {}  # by worker
        self._busy: dict[int, _PendingBatch | None] = {}  # None is a worker that reads
        self._waiting: deque[_PendingBatch] = deque()
        self._bytes_done = 0

    def run(self) -> None:
        try:
            while self._unopened or self._open:
                # Workers with an open share come first, or others would open new ones while these go unread.
                for worker in sorted(range(self._pool.size), key=lambda worker: worker not in self._reads):
                    if worker not in self._busy:
                        self._give_job(worker)
                for worker, result in self._pool.results():
                    self._receive(worker, result)
        finally:
            for opened in self._open:
                opened.spill_file.close()

    def _give_job(self, worker: int) -> None:
        opened = self._reads.get(worker)
        running_short = len(self._waiting) < self._pool.size
        ahead = sum(each.batches_read - each.spill_file.frames for each in self._open)
        may_read = running_short and ahead < _AHEAD_A_WORKER * self._pool.size
        if may_read and opened:
            self._busy[worker] = None
            self._pool.send(worker, Read())
        elif self._waiting:
            self._busy[worker] = batch = self._waiting.popleft()
            self._pool.send(worker, batch.job)
        elif may_read and self._unopened:
            share = self._unopened.popleft()
            spill_file = SpillFileWriter(self._work, share)
            self._reads[worker] = _OpenShare(share, spill_file, spill_file.frames)
            self._open.append(self._reads[worker])
            self._busy[worker] = None
            self._pool.send(worker, Read(share, skip=spill_file.frames))

    def _receive(self, worker: int, result: JobResult) -> None:
        batch = self._busy.pop(worker)
        opened = batch.origin if batch else self._reads[worker]
        if isinstance(result, Tokenise):
            self._waiting.append(_PendingBatch(opened, opened.batches_read, result))
            opened.batches_read += 1
        elif batch and result:
            opened.out_of_order[batch.number] = result, batch.job.bytes_read
        else:
            opened.exhausted = True
            del self._reads[worker]
        self._write(opened)

    def _write(self, opened: _OpenShare) -> None:
        while opened.spill_file.frames in opened.out_of_order:
            frame, bytes_read = opened.out_of_order.pop(opened.spill_file.frames)
            opened.spill_file.append(frame)
            self._advance(opened, min(bytes_read // opened.share.stripes, opened.share.size))
        if opened.exhausted and opened.spill_file.frames == opened.batches_read:
            opened.spill_file.finish()
            self._open.remove(opened)
            self._advance(opened, opened.share.size)

    def _advance(self, opened: _OpenShare, bytes_done: int) -> None:
        if bytes_done > opened.bytes_done:
            self._bytes_done += bytes_done - opened.bytes_done
            opened.bytes_done = bytes_done
            self._on_bytes(self._bytes_done)


class Pipeline:
    """Tokenises a source's files into spill files, and joins those into shards."""

    def __init__(self, inputs: Inputs, recipe: Recipe, work: Path, progress: Progress, *, parts: int = 1) -> None:
        """`work` is the folder for spill files, from which an interrupted call resumes."""
        self._inputs, self._recipe, self._work, self._progress = inputs, recipe, work, progress
        self._plan = plan_shares(inputs, recipe, parts)
        self._assigned = list(assign_to_parts(self._plan, parts))

    def tokenise(self, *, part: int | None = None, cores: int | None = None) -> None:
        """Tokenise what is left of one part, or of all parts."""
        shares = [share for share, number in self._assigned if part in (None, number)]
        left = [share for share in shares if not is_finished(self._work, share)]
        total, size = sum(share.size for share in shares), sum(share.size for share in left)
        self._progress(TOKENISING, total - size, total)
        if not left:
            return
        with closing(self._pool(size, cores or usable_resources().cores)) as pool:
            Scheduler(pool, left, self._work, lambda done: self._progress(TOKENISING, total - size + done, total)).run()

    def unfinished_parts(self) -> list[int]:
        return sorted({number for share, number in self._assigned if not is_finished(self._work, share)})

    def join(self, out: Path, *, shard_tokens: int, origin: str) -> Report:
        """Write the shards to `out`. `origin` is a hash of the inputs and settings, which the index records."""
        self._inputs.check_unchanged()
        tokenizer, reading = self._recipe.tokenizer, self._recipe.reading
        writer = ShardWriter(
            out, vocab_size=tokenizer.vocab_size, end_id=tokenizer.end_id, shard_tokens=shard_tokens, reading=reading
        )
        report = join(self._plan, self._work, self._recipe, writer, self._progress)
        if not report.documents:
            raise InputError(_why_empty(report, self._inputs))
        report.left_out = self._inputs.left_out
        report.shards = -(-report.tokens // shard_tokens)
        tokenizer.save(out / TOKENIZER)
        made_with = {"tokenizer": tokenizer.digest} | (
            {"chat_template": tokenizer.chat_digest} if self._recipe.chat else {}
        )
        writer.finish(report.documents, **made_with, origin=origin, report=report.model_dump())
        return report

    def _pool(self, size: int, cores: int) -> WorkerPool:
        recipe = self._recipe
        only_copied = isinstance(recipe.tokenizer, ByteTokenizer) and not recipe.cleaner.rules and not recipe.chat
        worthwhile = -(-size // (BYTES_A_PROCESS_IF_ONLY_COPIED if only_copied else BYTES_A_PROCESS))
        return Processes(self._recipe, min(cores, worthwhile)) if worthwhile > 1 else ThisProcess(self._recipe)


def _why_empty(report: Report, inputs: Inputs) -> str:
    name = ", ".join(inputs.paths)
    if removed := [f"{rule}: {each.documents:,}" for rule, each in report.removed.items() if each.documents]:
        return f"Cleaning removed every document of {name} ({', '.join(removed)}). Loosen those rules."
    if report.unanswered.count and report.pairs:
        return (
            f"No pair of {name} states a preference: in each the answers are the same, or the chosen one is empty or "
            f"marked bad. The first is {report.unanswered.first[0]}."
        )
    if report.unanswered.count:
        return (
            f"No target is left to train on: no example of {name} has an answer, such as a message of the assistant "
            f"that is not empty or marked bad. The first without one is {report.unanswered.first[0]}."
        )
    if report.bad_records.count:
        return f"Every record of {name} is bad. The first is {report.bad_records.first[0]}"
    return f"{name} is empty: its files hold no text. Give files that do."
