"""The two stages, as `data prepare` and `train` both run them."""

from contextlib import closing
from pathlib import Path

from nightrun.data.preparing.crew import Crew, Processes, ThisProcess, usable_cores
from nightrun.data.preparing.inputs import Inputs
from nightrun.data.preparing.joining import Progress, join
from nightrun.data.preparing.plan import deal, plan_shares
from nightrun.data.preparing.recipe import Recipe
from nightrun.data.preparing.report import Report
from nightrun.data.preparing.scheduler import Scheduler
from nightrun.data.preparing.spool import is_finished
from nightrun.data.shards import TOKENIZER, ShardWriter
from nightrun.data.tokenizer import ByteTokenizer
from nightrun.errors import InputError

TOKENISING = "tokenising"
# Less than this is done sooner than a process starts.
BYTES_A_PROCESS = 2**21
BYTES_A_PROCESS_IF_ONLY_COPIED = 2**25


class Pipeline:
    def __init__(self, inputs: Inputs, recipe: Recipe, work: Path, progress: Progress, *, parts: int = 1) -> None:
        """`work` is a folder that outlives a kill."""
        self._inputs, self._recipe, self._work, self._progress = inputs, recipe, work, progress
        self._plan = plan_shares(inputs, recipe, parts)
        self._dealt = list(deal(self._plan, parts))

    def tokenise(self, *, part: int | None = None, cores: int | None = None) -> None:
        """Does what is left of one part, or of all."""
        shares = [share for share, number in self._dealt if part in (None, number)]
        left = [share for share in shares if not is_finished(self._work, share)]
        total, size = sum(share.size for share in shares), sum(share.size for share in left)
        self._progress(TOKENISING, total - size, total)
        if not left:
            return
        with closing(self._crew(size, cores or usable_cores())) as crew:
            Scheduler(crew, left, self._work, lambda done: self._progress(TOKENISING, total - size + done, total)).run()

    def unfinished_parts(self) -> list[int]:
        return sorted({number for share, number in self._dealt if not is_finished(self._work, share)})

    def join(self, out: Path, *, shard_tokens: int, origin: str) -> Report:
        """`origin` goes into the index, to tell later whether the same was asked for."""
        self._inputs.check_unchanged()
        tokenizer, chat = self._recipe.tokenizer, self._recipe.chat
        writer = ShardWriter(
            out, vocab_size=tokenizer.vocab_size, end_id=tokenizer.end_id, shard_tokens=shard_tokens, chat=chat
        )
        report = join(self._plan, self._work, self._recipe, writer, self._progress)
        if not report.documents:
            raise InputError(_why_empty(report, self._inputs))
        report.left_out = self._inputs.left_out
        report.shards = -(-report.tokens // shard_tokens)
        tokenizer.save(out / TOKENIZER)
        made_with = {"tokenizer": tokenizer.digest} | ({"chat_template": tokenizer.chat_digest} if chat else {})
        writer.finish(report.documents, **made_with, origin=origin, report=report.model_dump())
        return report

    def _crew(self, size: int, cores: int) -> Crew:
        recipe = self._recipe
        only_copied = isinstance(recipe.tokenizer, ByteTokenizer) and not recipe.cleaner.rules and not recipe.chat
        worthwhile = -(-size // (BYTES_A_PROCESS_IF_ONLY_COPIED if only_copied else BYTES_A_PROCESS))
        return Processes(self._recipe, min(cores, worthwhile)) if worthwhile > 1 else ThisProcess(self._recipe)


def _why_empty(report: Report, inputs: Inputs) -> str:
    name = ", ".join(inputs.paths)
    if removed := [f"{rule}: {each.documents:,}" for rule, each in report.removed.items() if each.documents]:
        return f"Cleaning removed every document of {name} ({', '.join(removed)}). Loosen those rules."
    if report.unanswered.count:
        return (
            f"No target is left to train on: no example of {name} has an answer, such as a message of the assistant "
            f"that is not empty or marked bad. The first without one is {report.unanswered.first[0]}."
        )
    if report.bad_records.count:
        return f"Every record of {name} is bad. The first is {report.bad_records.first[0]}"
    return f"{name} is empty: its files hold no text. Give files that do."
