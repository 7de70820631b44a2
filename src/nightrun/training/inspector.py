"""Finds hardware that computes wrong numbers: a step is a pure function, so any part can be done again and compared."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import torch

from nightrun.course import Amendment, Settings
from nightrun.data.feed import Microbatch
from nightrun.events.actions import Entry, Regroup
from nightrun.events.reports import Finding, Phase
from nightrun.guard.out_of_memory import smaller_microbatch
from nightrun.guard.votes import checkers, culprits
from nightrun.training.digests import as_text, digest
from nightrun.training.interruption import Interruption
from nightrun.training.passes import Passes
from nightrun.training.state import TrainState
from nightrun.training.stepper import StepResult

Votes = list[tuple[int, int]]  # a rank, and the digest that it gave


class Inspector:
    """Each method returns if all is well, and raises `Interruption` if not. Bits are compared within a fingerprint."""

    def __init__(self, passes: Passes, order: Regroup, fingerprints: Sequence[int]) -> None:
        self._passes, self._group, self._nodes, self._fingerprints = passes, passes.group, order.nodes, fingerprints
        self._course, self._audit_next = passes.feed.course, False

    def take_over(self, state: TrainState) -> None:
        """A state that a redo went back to had passed an audit, though it was taken before that was noted."""
        unknown = self._course.amendments[state.counters.lineage :]
        if any(each.kind == "redo" and each.seen_at for each in unknown):
            state.counters.audited_step, self._audit_next = state.step, True

    def check_step(self, state: TrainState, result: StepResult, settings: Settings) -> bool:
        """Runs the checks that are due before this step is applied. Returns whether it was audited."""
        tally = result.tally
        if tally.out_of_memory.any():
            raise Interruption(smaller_microbatch(state.step, settings.microbatch_size))
        if not settings.guard:
            return False
        self.compare_replicas(state, tally.replicas.tolist(), tally.changed.tolist())
        every = int(self._passes.config.guard.audit_every.value)
        if result.disputed:
            self.confirm(state, replace(result, tally=result.disputed))
        # A node that leaves the group takes with it the chance to test what it computed.
        parting = state.step + 1 == self._course.latest.total_steps or tally.pauses.any() or tally.stops.any()
        if not (state.step % every == 0 or parting or self._audit_next):
            return False
        self.audit(state, result, state.step // every)
        self._audit_next = False
        return True

    def at_end(self, state: TrainState) -> None:
        self.compare_states(state)

    def compare_replicas(self, state: TrainState, digests: Sequence[float], changed: Sequence[float]) -> None:
        if ranks := [rank for rank, flag in enumerate(changed) if flag]:
            # Caught before their gradient was applied, so the other replicas are sound.
            self._accuse(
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
                self._accuse(state, wrong or (), "replicas of the state differ", evidence, redo=True, suspects=suspects)

    def compare_states(self, state: TrainState) -> None:
        """The optimizer's moments too."""
        self._passes.post.pulse.enter(Phase.REDUCE)
        weights = state.own_digest()
        rows = self._group.gather([weights, weights != state.sealed_digest, digest(state.tensors().values())])
        by_weights, changed, by_state = zip(*rows, strict=True)
        self.compare_replicas(state, by_weights, changed)
        self.compare_replicas(state, by_state, ())

    def audit(self, state: TrainState, result: StepResult, turn: int) -> None:
        """One microbatch of every rank, on another node."""
        owned: dict[int, list[int]] = {}
        for index, owner in enumerate(result.owners):
            owned.setdefault(owner, []).append(index)
        self.compare_states(state)
        self._recompute(state, result, [indices[turn % len(indices)] for indices in owned.values()], turn, audit=True)

    def confirm(self, state: TrainState, result: StepResult) -> None:
        """The whole of a suspect step, so that the data or the optimisation is blamed only if hardware is not."""
        self._recompute(state, result, range(len(result.owners)), state.step, audit=False)

    def cross_check(self, state: TrainState) -> None:
        """One microbatch on every rank, so that no remedy is spent on what a bad node did."""
        self.compare_states(state)
        microbatches = self._passes.feed.microbatches(state.step + 1)
        for fingerprint in dict.fromkeys(self._fingerprints):
            ranks = self._alike(fingerprint)
            tasks = [(0, rank) for rank in ranks]
            if len(ranks) > 1 and len(set(first := self._digests(state, microbatches, tasks))) > 1:
                again = self._digests(state, microbatches, tasks)
                votes = [list(zip(ranks, digests, strict=True)) for digests in (first, again)]
                self._settle(state, 0, votes[0], votes[1], audit=True)

    def _recompute(
        self, state: TrainState, result: StepResult, indices: Sequence[int], turn: int, *, audit: bool
    ) -> None:
        assigned = checkers(result.owners, self._nodes, self._fingerprints, turn)
        second = self._digests(state, result.microbatches, [(index, assigned[index]) for index in indices])
        for index, again in zip(indices, second, strict=True):
            owner, first = result.owners[index], int(result.tally.digests[index])
            if again != first:
                ranks = self._alike(self._fingerprints[owner])
                third = self._digests(state, result.microbatches, [(index, rank) for rank in ranks])
                votes = [(owner, first), (assigned[index], again)]
                self._settle(state, index, votes, list(zip(ranks, third, strict=True)), audit)

    def _settle(self, state: TrainState, index: int, first: Votes, repeated: Votes, audit: bool) -> NoReturn:
        votes = first + repeated
        wrong, evidence = culprits(votes, self._nodes), f"microbatch {index}: {self._describe(votes)}"
        if wrong is None:
            self._accuse(state, (), "gradients differ between nodes", evidence, redo=True, needs_referee=True)
        right = next((value for rank, value in votes if rank not in wrong), None)
        lasting = any(rank in wrong and value != right for rank, value in repeated) and right is not None
        what = "gradients keep coming out wrong" if lasting else "a gradient came out wrong once"
        # A glitch that was caught by its symptom harmed only this step. One that an audit met may be one of many.
        self._accuse(state, wrong, what, evidence, redo=audit or lasting, lasting=lasting)

    def _digests(self, state: TrainState, microbatches: list[Microbatch], tasks: list[tuple[int, int]]) -> list[int]:
        """Each task is a microbatch and the rank that computes it."""
        table = torch.zeros(len(tasks), dtype=torch.int64)
        with state.together(lambda *_: None):
            for place, (index, rank) in enumerate(tasks):
                if rank == self._group.rank:
                    table[place] = self._passes.backward(state, microbatches[index], None, digest=True).digest
        self._passes.post.pulse.enter(Phase.REDUCE)
        digests: list[int] = self._group.sum(table).tolist()
        self._passes.post.pulse.enter(Phase.UPDATE)
        return digests

    def _alike(self, fingerprint: int) -> list[int]:
        return [rank for rank, other in enumerate(self._fingerprints) if other == fingerprint]

    def _describe(self, votes: Votes) -> str:
        givers: dict[int, list[str]] = {}
        for rank, value in votes:
            givers.setdefault(value, []).append(self._nodes[rank])
        return "; ".join(
            f"{as_text(value)} from {', '.join(nodes[:6])}{', ...' if len(nodes) > 6 else ''}"
            for value, nodes in list(givers.items())[:8]
        )

    def _accuse(
        self,
        state: TrainState,
        ranks: Sequence[int] | set[int],
        what: str,
        evidence: str,
        *,
        redo: bool = False,
        lasting: bool = False,
        needs_referee: bool = False,
        suspects: dict[str, str] | None = None,
    ) -> NoReturn:
        nodes = tuple(sorted({self._nodes[rank] for rank in ranks}))
        audited = state.counters.audited_step
        cause = f"{what} on {', '.join(nodes)}" if nodes else what
        action = f"went back to step {audited}, the last that passed an audit" if redo else "dropped the result"
        if needs_referee:
            action = "asked for a third node to decide"
        entry = Entry(state.step + 1, "corruption", nodes[0] if nodes else None, cause, action, "hardware", (evidence,))
        amendment = Amendment(audited, kind="redo", seen_at=state.step) if redo else None
        raise Interruption(Finding(entry, amendment, nodes, lasting, needs_referee, suspects or {}))
