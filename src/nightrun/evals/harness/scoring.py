"""Runs a model over the packs of harness tasks, as the harness's `hf` model would at a batch size of 1."""

import math
from collections.abc import Callable

import numpy as np
import torch
import xxhash

from nightrun.evals.harness.encoding import Codec
from nightrun.evals.harness.suite import HEAD, Layout
from nightrun.evals.metrics import Table
from nightrun.evals.pack_reader import PackReader
from nightrun.evals.packs import Pack
from nightrun.generate.sampling import Sampler
from nightrun.models.branches import Branches, Tree
from nightrun.models.predictor import Predictor

_LOOKBACK = 2  # the harness seeks a stop string in this many tokens more than the string has


class HarnessScorer:
    """Fills cells of a table for one worker. Only one pack writes each cell, so workers may share the table."""

    def __init__(
        self, layout: Layout, table: Table, predictor: Predictor, codec: Codec, pause: Callable[[], None]
    ) -> None:
        self._layout, self._table, self._codec, self._pause = layout, table, codec, pause
        self._predictor, self._reader = predictor, PackReader(predictor, pause)

    @torch.inference_mode()
    def run(self, pack: Pack) -> None:
        self._pause()
        if pack.new_tokens:
            self._write(pack, *self._reader.open(pack))
            return
        for cell, values in enumerate(self._reader.score(pack)):
            np.add.at(self._table, pack.slots + cell, values)

    def _write(self, pack: Pack, branches: Branches, tree: Tree) -> None:
        writing, table = self._layout.writings[pack.task], self._table
        tips = dict(zip(pack.slots.tolist(), pack.nodes.tolist(), strict=True))
        samplers, written = {}, {slot: list[int]() for slot in tips}
        for slot, node in tips.items():
            prompt = pack.trunk.tolist() + [tree.tokens[each] for each in tree.path(node)]
            # The same random numbers on any number of workers, beside any other tasks, and at every evaluation.
            number = (slot - writing.first_slot) // (HEAD + writing.most)
            seed = xxhash.xxh3_64_intdigest(f"{writing.seed} {number}".encode()) >> 1
            samplers[slot] = Sampler(writing.settings(seed), prompt)
        lookbacks = [len(ids) + _LOOKBACK for ids in self._codec.bare(writing.until)]
        stop_ids, first = {*self._predictor.stop_ids, *writing.stop_ids}, 0
        while tips:
            logits = branches.logits(tree, first, list(tips.values())).float().cpu().numpy()
            logits[:, [token for token in writing.suppressed if token < logits.shape[1]]] = -np.inf
            first, nodes, tips = len(tree), tips, {}
            for (slot, node), row in zip(nodes.items(), logits, strict=True):
                if not np.isfinite(row.max()):
                    table[slot] = math.nan
                    continue
                tokens = written[slot]
                tokens.append(samplers[slot].choose(row))
                ends = {length: self._codec.decode(tokens[-length:], special=True) for length in set(lookbacks)}
                stops = tokens[-1] in stop_ids or any(
                    stop in ends[length] for stop, length in zip(writing.until, lookbacks, strict=True)
                )
                if stops or len(tokens) == pack.new_tokens:
                    table[slot : slot + HEAD + len(tokens)] = [len(tokens), not stops, *tokens]
                else:
                    tips[slot] = len(tree)
                    tree.grow(tokens[-1:], [node])
            self._pause()
