"""Finds hardware that computes wrong numbers: a step is a pure function, so any part can be done again and compared."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np
import torch

from nightrun.engine.digests import as_text, digest
from nightrun.engine.feed import Microbatches
from nightrun.engine.guard.group_ledger import GroupLedger
from nightrun.engine.guard.intervals import audit_interval
from nightrun.engine.interruption import Interruption, StopWanted
from nightrun.engine.passes import Passes
from nightrun.engine.recovery.state_sync import broadcast_state
from nightrun.engine.state import TrainState
from nightrun.engine.step import StepResult
from nightrun.errors import ImpureTask
from nightrun.runtime.messages.actions import Entry, Regroup
from nightrun.runtime.messages.reports import Finding, Phase
from nightrun.store.history import Settings, SettingsChange

Votes = list[tuple[int, int]]  # a rank, and the digest that it gave


def culprits(votes: Sequence[tuple[int, int]], nodes: Sequence[str]) -> set[int] | None:
    """Return the ranks that gave a wrong digest in any vote, or None if the votes do not show which digest is right.

    The ranks of a node can all be wrong in the same way, so nodes count: the digest that most gave is right, and of
    equals the one from nodes that never contradicted themselves. Ranks and repeats decide only within a lone node.
    """
    given = {(nodes[rank], digest) for rank, digest in votes}
    kinds = Counter(node for node, _ in given)
    scores = [Counter(digest for _, digest in given), Counter(digest for node, digest in given if kinds[node] == 1)]
    if len(kinds) == 1:
        scores += [Counter(digest for _, digest in set(votes)), Counter(digest for _, digest in votes)]
    ranked = sorted((([score[digest] for score in scores], digest) for digest in scores[0]), reverse=True)
    if len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
        return None
    return {rank for rank, digest in votes if digest != ranked[0][1]}


def _is_lasting(wrong: set[int], votes: Votes, repeated: Votes) -> bool:
    """Whether one of the `wrong` ranks was wrong in the `repeated` votes too."""
    right = next((value for rank, value in votes if rank not in wrong), None)
    return any(rank in wrong and value != right for rank, value in repeated) and right is not None


def checkers(owners: Sequence[int], nodes: Sequence[str], fingerprints: Sequence[int], turn: int) -> list[int]:
    """Return the rank that computes each microbatch again.

    It has the owner's fingerprint, and is on another node if there is one. `turn` rotates the pairs.
    """
    alike: dict[int, list[int]] = {}  # the ranks of each fingerprint
    places: dict[tuple[int, str], list[int]] = {}  # where each node's ranks are in that list
    place_of = []
    for rank, (fingerprint, node) in enumerate(zip(fingerprints, nodes, strict=True)):
        place_of.append(len(alike.setdefault(fingerprint, [])))
        places.setdefault((fingerprint, node), []).append(place_of[rank])
        alike[fingerprint].append(rank)

    def checker_of(owner: int) -> int:
        ranks, same_node = alike[fingerprints[owner]], places[fingerprints[owner], nodes[owner]]
        passed_over = same_node if len(same_node) < len(ranks) else [place_of[owner]]
        hops = turn % max(1, len(ranks) - len(passed_over))  # round the ring from the owner
        for distance in sorted((place - place_of[owner]) % len(ranks) for place in passed_over):
            hops += distance <= hops
        return ranks[(place_of[owner] + hops) % len(ranks)]

    chosen = {owner: checker_of(owner) for owner in set(owners)}
    return [chosen[owner] for owner in owners]


class Auditor:
    """Recomputes work and compares bits within a fingerprint. Each check raises `Interruption` if they differ."""

    def __init__(self, passes: Passes, order: Regroup, fingerprints: Sequence[int], ledger: GroupLedger) -> None:
        self._passes, self._group, self._nodes, self._fingerprints = passes, passes.group, order.nodes, fingerprints
        self._history, self._ledger, self._is_repairing = passes.feed.history, ledger, False
        self._first_alike: np.ndarray | None = None  # for each rank, the first that should hold the same bits
        # A redo is audited as it begins, and where it has caught up, so that no later fault costs those steps again.
        self._redone_until = {each.seen_at for each in self._history.entries[-1:] if each.kind == "redo"}

    def check_step(self, state: TrainState, result: StepResult, settings: Settings) -> bool:
        """Run the checks that are due before this step is applied. Return whether it was audited."""
        table = result.table
        if not settings.guard:
            return False
        if self._passes.is_users_task and table.changed.any():
            self._rule_out_writes_by_task(state, result)
        if table.changed.any() or not self._replicas_agree(state, table.replicas):
            self.compare_replicas(state, table.replicas.tolist(), table.changed.tolist())
        every = audit_interval(self._passes.config)
        if result.disputed:
            self.confirm(state, replace(result, table=result.disputed))
        # A node cannot be tested once it has left, so a group's last step is audited.
        group_ends = self.is_last_of_group(state, result)
        redoing = state.step in self._redone_until or self._ledger.begins_redo(state)
        if not (state.step % every == 0 or group_ends or redoing):
            return False
        self.audit(state, result, state.step // every)
        return True

    def _replicas_agree(self, state: TrainState, digests: np.ndarray) -> bool:
        """This runs in every step while the GPUs wait, so it counts no votes."""
        if self._first_alike is None:
            first: dict[tuple[int, int], int] = {}
            kinds = [(fingerprint, state.shard_of(rank)) for rank, fingerprint in enumerate(self._fingerprints)]
            self._first_alike = np.array([first.setdefault(kind, rank) for rank, kind in enumerate(kinds)])
        return bool((digests == digests[self._first_alike]).all())

    def is_last_of_group(self, state: TrainState, result: StepResult) -> bool:
        """Whether the group ends after the step under way."""
        is_last = state.step + 1 == self._history.latest.total_steps
        return bool(is_last or result.table.pauses.any() or result.table.stops.any())

    def audit_between_steps(self, state: TrainState) -> None:
        self.cross_check(state)
        self._ledger.record_audit(state)

    def at_end(self, state: TrainState) -> None:
        self.compare_states(state)

    def compare_replicas(self, state: TrainState, digests: Sequence[float], changed: Sequence[float]) -> None:
        if ranks := [rank for rank, flag in enumerate(changed) if flag]:
            self._audit_with_sound_weights(state, ranks)
            # Caught before their gradient was applied, so the other replicas are sound.
            self._report_corruption(
                state,
                ranks,
                "weights changed in memory between two updates",
                "their digest differs from the one taken after the last update",
            )
        replicas: dict[tuple[int, int], Votes] = {}
        for rank, fingerprint in enumerate(self._fingerprints):
            replicas.setdefault((fingerprint, state.shard_of(rank)), []).append((rank, int(digests[rank])))
        for votes in replicas.values():
            if (wrong := culprits(votes, self._nodes)) != set():
                evidence = self._describe(votes)
                settled_later = wrong is None and not state.is_sharded  # by the digest of the whole weights
                suspects = {self._nodes[rank]: as_text(value) for rank, value in votes} if settled_later else {}
                back_to = min(state.counters.audited_step, state.trusted_step)
                self._report_corruption(
                    state, wrong or (), "replicas of the state differ", evidence, back_to=back_to, suspects=suspects
                )

    def _audit_with_sound_weights(self, state: TrainState, damaged: Sequence[int]) -> None:
        """Repair and audit the damaged ranks before they are cordoned, so that their work need not be redone."""
        sound = [rank for rank in range(self._group.size) if rank not in damaged]
        if sound and not state.is_sharded and not self._is_repairing:
            self._is_repairing = True
            broadcast_state(self._passes.control, self._group, state, sound[0], self._group.rank in damaged)
            self.audit_between_steps(state)

    def compare_states(self, state: TrainState) -> None:
        """Compare the replicas' weights, and their optimizer's state too."""
        self._passes.control.heartbeat.enter(Phase.REDUCE)
        weights = state.own_digest()
        rows = self._group.gather([weights, weights != state.recorded_digest, digest(state.tensors().values())])
        by_weights, changed, by_state = zip(*rows, strict=True)
        self.compare_replicas(state, by_weights, changed)
        self.compare_replicas(state, by_state, ())

    def audit(self, state: TrainState, result: StepResult, turn: int) -> None:
        """Compute one microbatch of every rank again, on another node."""
        owned: dict[int, list[int]] = {}
        for index, owner in enumerate(result.owners):
            owned.setdefault(owner, []).append(index)
        if self._ledger.unaudited_ranks(state) - owned.keys():  # some have no microbatch in this step
            self.cross_check(state)
        else:
            self.compare_states(state)
        self._recompute(state, result, [indices[turn % len(indices)] for indices in owned.values()], turn, audit=True)
        self._ledger.record_audit(state)

    def confirm(self, state: TrainState, result: StepResult) -> None:
        """Compute all of a suspect step again, so that the data is blamed only once hardware is ruled out."""
        self._recompute(state, result, range(len(result.owners)), state.step, audit=False)

    def cross_check(self, state: TrainState) -> None:
        """Compute the same microbatch on every rank. This needs no step under way."""
        self.compare_states(state)
        microbatches = self._passes.feed.microbatches(max(1, state.step))
        for fingerprint in dict.fromkeys(self._fingerprints):
            ranks = self._alike(fingerprint)
            pairs = [(0, rank) for rank in ranks]
            if len(ranks) > 1 and len(set(first := self._digests(state, microbatches, pairs))) > 1:
                self.compare_states(state)  # a bit that has flipped just now is no lasting fault
                again = self._digests(state, microbatches, pairs)
                votes = [list(zip(ranks, digests, strict=True)) for digests in (first, again)]
                self._rule_out_impure_task(state, microbatches, pairs, again)
                self._decide_by_votes(state, 0, votes[0], votes[1], audit=True)

    def _recompute(
        self, state: TrainState, result: StepResult, indices: Sequence[int], turn: int, *, audit: bool
    ) -> None:
        assigned = checkers(result.owners, self._nodes, self._fingerprints, turn)
        second = self._digests(state, result.microbatches, [(index, assigned[index]) for index in indices])
        with self._passes.control.heartbeat.in_phase(Phase.REDUCE):
            firsts = result.table.digests_of(indices, self._group)
        for index, first, again in zip(indices, firsts, second, strict=True):
            owner = result.owners[index]
            if again != first:
                self.compare_states(state)  # a bit that has flipped just now is no lasting fault
                ranks = self._alike(self._fingerprints[owner])
                third = self._digests(state, result.microbatches, [(index, rank) for rank in ranks])
                self._rule_out_impure_task(state, result.microbatches, [(index, rank) for rank in ranks], third)
                votes = [(owner, first), (assigned[index], again)]
                self._decide_by_votes(state, index, votes, list(zip(ranks, third, strict=True)), audit)

    def check_reference(
        self,
        state: TrainState,
        scored: Sequence[tuple[int, int, int]],
        digests_of: Callable[[Sequence[tuple[int, int]]], list[int]],
        weights_before: int,
    ) -> None:
        """Have other nodes score some of the reference's batches again, each given with its rank and its digest.

        `digests_of` scores pairs of a batch and a rank. No step has used these scores, so nothing need be redone.
        """
        changed = self._group.gather([state.own_digest() != weights_before])
        if ranks := [rank for rank, row in enumerate(changed) if row[0]]:
            evidence = "their digest differs from the one taken before scoring the reference"
            self._report_corruption(state, ranks, "weights changed in memory", evidence)
        assigned = checkers([owner for _, owner, _ in scored], self._nodes, self._fingerprints, scored[0][0])
        second = digests_of([(batch, rank) for (batch, _, _), rank in zip(scored, assigned, strict=True)])
        for (batch, owner, first), checker, again in zip(scored, assigned, second, strict=True):
            if again != first:
                ranks = self._alike(self._fingerprints[owner])
                third = list(zip(ranks, digests_of([(batch, rank) for rank in ranks]), strict=True))
                votes = [(owner, first), (checker, again), *third]
                wrong, evidence = culprits(votes, self._nodes), f"batch {batch}: {self._describe(votes)}"
                if wrong is None:
                    what = "the reference's scores differ between nodes"
                    self._report_corruption(state, (), what, evidence, needs_referee=True)
                lasting = _is_lasting(wrong, votes, third)
                self._report_corruption(
                    state, wrong, "the reference's scores came out wrong", evidence, lasting=lasting
                )

    def _rule_out_writes_by_task(self, state: TrainState, result: StepResult) -> None:
        """Blame the task if the weights change again, or changed on every node. Hardware flips a bit once, on one."""
        before = state.own_digest()
        self._digests(state, result.microbatches, list(enumerate(result.owners)))
        repeats = any(row[0] for row in self._group.gather([state.own_digest() != before]))
        nodes = {self._nodes[rank] for rank in result.owners}
        if repeats or (len(nodes) > 1 and all(result.table.changed[rank] for rank in result.owners)):
            raise ImpureTask(
                f"The task is not a pure function: at step {state.step + 1} its `loss` changes a weight or a buffer, "
                "and only the optimizer may change the model. Compute into a new tensor."
            )

    def _rule_out_impure_task(
        self, state: TrainState, microbatches: Microbatches, pairs: list[tuple[int, int]], digests: list[int]
    ) -> None:
        """A healthy node repeats its own result and agrees with others. If none does, the fault is the task's."""
        if not self._passes.is_users_task:
            return
        again = self._digests(state, microbatches, pairs)
        by_node = {self._nodes[rank]: value for (_, rank), value in zip(pairs, digests, strict=True)}
        if all(map(int.__ne__, digests, again)) or len(set(by_node.values())) == len(by_node) > 2:
            raise ImpureTask(
                f"The task is not a pure function: at step {state.step + 1} the same weights and batch give another "
                "gradient each time, or on each node. It may read the clock, keep a counter or use a generator of its "
                "own. Use the global generators, which nightrun seeds, and `self.run_context.step`."
            )

    def _decide_by_votes(self, state: TrainState, index: int, first: Votes, repeated: Votes, audit: bool) -> NoReturn:
        votes = first + repeated
        wrong, evidence = culprits(votes, self._nodes), f"microbatch {index}: {self._describe(votes)}"
        if wrong is None:
            what = "gradients differ between nodes"
            self._report_corruption(state, (), what, evidence, back_to=state.trusted_step, needs_referee=True)
        lasting = _is_lasting(wrong, votes, repeated)
        what = "gradients keep coming out wrong" if lasting else "a gradient came out wrong once"
        # An error that showed in the loss harmed only this step. One that an audit found may be one of many.
        if not (audit or lasting) and any(rank not in wrong for rank, _ in votes):
            self._ledger.record_audit_of(state, wrong)  # they have just computed it again, and correctly
        back_to = state.trusted_step if audit or lasting else None
        self._report_corruption(state, wrong, what, evidence, back_to=back_to, lasting=lasting)

    def _digests(self, state: TrainState, microbatches: Microbatches, pairs: list[tuple[int, int]]) -> list[int]:
        """Return the gradients' digest for each pair of a microbatch's index and the rank that is to compute it."""
        table = torch.zeros(len(pairs) + 1, dtype=torch.int64)
        try:
            with state.collective_passes(lambda *_: None):
                for place, (index, rank) in enumerate(pairs):
                    if rank == self._group.rank:
                        table[place] = self._passes.digest(state, microbatches[index])
        except StopWanted:
            table[-1] = 1  # the others are in the sum, and leave with us after it
        self._passes.control.heartbeat.enter(Phase.REDUCE)
        digests: list[int] = self._group.sum(table).tolist()
        self._passes.control.heartbeat.enter(Phase.UPDATE)
        if digests.pop():
            raise StopWanted
        return digests

    def _alike(self, fingerprint: int) -> list[int]:
        return [rank for rank, other in enumerate(self._fingerprints) if other == fingerprint]

    def _describe(self, votes: Votes) -> str:
        sources: dict[int, list[str]] = {}
        for rank, value in votes:
            sources.setdefault(value, []).append(self._nodes[rank])
        return "; ".join(
            f"{as_text(value)} from {', '.join(nodes[:6])}{', ...' if len(nodes) > 6 else ''}"
            for value, nodes in list(sources.items())[:8]
        )

    def _report_corruption(
        self,
        state: TrainState,
        ranks: Sequence[int] | set[int],
        what: str,
        evidence: str,
        *,
        back_to: int | None = None,
        lasting: bool = False,
        needs_referee: bool = False,
        suspects: dict[str, str] | None = None,
    ) -> NoReturn:
        nodes = tuple(sorted({self._nodes[rank] for rank in ranks}))
        cause = f"{what} on {', '.join(nodes)}" if nodes else what
        action, change = "dropped the result", None
        if back_to is not None:
            action = f"went back to step {back_to}, the last that passed an audit"
            change = SettingsChange(back_to, kind="redo", seen_at=state.step)
        if needs_referee:
            action = "asked for a third node to decide"
        entry = Entry(state.step + 1, "corruption", nodes[0] if nodes else None, cause, action, "hardware", (evidence,))
        raise Interruption(Finding(entry, change, nodes, lasting, needs_referee, suspects or {}))
