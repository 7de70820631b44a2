"""Packs the harness's requests for one model, and reads the responses from the table that the packs fill."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from nightrun.errors import InputError
from nightrun.evals.harness.encoding import Codec
from nightrun.evals.harness.target import Target
from nightrun.evals.harness.writing import Writing, writing_for
from nightrun.evals.kinds import Json
from nightrun.evals.metrics import Table
from nightrun.evals.packs import Ints, Pack, Packer, Text, with_trunks

# The table is flat, and a text's slot is its first cell. A scored text has its log-likelihood and its number of tokens
# that were not the model's first choice. A written one has its length, whether it reached the limit, and its tokens.
HEAD = 2
_PROMPTS_A_PACK = 8


class Asked(NamedTuple):
    """One request of the harness."""

    kind: str
    row: int
    slots: tuple[int, ...]  # of each window of a long text, or of each answer that is drawn
    repeats: int
    writing: int = -1  # its place in the suite's `writings`


@dataclass(frozen=True)
class PackedTask:
    """One task, with its requests in the harness's order."""

    name: str
    shots: int
    total_rows: int
    rows_cut: int
    requests: tuple[Asked, ...]


@dataclass(frozen=True)
class Layout:
    """What the cells of a table mean."""

    entries: tuple[tuple[PackedTask, ...], ...] = ()  # the tasks of each `harness:` argument
    writings: tuple[Writing, ...] = ()  # a pack that writes has its place here as its `task`
    cells: int = 0


@dataclass
class SuitePacker:
    """Collects the packs of some tasks, and the layout of their table."""

    target: Target
    packs: list[Pack] = field(default_factory=list)
    layout: Layout = field(default_factory=Layout)

    def add_entry(
        self, tasks: Sequence[Json], requests: Mapping[str, Sequence[Json]], answer_tokens: int | None, seed: int
    ) -> None:
        packed = []
        for task in tasks:
            try:
                asked, cut = self._add_task(requests[task["name"]], answer_tokens, seed)
            except InputError as error:
                raise InputError(f"{task['name']}: {error}") from error
            packed.append(PackedTask(task["name"], task["shots"], task["total_rows"], cut, asked))
        self.layout = replace(self.layout, entries=(*self.layout.entries, tuple(packed)))

    def _add_task(
        self, requests: Sequence[Json], answer_tokens: int | None, seed: int
    ) -> tuple[tuple[Asked, ...], int]:
        alike: dict[tuple[str, str], list[int]] = {}
        for place, each in enumerate(requests):
            settings = json.dumps(each["arguments"][1]) if each["kind"] == "generate_until" else ""
            alike.setdefault((each["kind"], settings), []).append(place)
        asked, cut = dict[int, Asked](), set[int]()
        for (kind, settings), places in alike.items():
            some = [requests[place] for place in places]
            if kind == "generate_until":
                config, end_text = self.target.generation_config, self.target.codec.end_text
                found = self._add_prompts(
                    some, writing_for(json.loads(settings), config, end_text, answer_tokens, seed), cut
                )
            else:
                found = self._add_pairs(some, cut) if kind == "loglikelihood" else self._add_long_texts(some)
            asked |= zip(places, found, strict=True)
        return tuple(asked[place] for place in range(len(requests))), len(cut)

    def _new_slot(self, tokens: int = 0) -> int:
        slot = self.layout.cells
        self.layout = replace(self.layout, cells=slot + HEAD + tokens)
        return slot

    def _add_pairs(self, requests: Sequence[Json], cut: set[int]) -> list[Asked]:
        length, asked, rows = self.target.max_length, [], dict[tuple[int, bool], list[Text]]()
        for each in requests:
            if not all(isinstance(text, str) for text in each["arguments"]):
                raise InputError(f"Row {each['row']} has a `doc_to_target` that is not text. Make it a template.")
        for each, (tokens, start) in zip(
            requests, self.target.codec.pairs([each["arguments"] for each in requests]), strict=True
        ):
            if not start or not 0 < len(tokens) - start <= length:
                raise InputError(
                    f"Row {each['row']} has {start:,} tokens of context and {len(tokens) - start:,} of continuation. "
                    f"The harness needs some of each, and a continuation within the model's {length:,}."
                )
            if excess := max(0, len(tokens) - length - 1):
                cut.add(each["row"])
            text = Text(self._new_slot(), tokens[excess:], start - excess)
            # A row may also ask for each choice with no context.
            rows.setdefault((each["row"], not each["arguments"][0]), []).append(text)
            asked.append(Asked(each["kind"], each["row"], (text.slot,), each["repeats"]))
        ordered = [sorted(texts, key=lambda text: text.tokens.tobytes()) for texts in rows.values()]
        self.packs += Packer(0, self.target.device, self.target.reach).pack(with_trunks(ordered))
        return asked

    def _add_long_texts(self, requests: Sequence[Json]) -> list[Asked]:
        asked, rows = [], list[list[Text]]()
        windows = self.target.codec.windows([each["arguments"][0] for each in requests], self.target.max_length)
        for each, found in zip(requests, windows, strict=True):
            texts = [Text(self._new_slot(), tokens, start) for tokens, start in found]
            rows += ([text] for text in texts)
            asked.append(Asked(each["kind"], each["row"], tuple(text.slot for text in texts), each["repeats"]))
        self.packs += Packer(0, self.target.device, self.target.reach).pack(with_trunks(rows))
        return asked

    def _add_prompts(self, requests: Sequence[Json], writing: Writing, cut: set[int]) -> list[Asked]:
        length, place, asked, rows = self.target.max_length, len(self.layout.writings), [], list[list[Text]]()
        if writing.room >= length:
            raise InputError(
                f"It lets the model write {writing.room:,} tokens, which leaves no room for a prompt in the model's "
                f"{length:,}. Set a lower limit with --answer-tokens, or with `answer_tokens` in a run."
            )
        prompts: list[Ints] = self.target.codec.prompts([each["arguments"][0] for each in requests])
        longest = min(max(map(len, prompts)), length - writing.room)
        writing = replace(writing, most=min(writing.most, length - longest), first_slot=self.layout.cells)
        self.layout = replace(self.layout, writings=(*self.layout.writings, writing))
        for each, whole in zip(requests, prompts, strict=True):
            if not len(whole):
                raise InputError(f"Row {each['row']} has an empty prompt. Give it text in `doc_to_text`.")
            if len(tokens := whole[-longest:]) < len(whole):
                cut.add(each["row"])
            draws = each["repeats"] if writing.temperature else 1
            rows.append([Text(self._new_slot(writing.most), tokens, len(tokens)) for _ in range(draws)])
            slots = tuple(text.slot for text in rows[-1])
            asked.append(Asked(each["kind"], each["row"], slots, each["repeats"], place))
        usual = int(np.median([len(texts[0].tokens) for texts in rows])) + writing.most
        packer = Packer(place, self.target.device, self.target.reach, writing.most, _PROMPTS_A_PACK * usual)
        self.packs += packer.pack(with_trunks(rows))
        return asked


def responses(task: PackedTask, layout: Layout, table: Table, codec: Codec) -> Iterator[list[Any]]:
    """Yield for each request what the harness's model would return, once for each repeat."""
    for asked in task.requests:
        found: list[Any]
        if asked.kind == "generate_until":
            found = [_text(table, slot, layout.writings[asked.writing], codec) for slot in asked.slots]
        elif asked.kind == "loglikelihood":
            found = [(float(table[asked.slots[0]]), not table[asked.slots[0] + 1])]
        else:
            found = [float(sum(table[slot] for slot in asked.slots))]
        yield found * (asked.repeats // len(found))


def _text(table: Table, slot: int, writing: Writing, codec: Codec) -> str:
    count = 0 if math.isnan(table[slot]) else int(table[slot])
    text = codec.decode(table[slot + HEAD : slot + HEAD + count].astype(int).tolist(), special=False)
    for stop in filter(None, writing.until):
        text = text.partition(stop)[0]
    return text


def by_row(task: PackedTask, found: Sequence[list[Any]]) -> Iterator[tuple[int, list[tuple[Asked, list[Any]]]]]:
    for row, pairs in groupby(zip(task.requests, found, strict=True), key=lambda pair: pair[0].row):
        yield row, list(pairs)
