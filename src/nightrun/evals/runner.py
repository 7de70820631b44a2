"""Runs a stored model over the pieces of an evaluation, using this machine's cores or GPUs."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from nightrun.errors import InputError
from nightrun.evals.packs import Pack
from nightrun.evals.scoring import Results, Scorer
from nightrun.evals.suite import Suite, SuiteBuilder
from nightrun.models.loading.sources import Source
from nightrun.models.predictor import Predictor

_MOST_CPU_WORKERS = 8  # more would queue for the interpreter, so further cores become their threads

Piece = TypeVar("Piece")
Outcome = TypeVar("Outcome")
Progress = Callable[[int, int], None]  # gets the pieces that are done, and their number


@dataclass(frozen=True)
class Hardware:
    """The device, the number of worker threads and the precision of an evaluation."""

    device: str
    workers: int
    precision: str

    @classmethod
    def choose(cls, device: str | None, workers: int | None, precision: str) -> "Hardware":
        gpus = torch.cuda.device_count()
        if (device or ("cuda" if gpus else "cpu")) == "cpu":
            return cls("cpu", workers or min(torch.get_num_threads(), _MOST_CPU_WORKERS), precision)
        if (workers or 1) > gpus:
            raise InputError(f"Each worker needs a GPU, and torch finds {gpus}. Lower --workers, or give --device cpu.")
        return cls("cuda", workers or gpus, precision)


class Runner:
    """One model, and the worker threads that run it."""

    def __init__(self, source: Source, hardware: Hardware, on_progress: Progress = lambda done, total: None) -> None:
        if source.tokenizer is None:
            raise InputError(
                f"{source.name} has no tokenizer. Put the tokenizer.json that it was trained with beside it."
            )
        if source.tokenizer.vocab_size > source.predictor.vocab_size:
            raise InputError(
                f"{source.name} knows {source.predictor.vocab_size:,} tokens, and its tokenizer has "
                f"{source.tokenizer.vocab_size:,}. Put the tokenizer.json that it was trained with beside it."
            )
        self.source, self.predictor, self.tokenizer = source, source.predictor, source.tokenizer
        self.hardware, self.on_progress = hardware, on_progress
        self._replicas: list[Predictor] = []

    def builder(self, seed: int = 0) -> SuiteBuilder:
        window, reach = self.predictor.window, self.predictor.reach
        return SuiteBuilder(self.tokenizer, self.hardware.device, seed, window, reach, not self.predictor.max_length)

    def run(self, suite: Suite) -> Results:
        """Run every pack of a suite."""
        scorers: list[Scorer] = []

        def worker(replica: Predictor, pause: Callable[[], None]) -> Callable[[Pack], None]:
            scorers.append(scorer := Scorer(suite, replica, self.tokenizer, pause=pause))
            return scorer.run

        self.map(worker, suite.packs)
        parts = [scorer.results for scorer in scorers]
        written = {slot: text for part in parts for slot, text in part.written.items()}
        return Results(sum((part.table for part in parts[1:]), parts[0].table), written)

    def map(
        self,
        worker: Callable[[Predictor, Callable[[], None]], Callable[[Piece], Outcome]],
        pieces: Sequence[Piece],
        on_progress: Progress | None = None,
    ) -> list[Outcome]:
        """Return the outcome of each piece, in order. Worker threads take the pieces from one queue.

        Each thread calls `worker` once, with its copy of the model and a `pause`, for the function that does a piece.
        A long piece calls `pause` between passes of the model. It raises if the evaluation has been ended.
        """
        waiting, done, ended = list(reversed(range(len(pieces)))), dict[int, Outcome](), threading.Event()
        workers, threads = max(1, min(self.hardware.workers, len(pieces))), torch.get_num_threads()

        def pause() -> None:
            if ended.is_set():
                raise CancelledError

        def work(replica: Predictor) -> None:
            torch.set_num_threads(max(1, threads // workers))
            do = worker(replica, pause)
            with torch.autocast(self.hardware.device, torch.bfloat16, enabled=self.hardware.precision == "bf16"):
                while True:
                    pause()
                    try:
                        index = waiting.pop()
                    except IndexError:
                        return
                    done[index] = do(pieces[index])

        try:
            with ThreadPoolExecutor(workers, "eval") as pool:
                try:
                    futures = [pool.submit(work, replica) for replica in self._replicas_for(workers)]
                    while wait(futures, 0.25, FIRST_EXCEPTION).not_done and not any(map(_failed, futures)):
                        (on_progress or self.on_progress)(len(done), max(1, len(pieces)))
                    for future in sorted(futures, key=_failed, reverse=True):
                        future.result()
                finally:
                    ended.set()
        except torch.OutOfMemoryError as error:
            raise InputError(f"{self.source.name} does not fit in a GPU's memory. Give --device cpu.") from error
        finally:
            torch.set_num_threads(threads)
        return [done[index] for index in range(len(pieces))]

    def _replicas_for(self, workers: int) -> list[Predictor]:
        if self.hardware.device == "cpu":
            return [self.predictor] * workers
        if not self._replicas:
            # All are made at once, as a copy made later would first take room on the GPU of its original.
            for index in reversed(range(self.hardware.workers)):
                replica = deepcopy(self.predictor) if index else self.predictor
                replica.module.to(torch.device(self.hardware.device, index))
                self._replicas.insert(0, replica)
        return self._replicas[:workers]


def _failed(future: Any) -> bool:
    return future.done() and future.exception() is not None
