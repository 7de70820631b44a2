"""Packs texts into prefix trees of about equal size. The packs are the same for any number of workers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
NO_TOKENS: Ints = np.zeros(0, np.int32)

# On a CPU, attention over a larger tree costs more than the larger matrix products save.
_PACK_TOKENS = {"cpu": 384, "cuda": 4096}
_WRITING_PACKS = 4  # times as large, as every step of writing reads all the weights
# A pack is larger again if that lets a few long answers share it, up to a size whose cache still fits a GPU.
_LONG_ANSWERS_A_PACK, _MOST_WRITING_TOKENS = 5, 16_384
_SHORTEST_TRUNK, _LEAST_SAVED = 16, 256  # tokens; the rows of a pack share a shorter prefix anyway


class Text(NamedTuple):
    """A text whose tokens from `start` on are scored. If there are none, the model generates from its end."""

    slot: int  # the row of the results table that it fills
    tokens: Ints
    start: int


@dataclass(frozen=True)
class Pack:
    """Texts for one pass of the model: a shared prefix, the trunk, followed by a tree of tokens."""

    task: int
    trunk: Ints
    tokens: Ints
    parents: Ints  # each token's parent in the tree, or -1 if it follows the trunk
    # The logits after `nodes[i]` score `targets[i]` for `slots[i]`, or begin the writing for it.
    nodes: Ints
    targets: Ints
    slots: Ints
    new_tokens: int  # the most to write; 0 to score


def shared_length(one: Ints, other: Ints) -> int:
    length = min(len(one), len(other))
    differing = np.flatnonzero(one[:length] != other[:length])
    return int(differing[0]) if len(differing) else length


def _read_part(text: Text) -> Ints:
    """Return the tokens that the model reads. The last token of a scored text is only predicted."""
    return text.tokens[:-1] if text.start < len(text.tokens) else text.tokens


def with_trunks(rows: Sequence[Sequence[Text]]) -> list[tuple[Ints, Sequence[Text]]]:
    """Find the prefixes that many rows share, such as fixed examples, and give each row with its own for `pack`."""
    found: list[tuple[Ints, Sequence[Text]]] = []
    trunk, sharing = NO_TOKENS, list[Sequence[Text]]()

    def close() -> None:
        pays = len(trunk) >= _SHORTEST_TRUNK and len(trunk) * (len(sharing) - 1) >= _LEAST_SAVED
        found.extend((trunk if pays else NO_TOKENS, texts) for texts in sharing)

    for texts in sorted(rows, key=lambda texts: texts[0].tokens.tobytes()):
        own = _own_trunk(texts)
        length = shared_length(trunk, own)
        # A row joins if that saves more tokens than the shorter trunk loses.
        if length and length * len(sharing) >= len(trunk) * (len(sharing) - 1):
            trunk = trunk[:length]
        else:
            close()
            trunk, sharing = own, []
        sharing.append(texts)
    close()
    return found


def _own_trunk(texts: Sequence[Text]) -> Ints:
    first = texts[0].tokens
    return first[: min(min(shared_length(first, text.tokens), text.start - 1) for text in texts)]


@dataclass(frozen=True)
class Packer:
    """Groups one task's texts into packs."""

    task: int
    device: str
    reach: int | None  # the most tokens in a trunk and its tree
    new_tokens: int = 0
    wanted_room: int = 0  # so that several long prompts share each step of writing

    def pack(self, rows: Sequence[tuple[Ints, Sequence[Text]]]) -> Iterator[Pack]:
        """Yield packs for rows, each given as (a prefix that it probably shares with many others, its texts)."""
        by_trunk: dict[bytes, list[Sequence[Text]]] = {}
        for trunk, texts in rows:
            if _own_trunk(texts)[: len(trunk)].tobytes() != trunk.tobytes():
                trunk = NO_TOKENS
            by_trunk.setdefault(trunk.tobytes(), []).append(texts)
        for key, group in by_trunk.items():
            trunk, fitting = np.frombuffer(key, np.int32), []
            for texts in sorted(group, key=lambda texts: texts[0].tokens.tobytes()):
                # Reading a long trunk again would cost more than one large tree does.
                longer = min(len(trunk), self.reach - len(trunk)) if self.reach else len(trunk)
                if self._size(trunk, texts) <= max(self._room(trunk), longer):
                    fitting.append(texts)
                else:
                    yield from self._fill(_own_trunk(texts), [[text] for text in texts])
            yield from self._fill(trunk, fitting)

    def _room(self, trunk: Ints) -> int:
        room = _PACK_TOKENS[self.device] * (_WRITING_PACKS if self.new_tokens else 1)
        room = max(room, min(_LONG_ANSWERS_A_PACK * self.new_tokens, _MOST_WRITING_TOKENS))
        if not self.reach:  # transformers' models attend to the whole of a tree
            room = max(room, min(self.wanted_room, _MOST_WRITING_TOKENS))
        return min(room, self.reach - len(trunk)) if self.reach else room

    def _size(self, before: Ints, texts: Sequence[Text]) -> int:
        size = 0
        for tokens in map(_read_part, texts):
            size += len(tokens) - shared_length(before, tokens) + self.new_tokens
            before = tokens
        return size

    def _fill(self, trunk: Ints, rows: Sequence[Sequence[Text]]) -> Iterator[Pack]:
        texts: list[Text] = []
        size = 0
        for row in rows:
            added = self._size(_read_part(texts[-1]) if texts else trunk, row)
            if texts and size + added > self._room(trunk):
                yield self._tree(trunk, texts)
                texts, size, added = [], 0, self._size(trunk, row)
            texts += row
            size += added
        if texts:
            yield self._tree(trunk, texts)

    def _tree(self, trunk: Ints, texts: Sequence[Text]) -> Pack:
        columns: list[tuple[Ints, ...]] = []
        before, path, size = NO_TOKENS, NO_TOKENS, 0
        for text in texts:
            tokens = _read_part(text)[len(trunk) :]
            shared = shared_length(before, tokens)
            path = np.concatenate([path[:shared], np.arange(size, size + len(tokens) - shared, dtype=np.int32)])
            parents = np.concatenate([np.array([-1], np.int32), path[:-1]])[shared:]
            nodes = path[text.start - 1 - len(trunk) :]
            slots = np.full(len(nodes), text.slot, np.int32)
            columns.append((tokens[shared:], parents, nodes, text.tokens[text.start :], slots))
            before, size = tokens, size + len(parents)
        tokens, parents, nodes, targets, slots = map(np.concatenate, zip(*columns, strict=True))
        return Pack(self.task, trunk, tokens, parents, nodes, targets, slots, self.new_tokens)
